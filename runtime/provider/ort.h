// ONNX Runtime's API. It throws, and is there once CreateEpFactories has run.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>
