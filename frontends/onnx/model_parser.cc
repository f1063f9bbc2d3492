#include "graft/frontends/onnx/model_parser.h"

#include <absl/functional/function_ref.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include <climits>

#include "graft/frontends/onnx/node_order.h"

namespace graft::onnx {
namespace {

using google::protobuf::io::CodedInputStream;
using Wire = google::protobuf::internal::WireFormatLite;

class RangeReader : public google::protobuf::io::CopyingInputStream {
 public:
  explicit RangeReader(FileRange range) : rest_(std::move(range)) {}

  int Read(void* buffer, int size) override {
    const int64_t offset = rest_.offset;
    size = Skip(size);
    rest_.file->Read(offset,
                     {static_cast<char*>(buffer), static_cast<size_t>(size)});
    return size;
  }

  int Skip(int count) override {
    count = static_cast<int>(std::min<int64_t>(count, rest_.size));
    rest_ = rest_.Part(count, rest_.size - count);
    return count;
  }

 private:
  FileRange rest_;
};

struct RangeStream {
  explicit RangeStream(const FileRange& range) : reader(range) {
    coded.PushLimit(static_cast<int>(range.size));
  }

  RangeReader reader;
  google::protobuf::io::CopyingInputStreamAdaptor buffered{&reader};
  CodedInputStream coded{&buffered};
};

// Merges all fields into `message` but one, whose contents go to `take`. To
// merge the pieces of a message is the same as to parse it whole.
bool ParseAround(const FileRange& bytes, google::protobuf::MessageLite& message,
                 int field, absl::FunctionRef<bool(const FileRange&)> take) {
  const auto merge = [&](int64_t first, int64_t end) {
    if (first == end) return true;
    RangeStream piece(bytes.Part(first, end - first));
    return message.MergeFromCodedStream(&piece.coded) &&
           piece.coded.ConsumedEntireMessage();
  };
  const uint32_t wanted = Wire::MakeTag(field, Wire::WIRETYPE_LENGTH_DELIMITED);
  RangeStream whole(bytes);
  CodedInputStream& stream = whole.coded;
  int merged = 0;
  for (int at = 0; at < bytes.size; at = stream.CurrentPosition()) {
    const uint32_t tag = stream.ReadTag();
    if (tag != wanted) {
      if (!Wire::SkipField(&stream, tag)) return false;
      continue;
    }
    int size = 0;
    if (!stream.ReadVarintSizeAsInt(&size) || !stream.Skip(size) ||
        !merge(merged, at))
      return false;
    merged = stream.CurrentPosition();
    if (!take(bytes.Part(merged - size, size))) return false;
  }
  return merge(merged, bytes.size);
}

}  // namespace

absl::StatusOr<RawData> ParseModel(const FileRange& bytes,
                                   pb::ModelProto& model) {
  RawData raw;
  const auto initializer = [&](const FileRange& encoded) {
    pb::TensorProto* tensor = model.mutable_graph()->add_initializer();
    return ParseAround(encoded, *tensor, pb::TensorProto::kRawDataFieldNumber,
                       [&](const FileRange& data) {
                         raw[tensor] = data;
                         return true;
                       });
  };
  const auto graph = [&](const FileRange& encoded) {
    return ParseAround(encoded, *model.mutable_graph(),
                       pb::GraphProto::kInitializerFieldNumber, initializer);
  };
  if (bytes.size > INT_MAX ||
      !ParseAround(bytes, model, pb::ModelProto::kGraphFieldNumber, graph))
    return InvalidArgument("not an ONNX model, or cut short");
  if (!model.has_graph())
    return InvalidArgument("not an ONNX model: it holds no graph");
  SortNodes(model);
  return raw;
}

}  // namespace graft::onnx
