// A libnccl.so.2 that moves nothing. It logs each collective to MOCK_LOG, with
// whether the driver's mock is capturing, and reports the version MOCK_NCCL.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int cuMemFree_v2(void* memory);
int cuStreamIsCapturing(void* stream, int* status);
void QueueCollective(int rank);

static int Log(const char* event, void* comm) {
  int capturing = 0;
  cuStreamIsCapturing(NULL, &capturing);
  FILE* log = getenv("MOCK_LOG") ? fopen(getenv("MOCK_LOG"), "a") : NULL;
  if (log == NULL) return 0;
  fprintf(log, "%s %d%s\n", event, *(int*)comm, capturing ? " captured" : "");
  return fclose(log);
}

int ncclGetVersion(int* version) {
  *version = getenv("MOCK_NCCL") ? atoi(getenv("MOCK_NCCL")) : 23000;
  return 0;
}

struct Id {
  char bytes[128];
};

int ncclGetUniqueId(struct Id* id) {
  id->bytes[127] = 42;
  return 0;
}

int ncclCommInitRank(int** comm, int ranks, struct Id id, int rank) {
  *comm = malloc(sizeof(int));
  **comm = rank;
  // The later ranks are slow to free what they needed to start.
  usleep(rank * 100000);
  cuMemFree_v2(NULL);
  return id.bytes[127] == 42 && rank < ranks ? 0 : 4;
}

int ncclAllReduce(void* from, void* to, size_t count, int type, int op,
                  void* comm) {
  QueueCollective(*(int*)comm);
  return Log("all-reduce", comm);
}

int ncclAllGather(void* from, void* to, size_t count, int type, void* comm) {
  QueueCollective(*(int*)comm);
  return Log("all-gather", comm);
}

int ncclCommAbort(void* comm) {
  Log("abort", comm);
  free(comm);
  return 0;
}

const char* ncclGetErrorString(void) { return "invalid argument"; }
