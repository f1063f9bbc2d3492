// The graft_decoder functions.
#include "graft/runtime/decoder.h"

#include <algorithm>
#include <deque>

#include "graft/ir/builder.h"
#include "graft/runtime/c/errors.h"
#include "graft/runtime/c/generation.h"
#include "graft/runtime/c/tensors.h"

struct graft_decoder {  // NOLINT(readability-identifier-naming)
  graft::Decoder decoder;
  graft_ranks ranks;
  std::vector<std::string> encoder_inputs = decoder.encoder_inputs();
  // Filled once the decoder has its state, which an encoder's sizes leave as it
  // is. The entries point into `state_texts`.
  std::vector<graft_state_tensor> state;
  std::deque<std::string> state_texts;
};

namespace graft::c {
namespace {

void ListState(graft_decoder& handle) {
  if (!handle.state.empty()) return;
  const auto keep = [&](std::string_view text) {
    return handle.state_texts.emplace_back(text).c_str();
  };
  std::vector<graft_state_tensor> all;
  for (const StateTensor& tensor : handle.decoder.state()) {
    all.push_back({keep(tensor.name), keep(Name(tensor.kind)),
                   keep(tensor.type.ToString()), tensor.bytes, tensor.window});
  }
  handle.state = std::move(all);
}

absl::Status NewDecoder(const GenerativeModel& model,
                        const graft_options* given, graft_decoder** result) {
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadRunOptions(given));
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device, options.Open());
  DecoderOptions wanted{.arm = options.arm, .batch = options.batch};
  if (options.capacity) wanted.capacity = *options.capacity;
  if (options.prompt_chunk) wanted.prompt_chunk = *options.prompt_chunk;
  GRAFT_ASSIGN_OR_RETURN(Decoder decoder,
                         Decoder::Create(model, device, wanted));
  std::unique_ptr<graft_decoder> handle(
      new graft_decoder{std::move(decoder), {device}});
  ListState(*handle);
  *result = handle.release();
  return absl::OkStatus();
}

absl::Status CreateDecoder(const graft_model* model, const graft_options* given,
                           graft_decoder** result) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("decoder", result));
  GRAFT_ASSIGN_OR_RETURN(const GenerativeModel read,
                         ReadGenerativeModel(model));
  return NewDecoder(read, given, result);
}

absl::Status OpenDecoder(const char* path, const DLDataType* dtype,
                         const graft_options* given, graft_decoder** result) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("decoder", result));
  GRAFT_ASSIGN_OR_RETURN(const GenerativeModel model,
                         OpenGenerativeModel(path, dtype));
  return NewDecoder(model, given, result);
}

// `take` is given a list for each sequence.
absl::Status GiveEach(graft_decoder* handle, const int64_t* tokens,
                      const size_t* counts,
                      absl::Status (Decoder::*take)(std::span<const Tokens>)) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"decoder", handle}, {"counts", counts}}));
  std::vector<Tokens> each(handle->decoder.sequences().size());
  for (Tokens& part : each) {
    GRAFT_ASSIGN_OR_RETURN(part, ReadList("tokens", tokens, *counts++));
    tokens += part.size();
  }
  GRAFT_RETURN_IF_ERROR((handle->decoder.*take)(each));
  ListState(*handle);
  return absl::OkStatus();
}

absl::Status Encode(graft_decoder* handle, const char* const* names,
                    const DLTensor* tensors, size_t count) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"decoder", handle}}));
  // ReadInputs asks a graph only for the names that it takes.
  Builder takes;
  for (const std::string& name : handle->encoder_inputs) takes.Input(name, {});
  GRAFT_ASSIGN_OR_RETURN(const TensorMap inputs,
                         ReadInputs({takes.region()}, names, tensors, count));
  GRAFT_RETURN_IF_ERROR(handle->decoder.Encode(inputs));
  ListState(*handle);
  return absl::OkStatus();
}

absl::StatusOr<GenerateOptions> ReadGenerateOptions(
    const graft_generate_options* given) {
  GRAFT_ASSIGN_OR_RETURN(const graft_generate_options o,
                         ReadSized("options", given));
  GenerateOptions options{.sampling = SamplingOf(o)};
  GRAFT_ASSIGN_OR_RETURN(options.stop,
                         ReadList("options.stop", o.stop, o.stop_count));
  if (o.on_token != nullptr) {
    options.on_token = [o](int64_t sequence, int64_t token) {
      return o.on_token(o.context, sequence, token) == 0;
    };
  }
  return options;
}

absl::Status Generate(graft_decoder* handle, size_t max_new,
                      const graft_generate_options* given, int64_t* tokens,
                      size_t* counts) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"decoder", handle}}));
  Decoder& decoder = handle->decoder;
  if (counts != nullptr) std::fill_n(counts, decoder.sequences().size(), 0);
  if (max_new > kMaxSymbolValue)
    return OutOfRange("max_new {} is above the limit of {}", max_new,
                      kMaxSymbolValue);
  GRAFT_ASSIGN_OR_RETURN(const GenerateOptions options,
                         ReadGenerateOptions(given));
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<Tokens> made,
      decoder.Generate(static_cast<int64_t>(max_new), options));
  for (size_t i = 0; i < made.size(); ++i) {
    if (tokens != nullptr) std::ranges::copy(made[i], tokens + i * max_new);
    if (counts != nullptr) counts[i] = made[i].size();
  }
  return absl::OkStatus();
}

absl::Status Logits(graft_decoder* handle, DLManagedTensorVersioned** logits) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("logits", logits));
  GRAFT_RETURN_IF_ERROR(NotNull({{"decoder", handle}}));
  GRAFT_ASSIGN_OR_RETURN(Tensor tensor, handle->decoder.Logits());
  *logits = Export(std::move(tensor)).release();
  return absl::OkStatus();
}

absl::Status Sequence(const graft_decoder* handle, int64_t sequence,
                      const int64_t** tokens, size_t* count) {
  if (count != nullptr) *count = 0;
  GRAFT_RETURN_IF_ERROR(ClearOutput("tokens", tokens));
  GRAFT_RETURN_IF_ERROR(NotNull({{"decoder", handle}, {"count", count}}));
  const std::vector<Tokens>& sequences = handle->decoder.sequences();
  if (sequence < 0 || sequence >= std::ssize(sequences))
    return OutOfRange("there is no sequence {} in a batch of {}", sequence,
                      sequences.size());
  *tokens = sequences[sequence].data();
  *count = sequences[sequence].size();
  return absl::OkStatus();
}

}  // namespace
}  // namespace graft::c

using graft::c::Guard;

graft_status graft_decoder_create(const graft_model* model,
                                  const graft_options* options,
                                  graft_decoder** decoder) {
  return Guard(
      [&] { return graft::c::CreateDecoder(model, options, decoder); });
}

graft_status graft_decoder_open(const char* path, const DLDataType* dtype,
                                const graft_options* options,
                                graft_decoder** decoder) {
  return Guard(
      [&] { return graft::c::OpenDecoder(path, dtype, options, decoder); });
}

void graft_decoder_free(graft_decoder* decoder) { delete decoder; }

const char* graft_decoder_encoder_input(const graft_decoder* decoder,
                                        size_t index) {
  return decoder != nullptr && index < decoder->encoder_inputs.size()
             ? decoder->encoder_inputs[index].c_str()
             : nullptr;
}

const graft_state_tensor* graft_decoder_state(const graft_decoder* decoder,
                                              size_t index) {
  return decoder != nullptr && index < decoder->state.size()
             ? &decoder->state[index]
             : nullptr;
}

int64_t graft_decoder_capacity(const graft_decoder* decoder) {
  return decoder != nullptr ? decoder->decoder.stats().capacity : 0;
}

graft_status graft_decoder_encode(graft_decoder* decoder,
                                  const char* const* input_names,
                                  const DLTensor* inputs, size_t input_count) {
  return Guard([&] {
    return graft::c::Encode(decoder, input_names, inputs, input_count);
  });
}

graft_status graft_decoder_encode_tokens(graft_decoder* decoder,
                                         const int64_t* tokens,
                                         const size_t* counts) {
  return Guard([&] {
    return graft::c::GiveEach(decoder, tokens, counts,
                              &graft::Decoder::EncodeEach);
  });
}

graft_status graft_decoder_feed(graft_decoder* decoder, const int64_t* tokens,
                                const size_t* counts) {
  return Guard([&] {
    return graft::c::GiveEach(decoder, tokens, counts,
                              &graft::Decoder::FeedEach);
  });
}

graft_status graft_decoder_generate(graft_decoder* decoder, size_t max_new,
                                    const graft_generate_options* options,
                                    int64_t* tokens, size_t* counts) {
  return Guard([&] {
    return graft::c::Generate(decoder, max_new, options, tokens, counts);
  });
}

graft_status graft_decoder_logits(graft_decoder* decoder,
                                  DLManagedTensorVersioned** logits) {
  return Guard([&] { return graft::c::Logits(decoder, logits); });
}

graft_status graft_decoder_sequence(const graft_decoder* decoder,
                                    int64_t sequence, const int64_t** tokens,
                                    size_t* count) {
  return Guard(
      [&] { return graft::c::Sequence(decoder, sequence, tokens, count); });
}

graft_status graft_decoder_roll_back(graft_decoder* decoder, int64_t sequence,
                                     int64_t length) {
  return Guard([&] {
    GRAFT_RETURN_IF_ERROR(graft::c::NotNull({{"decoder", decoder}}));
    return decoder->decoder.RollBack(sequence, length);
  });
}

graft_status graft_decoder_reset(graft_decoder* decoder) {
  return Guard([&] {
    GRAFT_RETURN_IF_ERROR(graft::c::NotNull({{"decoder", decoder}}));
    return decoder->decoder.Reset();
  });
}

const graft_ranks* graft_decoder_ranks(const graft_decoder* decoder) {
  return decoder != nullptr ? &decoder->ranks : nullptr;
}
