// Decodes from a prompt, on the GPU if there is one, and prints each token as
// it comes.
//
// Usage: decode_loop MODEL TOKEN...
#include <cstdlib>
#include <iostream>

#include "graft/frontends/model_file.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/decoder.h"

namespace {

absl::Status Decode(const char* path, const graft::Tokens& prompt) {
  GRAFT_ASSIGN_OR_RETURN(const graft::Graph model, graft::LoadModel(path));
  GRAFT_ASSIGN_OR_RETURN(const auto device, graft::OpenDevice("auto"));
  // This fuses attention, compiles and allocates; the steps do none of that.
  GRAFT_ASSIGN_OR_RETURN(
      graft::Decoder decoder,
      graft::Decoder::Create(model, device, {.capacity = 256}));
  GRAFT_RETURN_IF_ERROR(decoder.Feed(prompt));

  // Greedy. To sample, set options.sampling; options.stop lists end tokens.
  graft::GenerateOptions options;
  options.on_token = [](int64_t /*sequence*/, int64_t token) {
    std::cout << token << " " << std::flush;
    return true;
  };
  GRAFT_RETURN_IF_ERROR(decoder.Generate(16, options).status());
  std::cout << "\n";
  return absl::OkStatus();
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): only out of memory.
int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: decode_loop MODEL TOKEN...\n";
    return 2;
  }
  graft::Tokens prompt;
  for (int i = 2; i < argc; ++i)
    prompt.push_back(std::strtoll(argv[i], nullptr, 10));
  const absl::Status status = Decode(argv[1], prompt);
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
