#include "graft/runtime/decoder.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "graft/ir/support/status.h"
#include "graft/runtime/decode/shard_model.h"
#include "graft/runtime/engine/paged_batch.h"
#include "graft/runtime/engine/ranked_generation.h"
#include "graft/runtime/ranks/fingerprint.h"
#include "graft/runtime/ranks/ranked.h"

namespace graft {
namespace {

// Far above what fits a device, and low enough to be harmless on the host.
constexpr int64_t kMaxBatch = 65536;

absl::Status CheckOptions(const DecoderOptions& options) {
  if (const Range allowed{1, kMaxSymbolValue};
      !allowed.Contains(options.capacity) ||
      !allowed.Contains(options.prompt_chunk)) {
    return InvalidArgument("capacity {} and prompt chunk {} must be in {}",
                           options.capacity, options.prompt_chunk,
                           allowed.ToString());
  }
  if (const Range allowed{1, kMaxBatch}; !allowed.Contains(options.batch))
    return InvalidArgument("batch {} must be in {}", options.batch,
                           allowed.ToString());
  return absl::OkStatus();
}

// For each row of logits, the first of the greatest among `candidates`.
Tokens Likeliest(const Tensor& logits, const Tokens& candidates) {
  Tokens chosen;
  for (int64_t row = 0; row < logits.shape()[0]; ++row) {
    chosen.push_back(std::ranges::max(candidates, {}, [&](int64_t token) {
      return logits.GetDouble(row * logits.shape()[1] + token);
    }));
  }
  return chosen;
}

// Such a logit is no fault of itself, but is what an overflow leaves.
bool IsOverflow(float logit) {
  return !(logit < std::numeric_limits<float>::infinity());
}

template <class T>
const std::vector<T>& NoneOf() {
  static const std::vector<T> kNone;
  return kNone;
}

}  // namespace

absl::Status Sampling::Check() const {
  if (!std::isfinite(temperature) || temperature < 0)
    return InvalidArgument("temperature {} must be finite and at least 0",
                           temperature);
  if (top_k < 0) return InvalidArgument("top-k {} must be at least 0", top_k);
  if (!(top_p >= 0 && top_p <= 1))
    return InvalidArgument("top-p {} must be from 0 to 1", top_p);
  if (min_p && !(*min_p >= 0 && *min_p <= 1))
    return InvalidArgument("min-p {} must be from 0 to 1", *min_p);
  if (repetition_penalty &&
      !(std::isfinite(*repetition_penalty) && *repetition_penalty > 0)) {
    return InvalidArgument("repetition penalty {} must be finite and above 0",
                           *repetition_penalty);
  }
  return absl::OkStatus();
}

absl::StatusOr<StateTable> DescribeState(const GenerativeModel& model,
                                         const DecoderOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckOptions(options));
  GRAFT_ASSIGN_OR_RETURN(const DecoderModel proved,
                         DecoderModel::From(model, options));
  GRAFT_ASSIGN_OR_RETURN(
      StepGraph step,
      MakeStepGraph(proved.bound, proved.StepFor(options, RowLayout::kEqual)));
  return std::move(step.state);
}

// The history is the truth. The batch holds what has been computed of it.
class Decoder::State {
 public:
  State(DecoderModel model, std::shared_ptr<Device> device,
        DecoderOptions options)
      : model_(std::move(model)),
        device_(std::move(device)),
        options_(std::move(options)),
        history_(options_.batch) {}

  // An encoder's sizes are not known before its first request.
  absl::Status Prepare() {
    return model_.encoder ? absl::OkStatus() : Open(model_);
  }

  absl::Status Encode(const TensorMap& inputs) {
    GRAFT_RETURN_IF_ERROR(CheckIdle());
    GRAFT_RETURN_IF_ERROR(CheckEncoder());
    GRAFT_ASSIGN_OR_RETURN(
        Request request, Request::For(*model_.encoder, inputs, options_.batch));
    if (batch_ == nullptr || !batch_->model().Takes(request.sizes)) {
      // The plans still have to serve the sequences, should this call fail.
      SymbolValues sizes = request.sizes;
      for (auto& [name, size] : sizes) {
        if (history_.request)
          size = std::max(size, history_.request->sizes.at(name));
      }
      GRAFT_RETURN_IF_ERROR(Open(model_.SizedFor(sizes)));
    }
    History next(options_.batch);
    next.request = std::make_shared<Request>(std::move(request));
    GRAFT_RETURN_IF_ERROR(batch_->Encode(next));
    history_ = std::move(next);
    return absl::OkStatus();
  }

  absl::Status EncodeEach(std::span<const Tokens> tokens) {
    GRAFT_RETURN_IF_ERROR(CheckEncoder());
    GRAFT_RETURN_IF_ERROR(CheckBatch(tokens));
    GRAFT_ASSIGN_OR_RETURN(
        const TensorMap inputs,
        PadTokens(*model_.encoder, tokens, model_.config.pad));
    return Encode(inputs);
  }

  absl::Status Feed(std::span<const Tokens> tokens) {
    GRAFT_RETURN_IF_ERROR(CheckBatch(tokens));
    if (std::ranges::all_of(tokens, &Tokens::empty))
      return InvalidArgument("there are no tokens to feed");
    return Extend([&] { return Append(tokens); });
  }

  absl::StatusOr<std::vector<Tokens>> Generate(int64_t count,
                                               const GenerateOptions& options) {
    if (count < 0) return InvalidArgument("cannot generate {} tokens", count);
    GRAFT_RETURN_IF_ERROR(options.sampling.Check());
    std::vector<size_t> lengths;
    absl::Status status;
    GRAFT_RETURN_IF_ERROR(Extend([&]() -> absl::Status {
      GRAFT_RETURN_IF_ERROR(CheckTokens("stop token", options.stop));
      GRAFT_RETURN_IF_ERROR(Start());
      lengths = Lengths();
      if (count == 0) return absl::OkStatus();
      GRAFT_RETURN_IF_ERROR(CheckRoom(Longest(sequences_), count, 1));
      status = Pick(count, options);
      const bool heard = absl::IsCancelled(status) && options.on_token;
      return heard ? absl::OkStatus() : status;
    }));
    GRAFT_RETURN_IF_ERROR(status);
    std::vector<Tokens> added(sequences_.size());
    for (size_t row = 0; row < added.size(); ++row)
      added[row].assign(sequences_[row].begin() + lengths[row],
                        sequences_[row].end());
    return added;
  }

  absl::StatusOr<Tensor> Logits() {
    GRAFT_RETURN_IF_ERROR(Extend([&]() -> absl::Status {
      GRAFT_RETURN_IF_ERROR(Start());
      GRAFT_RETURN_IF_ERROR(CheckRoom(Longest(sequences_) - 1, 1, 0));
      return batch_->CatchUp(history_);
    }));
    return ReadLogits();
  }

  absl::Status RollBack(int64_t row, int64_t length) {
    GRAFT_RETURN_IF_ERROR(CheckIdle());
    if (row < 0 || row >= std::ssize(sequences_))
      return OutOfRange("there is no sequence {} in a batch of {}", row,
                        sequences_.size());
    if (length < 0 || length > std::ssize(sequences_[row])) {
      return OutOfRange("cannot roll back to {} tokens; sequence {} has {}",
                        length, row, sequences_[row].size());
    }
    sequences_[row].resize(length);
    history_.fed[row] = std::min(history_.fed[row], length);
    history_.opened[row] = std::min(history_.opened[row], length);
    if (batch_ != nullptr) batch_->Cut(row, length);
    return absl::OkStatus();
  }

  const std::vector<Tokens>& sequences() const { return sequences_; }
  const DecoderModel& model() const { return model_; }
  // Null before an encoder's first request.
  const BatchState* batch() const { return batch_.get(); }

  DecoderStats stats() const {
    if (batch_ == nullptr) return {};
    DecoderStats stats = batch_->stats();
    const DeviceCounts counts = device_->counts();
    stats.allocations = counts.allocations - counts_at_start_.allocations;
    stats.kernel_loads = counts.kernel_loads - counts_at_start_.kernel_loads;
    return stats;
  }

 private:
  absl::Status Open(const DecoderModel& model) {
    GRAFT_ASSIGN_OR_RETURN(batch_, engine::OpenBatch(model, device_, options_));
    options_.observer = nullptr;
    counts_at_start_ = device_->counts();
    return absl::OkStatus();
  }

  // It fails before any work if no sequence can end within the model's
  // positions.
  absl::Status Pick(int64_t count, const GenerateOptions& given) {
    const GenerationConfig& config = batch_->model().config;
    const GenerateOptions options = given.Under(config);
    if (!options.on_token && options.stop.empty()) {
      GRAFT_RETURN_IF_ERROR(model_.CheckPositions(
          Longest(sequences_) + count - (config.forced_last ? 2 : 1)));
    }
    return batch_->Generate(history_, count, options);
  }

  absl::StatusOr<Tensor> ReadLogits() const {
    GRAFT_ASSIGN_OR_RETURN(Tensor logits, batch_->ReadLogits());
    const std::span all(static_cast<const float*>(logits.data()),
                        logits.size());
    const auto bad =
        model_.may_overflow ? std::ranges::find_if(all, IsOverflow) : all.end();
    if (bad == all.end()) return logits;
    const int64_t row = (bad - all.begin()) / batch_->vocabulary();
    return BadLogits(row, sequences_[row].size(), model_.may_overflow);
  }

  absl::Status Append(std::span<const Tokens> tokens) {
    for (size_t row = 0; row < tokens.size(); ++row) {
      Tokens& sequence = sequences_[row];
      if (tokens[row].empty() && sequence.empty())
        return InvalidArgument("there are no tokens for sequence {}", row);
      GRAFT_RETURN_IF_ERROR(CheckTokens("token", tokens[row]));
      GRAFT_RETURN_IF_ERROR(
          CheckRoom(std::ssize(sequence), std::ssize(tokens[row]), 0));
      if (tokens[row].empty()) continue;
      if (sequence.empty()) history_.opened[row] = std::ssize(tokens[row]);
      sequence.insert(sequence.end(), tokens[row].begin(), tokens[row].end());
      history_.fed[row] = std::ssize(sequence);
    }
    return batch_->CatchUp(history_);
  }

  // Gives empty sequences the prompt of the generation config.
  absl::Status Start() {
    if (!model_.encoder || !std::ranges::all_of(sequences_, &Tokens::empty))
      return CheckFed();
    if (model_.config.start.empty()) {
      return absl::FailedPreconditionError(
          "the decoder needs a prompt: none was given, and no generation "
          "config has a decoder_start_token_id");
    }
    std::vector<Tokens> waiting(sequences_.size());
    for (const Tokens& candidates : model_.config.start) {
      GRAFT_RETURN_IF_ERROR(CheckTokens("start token", candidates));
      Tokens chosen(waiting.size(), candidates.at(0));
      if (candidates.size() > 1) {
        GRAFT_RETURN_IF_ERROR(Append(waiting));
        waiting.assign(waiting.size(), {});
        GRAFT_ASSIGN_OR_RETURN(const Tensor logits, ReadLogits());
        chosen = Likeliest(logits, candidates);
      }
      for (size_t row = 0; row < waiting.size(); ++row)
        waiting[row].push_back(chosen[row]);
    }
    return Append(waiting);
  }

  // Runs `work`, which may add to the sequences, and takes that back if it
  // fails or a callback throws.
  template <class Work>
  absl::Status Extend(Work work) {
    GRAFT_RETURN_IF_ERROR(CheckIdle());
    if (model_.encoder && history_.request == nullptr) {
      return absl::FailedPreconditionError(
          "the model has an encoder; encode its inputs first");
    }
    const std::vector<size_t> lengths = Lengths();
    const std::vector<int64_t> fed = history_.fed;
    bool done = false;
    busy_ = true;
    const absl::Cleanup finish = [&] {
      busy_ = false;
      if (done) return;
      for (size_t row = 0; row < lengths.size(); ++row)
        sequences_[row].resize(lengths[row]);
      history_.fed = fed;
    };
    absl::Status status = work();
    done = status.ok();
    return status;
  }

  std::vector<size_t> Lengths() const {
    std::vector<size_t> lengths(sequences_.size());
    std::ranges::transform(sequences_, lengths.begin(), &Tokens::size);
    return lengths;
  }

  absl::Status CheckIdle() const {
    return busy_ ? absl::FailedPreconditionError(
                       "a callback cannot change the decoder that calls it")
                 : absl::OkStatus();
  }

  absl::Status CheckEncoder() const {
    return model_.encoder
               ? absl::OkStatus()
               : absl::FailedPreconditionError("the model has no encoder");
  }

  absl::Status CheckBatch(std::span<const Tokens> tokens) const {
    if (tokens.size() == sequences_.size()) return absl::OkStatus();
    return InvalidArgument("got tokens for {} sequences; the batch has {}",
                           tokens.size(), sequences_.size());
  }

  absl::Status CheckFed() const {
    const auto empty = std::ranges::find_if(sequences_, &Tokens::empty);
    if (empty == sequences_.end()) return absl::OkStatus();
    return absl::FailedPreconditionError(
        fmt::format("sequence {} is empty; feed a prompt first",
                    empty - sequences_.begin()));
  }

  absl::Status CheckTokens(std::string_view what, const Tokens& tokens) const {
    const int64_t vocabulary = batch_->vocabulary();
    for (const int64_t token : tokens) {
      if (token < 0 || token >= vocabulary)
        return InvalidArgument("{} {} is outside the vocabulary of {} tokens",
                               what, token, vocabulary);
    }
    return absl::OkStatus();
  }

  // The last `uncached` of the added tokens need no room.
  absl::Status CheckRoom(int64_t length, int64_t added, int uncached) const {
    const int64_t capacity = batch_->model().capacity();
    if (added - uncached <= capacity - length) return absl::OkStatus();
    return OutOfRange(
        "{} more tokens after {} exceed the KV capacity of {} tokens", added,
        length, capacity);
  }

  const DecoderModel model_;
  const std::shared_ptr<Device> device_;
  DecoderOptions options_;
  std::unique_ptr<BatchState> batch_;
  DeviceCounts counts_at_start_;
  History history_;
  std::vector<Tokens>& sequences_ = history_.sequences;
  bool busy_ = false;
};

Decoder::Decoder(std::unique_ptr<Ranked<State>> state)
    : state_(std::move(state)) {}
Decoder::Decoder(Decoder&&) noexcept = default;
Decoder& Decoder::operator=(Decoder&&) noexcept = default;
Decoder::~Decoder() = default;

absl::StatusOr<Decoder> Decoder::Create(const Graph& model,
                                        const std::shared_ptr<Device>& device,
                                        const DecoderOptions& options) {
  return Create(GenerativeModel{model}, device, options);
}

absl::StatusOr<Decoder> Decoder::Create(const GenerativeModel& model,
                                        const std::shared_ptr<Device>& device,
                                        const DecoderOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckOptions(options));
  GRAFT_ASSIGN_OR_RETURN(DecoderModel proved,
                         DecoderModel::From(model, options));
  GRAFT_ASSIGN_OR_RETURN(
      std::vector<DecoderModel> models,
      ModelsFor(std::move(proved), model.files.get(), options, *device, false));
  const auto make = [&](size_t local, std::shared_ptr<Device> own)
      -> absl::StatusOr<std::unique_ptr<State>> {
    DecoderOptions wanted = options;
    if (local > 0) wanted.observer = nullptr;
    auto state = std::make_unique<State>(std::move(models[local]),
                                         std::move(own), std::move(wanted));
    GRAFT_RETURN_IF_ERROR(state->Prepare());
    return state;
  };
  GRAFT_ASSIGN_OR_RETURN(
      auto state,
      Ranked<State>::Create(
          device,
          {"making a decoder", ranks::Arguments(options.capacity, options.batch,
                                                options.prompt_chunk)},
          make));
  return Decoder(std::move(state));
}

std::vector<std::string> Decoder::encoder_inputs() const {
  std::vector<std::string> names;
  if (const std::optional<Graph>& encoder = state_->first().model().encoder) {
    for (const Value input : encoder->body.parameters())
      names.push_back(encoder->body.node(input).name);
  }
  return names;
}

absl::Status Decoder::Encode(const TensorMap& inputs) {
  return state_->Each({"encoding", ranks::Arguments(inputs)},
                      [&](State& state) { return state.Encode(inputs); });
}

absl::Status Decoder::EncodeEach(std::span<const Tokens> tokens) {
  return state_->Each({"encoding", ranks::Arguments(tokens)},
                      [&](State& state) { return state.EncodeEach(tokens); });
}

absl::Status Decoder::Feed(std::span<const int64_t> tokens) {
  return FeedEach(
      std::vector(sequences().size(), Tokens(tokens.begin(), tokens.end())));
}

absl::Status Decoder::FeedEach(std::span<const Tokens> tokens) {
  return state_->Each({"feeding", ranks::Arguments(tokens)},
                      [&](State& state) { return state.Feed(tokens); });
}

absl::StatusOr<std::vector<Tokens>> Decoder::Generate(
    int64_t count, const GenerateOptions& options) {
  ranks::Group* group = state_->group();
  if (group == nullptr) return state_->first().Generate(count, options);
  std::vector<engine::TokenVote> votes;
  votes.reserve(state_->size());
  for (size_t local = 0; local < state_->size(); ++local)
    votes.emplace_back(group->rank(local), options, local == 0,
                       InterruptScope::Current());
  const auto sampling = engine::FieldsOf(options.sampling);
  std::vector<Tokens> added;
  const absl::Status status = group->Run(
      {"generating", ranks::Arguments(count, sampling, options.stop)},
      [&](size_t local, std::string&) -> absl::Status {
        GRAFT_ASSIGN_OR_RETURN(
            std::vector<Tokens> own,
            votes[local].Run([&](const GenerateOptions& heard) {
              return state_->at(local).Generate(count, heard);
            }));
        if (local == 0) added = std::move(own);
        return absl::OkStatus();
      });
  if (votes[0].thrown()) std::rethrow_exception(votes[0].thrown());
  GRAFT_RETURN_IF_ERROR(status);
  return added;
}

absl::StatusOr<Tensor> Decoder::Logits() {
  return state_->Each({"reading logits"},
                      [](State& state) { return state.Logits(); });
}

absl::Status Decoder::RollBack(int64_t sequence, int64_t length) {
  return state_->Each(
      {"rolling back", ranks::Arguments(sequence, length)},
      [&](State& state) { return state.RollBack(sequence, length); });
}

absl::Status Decoder::Reset() {
  for (int64_t row = 0; row < std::ssize(sequences()); ++row)
    GRAFT_RETURN_IF_ERROR(RollBack(row, 0));
  return absl::OkStatus();
}

const std::vector<Tokens>& Decoder::sequences() const {
  return state_->first().sequences();
}

DecoderStats Decoder::stats() const { return state_->first().stats(); }

const StateTable& Decoder::state() const {
  const BatchState* batch = state_->first().batch();
  return batch != nullptr ? batch->state() : NoneOf<StateTensor>();
}

const std::vector<Remark>& Decoder::remarks() const {
  const BatchState* batch = state_->first().batch();
  return batch != nullptr ? batch->remarks() : NoneOf<Remark>();
}

const std::vector<Remark>& Decoder::fusions() const {
  const BatchState* batch = state_->first().batch();
  return batch != nullptr ? batch->fusions() : NoneOf<Remark>();
}

const std::vector<Remark>& Decoder::encoder_remarks() const {
  const BatchState* batch = state_->first().batch();
  return batch != nullptr && batch->encoder() != nullptr
             ? batch->encoder()->remarks()
             : NoneOf<Remark>();
}

const std::vector<Precaution>& Decoder::precautions() const {
  const BatchState* batch = state_->first().batch();
  return batch != nullptr && batch->precautions() != nullptr
             ? *batch->precautions()
             : NoneOf<Precaution>();
}

}  // namespace graft
