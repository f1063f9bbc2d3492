// Builds a graph in plain C, and runs it on one row of zeros.
#include <stdio.h>
#include <stdlib.h>

#include "graft/c_builder.h"

static void Check(graft_status status) {
  if (status == GRAFT_OK) return;
  fprintf(stderr, "build_graph: %s\n", graft_last_error());
  exit(1);
}

int main(void) {
  graft_builder* builder;
  graft_model* model;
  Check(graft_builder_create(NULL, 0, &builder));
  graft_value x, y;
  Check(graft_builder_input(builder, "x", "f32[n,64]", &x));
  Check(graft_builder_node(builder, NULL, "softmax", "{axis=1}", &x, 1, &y));
  Check(graft_builder_output(builder, "y", y));
  Check(graft_builder_model(builder, &model));
  graft_builder_free(builder);

  graft_session* session;
  Check(graft_session_create(model, NULL, &session));
  graft_model_free(model);

  float row[64] = {0};
  int64_t shape[] = {1, 64};
  const DLTensor input = {row,   {kDLCPU, 0}, 2, {kDLFloat, 32, 1},
                          shape, NULL,        0};
  const char* names[] = {"x", "y"};
  DLManagedTensorVersioned* output;
  Check(
      graft_session_run(session, &names[0], &input, 1, &names[1], &output, 1));
  printf("%g\n", *(const float*)output->dl_tensor.data);
  output->deleter(output);
  graft_session_free(session);
  return 0;
}
