# Writes OUTPUT, a C++ file that holds the FILES under ROOT as KernelHeaders().
# Run with cmake -P.

set(entries "")
foreach(name IN LISTS FILES)
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "{\"graft/${name}\", R\"graft(${text})graft\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"graft/backends/cuda/jit/compiler.h\"
namespace graft::cuda {
std::span<const EmbeddedFile> KernelHeaders() {
static constexpr EmbeddedFile kFiles[] = {
${entries}};
return kFiles;
}
}
")
