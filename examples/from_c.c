// Explains a model for an H100, then decodes from a prompt, in plain C.
//
// Usage: from_c MODEL TOKEN...
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "graft/c_api.h"

enum { kMostTokens = 64, kNewTokens = 16 };

static void Check(graft_status status) {
  if (status == GRAFT_OK) return;
  fprintf(stderr, "from_c: %s\n", graft_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc < 3 || argc > 2 + kMostTokens) {
    fprintf(stderr, "usage: from_c MODEL TOKEN... (at most %d)\n", kMostTokens);
    return 2;
  }
  graft_model* model;
  Check(graft_model_load(argv[1], &model));

  const graft_options on_hopper = {.size = sizeof on_hopper,
                                   .device = "cuda:sm_90"};
  char* json;
  Check(graft_model_explain(model, &on_hopper, &json));
  puts(json);
  graft_string_free(json);

  const graft_options options = {.size = sizeof options, .capacity = 256};
  graft_decoder* decoder;
  Check(graft_decoder_create(model, &options, &decoder));
  graft_model_free(model);

  int64_t tokens[kMostTokens];
  size_t count = argc - 2;
  for (size_t i = 0; i < count; ++i) tokens[i] = strtoll(argv[2 + i], NULL, 10);
  Check(graft_decoder_feed(decoder, tokens, &count));
  Check(graft_decoder_generate(decoder, kNewTokens, NULL, tokens, &count));
  for (size_t i = 0; i < count; ++i) printf("%" PRId64 " ", tokens[i]);
  puts("");
  graft_decoder_free(decoder);
  return 0;
}
