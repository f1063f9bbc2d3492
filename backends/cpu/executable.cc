#include "graft/backends/cpu/executable.h"

#include <absl/container/flat_hash_map.h>

#include <list>

#include "graft/backends/calls/index_error.h"
#include "graft/backends/communicator.h"
#include "graft/backends/cpu/chain/chain.h"
#include "graft/backends/cpu/flash/attention.h"
#include "graft/backends/cpu/linear/linear_attention.h"
#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/product/matmul.h"
#include "graft/backends/cpu/product/weight_product.h"
#include "graft/backends/cpu/relayout.h"
#include "graft/backends/cpu/sample/sample.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/lowering.h"

namespace graft::cpu {
namespace {

class InstructionRunner {
 public:
  InstructionRunner(const Instruction& instruction, const Chain* chain,
                    Inputs in, const TensorRef& out, const SymbolValues& sizes,
                    const RunTraits& traits, Communicator* peers)
      : instruction_(instruction),
        chain_(chain),
        in_(in),
        out_(out),
        sizes_(sizes),
        traits_(traits),
        peers_(peers) {}

  void operator()(const Reshape&) const { Copy(in_[0], out_); }
  void operator()(const Size& op) const {
    Count(op.value.Evaluate(sizes_).value_or(0), out_);
  }
  void operator()(const Iota&) const { Count(0, out_); }
  void operator()(const Cast&) const { CastElements(in_[0], out_); }
  void operator()(const Elementwise& op) const { Apply(op.fn, in_, out_); }
  void operator()(const Gather& op) { Note(Pick(op, in_, out_)); }
  void operator()(const Scatter& op) { Note(Put(op, in_[0], in_[1], out_)); }
  void operator()(const TopK&) const { RankRows(in_[0], out_); }
  void operator()(const Reduce& op) const { ReduceRows(op.kind, in_[0], out_); }
  void operator()(const CumSum&) const { SumUpRows(in_[0], out_); }
  void operator()(const Softmax&) const { SoftmaxRows(in_[0], out_); }
  void operator()(const MatMul&) const {
    (traits_.batch_invariant ? MultiplyInvariantly : Multiply)(in_[0], in_[1],
                                                               out_);
  }
  void operator()(const Attention& op) {
    Note(Attend(attention::MakeCall(op, in_, out_, sizes_)));
  }

  void operator()(const VarlenAttention& op) {
    const absl::StatusOr<attention::VarlenCall> packed =
        attention::MakeInstructionCall(op, in_, out_);
    status_ = In(instruction_.label, packed.status());
    if (packed.ok()) Note(AttendPacked(*packed));
  }

  void operator()(const LinearAttention& op) const {
    if (op.is_recurrence())
      return AttendLinearly(attention::MakeRecurrentCall(op, in_, out_));
    AttendLinearly(attention::MakeLinearCall(op, in_, out_));
  }
  void operator()(const Recurrence&) const { Scan(in_, out_); }

  void operator()(const Sample& op) const {
    SampleRows(op, in_, op.offset.Evaluate(sizes_).value_or(0), out_);
  }

  void operator()(const AllReduce&) {
    status_ = peers_->collectives().AllReduce(out_, nullptr);
  }
  void operator()(const AllGather&) {
    status_ = peers_->collectives().AllGather(in_[0], out_.data, nullptr);
  }

  void operator()(const FusedRegion& fused) {
    if (fused.product) return Note(MultiplyWeights(fused, in_, out_, traits_));
    if (chain_ != nullptr) return chain_->Run(in_, out_);
    status_ = Internal("{}: the CPU runs such a fused op through ExpandRegions",
                       instruction_.label);
  }

  const absl::Status& status() const { return status_; }

 private:
  void Note(const attention::Fault& fault) {
    if (fault.instruction != 0) status_ = IndexError(instruction_, fault);
  }

  const Instruction& instruction_;
  const Chain* chain_;
  Inputs in_;
  const TensorRef& out_;
  const SymbolValues& sizes_;
  const RunTraits& traits_;
  Communicator* peers_;
  absl::Status status_;
};

// Where a view's first element is.
struct Start {
  TensorRef* tensor;
  void* buffer = nullptr;
  int64_t offset = 0;

  void Move(void* to, int64_t by) {
    buffer = to;
    offset = by;
    tensor->data = to == nullptr ? to : TensorRef{to, tensor->dtype}.At(by);
  }
};

// A size that depends on symbols, and everywhere that it is used.
struct Variable {
  Dim dim;
  std::optional<int64_t> value;
  std::vector<int64_t*> entries;  // Of shapes and strides.
  std::vector<Start*> starts;

  void Update(const SymbolValues& sizes) {
    const int64_t now = dim.Evaluate(sizes).value_or(0);
    if (std::exchange(value, now) == now) return;
    for (int64_t* entry : entries) *entry = now;
    for (Start* start : starts) start->Move(start->buffer, now);
  }
};

// Views are resolved once. A launch evaluates each distinct size, and rewrites
// only what has changed since the launch before.
class CpuExecutable : public Executable {
 public:
  CpuExecutable(const Program& program, const std::vector<void*>& buffers,
                Communicator* peers)
      : instructions_(Relayout(program)),
        traits_(program.traits),
        peers_(peers),
        starts_(buffers.size()) {
    size_t views = 0;
    for (Instruction& instruction : instructions_) {
      views += instruction.inputs.size() + 1;
      chains_.push_back(HasRowChain(instruction)
                            ? std::make_unique<Chain>(instruction)
                            : nullptr);
    }
    tensors_.reserve(views);  // Variables point into it.
    Index index;
    for (const Instruction& instruction : instructions_) {
      Add(instruction.output, buffers, index);
      for (const View& input : instruction.inputs) Add(input, buffers, index);
    }
  }

  absl::Status Launch(const SymbolValues& sizes) override {
    for (Variable& variable : variables_) variable.Update(sizes);
    const TensorRef* next = tensors_.data();
    for (size_t i = 0; i < instructions_.size() && fault_.ok(); ++i) {
      const Instruction& instruction = instructions_[i];
      const TensorRef& output = *next;
      const Inputs inputs(next + 1, instruction.inputs.size());
      next += inputs.size() + 1;
      Prefetch(i + 1, next);
      if (output.size() == 0) continue;
      InstructionRunner runner(instruction, chains_[i].get(), inputs, output,
                               sizes, traits_, peers_);
      std::visit(runner, instruction.op);
      fault_ = runner.status();
    }
    return absl::OkStatus();
  }

  void Rebind(int buffer, void* address) override {
    for (Start& start : starts_[buffer]) start.Move(address, start.offset);
  }

  absl::Status Wait() override {
    return std::exchange(fault_, absl::OkStatus());
  }

 private:
  using Index = absl::flat_hash_map<std::string, size_t>;

  Variable& VariableFor(const Dim& dim, Index& index) {
    const auto [entry, added] =
        index.try_emplace(dim.ToString(), variables_.size());
    if (added) variables_.push_back({dim});
    return variables_[entry->second];
  }

  void Add(const View& view, const std::vector<void*>& buffers, Index& index) {
    TensorRef& tensor = tensors_.emplace_back(TensorRef{
        nullptr, view.dtype, Extents(view.rank()), Extents(view.rank())});
    const auto set = [&](const Dim& dim, int64_t& entry) {
      entry = dim.offset();
      if (!dim.is_constant()) VariableFor(dim, index).entries.push_back(&entry);
    };
    for (int axis = 0; axis < view.rank(); ++axis) {
      set(view.shape[axis], tensor.shape[axis]);
      set(view.strides[axis], tensor.strides[axis]);
    }
    Start& start = starts_[view.buffer].emplace_back(Start{&tensor});
    start.Move(buffers[view.buffer],
               view.offset.is_constant() ? view.offset.offset() : 0);
    if (!view.offset.is_constant())
      VariableFor(view.offset, index).starts.push_back(&start);
  }

  // Weights push all of this out of the caches between one launch and the next.
  void Prefetch(size_t index, const TensorRef* tensors) const {
    constexpr int64_t kUsualViews = 3;
    if (index + 1 >= instructions_.size() ||
        tensors_.data() + tensors_.size() - tensors < 2 * kUsualViews)
      return;
    __builtin_prefetch(&instructions_[index + 1].op);
    __builtin_prefetch(&instructions_[index + 1].inputs);
    for (int64_t i = 0; i < kUsualViews; ++i) {
      __builtin_prefetch(tensors[i].shape.data());
      __builtin_prefetch(tensors[i].strides.data());
      __builtin_prefetch(tensors + kUsualViews + i);
    }
  }

  std::vector<Instruction> instructions_;
  RunTraits traits_;
  Communicator* peers_;
  std::vector<std::unique_ptr<Chain>> chains_;  // Null for other instructions.
  std::vector<TensorRef>
      tensors_;  // Of each instruction: its output, then its inputs.
  std::vector<Variable> variables_;
  std::vector<std::list<Start>> starts_;  // By buffer.
  absl::Status fault_;
};

}  // namespace

std::unique_ptr<Executable> MakeExecutable(const Program& program,
                                           const std::vector<void*>& buffers,
                                           Communicator* peers) {
  return std::make_unique<CpuExecutable>(program, buffers, peers);
}

}  // namespace graft::cpu
