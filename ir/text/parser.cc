#include <absl/container/flat_hash_map.h>

#include "graft/ir/builder.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/text.h"
#include "graft/ir/text/pieces.h"
#include "graft/ir/text/scanner.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

template <size_t kIndex = 0>
std::optional<Op> OpFromName(std::string_view name) {
  if constexpr (kIndex == std::variant_size_v<Op>) {
    const std::optional<Fn> fn = EnumFromName<Fn>(name);
    return fn ? std::optional<Op>(Elementwise{*fn}) : std::nullopt;
  } else {
    using T = std::variant_alternative_t<kIndex, Op>;
    constexpr bool kWritten =
        !std::is_same_v<T, Parameter> && !std::is_same_v<T, Elementwise>;
    return kWritten && name == T::kName ? T{} : OpFromName<kIndex + 1>(name);
  }
}

class Parser {
 public:
  Parser(std::string_view text, const ParseOptions& options)
      : in_(text, options.source_name), options_(options) {}

  absl::StatusOr<Graph> ReadGraph() {
    Graph graph;
    ReadVersion();
    if (in_.Accept("weights")) OpenWeights();
    while (in_.Accept("symbol")) {
      Range& range = graph.symbols[in_.ReadName()];
      in_.Expect("in");
      in_.Expect("[");
      range.min = in_.ReadInt();
      in_.Expect(",");
      range.max = in_.ReadInt();
      in_.Expect("]");
    }
    in_.Expect("graph");
    graph.body = ReadRegion(graph.result_names, 0);
    GRAFT_RETURN_IF_ERROR(Finish());
    GRAFT_RETURN_IF_ERROR(In(options_.source_name, Verify(graph)));
    return graph;
  }

  // A text that holds nothing else.
  template <class T>
  absl::Status ReadWhole(T& value) {
    Read(value);
    return Finish();
  }

 private:
  struct Scope {
    Builder builder;
    absl::flat_hash_map<std::string, std::vector<Value>> values;
  };

  absl::Status Finish() {
    if (!in_.AtEnd()) in_.FailExpecting("the end");
    return in_.status();
  }

  void ReadVersion() {
    if (!in_.Accept("gir")) return;
    const size_t start = in_.Position();
    if (const int64_t version = in_.ReadInt(); version != kTextVersion) {
      in_.FailAt(
          start,
          fmt::format(
              "format version {} is unknown; this release reads version {}",
              version, kTextVersion));
    }
  }

  void OpenWeights() {
    const size_t start = in_.Position();
    const std::string name = in_.ReadName();
    absl::StatusOr<TensorMap> weights =
        options_.open_weights
            ? options_.open_weights(name)
            : InvalidArgument("the text needs the weights in {}", Quote(name));
    if (weights.ok()) {
      weights_ = *std::move(weights);
    } else {
      in_.FailAt(start, Message(weights.status()));
    }
  }

  void Read(bool& value) {
    value = in_.Accept("true");
    if (!value && !in_.Accept("false")) in_.FailExpecting("true or false");
  }
  void Read(int64_t& value) { value = in_.ReadInt(); }
  void Read(double& value) { value = in_.ReadDouble(); }
  void Read(std::string& value) { value = in_.ReadName(); }
  void Read(Dim& value) { value = in_.ReadDim(); }
  void Read(Type& value) { value = in_.ReadType(); }

  template <NamedEnum E>
  void Read(E& value) {
    value = in_.ReadEnum<E>();
  }

  template <class T>
  void Read(std::vector<T>& items) {
    items.clear();
    in_.ReadList("[", "]", [&] { Read(items.emplace_back()); });
  }

  template <class T>
  void Read(std::optional<T>& value) {
    value.reset();
    if (!in_.Accept("none")) Read(value.emplace());
  }

  template <class T>
  void Read(T& record) {
    in_.ReadList("{", "}", [&] {
      const size_t start = in_.Position();
      const std::string name = in_.ReadName();
      in_.Expect("=");
      bool known = false;
      ForEachAttribute<T>([&](auto attribute) {
        if (attribute.name != name) return;
        Read(record.*attribute.member);
        known = true;
      });
      if (!known) in_.FailAt(start, "unknown attribute " + Quote(name));
    });
  }

  void Read(Op& op) {
    if (in_.Peek("{")) std::visit([&](auto& held) { Read(held); }, op);
  }

  void Read(Tensor& tensor) {
    const size_t start = in_.Position();
    const Type type = in_.ReadType();
    absl::StatusOr<Tensor> read =
        in_.Accept("@") ? FindWeight(in_.ReadName(), type) : ReadElements(type);
    if (read.ok()) {
      tensor = *std::move(read);
    } else {
      in_.FailAt(start, Message(read.status()));
    }
  }

  absl::StatusOr<Tensor> FindWeight(const std::string& name,
                                    const Type& type) const {
    const auto found = weights_.find(name);
    if (found == weights_.end())
      return InvalidArgument("there is no weight @{}", QuoteIfNeeded(name));
    const Tensor& tensor = found->second;
    if (tensor.type() != type) {
      return InvalidArgument("@{} is stored as {}, not {}", name,
                             tensor.type().ToString(), type.ToString());
    }
    return tensor;
  }

  absl::StatusOr<Tensor> ReadElements(const Type& type) {
    std::vector<double> reals;
    std::vector<int64_t> ints;
    if (type.dtype == DType::kU64) {
      in_.ReadList("[", "]", [&] {
        ints.push_back(static_cast<int64_t>(in_.ReadUnsigned()));
      });
    } else {
      IsFloat(type.dtype) ? Read(reals) : Read(ints);
    }
    GRAFT_RETURN_IF_ERROR(InferTypes(Parameter{type}, {}).status());
    const std::optional<Extents> shape = ConstantExtents(type.shape);
    const int64_t count = std::ssize(reals) + std::ssize(ints);
    if (!shape || Product(*shape) != count)
      return InvalidArgument("{} values do not fill {}", count,
                             type.ToString());
    for (const int64_t value : ints) {
      if (RoundTo(type.dtype, value) != value)
        return InvalidArgument("{} does not fit {}", value, Name(type.dtype));
    }
    return IsFloat(type.dtype) ? Tensor::FromDoubles(type.dtype, *shape, reals)
                               : Tensor::FromInts(type.dtype, *shape, ints);
  }

  std::string ReadValueName() {
    in_.Expect("%");
    return in_.ReadName();
  }

  Value ReadUse(const Scope& scope, std::string& name) {
    const size_t start = in_.Position();
    name = ReadValueName();
    const int64_t index = in_.Accept("#") ? in_.ReadInt() : 0;
    const auto found = scope.values.find(name);
    if (found == scope.values.end()) {
      in_.FailAt(start, fmt::format("%{} is not defined", QuoteIfNeeded(name)));
    } else if (index < 0 || index >= std::ssize(found->second)) {
      in_.FailAt(start, fmt::format("%{} has no result {}", QuoteIfNeeded(name),
                                    index));
    }
    return in_.ok() ? found->second[index] : Value{};
  }

  void Define(Scope& scope, size_t start, Node node,
              const std::vector<Type>& stated) {
    if (!in_.ok()) return;
    const std::string label = node.ToString();
    const auto [entry, added] = scope.values.try_emplace(node.name);
    entry->second = scope.builder.AddNode(std::move(node));
    if (!added) {
      in_.FailAt(start, label + ": the name is already defined");
    } else if (!scope.builder.status().ok()) {
      in_.FailAt(start, Message(scope.builder.status()));
    } else if (const auto& types = scope.builder.region().nodes.back().types;
               !stated.empty() && stated != types) {
      in_.FailAt(start, fmt::format("{}: yields {}, not {}", label,
                                    Join(types, ", "), Join(stated, ", ")));
    }
  }

  bool AcceptRegion(const Node& node) {
    const std::string name = RegionName(node.op, node.regions.size());
    const size_t space = name.find(' ');
    if (!in_.Accept(name.substr(0, space))) return false;
    if (space != std::string::npos) in_.Expect(name.substr(space + 1));
    return true;
  }

  void ReadNode(Scope& scope, int depth) {
    const size_t start = in_.Position();
    Node node{.name = ReadValueName()};
    in_.Expect("=");
    const size_t op_start = in_.Position();
    const std::string op_name = in_.ReadName();
    if (std::optional<Op> op = OpFromName(op_name)) {
      node.op = *std::move(op);
    } else {
      in_.FailAt(op_start, "unknown op " + Quote(op_name));
    }
    std::string unused;
    in_.ReadList("(", ")",
                 [&] { node.operands.push_back(ReadUse(scope, unused)); });
    Read(node.op);
    std::vector<Type> stated;
    while (in_.Accept(stated.empty() ? ":" : ","))
      stated.push_back(in_.ReadType());
    while (AcceptRegion(node)) {
      std::vector<std::string> result_names;
      node.regions.push_back(ReadRegion(result_names, depth + 1));
    }
    Define(scope, start, std::move(node), stated);
  }

  Region ReadRegion(std::vector<std::string>& result_names, int depth) {
    if (depth > kMaxNesting)
      in_.FailAt(
          in_.Position(),
          fmt::format("arms nest deeper than the limit of {}", kMaxNesting));
    Scope scope;
    in_.ReadList("(", ")", [&] {
      const size_t start = in_.Position();
      Node node{.name = ReadValueName()};
      in_.Expect(":");
      node.op = Parameter{in_.ReadType()};
      Define(scope, start, std::move(node), {});
    });
    in_.Expect("{");
    while (in_.Peek("%")) ReadNode(scope, depth);
    in_.Expect("return");
    std::vector<Value> results;
    while (results.empty() ? in_.Peek("%") : in_.Accept(",")) {
      results.push_back(ReadUse(scope, result_names.emplace_back()));
      if (in_.Accept("as")) result_names.back() = in_.ReadName();
    }
    in_.Expect("}");
    // Not FinishRegion: what was stored opens whole, dead nodes included.
    Region region = scope.builder.region();
    region.results = std::move(results);
    return region;
  }

  Scanner in_;
  const ParseOptions& options_;
  TensorMap weights_;
};

}  // namespace

absl::StatusOr<Graph> Parse(std::string_view text,
                            const ParseOptions& options) {
  return Parser(text, options).ReadGraph();
}

absl::StatusOr<Op> ParseOp(std::string_view name, std::string_view attributes) {
  std::optional<Op> op = OpFromName(name);
  if (!op) return InvalidArgument("unknown op {}", Quote(name));
  GRAFT_RETURN_IF_ERROR(Parser(attributes, {"attributes"}).ReadWhole(*op));
  return *std::move(op);
}

absl::StatusOr<Type> ParseType(std::string_view text) {
  Type type;
  GRAFT_RETURN_IF_ERROR(Parser(text, {"type"}).ReadWhole(type));
  return type;
}

}  // namespace graft
