// A compiler with a kernel of its own. It links only graft::passes: it
// describes the kernel, lets Graft find where it applies, and lowers the
// result.
#include <iostream>

#include "graft/ir/builder.h"
#include "graft/passes/fuse_attention.h"
#include "graft/passes/resolve.h"

namespace {

using graft::DType;

// softmax(q k^T / 8) v, as a front end would spell it, and an op that Graft
// does not know.
absl::StatusOr<graft::Graph> BuildLayer() {
  graft::Builder b;
  const graft::Type type{DType::kF16, {1, 8, graft::Dim::Symbol("n"), 64}};
  const graft::Value q = b.Input("q", type);
  const graft::Value k = b.Input("k", type);
  const graft::Value v = b.Input("v", type);
  graft::Value x = b.Add(graft::MatMul{}, {q, b.Permute(k, {0, 1, 3, 2})});
  x = b.Add(graft::Softmax{3}, {b.Apply(graft::Fn::kDiv, x, 8)}, "weights");
  x = b.Add(graft::MatMul{}, {x, v});
  x = b.Add(graft::Opaque{.target = "all_reduce", .types = {type}}, {x});
  return b.Finish({{"y", x}}, {{"n", {1, 4096}}});
}

void Lower(const graft::Graph& graph) {
  for (const graft::Node& node : graph.body.nodes) {
    if (const auto* attention = node.As<graft::Attention>()) {
      std::cout << "launch " << attention->kernel << " with scale "
                << attention->scale << "\n";
    } else if (const auto* own = node.As<graft::Opaque>()) {
      std::cout << "call " << own->target << "\n";
    } else {
      std::cout << "emit " << node.ToString() << "\n";
    }
  }
}

absl::Status Compile() {
  const graft::KernelEnvelope kernel{.name = "my_flash",
                                     .sm = {80, 120},
                                     .dtypes = {DType::kF16, DType::kBF16},
                                     .head_dim = {32, 128},
                                     .head_dim_step = 32,
                                     .features = {graft::Feature::kCausal}};
  const graft::DeviceInfo gpu{.backend = graft::Backend::kCuda, .sm = 90};

  absl::StatusOr<graft::Graph> graph = BuildLayer();
  if (!graph.ok()) return graph.status();
  const auto remarks = graft::FuseAttention(
      *graph,
      {.capability = {{kernel}, {gpu}}, .arm = graft::ArmPolicy::kFused});
  if (!remarks.ok()) return remarks.status();
  for (const graft::Remark& site : *remarks)
    std::cout << site.node << ": " << site.description << "\n";

  // Each site is now a Branch that holds both forms. This keeps the chosen one.
  const auto resolved = graft::ResolveBranches(*graph, {}, gpu, {kernel});
  if (resolved.ok()) Lower(resolved->graph);
  return resolved.status();
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): only out of memory.
  const absl::Status status = Compile();
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
