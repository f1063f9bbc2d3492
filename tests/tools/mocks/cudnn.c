// A libcudnn.so.9 that starts, but can make no plan. MOCK_CUDNN_CUDA is the
// version of CUDA that it is built for.
#include <stdio.h>
#include <stdlib.h>

size_t cudnnGetVersion(void) { return 91900; }
size_t cudnnGetCudartVersion(void) { return atoi(getenv("MOCK_CUDNN_CUDA")); }
const char* cudnnGetErrorString(void) { return "this is a mock"; }
void cudnnGetLastErrorString(char* text) { *text = 0; }
int cudnnDestroy(void) { return 0; }
int cudnnBackendDestroyDescriptor(void) { return 0; }

int cudnnCreate(size_t* handle) {
  *handle = 1;
  return 0;
}

// The front end gets here once it has accepted a graph for the device.
int cudnnBackendCreateDescriptor(int type) {
  FILE* log = fopen(getenv("MOCK_LOG"), "a");
  fprintf(log, "cudnn %d\n", type);
  fclose(log);
  return 3000;  // CUDNN_STATUS_NOT_SUPPORTED
}
