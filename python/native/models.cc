// Models, sessions and decoders. Python keeps two threads off one handle.
#include <span>

#include "native.h"
#include "options.h"
#include "ranks.h"

namespace graft::python {
namespace {

template <class NameAt, class T>
std::vector<std::string> ListNames(NameAt name_at, const T* owner) {
  std::vector<std::string> names;
  while (const char* name = name_at(owner, names.size()))
    names.emplace_back(name);
  return names;
}

struct Model {
  explicit Model(Handle<graft_model> made) : handle(std::move(made)) {}
  Model(const nb::bytes& name, const nb::bytes& bytes, const Operands& operands)
      : handle(FromMemory(name, bytes, Tensors(operands))) {}

  static Handle<graft_model> FromMemory(const nb::bytes& name,
                                        const nb::bytes& bytes,
                                        const Tensors& weights) {
    return Make(graft_model_load_memory, graft_model_free, name.c_str(),
                bytes.data(), bytes.size(), weights.names(), weights.data(),
                weights.size());
  }

  template <auto NameAt>
  std::vector<std::string> Names() const {
    return ListNames(NameAt, handle.get());
  }

  void Save(const nb::bytes& path) const {
    Call(graft_model_save, handle.get(), path.c_str());
  }

  void Keep(const nb::bytes& path) const {
    Call(graft_checkpoint_keep, handle.get(), path.c_str());
  }

  void Convert(uint8_t code, uint8_t bits) const {
    Call(graft_model_convert, handle.get(), DLDataType{code, bits, 1});
  }

  void Quantise(const std::string& weights) const {
    Call(graft_model_quantise, handle.get(), weights.c_str());
  }

  void Optimise(const Request& request) const {
    Call(graft_model_optimise, handle.get(), Options(request).get());
  }

  std::string Explain(const Request& request) const {
    return Make(graft_model_explain, graft_string_free, handle.get(),
                Options(request).get())
        .get();
  }

  std::string Verify(const Request& request, const Operands& operands) const {
    const Tensors inputs(operands);
    return Make(graft_model_verify, graft_string_free, handle.get(),
                Options(request).get(), inputs.names(), inputs.data(),
                inputs.size())
        .get();
  }

  Handle<graft_model> handle;
};

Model Load(const nb::bytes& path, const std::optional<nb::bytes>& graph,
           const std::optional<std::string>& weights, bool lazy) {
  return Model(Make(lazy ? graft_model_open : graft_model_load_quantised,
                    graft_model_free, path.c_str(),
                    graph ? graph->c_str() : nullptr,
                    weights ? weights->c_str() : nullptr));
}

std::string DescribeCheckpoint(const nb::bytes& folder) {
  return Make(graft_checkpoint_describe, graft_string_free, folder.c_str())
      .get();
}

// The path, and whether the graph is there.
std::tuple<nb::bytes, bool> FindGraph(const nb::bytes& folder,
                                      const std::string& name) {
  int is_kept = 0;
  const Handle<char> path = Make(graft_checkpoint_find, graft_string_free,
                                 folder.c_str(), name.c_str(), &is_kept);
  return {nb::bytes(path.get()), is_kept != 0};
}

nb::bytes CacheFolder() {
  return nb::bytes(Make(graft_cache_folder, graft_string_free).get());
}

struct Session {
  Session(const Model& model, const Request& request, bool no_copies,
          const std::optional<uint64_t>& seed)
      : handle(Make(graft_session_create, graft_session_free,
                    model.handle.get(),
                    Options(request).ForSession(no_copies, seed))) {}

  const graft_ranks* Ranks() const { return graft_session_ranks(handle.get()); }

  // -1 for the CPU.
  int Gpu() const {
    const DLDevice device = graft_session_device(handle.get());
    return device.device_type == kDLCPU ? -1 : device.device_id;
  }

  // `allocate` takes an output's number, type code, bits and shape, and gives
  // an address.
  void Launch(const Operands& operands, uintptr_t stream, bool asynchronous,
              nb::handle allocate) const {
    const Tensors inputs(operands);
    const graft_session_launch_args args = {
        .size = sizeof(args),
        .input_names = inputs.names(),
        .inputs = inputs.data(),
        .input_count = inputs.size(),
        .allocate = Allocate,
        .context = allocate.ptr(),
        .stream = reinterpret_cast<void*>(stream),
        .asynchronous = asynchronous ? 1 : 0};
    Call(graft_session_launch, handle.get(), &args);
  }

  static void* Allocate(void* function, size_t output, DLDataType dtype,
                        const int64_t* shape, int32_t rank) {
    return Detached::Attached([&]() -> void* {
      if (PyErr_Occurred() != nullptr) return nullptr;
      const nb::object address =
          CallPython(static_cast<PyObject*>(function),
                     nb::make_tuple(output, dtype.code, dtype.bits,
                                    std::vector(shape, shape + rank)));
      return address.is_valid() ? PyLong_AsVoidPtr(address.ptr()) : nullptr;
    });
  }

  void Wait() const { Call(graft_session_wait, handle.get()); }

  nb::list Run(const Operands& operands,
               const std::vector<std::string>& wanted) const {
    const Tensors inputs(operands);
    std::vector<const char*> names;
    names.reserve(wanted.size());
    for (const std::string& name : wanted) names.push_back(name.c_str());
    std::vector<DLManagedTensorVersioned*> outputs(names.size());
    const graft_status status =
        TryCall(graft_session_run, handle.get(), inputs.names(), inputs.data(),
                inputs.size(), names.data(), outputs.data(), outputs.size());
    std::vector<Result> owned(outputs.begin(), outputs.end());
    Check(status);
    nb::list results;
    for (Result& result : owned) results.append(ToPython(std::move(result)));
    return results;
  }

  Handle<graft_session> handle;
};

// Hands tokens to Python. An exception ends every sequence, and is raised once
// the library has returned.
struct Listener {
  nb::handle callback;
  // For each sequence, the tokens that the callback has got.
  std::vector<size_t> heard;

  static int OnToken(void* context, size_t sequence, int64_t token) {
    auto& self = *static_cast<Listener*>(context);
    return Detached::Attached([&] {
      if (PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0) return 1;
      ++self.heard[sequence];
      const nb::object ends =
          CallPython(self.callback, nb::make_tuple(sequence, token));
      return ends.ptr() == Py_False ? 0 : 1;
    });
  }
};

struct Decoder {
  Decoder(const Model& model, const Request& request, int64_t prompt_chunk)
      : batch(std::get<4>(request)),
        handle(Make(graft_decoder_create, graft_decoder_free,
                    model.handle.get(), Options(request, prompt_chunk).get())) {
  }

  Decoder(const nb::bytes& path, const Half& dtype, const Request& request,
          int64_t prompt_chunk)
      : batch(std::get<4>(request)),
        handle(Make(graft_decoder_open, graft_decoder_free, path.c_str(),
                    Conversion(dtype).get(),
                    Options(request, prompt_chunk).get())) {}

  const graft_ranks* Ranks() const { return graft_decoder_ranks(handle.get()); }

  std::vector<std::string> EncoderInputs() const {
    return ListNames(graft_decoder_encoder_input, handle.get());
  }

  nb::list State() const {
    nb::list table;
    while (const graft_state_tensor* tensor =
               graft_decoder_state(handle.get(), table.size())) {
      table.append(nb::make_tuple(tensor->name, tensor->kind, tensor->type,
                                  tensor->bytes, tensor->window));
    }
    return table;
  }

  void Encode(const Operands& operands) const {
    const Tensors inputs(operands);
    Call(graft_decoder_encode, handle.get(), inputs.names(), inputs.data(),
         inputs.size());
  }

  template <auto Take>
  void GiveEach(const std::vector<Tokens>& each) const {
    if (each.size() != batch)
      throw nb::value_error("there must be a list for each sequence");
    Tokens tokens;
    std::vector<size_t> counts;
    for (const Tokens& part : each) {
      tokens.insert(tokens.end(), part.begin(), part.end());
      counts.push_back(part.size());
    }
    Call(Take, handle.get(), tokens.data(), counts.data());
  }

  // `on_token` gets every token, and returns whether to end its sequence.
  void Generate(size_t max_new, double temperature, int64_t top_k, double top_p,
                double min_p, double repetition_penalty, uint64_t seed,
                const Tokens& stop, nb::handle on_token) const {
    std::vector<size_t> before(batch);
    for (size_t i = 0; i < batch; ++i) before[i] = Sequence(i).size();
    Listener listener{on_token, std::vector<size_t>(batch)};
    const graft_generate_options options = {sizeof(options),
                                            temperature,
                                            top_k,
                                            top_p,
                                            seed,
                                            stop.data(),
                                            stop.size(),
                                            Listener::OnToken,
                                            &listener,
                                            min_p,
                                            repetition_penalty};
    const graft_status status = TryCall(graft_decoder_generate, handle.get(),
                                        max_new, &options, nullptr, nullptr);
    // Other processes would not roll back with this one.
    if (PyErr_Occurred() == nullptr || graft_ranks_processes(Ranks()) > 1)
      return Check(status);
    // The last step may have made tokens that the callback did not get.
    nb::python_error raised;
    for (size_t i = 0; i < batch; ++i) {
      if (const size_t seen = before[i] + listener.heard[i];
          Sequence(i).size() > seen)
        RollBack(static_cast<int64_t>(i), static_cast<int64_t>(seen));
    }
    throw std::move(raised);
  }

  std::span<const int64_t> Sequence(size_t index) const {
    const int64_t* tokens = nullptr;
    size_t count = 0;
    Check(graft_decoder_sequence(handle.get(), static_cast<int64_t>(index),
                                 &tokens, &count));
    return {tokens, count};
  }

  std::vector<Tokens> Sequences() const {
    std::vector<Tokens> sequences;
    sequences.reserve(batch);
    for (size_t i = 0; i < batch; ++i) {
      const std::span<const int64_t> tokens = Sequence(i);
      sequences.emplace_back(tokens.begin(), tokens.end());
    }
    return sequences;
  }

  nb::tuple Logits() const {
    DLManagedTensorVersioned* logits = nullptr;
    Call(graft_decoder_logits, handle.get(), &logits);
    return ToPython(Result(logits));
  }

  void RollBack(int64_t sequence, int64_t length) const {
    Call(graft_decoder_roll_back, handle.get(), sequence, length);
  }

  int64_t Capacity() const { return graft_decoder_capacity(handle.get()); }

  void Reset() const { Call(graft_decoder_reset, handle.get()); }

  size_t batch;
  Handle<graft_decoder> handle;
};

std::string Splice(const nb::bytes& path, const nb::bytes& output,
                   const Request& request) {
  return Make(graft_onnx_splice, graft_string_free, path.c_str(),
              output.c_str(), Options(request).get())
      .get();
}

}  // namespace

nb::object ToPython(Handle<graft_model> model) {
  return nb::cast(Model(std::move(model)));
}

const graft_model* ModelOf(nb::handle model) {
  return nb::cast<const Model&>(model).handle.get();
}

void BindModels(nb::module_& module) {
  module.def("load", Load, nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg());
  module.def("describe_checkpoint", DescribeCheckpoint);
  module.def("find_graph", FindGraph);
  module.def("cache_folder", CacheFolder);
  module.def("splice", Splice);
  nb::class_<Model>(module, "Model")
      .def(nb::init<const nb::bytes&, const nb::bytes&, const Operands&>())
      .def("input_names", &Model::Names<graft_model_input_name>)
      .def("output_names", &Model::Names<graft_model_output_name>)
      .def("save", &Model::Save)
      .def("keep", &Model::Keep)
      .def("convert", &Model::Convert)
      .def("quantise", &Model::Quantise)
      .def("optimise", &Model::Optimise)
      .def("explain", &Model::Explain)
      .def("verify", &Model::Verify);
  ClassWithRanks<Session>(module, "Session")
      .def(nb::init<const Model&, const Request&, bool,
                    const std::optional<uint64_t>&>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("gpu", &Session::Gpu)
      .def("launch", &Session::Launch)
      .def("wait", &Session::Wait)
      .def("run", &Session::Run);
  ClassWithRanks<Decoder>(module, "Decoder")
      .def(nb::init<const Model&, const Request&, int64_t>())
      .def(nb::init<const nb::bytes&, const Half&, const Request&, int64_t>(),
           nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("sequences", &Decoder::Sequences)
      .def("encoder_inputs", &Decoder::EncoderInputs)
      .def("state", &Decoder::State)
      .def("capacity", &Decoder::Capacity)
      .def("encode", &Decoder::Encode)
      .def("encode_tokens", &Decoder::GiveEach<graft_decoder_encode_tokens>)
      .def("feed", &Decoder::GiveEach<graft_decoder_feed>)
      .def("generate", &Decoder::Generate)
      .def("logits", &Decoder::Logits)
      .def("roll_back", &Decoder::RollBack)
      .def("reset", &Decoder::Reset);
}

}  // namespace graft::python
