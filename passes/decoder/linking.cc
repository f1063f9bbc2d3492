#include "graft/passes/decoder/linking.h"

#include <absl/strings/match.h>

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/verifier.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/decoder/hoisting.h"
#include "graft/passes/fix_input.h"

namespace graft {
namespace {

constexpr std::string_view kBranchInput = "use_cache_branch";

// Of an entry of the cache that holds the keys or values of cross-attention.
bool IsCrossCache(const std::string& name) {
  return (name.starts_with(kPastPrefix) || name.starts_with(kPresentPrefix)) &&
         absl::StrContains(name, ".encoder.");
}

bool IsAny(const std::string&) { return true; }

// A state may have any other pair of names that start so, as `past_conv.0` and
// `present_conv.0` do.
Graph WithUsualStateNames(Graph graph) {
  constexpr std::string_view kPast = "past";
  for (const Value input : graph.body.parameters()) {
    std::string& name = graph.body.nodes[input.node].name;
    if (!name.starts_with(kPast) || name.size() <= kPast.size() + 1 ||
        name.starts_with(kPastPrefix))
      continue;
    const auto present = std::ranges::find(
        graph.result_names, "present" + name.substr(kPast.size()));
    const std::string usual =
        std::string(kPastPrefix) + name.substr(kPast.size() + 1);
    if (present == graph.result_names.end() ||
        graph.FindParameter(usual).valid())
      continue;
    name = usual;
    *present = PresentName(usual);
  }
  return graph;
}

// Other outputs, such as attention weights, would keep attention from fusing.
Graph WithDecoderOutputs(Graph graph) {
  return WithOutputs(
      WithUsualStateNames(std::move(graph)), [](const std::string& name) {
        return name == kLogits || name.starts_with(kPresentPrefix);
      });
}

// A model that also takes images has several positions for each token, which
// are all the same for text.
absl::StatusOr<Graph> WithOnePosition(const Graph& graph) {
  const Value positions = graph.FindParameter(kPositionIds);
  if (!positions.valid() || graph.body.type(positions).rank() != 3 ||
      !graph.body.type(positions).shape[0].is_constant())
    return graph;
  return ReplaceInputs(
      graph, [](Builder& b, const Node& input) -> std::optional<Value> {
        if (input.name != kPositionIds) return std::nullopt;
        const auto& [dtype, shape] = input.types[0];
        return b.Add(Broadcast{shape},
                     {b.Input(input.name, {dtype, {shape[1], shape[2]}})});
      });
}

absl::Status SplitMerged(LinkedModel& model) {
  const Graph merged = model.decoder;
  const Value input = merged.FindParameter(kBranchInput);
  if (!input.valid()) return absl::OkStatus();
  const Type& type = merged.body.type(input);
  const auto branch = [&](int64_t cached) {
    return FixInput(
        merged, kBranchInput,
        Tensor::FromInts(type.dtype, Extents(type.rank(), 1), {cached}));
  };
  GRAFT_ASSIGN_OR_RETURN(model.first, branch(0));
  GRAFT_ASSIGN_OR_RETURN(model.decoder, branch(1));
  return absl::OkStatus();
}

// A merged graph declares the inputs of both its branches, and its branch for
// later calls gives empty tensors for what it does not compute again.
absl::Status TrimPhases(Graph& first, Graph& later) {
  const auto is_own_past = [](const std::string& name) {
    return name.starts_with(kPastPrefix) && !IsCrossCache(name);
  };
  std::map<std::string, Dim> empty;
  for (const std::string& name : SymbolsOfInputs(first, is_own_past))
    empty[name] = 0;
  if (const Value ids = first.FindParameter(kInputIds); ids.valid()) {
    for (const std::string& name :
         ElementCount(first.body.type(ids).shape).Symbols())
      empty.erase(name);
  }
  const auto nothing = [](Builder& b,
                          const Node& input) -> std::optional<Value> {
    if (!input.name.starts_with(kPastPrefix)) return std::nullopt;
    const Type& type = input.types[0];
    return b.Add(Broadcast{type.shape}, {b.Scalar(type.dtype, 0)});
  };
  GRAFT_ASSIGN_OR_RETURN(first, ReplaceInputs(first, nothing));
  GRAFT_ASSIGN_OR_RETURN(
      first, WithoutUnreadInputs(first, {std::string(kCachePosition)}));
  GRAFT_ASSIGN_OR_RETURN(first, ReplaceSymbols(first, empty));
  later = WithOutputs(std::move(later), std::not_fn(IsCrossCache));
  return absl::OkStatus();
}

// The symbols of a request, with `batch` for its rows and with no other name
// that a step uses.
std::map<std::string, Dim> RequestSymbols(
    const Graph& graph, const std::function<bool(const std::string&)>& given) {
  std::map<std::string, Dim> names;
  for (const Value input : graph.body.parameters()) {
    const Shape& shape = graph.body.type(input).shape;
    if (given(graph.body.node(input).name) && shape.size() > 1 &&
        shape[0].AsSymbol() != nullptr)
      names[*shape[0].AsSymbol()] = Dim::Symbol(kBatchSymbol);
  }
  for (const std::string& name : SymbolsOfInputs(graph, given))
    names.try_emplace(name,
                      Dim::Symbol(IsStepSymbol(name) ? name + "'" : name));
  return names;
}

class EncoderLinker {
 public:
  explicit EncoderLinker(LinkedModel files)
      : model_(std::move(files)),
        joint_(model_.decoder.FindParameter(kDecoderInputIds).valid()) {}

  absl::StatusOr<LinkedModel> Run() {
    GRAFT_RETURN_IF_ERROR(Open());
    if (model_.first) {
      GRAFT_ASSIGN_OR_RETURN(model_.first, Attach(*model_.first));
    }
    GRAFT_ASSIGN_OR_RETURN(model_.decoder, Attach(model_.decoder));
    GRAFT_ASSIGN_OR_RETURN(model_.encoder, once_->Finish());
    return std::move(model_);
  }

 private:
  // Whether a request gives this input of a decoder's graph, or its encoder.
  bool IsEncoded(const std::string& name) const {
    if (IsCrossCache(name)) return true;
    if (!joint_) return name == kEncoderStates || name == kEncoderMask;
    if (name == kPositionIds) return true;
    return !name.starts_with(kDecoderPrefix) &&
           !name.starts_with(kPastPrefix) && !IsPositionInput(name);
  }

  // Declares the request's inputs, and adds an encoder that has its own graph.
  absl::Status Open() {
    const auto given = [&](const std::string& name) {
      return model_.encoder || (IsEncoded(name) && !IsCrossCache(name));
    };
    const Graph& source = model_.encoder ? *model_.encoder
                          : model_.first ? *model_.first
                                         : model_.decoder;
    GRAFT_ASSIGN_OR_RETURN(
        const Graph graph,
        ReplaceSymbols(source, RequestSymbols(source, given)));
    SymbolRanges sizes = model_.encoder ? graph.symbols : SymbolRanges();
    for (const std::string& name : SymbolsOfInputs(graph, given))
      sizes[name] = Dim::Symbol(name).Bounds(graph.symbols);
    Builder& b = once_.emplace(sizes).builder();
    std::vector<Value> inputs;
    for (const Value input : graph.body.parameters()) {
      const Node& node = graph.body.node(input);
      if (!given(node.name)) continue;
      inputs.push_back(b.Input(node.name, node.types[0]));
      if (!model_.encoder) values_[node.name] = inputs.back();
      if (model_.encoder && node.name == kAttentionMask)
        values_[std::string(kEncoderMask)] = inputs.back();
    }
    if (!model_.encoder) return b.status();
    const auto named =
        std::ranges::find(graph.result_names, "last_hidden_state");
    values_[std::string(kEncoderStates)] =
        b.Inline(graph.body, inputs)[named == graph.result_names.end()
                                         ? 0
                                         : named - graph.result_names.begin()];
    return b.status();
  }

  // A decoder's symbols in terms of the request's. Its own keep clear of those.
  absl::StatusOr<Graph> WithRequestSizes(const Graph& graph) {
    std::map<std::string, Dim> names;
    const auto meet = [&](const Dim& own, const Dim& given) {
      if (own.AsSymbol() != nullptr) names.try_emplace(*own.AsSymbol(), given);
    };
    const Builder& b = once_->builder();
    for (const Value input : graph.body.parameters()) {
      const Node& node = graph.body.node(input);
      if (!values_.contains(node.name)) continue;
      const Shape& shape = node.types[0].shape;
      const Shape& given = b.type(values_[node.name]).shape;
      for (size_t axis = 0; axis < std::min(shape.size(), given.size()); ++axis)
        meet(shape[axis], given[axis]);
    }
    const Value ids = FindDecoderInput(graph, kInputIds);
    if (ids.valid() && graph.body.type(ids).rank() == 2) {
      const Shape& shape = graph.body.type(ids).shape;
      if (once_->sizes().contains(kBatchSymbol))
        meet(shape[0], Dim::Symbol(kBatchSymbol));
      if (shape[1].AsSymbol() && names.contains(*shape[1].AsSymbol())) {
        return Unimplemented(
            "the encoder and the decoder have one length, {}; export the model "
            "with a name for each",
            shape[1].ToString());
      }
    }
    for (const std::string& name : SymbolsOfInputs(graph, IsAny)) {
      if (once_->sizes().contains(name))
        meet(Dim::Symbol(name), Dim::Symbol("decoder " + name));
    }
    return ReplaceSymbols(graph, names);
  }

  absl::StatusOr<Value> ValueFor(const Node& input) {
    Builder& b = once_->builder();
    const Type& type = input.types[0];
    if (!values_.contains(input.name)) {
      if (input.name == kEncoderMask)
        return b.Add(Broadcast{type.shape}, {b.Scalar(type.dtype, 1)});
      return Unimplemented(
          "nothing computes it; give the folder with all of the model's files");
    }
    const Value value = values_[input.name];
    if (b.type(value).shape != type.shape) {
      return InvalidArgument("is {}, but is given {}", type.ToString(),
                             b.type(value).ToString());
    }
    return b.CastTo(value, type.dtype);
  }

  absl::StatusOr<Graph> Attach(const Graph& decoder) {
    GRAFT_ASSIGN_OR_RETURN(const Graph graph, WithRequestSizes(decoder));
    std::map<std::string, Value> given;
    for (const Value input : graph.body.parameters()) {
      const Node& node = graph.body.node(input);
      if (!IsEncoded(node.name)) continue;
      GRAFT_ASSIGN_OR_RETURN(given[node.name],
                             In("input " + Quote(node.name), ValueFor(node)));
    }
    std::set<std::string> moved;
    std::ranges::copy_if(graph.result_names, std::inserter(moved, moved.end()),
                         IsCrossCache);
    GRAFT_ASSIGN_OR_RETURN(OnceGraph::Rest rest,
                           once_->Hoist(graph, given, moved));
    for (const auto& [name, value] : rest.moved)
      values_[PastName(name)] = value;
    for (Node& node : rest.graph.body.nodes) {
      if (node.Is<Parameter>() && node.name.starts_with(kDecoderPrefix))
        node.name.erase(0, kDecoderPrefix.size());
    }
    return std::move(rest.graph);
  }

  LinkedModel model_;
  const bool joint_;  // One graph has the encoder and the decoder.
  std::optional<OnceGraph> once_;
  // What the request gives a decoder, by the name of its input.
  std::map<std::string, Value> values_;
};

}  // namespace

absl::StatusOr<LinkedModel> LinkModel(LinkedModel files) {
  GRAFT_RETURN_IF_ERROR(Verify(files.decoder));
  if (files.first) GRAFT_RETURN_IF_ERROR(Verify(*files.first));
  if (files.encoder) GRAFT_RETURN_IF_ERROR(Verify(*files.encoder));
  GRAFT_RETURN_IF_ERROR(SplitMerged(files));
  GRAFT_ASSIGN_OR_RETURN(
      files.decoder,
      WithOnePosition(WithDecoderOutputs(std::move(files.decoder))));
  if (files.first) {
    files.first = WithDecoderOutputs(*std::move(files.first));
    GRAFT_RETURN_IF_ERROR(TrimPhases(*files.first, files.decoder));
  }
  if (!files.encoder && !NeedsEncoder(files.first.value_or(files.decoder)))
    return files;
  return EncoderLinker(std::move(files)).Run();
}

}  // namespace graft
