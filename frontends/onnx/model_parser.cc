#include "graft/frontends/onnx/model_parser.h"

#include <absl/functional/function_ref.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <climits>

#include "onnx.pb.h"

namespace graft::onnx {
namespace {

using google::protobuf::io::CodedInputStream;
using Wire = google::protobuf::internal::WireFormatLite;

CodedInputStream StreamOf(std::string_view bytes) {
  return CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()),
                          static_cast<int>(bytes.size()));
}

// Merges all fields into `message` but one, whose contents go to `take`. To
// merge the pieces of a message is the same as to parse it whole.
bool ParseAround(std::string_view bytes, google::protobuf::MessageLite& message,
                 int field, absl::FunctionRef<bool(std::string_view)> take) {
  const auto merge = [&](std::string_view piece) {
    CodedInputStream stream = StreamOf(piece);
    return message.MergeFromCodedStream(&stream) &&
           stream.ConsumedEntireMessage();
  };
  const uint32_t wanted = Wire::MakeTag(field, Wire::WIRETYPE_LENGTH_DELIMITED);
  CodedInputStream stream = StreamOf(bytes);
  int merged = 0;
  for (int at = 0; at < std::ssize(bytes); at = stream.CurrentPosition()) {
    const uint32_t tag = stream.ReadTag();
    if (tag != wanted) {
      if (!Wire::SkipField(&stream, tag)) return false;
      continue;
    }
    int size = 0;
    if (!stream.ReadVarintSizeAsInt(&size) || !stream.Skip(size) ||
        !merge(bytes.substr(merged, at - merged)))
      return false;
    merged = stream.CurrentPosition();
    if (!take(bytes.substr(merged - size, size))) return false;
  }
  return merge(bytes.substr(merged));
}

}  // namespace

bool ParseModel(std::string_view bytes, pb::ModelProto& model, RawData& raw) {
  const auto initializer = [&](std::string_view encoded) {
    pb::TensorProto* tensor = model.mutable_graph()->add_initializer();
    return ParseAround(encoded, *tensor, pb::TensorProto::kRawDataFieldNumber,
                       [&](std::string_view data) {
                         raw[tensor] = data;
                         return true;
                       });
  };
  const auto graph = [&](std::string_view encoded) {
    return ParseAround(encoded, *model.mutable_graph(),
                       pb::GraphProto::kInitializerFieldNumber, initializer);
  };
  return bytes.size() <= INT_MAX &&
         ParseAround(bytes, model, pb::ModelProto::kGraphFieldNumber, graph);
}

}  // namespace graft::onnx
