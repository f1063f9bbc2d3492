// The work of a request that runs once, before a decoder's first token.
#pragma once

#include "graft/runtime/decode/placed_plan.h"
#include "graft/runtime/decoder.h"

namespace graft {

// Checked inputs of an encoder, in its types and in memory of their own.
struct Request {
  TensorMap inputs;
  SymbolValues sizes;
  int64_t rows = 0;

  // An attention_mask that is not given hides nothing.
  static absl::StatusOr<Request> For(const Graph& encoder, TensorMap given,
                                     int64_t rows);
  // `count` copies of one row.
  Request Row(const Graph& encoder, int64_t row, int64_t count) const;
};

// Token lists as an encoder's input_ids, padded on the right, and their mask.
absl::StatusOr<TensorMap> PadTokens(const Graph& encoder,
                                    std::span<const Tokens> tokens,
                                    int64_t pad);

class Encoder {
 public:
  // It writes each output of `model` to the buffer of that name. The device
  // must outlive it.
  static absl::StatusOr<std::unique_ptr<Encoder>> Create(
      const Graph& model, const std::map<std::string, Buffer>& outputs,
      const DecoderOptions& options, Device& device);

  // It waits for the device.
  absl::Status Run(const Request& request);

  const std::vector<Remark>& remarks() const { return remarks_; }
  int fused_sites() const { return plan_->fused_sites(); }

 private:
  explicit Encoder(Device& device) : device_(device) {}

  Device& device_;
  std::map<std::string, Buffer> inputs_;
  std::unique_ptr<PlacedPlan> plan_;
  std::vector<Remark> remarks_;
};

}  // namespace graft
