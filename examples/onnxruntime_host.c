// Opens a model in ONNX Runtime with Graft as a provider, and logs the sites
// that it claims. It links only ONNX Runtime:
//   cc onnxruntime_host.c -I ORT/include -L ORT/lib -lonnxruntime
//
// Usage: onnxruntime_host LIBGRAFT MODEL
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void Check(const OrtApi* ort, OrtStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "onnxruntime_host: %s\n", ort->GetErrorMessage(status));
  exit(1);
}

static void AddGraft(const OrtApi* ort, OrtEnv* env, const char* libgraft,
                     OrtSessionOptions* options) {
  const char* name = "GraftExecutionProvider";
  Check(ort, ort->RegisterExecutionProviderLibrary(env, name, libgraft));
  const OrtEpDevice* const* devices;
  size_t count;
  Check(ort, ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; ++i) {
    if (strcmp(ort->EpDevice_EpName(devices[i]), name) != 0) continue;
    Check(ort, ort->SessionOptionsAppendExecutionProvider_V2(
                   options, env, &devices[i], 1, NULL, NULL, 0));
  }
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: onnxruntime_host LIBGRAFT MODEL\n");
    return 2;
  }
  const OrtApi* ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv* env;
  Check(ort, ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "host", &env));
  OrtSessionOptions* options;
  Check(ort, ort->CreateSessionOptions(&options));
  Check(ort, ort->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_INFO));
  AddGraft(ort, env, argv[1], options);
  OrtSession* session;
  Check(ort, ort->CreateSession(env, argv[2], options, &session));
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
