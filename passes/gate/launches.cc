#include "graft/passes/gate/launches.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "graft/ir/view.h"
#include "graft/passes/grouping/groups.h"

namespace graft {
namespace {

class LaunchCounter {
 public:
  LaunchCounter(const Region& region, const SymbolValues& sizes)
      : region_(region), sizes_(sizes) {}

  std::vector<LaunchWork> Run(const std::vector<Group>& groups) {
    std::vector<bool> grouped(region_.nodes.size());
    for (const Group& group : groups) {
      for (const int id : group.site.interior) grouped[id] = true;
      AddFused(group.site.original, group.site.operands);
    }
    for (int id = 0; id < std::ssize(region_.nodes); ++id) {
      const Node& node = region_.nodes[id];
      if (grouped[id] || node.IsLayout() || node.operands.empty()) continue;
      if (node.Is<Fused>()) {
        AddFused(node.regions[0], node.operands);
      } else if (node.Is<Concat>()) {
        for (size_t i = GrowsInPlace(region_, id) ? 1 : 0;
             i < node.operands.size(); ++i) {
          const double read = Read(node.operands[i]);
          launches_.push_back({read + Bytes(region_.type(node.operands[i]))});
        }
      } else {
        AddPrimitive(node);
      }
    }
    for (const Value result : region_.results) ViewOf(result);
    return std::move(launches_);
  }

 private:
  double Extent(const Dim& dim) const {
    const std::optional<int64_t> value = dim.Evaluate(sizes_);
    return value ? static_cast<double>(*value) : std::nan("");
  }

  double Bytes(const Type& type) const {
    auto bytes = static_cast<double>(SizeOf(type.dtype));
    for (const Dim& extent : type.shape) bytes *= Extent(extent);
    return bytes;
  }

  // A cache that comes in and goes out again is appended to where it lies.
  static bool GrowsInPlace(const Region& region, int id) {
    const Node& node = region.nodes[id];
    return node.Is<Concat>() && region.node(node.operands[0]).Is<Parameter>() &&
           !ConstantExtents(node.types[0].shape) &&
           std::ranges::count(region.results, Value{id}) > 0;
  }

  static View Dense(const Type& type) {
    return {0, type.dtype, 0, type.shape, DenseStrides(type.shape)};
  }

  View Laid(const Node& node, const View& operand) {
    if (std::optional<View> view = operand.After(node)) return *view;
    const Type& type = node.types[0];
    launches_.push_back({Stored(operand) + Bytes(type)});
    return Dense(type);
  }

  // Views, sizes and iotas are made when a launch first reads them.
  const View& ViewOf(Value value) {
    std::vector<Value> chain = {value};
    while (!views_.contains(chain.back()) &&
           region_.node(chain.back()).IsLayout())
      chain.push_back(region_.node(chain.back()).operands[0]);
    for (auto next = chain.rbegin(); next != chain.rend(); ++next) {
      if (views_.contains(*next)) continue;
      const Node& node = region_.node(*next);
      if (node.Is<Size>() || node.Is<Iota>())
        launches_.push_back({Bytes(node.types[0])});
      views_[*next] = node.IsLayout() ? Laid(node, views_.at(node.operands[0]))
                                      : Dense(region_.type(*next));
    }
    return views_.at(value);
  }

  double Stored(const View& view) const {
    Type stored{view.dtype, view.shape};
    for (int axis = 0; axis < view.rank(); ++axis) {
      if (view.strides[axis] == 0) stored.shape[axis] = 1;
    }
    return Bytes(stored);
  }

  double Read(Value value) { return Stored(ViewOf(value)); }

  void CountFlops(const Region& region, const Node& node,
                  LaunchWork& work) const {
    if (!node.Is<MatMul>()) return;
    const Type& result = node.types[0];
    work.flops += 2 * Bytes({DType::kI8, result.shape}) *
                  Extent(region.type(node.operands[0]).shape.back());
    work.tensor_cores = IsHalf(result.dtype);
  }

  void AddPrimitive(const Node& node) {
    LaunchWork work;
    for (const Type& type : node.types) work.bytes += Bytes(type);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const double read = Read(node.operands[i]);
      // A gather reads only what it picks.
      work.bytes += node.Is<Gather>() && i == 0 ? Bytes(node.types[0]) : read;
    }
    CountFlops(region_, node, work);
    // A scatter copies its data first.
    if (node.Is<Scatter>()) launches_.push_back({2 * Bytes(node.types[0])});
    launches_.push_back(work);
  }

  void AddFused(const Region& inner, const std::vector<Value>& operands) {
    const std::vector<Value> parameters = inner.parameters();
    std::map<Value, double> moved;
    for (size_t i = 0; i < parameters.size(); ++i)
      moved[parameters[i]] = Read(operands[i]);
    LaunchWork& work = launches_.emplace_back();
    for (const Node& node : inner.nodes) {
      if (node.Is<Gather>()) moved[node.operands[0]] = Bytes(node.types[0]);
      CountFlops(inner, node, work);
    }
    for (const auto& [value, bytes] : moved) work.bytes += bytes;
    for (const Value result : inner.results) {
      work.bytes += Bytes(inner.type(GrowsInPlace(inner, result.node)
                                         ? inner.node(result).operands.back()
                                         : result));
    }
  }

  const Region& region_;
  const SymbolValues& sizes_;
  std::map<Value, View> views_;
  std::vector<LaunchWork> launches_;
};

}  // namespace

std::vector<LaunchWork> LaunchesOf(const Region& region,
                                   const SymbolValues& sizes,
                                   const Fusions& fusions) {
  return LaunchCounter(region, sizes).Run(FindGroups(region, {fusions}));
}

std::optional<double> CostOf(const std::vector<LaunchWork>& launches,
                             const DeviceInfo& device, double share) {
  if (!device.speed) return std::nullopt;
  const DeviceSpeed& speed = *device.speed;
  double time = 0;
  for (const LaunchWork& work : launches) {
    const double rate =
        work.tensor_cores ? speed.tensor_flops_per_us : speed.core_flops_per_us;
    time +=
        speed.launch_us +
        std::max(work.bytes / speed.bytes_per_us, work.flops / rate) / share;
  }
  return std::isnan(time) ? std::nullopt : std::optional(time);
}

}  // namespace graft
