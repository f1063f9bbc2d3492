// Lays a match's tensors out as an attention op takes them.
#pragma once

#include <map>

#include "graft/passes/recognition/probe.h"
#include "graft/passes/recognition/visibility.h"

namespace graft::recognition {

// The variables of each axis of the op.
struct Roles {
  Vars batch;
  Vars kv_heads;
  Vars heads;
  HeadOrder head_order = HeadOrder::kGrouped;
  Vars queries;
  Vars keys;
  Vars features;
  Vars channels;

  Axes scores() const { return {batch, heads, queries, keys}; }
  Positions positions() const { return {queries, keys}; }
};

// What the rest of a match asks of the roles.
struct RoleHints {
  Expr scores = 0;       // What is computed from the positions.
  VarSet per_head = 0;   // Must be heads.
  VarSet with_keys = 0;  // The keys or values will depend on these too.
};

// A variable that keys or values depend on tells attention problems apart. The
// others share a KV head: as queries, or as the heads of a group.
Roles AssignRoles(const Probe& probe, const Operands& operands,
                  const RoleHints& hints);

// Computes terms as tensors of arm 1.
class FormulaWriter {
 public:
  explicit FormulaWriter(Probe& probe) : p_(probe), b_(probe.arm) {}

  // Whether `x` is a tensor of the graph, but for its layout.
  bool IsStored(Expr x) const;

  // `x` for every value of the variables in `axes`.
  Value Fill(Expr x, const Axes& axes);
  // The same, with extent 1 for the axes that `x` does not vary along.
  Value Thin(Expr x, Axes axes);
  // Likewise, whether a condition holds for any of the keys.
  Value Any(Expr condition, const Vars& keys, const Axes& axes);

 protected:
  Value Capture(const Source& source);

  Probe& p_;
  ArmBuilder& b_;

 private:
  std::optional<Source> Storage(const Element& home) const;
  Value FromHome(Expr x, const Axes& axes);
  Value Compute(Expr x, const Vars& order, std::map<Expr, Value>& done);
  Value ComputeIndex(const Affine& index, const Vars& order);
};

class ArmWriter : public FormulaWriter {
 public:
  ArmWriter(Probe& probe, const Operands& operands, Roles roles);

  const Roles& roles() const { return roles_; }
  DType dtype() const { return dtype_; }
  // Whether `x` varies with both query and key.
  bool IsWide(Expr x) const;

  Value Query();
  Value Key();
  Value Values();
  Value Side(Expr x) { return Thin(x, roles_.scores()); }

  // The op's output on the root's axes.
  Value Result(Value output);

 private:
  Value Input(const Source& source, const Axes& axes);

  const Operands& operands_;
  Roles roles_;
  DType dtype_;
};

}  // namespace graft::recognition
