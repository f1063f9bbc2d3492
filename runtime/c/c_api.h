// Graft in plain C. Include it as "graft/c_api.h", and link graft::graft.
//
// A function that can fail returns a graft_status, and sets its output pointers
// to null if it does. No exception leaves it.
//
// Option structs start as zeros, which are the defaults, with `size` set to
// their sizeof. Later releases only append fields, so a program and a library
// of different releases work together as long as the fields that the library
// does not know are zero.
//
// One thread at a time may use a handle, except that a const model may be
// shared. The direct kernels are thread-safe.
#pragma once

#include <stddef.h>
#include <stdint.h>

// If the program has included its own dlpack.h, that one counts.
#include "graft/dlpack.h"

#if !defined(DLPACK_MAJOR_VERSION) || DLPACK_MAJOR_VERSION != 1
#error "graft/c_api.h needs DLPack 1.x, but another version came before it"
#endif

// NOLINTBEGIN(*-identifier-naming, *-use-using): this is C.
#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// Later releases may add codes.
typedef enum {
  GRAFT_OK = 0,
  GRAFT_INVALID_ARGUMENT = 1,
  GRAFT_NOT_FOUND = 2,
  GRAFT_OUT_OF_RANGE = 3,  // As a full cache, or a size above its bound.
  GRAFT_UNSUPPORTED = 4,
  GRAFT_UNAVAILABLE = 5,  // No such device, driver or library.
  GRAFT_OUT_OF_MEMORY = 6,
  GRAFT_FAILED = 7,  // Any other cause.
  GRAFT_INTERRUPTED = 8
} graft_status;

// Why this thread's latest failed call failed. The text holds until the next
// one does, and is empty before the first.
const char* graft_last_error(void);

// As "0.1.0".
const char* graft_version(void);

// Lets this thread's calls end early, as on Ctrl-C; null undoes that. A long
// call runs `handler` on this thread about every 50 ms, and fails with
// GRAFT_INTERRUPTED once that returns other than 0. Handles stay usable. What a
// direct kernel was to write is then unspecified, and the call can be repeated;
// one that updates a linear attention's state always runs to its end. A call
// from within the handler is refused.
void graft_set_interrupt_handler(int (*handler)(void* context), void* context);

// Models

typedef struct graft_model graft_model;

typedef struct {
  const char* symbol;  // A size's name in the model, as "batch".
  int64_t min;
  int64_t max;
} graft_bound;

// Overrides an option at some sites, unless the field is null.
typedef struct {
  // A name from graft_model_explain, in which * stands for any text; or a
  // number, as "3", or a range, as "0-15".
  const char* sites;
  const char* arm;
  const char* kernel;
} graft_pin;

// A null pointer to these stands for the defaults.
typedef struct {
  size_t size;
  // "auto" (the default), "cpu", "cuda" or "cuda:N". To optimise or explain,
  // "cuda:sm_90" assumes such a GPU, and "cuda:N" is not taken.
  const char* device;
  // "auto" (the default), "decomposed" or "fused"; to optimise or explain, also
  // "measured". "auto" keeps the choices of an optimised model.
  const char* arm;
  const char* kernel;  // The only one that arm 1 may use.
  // For a decoder: the most tokens of a sequence (2048), and how many sequences
  // it has (1). To optimise or explain, the capacity has no default limit.
  int64_t capacity;
  int64_t batch;
  // For a session: the sizes to plan for.
  const graft_bound* bounds;
  size_t bound_count;
  const graft_pin* pins;  // A later one wins.
  size_t pin_count;
  // For a decoder: a prompt is fed in parts of this many tokens (512), which
  // bounds its memory.
  int64_t prompt_chunk;
  // For a session that is only launched: it has no memory for inputs and
  // outputs, and plans at its first launch.
  int64_t no_copies;
  // For a session's random ops. With null, each session draws other numbers.
  const uint64_t* seed;
  // In place of `device`: a list such as "0,1,2,3" or "cpu,cpu", among which
  // the model is split. To explain, "8xsm_90" assumes such GPUs.
  const char* devices;
  // Ranks that would hold copies of a decoder's cache divide its keys: above 0
  // always, below 0 never, and with 0 if it does not fit otherwise.
  int64_t split_keys;
} graft_options;

// A .onnx or .gir file, or a checkpoint whose graph is kept: a folder or a
// .gguf file.
graft_status graft_model_load(const char* path, graft_model** model);
// Likewise, with float weights quantised as they are read. `weights` is "int4",
// "int4:N", "int8" or "fp8". `graph` is null, or as for graft_checkpoint_load.
graft_status graft_model_load_quantised(const char* path, const char* graph,
                                        const char* weights,
                                        graft_model** model);
// Likewise, but `weights` may be null too, and the weights stay in their files,
// which must not change until they have been used, or while a session on
// several devices lives. On several devices, a process reads only its shards.
graft_status graft_model_open(const char* path, const char* graph,
                              const char* weights, graft_model** model);
// The bytes of such a file, whose `name` says which. It opens no file. Each
// weight stands in for the initializer of its name, or for a tensor of a .gir's
// weights file. It is used where it lies, on the host or dense on a GPU, so it
// must have been written, and stay as it is while the model or any session or
// decoder of it lives.
graft_status graft_model_load_memory(const char* name, const void* bytes,
                                     size_t size,
                                     const char* const* weight_names,
                                     const DLTensor* weights,
                                     size_t weight_count, graft_model** model);
// Writes a .gir file, with its large constants in a file beside it.
graft_status graft_model_save(const graft_model* model, const char* path);
// Like every graft_*_free, it takes null.
void graft_model_free(graft_model* model);

// Null past the last. A name holds until the model is changed or freed.
const char* graft_model_input_name(const graft_model* model, size_t index);
const char* graft_model_output_name(const graft_model* model, size_t index);

// Puts products, weights and the KV cache in f16 or bf16. It undoes optimising.
graft_status graft_model_convert(graft_model* model, DLDataType dtype);
// Quantises the weights of a loaded model, as graft_model_load_quantised does.
graft_status graft_model_quantise(graft_model* model, const char* weights);
// Adds fused arms and selects among them. Sessions and decoders do this
// themselves; it serves to save the result, or to select by measurement.
graft_status graft_model_optimise(graft_model* model,
                                  const graft_options* options);
// What optimising would decide, as the JSON of `graft explain --json`.
graft_status graft_model_explain(const graft_model* model,
                                 const graft_options* options, char** json);
// Writes the ONNX file at `path` to `output` with standard Attention ops, as
// `graft opt` does, and gives its JSON. Of the options, the arms count.
graft_status graft_onnx_splice(const char* path, const char* output,
                               const graft_options* options, char** json);
// Checks each site's arms against fp64, and gives the JSON of `graft verify
// --json`. A site that fails is no error. Inputs are as for graft_session_run;
// without any, they are made up.
graft_status graft_model_verify(const graft_model* model,
                                const graft_options* options,
                                const char* const* input_names,
                                const DLTensor* inputs, size_t input_count,
                                char** json);
void graft_string_free(char* text);

// Checkpoints

// A Hugging Face checkpoint's folder or a GGUF file, with the .gir file
// `graph`, or with null the graph that is kept for it. GRAFT_NOT_FOUND if there
// is none. A decoder follows its generation config.
graft_status graft_checkpoint_load(const char* folder, const char* graph,
                                   graft_model** model);
// Its settings and its tensors, as JSON for graft_string_free. Quantised
// weights are listed as the float ones that they stand for, which is how a
// graph takes them.
graft_status graft_checkpoint_describe(const char* folder, char** json);
// The path at which the checkpoint's graph of this `name` is kept, for
// graft_string_free, and whether an undamaged one is there.
graft_status graft_checkpoint_find(const char* folder, const char* name,
                                   int* is_kept, char** path);
// Writes a graph to such a path.
graft_status graft_checkpoint_keep(const graft_model* graph, const char* path);
// Where graphs and kernels are kept, for graft_string_free. It is empty if the
// environment names no place.
graft_status graft_cache_folder(char** path);

// Running a model

// It does not need the model to stay alive.
typedef struct graft_session graft_session;

// If the options bound every size of the inputs, this compiles and allocates,
// and no run does. Otherwise a run does, whenever an unbounded size is not what
// it was in the run before.
graft_status graft_session_create(const graft_model* model,
                                  const graft_options* options,
                                  graft_session** session);
void graft_session_free(graft_session* session);

// Inputs are in host memory, with any strides. Each of `outputs` gets a dense
// host tensor, which the caller releases by calling its deleter.
graft_status graft_session_run(graft_session* session,
                               const char* const* input_names,
                               const DLTensor* inputs, size_t input_count,
                               const char* const* output_names,
                               DLManagedTensorVersioned** outputs,
                               size_t output_count);

// Where the session's work runs.
DLDevice graft_session_device(const graft_session* session);

typedef struct {
  size_t size;
  // Those on the session's device are read where they lie, with any strides.
  // The others must be in host memory, and are copied.
  const char* const* input_names;
  const DLTensor* inputs;
  size_t input_count;
  // Gives dense memory on that device for each output of the model, at a
  // multiple of 16 and apart from the inputs. Null fails the launch, unless the
  // output is empty.
  void* (*allocate)(void* context, size_t output, DLDataType dtype,
                    const int64_t* shape, int32_t rank);
  void* context;
  void* stream;  // A cudaStream_t.
  // A launch waits for the stream only if the model has an index that could be
  // bad, and not even then with this or in a capture.
  int64_t asynchronous;
} graft_session_launch_args;

// As graft_session_run, without copies. On a GPU, a launch whose sizes and
// addresses have come before is one replay of a CUDA graph. It can be captured
// once the same shapes and strides have been launched outside a capture; the
// session must then live as long as the capture is replayed.
graft_status graft_session_launch(graft_session* session,
                                  const graft_session_launch_args* args);
// Waits for the launches, and reports a bad index that one of them, or a replay
// that has ended, has met.
graft_status graft_session_wait(graft_session* session);

// Generating

// A model with the Hugging Face names, its KV cache, and its sequences. It does
// not need the model to stay alive. A call that fails leaves the sequences as
// they were, except that an interrupted one keeps the tokens that on_token got.
typedef struct graft_decoder graft_decoder;

// A null pointer to these stands for the defaults.
typedef struct {
  size_t size;
  double temperature;  // 0 takes the likeliest token.
  int64_t top_k;       // 0 keeps all.
  double top_p;        // 0 keeps all.
  uint64_t seed;
  const int64_t* stop;  // Each ends a sequence, as its last token.
  size_t stop_count;
  // Gets each new token, on the caller's thread, and must not use the decoder.
  // Returning other than 0 ends that sequence.
  int (*on_token)(void* context, size_t sequence, int64_t token);
  void* context;
  // For these two, 0 takes the generation config's.
  // Drops the tokens that are less likely than this times the likeliest. Below
  // 0, it keeps all.
  double min_p;
  // Makes the tokens that a sequence has less likely. 1 changes nothing.
  double repetition_penalty;
} graft_generate_options;

// A tensor that a decoder keeps between calls of its model.
typedef struct {
  const char* name;
  const char* kind;  // "growing", "windowed", "fixed" or "recurrent".
  const char* type;  // As it is held, such as "bf16[1,8,2048,64]".
  int64_t bytes;
  int64_t window;  // If it is windowed, the rows that a token reads.
} graft_state_tensor;

graft_status graft_decoder_create(const graft_model* model,
                                  const graft_options* options,
                                  graft_decoder** decoder);
// Likewise from a file, or from a folder as Optimum writes it, whose generation
// config it follows. `dtype` may be null, or as for graft_model_convert.
graft_status graft_decoder_open(const char* path, const DLDataType* dtype,
                                const graft_options* options,
                                graft_decoder** decoder);
void graft_decoder_free(graft_decoder* decoder);

// Of the model's encoder. Null past the last, so at 0 for a model without one.
const char* graft_decoder_encoder_input(const graft_decoder* decoder,
                                        size_t index);
// Null past the last. It holds until the decoder is freed.
const graft_state_tensor* graft_decoder_state(const graft_decoder* decoder,
                                              size_t index);
// The tokens that it holds of each sequence: those of its options, unless the
// model has a limit or a size of its own.
int64_t graft_decoder_capacity(const graft_decoder* decoder);
// Runs the encoder on a row for each sequence, and empties the sequences.
// Unless they are then fed, they get the prompt of the generation config.
// Inputs are as for graft_session_run; an attention_mask may be left out.
graft_status graft_decoder_encode(graft_decoder* decoder,
                                  const char* const* input_names,
                                  const DLTensor* inputs, size_t input_count);
// Likewise for input_ids, given as to graft_decoder_feed.
graft_status graft_decoder_encode_tokens(graft_decoder* decoder,
                                         const int64_t* tokens,
                                         const size_t* counts);

// Adds counts[i] tokens to sequence i. `tokens` has them all, in that order.
graft_status graft_decoder_feed(graft_decoder* decoder, const int64_t* tokens,
                                const size_t* counts);
// Adds up to `max_new` tokens to each sequence. Those of sequence i go to
// tokens + i * max_new, and their number to counts[i]; either may be null.
graft_status graft_decoder_generate(graft_decoder* decoder, size_t max_new,
                                    const graft_generate_options* options,
                                    int64_t* tokens, size_t* counts);
// A host tensor, f32 [batch, vocabulary], for the tokens to come. The caller
// releases it by calling its deleter.
graft_status graft_decoder_logits(graft_decoder* decoder,
                                  DLManagedTensorVersioned** logits);
// All that was fed to a sequence and generated. The tokens hold until the
// decoder is changed or freed.
graft_status graft_decoder_sequence(const graft_decoder* decoder,
                                    int64_t sequence, const int64_t** tokens,
                                    size_t* count);
// Keeps the first `length` tokens of a sequence.
graft_status graft_decoder_roll_back(graft_decoder* decoder, int64_t sequence,
                                     int64_t length);
// Empties every sequence.
graft_status graft_decoder_reset(graft_decoder* decoder);

// Serving

// Continuous batching: requests join and leave between the steps of one model.
// It takes the models that a decoder does, but for those with an encoder, and
// does not need them to stay alive.
typedef struct graft_engine graft_engine;

// A null pointer to these stands for the defaults.
typedef struct {
  size_t size;
  int64_t max_requests;  // That run at a time (256). The others wait.
  int64_t step_tokens;   // A step's budget: 8192 on a GPU, 512 on the CPU.
  int64_t page_tokens;   // 64 on a GPU, 16 on the CPU.
  int64_t cache_tokens;  // In all. 0 is as many as can be used, and fit.
  int64_t fp8_cache;
  int64_t no_prefix_cache;
  // A request's logits have the same bits whatever runs beside it.
  int64_t batch_invariant;
  // The tokens to guess ahead of each request, at most 15. Without a draft
  // model they are those that followed its last tokens before.
  int64_t draft_tokens;
  // At most one of these: a model with the same tokens, or its path, which is
  // read as graft_engine_open reads the model's.
  const graft_model* draft;
  const char* draft_path;
} graft_engine_options;

// A null pointer to these stands for the defaults.
typedef struct {
  size_t size;
  int64_t max_new;  // With 0, only a stop token or the capacity ends it.
  // These eight are as in graft_generate_options.
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
  double repetition_penalty;
  uint64_t seed;
  const int64_t* stop;
  size_t stop_count;
  int64_t ignore_eos;  // The generation config's stop tokens end nothing.
  int64_t min_new;     // No stop token is picked before it has so many.
  // Taken from a token's logit for each time that it has been generated, and
  // once if it has been at all.
  double frequency_penalty;
  double presence_penalty;
  // biases[i] is added to the logit of bias_tokens[i].
  const int64_t* bias_tokens;
  const double* biases;
  size_t bias_count;
  // If either is set, each token comes with its log-probability, and with that
  // many of the likeliest tokens, at most 20.
  int64_t logprobs;
  int64_t top_count;
  // As for graft_engine_allow.
  const uint32_t* allowed;
  size_t allowed_words;
} graft_request_options;

// Later releases may add causes.
typedef enum {
  GRAFT_FINISH_NONE = 0,
  GRAFT_FINISH_STOP = 1,
  GRAFT_FINISH_LENGTH = 2,
  GRAFT_FINISH_ERROR = 3
} graft_finish;

typedef struct {
  int64_t token;
  double logprob;
} graft_scored_token;

// A request's next token, or the error that ends it.
typedef struct {
  int64_t request;
  int64_t token;
  graft_finish finish;
  graft_status error;
  const char* message;  // Of the error, or else empty.
  // They are the model's, before penalties and masks.
  double logprob;
  const graft_scored_token* top;  // From the likeliest on.
  size_t top_count;
  int64_t cached_tokens;  // Of its prompt, from the prefix cache.
} graft_event;

typedef struct {
  int64_t running;
  int64_t waiting;
  int64_t cache_tokens;  // That the pages hold.
  int64_t cache_bytes;
  int64_t pages;
  int64_t used_pages;  // By requests. The others may hold prefixes.
  // The rest count up.
  int64_t steps;
  int64_t computed_tokens;  // That the model has run on.
  int64_t cached_tokens;
  int64_t generated_tokens;
  int64_t drafted_tokens;
  int64_t accepted_tokens;
  int64_t preemptions;
  int64_t recordings;  // Of CUDA graphs.
  double step_seconds;
  double wait_seconds;  // Of those, for the device.
} graft_stats;

// Of `options`, the device, the arms and the capacity count. That is the most
// tokens of one request, with its prompt (4096).
graft_status graft_engine_create(const graft_model* model,
                                 const graft_options* options,
                                 const graft_engine_options* engine_options,
                                 graft_engine** engine);
// Likewise from a file or a folder, as for graft_decoder_open.
graft_status graft_engine_open(const char* path, const DLDataType* dtype,
                               const graft_options* options,
                               const graft_engine_options* engine_options,
                               graft_engine** engine);
void graft_engine_free(graft_engine* engine);

// That of its options, unless the model or the memory allows fewer tokens.
int64_t graft_engine_capacity(const graft_engine* engine);
int64_t graft_engine_vocabulary(const graft_engine* engine);
// Why the model's requests run one at a time. Empty if their tokens are packed
// into one step. The text holds as long as the engine.
const char* graft_engine_why_unpacked(const graft_engine* engine);

// Queues a request, or refuses it, changes nothing and sets `request` to -1.
graft_status graft_engine_add(graft_engine* engine, const int64_t* prompt,
                              size_t count,
                              const graft_request_options* options,
                              int64_t* request);
// The only tokens that may be picked for the request from now on. Token t is
// bit t % 32 of word t / 32, and those past the last word are not allowed. With
// no words, all are. GRAFT_NOT_FOUND if the request has ended.
graft_status graft_engine_allow(graft_engine* engine, int64_t request,
                                const uint32_t* allowed, size_t words);
// The request gets no more events. GRAFT_NOT_FOUND if it had ended.
graft_status graft_engine_cancel(graft_engine* engine, int64_t request);

// Runs a step. A failure, such as an interrupt, is the step's alone: it has no
// events, and its requests go on at the next call.
graft_status graft_engine_step(graft_engine* engine);
// Of the latest step, with each request's in their order. Null past the last,
// so at 0 if the step only read prompts. It holds until the next step.
const graft_event* graft_engine_event(const graft_engine* engine, size_t index);
// Other than 0 if all requests have ended.
int graft_engine_idle(const graft_engine* engine);
// They hold until this is called again, or the engine is freed.
const graft_stats* graft_engine_stats(graft_engine* engine);

// Several devices
//
// Under torchrun or mpirun, each process is one rank of options.devices, and
// all make the same calls. Once a rank has died or stalled, every call fails
// with GRAFT_UNAVAILABLE and a message that names it.

// It holds as long as its session, decoder or engine.
typedef struct graft_ranks graft_ranks;

const graft_ranks* graft_session_ranks(const graft_session* session);
const graft_ranks* graft_decoder_ranks(const graft_decoder* decoder);
const graft_ranks* graft_engine_ranks(const graft_engine* engine);

// The first rank of this process, and how many ranks and processes there are.
int64_t graft_ranks_first(const graft_ranks* ranks);
int64_t graft_ranks_count(const graft_ranks* ranks);
int64_t graft_ranks_processes(const graft_ranks* ranks);
// Gives each process the text of rank 0's, for graft_string_free. The others
// wait for it as long as it lives.
graft_status graft_ranks_share(const graft_ranks* ranks, const char* text,
                               char** shared);

// Direct kernels
//
// They run where the tensors are, all on the CPU or all on one GPU. Tensors may
// have any strides; an absent one is null. On a GPU a call only queues work on
// `stream`, a cudaStream_t, takes its workspace in that order, and can be
// captured. What a call writes must not overlap its other tensors.

// softmax(scale * q k^T) v. Query i of n is at position keys - n + i, and a row
// that sees no key gives zeros.
typedef struct {
  size_t size;
  const DLTensor* query;        // [batch, heads, queries, d]
  const DLTensor* key;          // [batch, kv_heads, keys, d]
  const DLTensor* value;        // [batch, kv_heads, keys, dv]
  const DLTensor* output;       // [batch, heads, queries, dv]
  const DLTensor* log_sum_exp;  // Optional output: f32 [batch, heads, queries].
  // Optional. The first two broadcast to [batch, heads, queries, keys].
  const DLTensor* bias;
  const DLTensor* mask;   // Bool; true keeps a score.
  const DLTensor* sinks;  // f32 [heads]
  const DLTensor* alibi;  // f32 [heads]
  double scale;           // 0 means 1 / sqrt(d).
  double softcap;
  int64_t causal;
  int64_t window;      // If positive, hides keys up to position - window.
  const char* kernel;  // By default, the cheapest that admits the call.
  // Optional, i32 or i64 [batch, 1 or kv_heads, queries, n]: the keys that each
  // query sees. An entry that names no key, such as -1, is skipped.
  const DLTensor* key_list;
  // A key is its value followed by its row of `key`, which has d - dv channels.
  int64_t latent;
} graft_attention_args;

graft_status graft_attention(const graft_attention_args* args, void* stream);

typedef struct {
  size_t size;
  // Each has the type of its tensor. The first is read; the others are
  // overwritten.
  const DLTensor* output_gradient;
  const DLTensor* query_gradient;
  const DLTensor* key_gradient;
  const DLTensor* value_gradient;
  // Admits kernels whose bits may differ from run to run.
  int64_t nondeterministic;
  const char* kernel;
} graft_backward_args;

// `forward` is as graft_attention left it, and has no sinks or alibi. Its
// bias gets no gradient, and its kernel is not read.
graft_status graft_attention_backward(const graft_attention_args* forward,
                                      const graft_backward_args* args,
                                      void* stream);

// Linear attention: with the feature map elu + 1, or under a recurrent rule.
typedef struct {
  size_t size;
  const DLTensor* query;  // These four are as for graft_attention.
  const DLTensor* key;
  const DLTensor* value;
  const DLTensor* output;
  // Optional, f32 and updated in place. The normalised rule takes both or
  // neither, and the others no normaliser.
  const DLTensor* state;       // [batch, heads of the values, d, dv]
  const DLTensor* normaliser;  // [batch, kv_heads, d]
  int64_t causal;
  const char* kernel;
  // Null for "normalised", or "linear", "gated", "delta" or "gated_delta".
  const char* update_rule;
  // Those that the rule has, as f32 or of the query's type.
  const DLTensor* decay;  // [batch, heads, tokens], or with an axis of d.
  const DLTensor* beta;   // [batch, heads, tokens]
  double scale;           // Of a recurrent rule; 0 means 1 / sqrt(d).
} graft_linear_args;

graft_status graft_linear_attention(const graft_linear_args* args,
                                    void* stream);

// B requests bring T new tokens in all, and append them to a continuous or
// paged cache. docs/varlen-attention.md defines each argument. Queries, keys
// and values have rank 3.
typedef struct {
  size_t size;
  const DLTensor* query;
  const DLTensor* key;
  const DLTensor* value;
  const DLTensor* output;
  const DLTensor* log_sum_exp;
  const DLTensor* cu_seqlens_q;
  const DLTensor* cu_seqlens_k;
  const DLTensor* past_key;  // New keys and values are appended in place.
  const DLTensor* past_value;
  const DLTensor* kvcache_start;
  const DLTensor* slot_ids;
  const DLTensor* rope_cos;
  const DLTensor* rope_sin;
  const DLTensor* position_ids;
  const DLTensor* q_norm_gain;
  const DLTensor* k_norm_gain;
  const DLTensor* attn_mask;
  const DLTensor* head_sink;
  const DLTensor* kept_prefix;
  const DLTensor* k_scale;
  const DLTensor* v_scale;
  const DLTensor* kv_position_offset;
  double scale;  // 0 means 1 / sqrt(d).
  double softcap;
  double qk_norm_eps;  // Read only with the gains.
  int64_t causal;      // Unlike is_causal there, it is off by default.
  int64_t window;
  int64_t rotary_interleaved;
  int64_t max_seqlen_q;  // 0 means no bound.
  int64_t max_seqlen_k;
  int64_t batch_invariant;
  // A call with a bad index changes nothing. To report one, the call waits for
  // the stream, unless that is being captured or this is set.
  int64_t asynchronous;
  const char* kernel;
} graft_varlen_args;

graft_status graft_varlen_attention(const graft_varlen_args* args,
                                    void* stream);

// Plans
//
// A plan checks a direct call and chooses its kernel once, for all the layers
// of a model. It reads no tensor, and needs none to stay alive. Threads may
// share it if each has its own stream and workspace.
typedef struct graft_plan graft_plan;

graft_status graft_attention_plan(const graft_attention_args* args,
                                  graft_plan** plan);
graft_status graft_attention_backward_plan(const graft_attention_args* forward,
                                           const graft_backward_args* args,
                                           graft_plan** plan);
graft_status graft_linear_attention_plan(const graft_linear_args* args,
                                         graft_plan** plan);
graft_status graft_varlen_attention_plan(const graft_varlen_args* args,
                                         graft_plan** plan);
void graft_plan_free(graft_plan* plan);

// The kernel that runs. The text holds as long as the plan.
const char* graft_plan_kernel(const graft_plan* plan);
size_t graft_plan_workspace_bytes(const graft_plan* plan);

typedef struct {
  size_t size;
  void* stream;
  // Where the tensors are, and aligned to 256 bytes. It may hold anything, and
  // serves one launch at a time.
  void* workspace;
  size_t workspace_bytes;
} graft_launch;

// Each makes the call without compiling anything or taking device memory. The
// arguments must be those of the plan but for the tensors' addresses, each of
// which must be aligned as well as it was then, up to 16 bytes.
graft_status graft_attention_launch(const graft_plan* plan,
                                    const graft_attention_args* args,
                                    const graft_launch* launch);
graft_status graft_attention_backward_launch(
    const graft_plan* plan, const graft_attention_args* forward,
    const graft_backward_args* args, const graft_launch* launch);
graft_status graft_linear_attention_launch(const graft_plan* plan,
                                           const graft_linear_args* args,
                                           const graft_launch* launch);
graft_status graft_varlen_attention_launch(const graft_plan* plan,
                                           const graft_varlen_args* args,
                                           const graft_launch* launch);
// Waits for the stream, and reports a bad index of the last packed launch or
// replay that used the workspace.
graft_status graft_varlen_attention_status(const graft_plan* plan,
                                           const graft_launch* launch);

#pragma GCC visibility pop
#ifdef __cplusplus
}  // extern "C"
#endif
// NOLINTEND(*-identifier-naming, *-use-using)
