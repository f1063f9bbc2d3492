#include "graft/frontends/fold_weights.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "graft/ir/scalar_math.h"
#include "graft/ir/view.h"

namespace graft {
namespace {

// The elements `first`, `first + stride`, ... of a tensor, in row-major order.
struct ElementRun {
  int64_t first = 0;
  int64_t stride = 1;
  int64_t count = 0;
};

// Writes a run's elements, densely. Any thread may call.
using RunReader = std::function<void(ElementRun, char* to)>;
using SharedReader = std::shared_ptr<const RunReader>;

SharedReader Shared(RunReader reader) {
  return std::make_shared<RunReader>(std::move(reader));
}

SharedReader ReaderOfTensor(const Tensor& tensor) {
  return Shared([tensor](ElementRun run, char* to) {
    const int64_t width = SizeOf(tensor.dtype());
    // A short run is not worth a read of the file.
    if (constexpr int64_t kLongRun = 64;
        run.stride == 1 && run.count >= kLongRun)
      return tensor.Peek(run.first * width,
                         {to, static_cast<size_t>(run.count * width)});
    const char* from = tensor.bytes().data() + run.first * width;
    for (int64_t i = 0; i < run.count; ++i)
      std::memcpy(to + i * width, from + i * run.stride * width, width);
  });
}

// A part of a run that moves along one axis only.
struct AxisLine {
  Extents index;  // Of its first element.
  size_t axis = 0;
  int64_t step = 0;
  int64_t count = 1;
};

// The longest that a run starts with. `shape` has at least one axis.
AxisLine FirstLine(const Extents& shape, ElementRun run) {
  AxisLine line{.index = Extents(shape.size())};
  int64_t span = 1;
  for (size_t axis = shape.size(); axis-- > 0; span *= shape[axis]) {
    line.index[axis] = run.first / span % shape[axis];
    if (run.stride % span != 0 || (shape[axis] == 1 && line.step != 0))
      continue;
    line.axis = axis;
    line.step = run.stride / span;
  }
  const int64_t at = line.index[line.axis];
  const int64_t room = line.step > 0 ? shape[line.axis] - 1 - at : at;
  line.count = line.step == 0
                   ? run.count
                   : std::min(run.count, room / std::abs(line.step) + 1);
  return line;
}

// `read` takes a line, writes some of its first elements, and says how many.
template <class ReadLine>
SharedReader ReaderOfLines(DType dtype, Extents shape, const ReadLine& read) {
  if (shape.empty()) shape = {1};
  return Shared([=](ElementRun run, char* to) {
    while (run.count > 0) {
      const int64_t done = read(FirstLine(shape, run), to);
      run = {run.first + done * run.stride, run.stride, run.count - done};
      to += done * SizeOf(dtype);
    }
  });
}

// A tensor that is known at load: a view on what `reader` gives.
struct KnownWeight {
  SharedReader reader;
  View view;
  bool has_weights = false;
  // Ops that are computed for an element. Shared operands count each time.
  int cost = 0;
};

View DenseView(const Type& type) {
  return {.dtype = type.dtype,
          .shape = type.shape,
          .strides = DenseStrides(type.shape)};
}

SharedReader ReaderOfView(const SharedReader& reader, const View& view) {
  const Extents shape = ConstantExtents(view.shape).value_or(Extents());
  TensorRef ref{.shape = shape,
                .strides = ConstantExtents(view.strides).value_or(Extents())};
  const int64_t offset = view.offset.offset();
  if (offset == 0 && ref.is_dense()) return reader;
  ref.strides.resize(std::max<size_t>(shape.size(), 1));
  const auto read = [=](const AxisLine& line, char* to) {
    const int64_t first = std::inner_product(
        line.index.begin(), line.index.end(), ref.strides.begin(), offset);
    (*reader)({first, line.step * ref.strides[line.axis], line.count}, to);
    return line.count;
  };
  return ReaderOfLines(view.dtype, shape, read);
}

SharedReader ReaderOfConcat(std::span<const KnownWeight> operands, size_t axis,
                            DType dtype, const Extents& shape) {
  std::vector<SharedReader> parts;
  Extents starts = {0};
  for (const KnownWeight& part : operands) {
    parts.push_back(ReaderOfView(part.reader, part.view));
    starts.push_back(starts.back() + part.view.shape[axis].offset());
  }
  const auto read = [=](AxisLine line, char* to) {
    const size_t part =
        std::ranges::upper_bound(starts, line.index[axis]) - starts.begin() - 1;
    Extents own = shape;
    own[axis] = starts[part + 1] - starts[part];
    const int64_t at = line.index[axis] -= starts[part];
    if (line.axis == axis && line.step != 0) {
      const int64_t room = line.step > 0 ? own[axis] - 1 - at : at;
      line.count = std::min(line.count, room / std::abs(line.step) + 1);
    }
    const Extents strides = TensorRef::Dense(nullptr, dtype, own).strides;
    const int64_t first = std::inner_product(
        line.index.begin(), line.index.end(), strides.begin(), int64_t{0});
    (*parts[part])({first, line.step * strides[line.axis], line.count}, to);
    return line.count;
  };
  return ReaderOfLines(dtype, shape, read);
}

// For a list of positions on one axis, as permutes a file's heads. Null if one
// is outside it.
SharedReader ReaderOfGather(const KnownWeight& data, const KnownWeight& indices,
                            size_t axis, const Extents& shape) {
  const Extents whole = ConstantExtents(data.view.shape).value_or(Extents());
  Tensor listed(indices.view.dtype, {shape[axis]});
  (*ReaderOfView(indices.reader, indices.view))(
      {0, 1, listed.size()}, static_cast<char*>(listed.mutable_data()));
  Extents positions;
  for (int64_t i = 0; i < listed.size(); ++i) {
    if (!Range{0, whole[axis] - 1}.Contains(
            positions.emplace_back(listed.GetInt(i))))
      return nullptr;
  }
  const DType dtype = data.view.dtype;
  const auto read = [axis, positions = std::move(positions),
                     reader = ReaderOfView(data.reader, data.view),
                     strides = TensorRef::Dense(nullptr, dtype, whole).strides](
                        AxisLine line, char* to) {
    const int64_t at = line.index[axis];
    int64_t count = line.axis == axis ? 1 : line.count;
    while (count < line.count && positions[at + count * line.step] ==
                                     positions[at] + count * line.step)
      ++count;
    line.index[axis] = positions[at];
    const int64_t first = std::inner_product(
        line.index.begin(), line.index.end(), strides.begin(), int64_t{0});
    (*reader)({first, line.step * strides[line.axis], count}, to);
    return count;
  };
  return ReaderOfLines(dtype, shape, read);
}

// `apply` makes a piece of the result from such pieces of the operands.
template <class Apply>
SharedReader ReaderOfPieces(std::span<const KnownWeight> operands,
                            const Type& result, Apply apply) {
  constexpr int64_t kPiece = 1 << 12;
  std::vector<std::pair<SharedReader, DType>> sources;
  for (const KnownWeight& operand : operands) {
    sources.emplace_back(
        ReaderOfView(operand.reader, operand.view.BroadcastTo(result.shape)),
        operand.view.dtype);
  }
  return Shared([=, dtype = result.dtype](ElementRun run, char* to) {
    for (int64_t done = 0; done < run.count; done += kPiece) {
      const int64_t count = std::min(kPiece, run.count - done);
      std::vector<Tensor> pieces;
      for (const auto& [reader, its_dtype] : sources) {
        void* data =
            pieces.emplace_back(its_dtype, Extents{count}).mutable_data();
        (*reader)({run.first + done * run.stride, run.stride, count},
                  static_cast<char*>(data));
      }
      const Tensor piece = apply(pieces).Cast(dtype);
      std::ranges::copy(piece.bytes(), to + done * SizeOf(dtype));
    }
  });
}

// T is how `wide` is stored.
template <class T>
Tensor ApplyAs(Fn fn, DType wide, std::vector<Tensor> operands) {
  for (Tensor& operand : operands) operand = operand.Cast(wide);
  const auto elements = [&](size_t i) {
    return static_cast<const T*>(operands[i < operands.size() ? i : 0].data());
  };
  const T* a = elements(0);
  const T* b = elements(1);
  const T* c = elements(2);
  Tensor result(wide, operands[0].shape());
  const std::span out(static_cast<T*>(result.mutable_data()), result.size());
  VisitScalarFunction<T>(fn, [&](auto function) {
    for (size_t i = 0; i < out.size(); ++i) out[i] = function(a[i], b[i], c[i]);
  });
  return result;
}

Tensor ApplyToPieces(Fn fn, const std::vector<Tensor>& operands) {
  const DType dtype = operands.back().dtype();
  if (dtype == DType::kF64) return ApplyAs<double>(fn, dtype, operands);
  if (dtype == DType::kU64) return ApplyAs<uint64_t>(fn, dtype, operands);
  return IsFloat(dtype) ? ApplyAs<float>(fn, DType::kF32, operands)
                        : ApplyAs<int64_t>(fn, DType::kI64, operands);
}

// Weights are folded before any size is known.
std::optional<View> ViewAfter(const Node& node, const View& view) {
  const auto* slice = node.As<Slice>();
  if (slice != nullptr && !slice->start.is_constant()) return std::nullopt;
  return view.After(node);
}

// Null for an op that is not folded.
SharedReader ReaderOfOp(const Node& node, std::span<const KnownWeight> operands,
                        const Extents& shape) {
  const Type& type = node.types[0];
  if (node.Is<Reshape>())
    return ReaderOfView(operands[0].reader, operands[0].view);
  if (const auto* op = node.As<Concat>())
    return ReaderOfConcat(operands, op->axis, type.dtype, shape);
  if (const auto* op = node.As<Gather>();
      op != nullptr && operands.size() == 2 && operands[1].view.rank() == 1)
    return ReaderOfGather(operands[0], operands[1], op->axis, shape);
  if (const auto* op = node.As<Cast>(); op != nullptr && !op->checked)
    return ReaderOfPieces(operands, type, [](const auto& x) { return x[0]; });
  const auto* op = node.As<Elementwise>();
  if (op == nullptr) return nullptr;
  return ReaderOfPieces(operands, type, [fn = op->fn](const auto& pieces) {
    return ApplyToPieces(fn, pieces);
  });
}

class WeightFolder {
 public:
  WeightFolder(Region& body, std::span<const int> weights)
      : body_(body), known_(body.nodes.size()) {
    for (const int weight : weights) known_[weight].has_weights = true;
  }

  void Visit(int id) {
    Node& node = body_.nodes[id];
    if (const auto* constant = node.As<Constant>()) {
      if (constant->value.size() == 0) return;
      known_[id].reader = ReaderOfTensor(constant->value);
      known_[id].view = DenseView(node.types[0]);
      return;
    }
    const auto is_known = [&](Value x) {
      return known_[x.node].reader != nullptr;
    };
    if (node.operands.empty() || node.types.size() != 1 ||
        !std::ranges::all_of(node.operands, is_known))
      return;
    const std::optional<Extents> shape = ConstantExtents(node.types[0].shape);
    const Dim bytes =
        ElementCount(node.types[0].shape) * SizeOf(node.types[0].dtype);
    if (shape && bytes.valid() && bytes != 0) Fold(id, *shape);
  }

 private:
  // It bounds the work for an element, and the depth of the readers' calls.
  static constexpr int kGreatestCost = 256;

  void Fold(int id, const Extents& shape) {
    Node& node = body_.nodes[id];
    std::vector<KnownWeight> operands;
    KnownWeight result{.view = DenseView(node.types[0])};
    for (const Value value : node.operands) {
      const KnownWeight& operand = operands.emplace_back(known_[value.node]);
      result.has_weights |= operand.has_weights;
      result.cost = node.Is<Concat>() ? std::max(result.cost, operand.cost)
                                      : result.cost + operand.cost;
    }
    if (const std::optional<View> view = ViewAfter(node, operands[0].view)) {
      known_[id] = operands[0];
      known_[id].view = *view;
      return;
    }
    if (++result.cost > kGreatestCost) return;
    result.reader = ReaderOfOp(node, operands, shape);
    if (result.reader == nullptr) return;
    known_[id] = result;
    if (!result.has_weights) return;
    node.op = Constant{TensorOf(node, result.reader, shape)};
    node.operands.clear();
  }

  // Tied weights are cast once.
  Tensor TensorOf(const Node& node, const SharedReader& reader,
                  const Extents& shape) {
    const DType dtype = node.types[0].dtype;
    const int64_t width = SizeOf(dtype);
    const auto fetch = [reader, width](int64_t offset, std::span<char> to) {
      (*reader)({offset / width, 1, std::ssize(to) / width}, to.data());
    };
    Tensor tensor =
        Tensor::Deferred(dtype, shape, Product(shape) * width, fetch).value();
    if (!node.Is<Cast>()) return tensor;
    return casts_.try_emplace({node.operands[0].node, dtype}, tensor)
        .first->second;
  }

  Region& body_;
  std::vector<KnownWeight> known_;  // Without a reader for other nodes.
  absl::flat_hash_map<std::pair<int, DType>, Tensor> casts_;
};

}  // namespace

Region FoldWeights(Region body, std::span<const int> weights) {
  WeightFolder folder(body, weights);
  for (int id = 0; id < std::ssize(body.nodes); ++id) folder.Visit(id);
  return RemoveDeadNodes(std::move(body));
}

}  // namespace graft
