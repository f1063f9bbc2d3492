// The direct kernels. Settings come by keyword, under the C fields' names.
#include "native.h"

namespace graft::python {
namespace {

struct Settings {
  Text kernel, update_rule;
  double scale, softcap, qk_norm_eps;
  int64_t window, max_seqlen_q, max_seqlen_k;
  bool causal, nondeterministic, rotary_interleaved, batch_invariant,
      asynchronous, latent;
};

Settings ReadSettings(const Text& kernel, const nb::kwargs& given) {
  Settings s{kernel};
  // Zero, which is each field's default, stays if it is left out.
  const auto read = [&]<class T>(const char* name, T& field) {
    if (given.contains(name)) field = nb::cast<T>(given[name]);
  };
  read("update_rule", s.update_rule);
  read("latent", s.latent);
  read("scale", s.scale);
  read("softcap", s.softcap);
  read("qk_norm_eps", s.qk_norm_eps);
  read("window", s.window);
  read("max_seqlen_q", s.max_seqlen_q);
  read("max_seqlen_k", s.max_seqlen_k);
  read("causal", s.causal);
  read("nondeterministic", s.nondeterministic);
  read("rotary_interleaved", s.rotary_interleaved);
  read("batch_invariant", s.batch_invariant);
  read("asynchronous", s.asynchronous);
  return s;
}

// The three C functions of a kind of call.
template <class... Structs>
struct Functions {
  graft_status (*once)(const Structs*..., void*);
  graft_status (*plan)(const Structs*..., graft_plan**);
  graft_status (*launch)(const graft_plan*, const Structs*...,
                         const graft_launch*);
};

// Without either plan, the call itself.
struct Action {
  graft_launch launch = {};
  const graft_plan* planned = nullptr;
  Handle<graft_plan>* to_plan = nullptr;
};

template <class... Structs>
void Perform(const Functions<Structs...>& functions, const Action& action,
             const Structs*... structs) {
  if (action.planned != nullptr) {
    Call(functions.launch, action.planned, structs..., &action.launch);
  } else if (action.to_plan != nullptr) {
    *action.to_plan = Make(functions.plan, graft_plan_free, structs...);
  } else {
    Call(functions.once, structs..., action.launch.stream);
  }
}

graft_attention_args Forward(const Tensors& t, const Settings& s) {
  return {.size = sizeof(graft_attention_args),
          .query = t["query"],
          .key = t["key"],
          .value = t["value"],
          .output = t["out"],
          .log_sum_exp = t["log_sum_exp"],
          .bias = t["bias"],
          .mask = t["mask"],
          .sinks = t["sinks"],
          .alibi = t["alibi"],
          .scale = s.scale,
          .softcap = s.softcap,
          .causal = s.causal,
          .window = s.window,
          .key_list = t["key_list"],
          .latent = s.latent};
}

void Attention(const Tensors& t, const Settings& s, const Action& action) {
  graft_attention_args args = Forward(t, s);
  args.kernel = OrNull(s.kernel);
  Perform(Functions<graft_attention_args>{graft_attention, graft_attention_plan,
                                          graft_attention_launch},
          action, &args);
}

void Backward(const Tensors& t, const Settings& s, const Action& action) {
  graft_attention_args forward = Forward(t, s);
  forward.output = t["output"];
  const graft_backward_args args = {.size = sizeof(args),
                                    .output_gradient = t["output_gradient"],
                                    .query_gradient = t["query_gradient"],
                                    .key_gradient = t["key_gradient"],
                                    .value_gradient = t["value_gradient"],
                                    .nondeterministic = s.nondeterministic,
                                    .kernel = OrNull(s.kernel)};
  Perform(
      Functions<graft_attention_args, graft_backward_args>{
          graft_attention_backward, graft_attention_backward_plan,
          graft_attention_backward_launch},
      action, &forward, &args);
}

void Linear(const Tensors& t, const Settings& s, const Action& action) {
  const graft_linear_args args = {.size = sizeof(args),
                                  .query = t["query"],
                                  .key = t["key"],
                                  .value = t["value"],
                                  .output = t["out"],
                                  .state = t["state"],
                                  .normaliser = t["normaliser"],
                                  .causal = s.causal,
                                  .kernel = OrNull(s.kernel),
                                  .update_rule = OrNull(s.update_rule),
                                  .decay = t["decay"],
                                  .beta = t["beta"],
                                  .scale = s.scale};
  Perform(Functions<graft_linear_args>{graft_linear_attention,
                                       graft_linear_attention_plan,
                                       graft_linear_attention_launch},
          action, &args);
}

void Varlen(const Tensors& t, const Settings& s, const Action& action) {
  const graft_varlen_args args = {.size = sizeof(args),
                                  .query = t["query"],
                                  .key = t["key"],
                                  .value = t["value"],
                                  .output = t["out"],
                                  .log_sum_exp = t["log_sum_exp"],
                                  .cu_seqlens_q = t["cu_seqlens_q"],
                                  .cu_seqlens_k = t["cu_seqlens_k"],
                                  .past_key = t["past_key"],
                                  .past_value = t["past_value"],
                                  .kvcache_start = t["kvcache_start"],
                                  .slot_ids = t["slot_ids"],
                                  .rope_cos = t["rope_cos"],
                                  .rope_sin = t["rope_sin"],
                                  .position_ids = t["position_ids"],
                                  .q_norm_gain = t["q_norm_gain"],
                                  .k_norm_gain = t["k_norm_gain"],
                                  .attn_mask = t["attn_mask"],
                                  .head_sink = t["head_sink"],
                                  .kept_prefix = t["kept_prefix"],
                                  .k_scale = t["k_scale"],
                                  .v_scale = t["v_scale"],
                                  .kv_position_offset = t["kv_position_offset"],
                                  .scale = s.scale,
                                  .softcap = s.softcap,
                                  .qk_norm_eps = s.qk_norm_eps,
                                  .causal = s.causal,
                                  .window = s.window,
                                  .rotary_interleaved = s.rotary_interleaved,
                                  .max_seqlen_q = s.max_seqlen_q,
                                  .max_seqlen_k = s.max_seqlen_k,
                                  .batch_invariant = s.batch_invariant,
                                  .asynchronous = s.asynchronous,
                                  .kernel = OrNull(s.kernel)};
  Perform(Functions<graft_varlen_args>{graft_varlen_attention,
                                       graft_varlen_attention_plan,
                                       graft_varlen_attention_launch},
          action, &args);
}

using Function = void (*)(const Tensors&, const Settings&, const Action&);

Function FunctionNamed(const std::string& name) {
  return std::map<std::string, Function>{{"attention", Attention},
                                         {"attention_backward", Backward},
                                         {"linear_attention", Linear},
                                         {"varlen_attention", Varlen}}
      .at(name);
}

graft_launch LaunchOn(uintptr_t stream) {
  return {sizeof(graft_launch), reinterpret_cast<void*>(stream)};
}

// All of a call but its tensors.
struct DirectCall {
  Function function;
  std::vector<std::string> written;
  Settings settings;
};

Given GivenIn(const nb::dict& tensors) {
  Given given;
  given.reserve(tensors.size());
  for (const auto& [name, x] : tensors) {
    if (!x.is_none())
      given.emplace_back(nb::borrow<nb::str>(name).c_str(), nb::borrow(x));
  }
  return given;
}

void Run(const DirectCall& call, const nb::dict& tensors, uintptr_t stream) {
  const Given given = GivenIn(tensors);
  Writes(given, call.written).Make([&] {
    call.function({given, call.written}, call.settings, {LaunchOn(stream)});
  });
}

struct Plan {
  // In the aligned part of the tensor "workspace".
  graft_launch LaunchIn(const Tensors& tensors, uintptr_t stream) const {
    constexpr size_t kAlignment = 256;
    const DLTensor* space = tensors["workspace"];
    if (space == nullptr) throw nb::type_error("the workspace is None");
    bool usable = space->device.device_type == device.device_type &&
                  space->device.device_id == device.device_id;
    int64_t count = 1;
    for (int axis = space->ndim; axis-- > 0; count *= space->shape[axis])
      usable &= space->shape[axis] < 2 || space->strides[axis] == count;
    if (!usable)
      Raise("the workspace must be contiguous, and on the plan's device");
    graft_launch launch = LaunchOn(stream);
    launch.workspace = static_cast<char*>(space->data) + space->byte_offset;
    launch.workspace_bytes = count * space->dtype.bits / 8;
    if (!std::align(kAlignment, 0, launch.workspace, launch.workspace_bytes))
      launch.workspace_bytes = 0;
    return launch;
  }

  DirectCall call;
  DLDevice device = {kDLCPU, 0};
  Handle<graft_plan> handle{nullptr, graft_plan_free};
};

Plan MakePlan(const DirectCall& call, const nb::dict& given) {
  const Given present = GivenIn(given);
  const Tensors tensors(present, call.written);
  Plan plan{call};
  call.function(tensors, call.settings, {.to_plan = &plan.handle});
  plan.device = tensors["query"]->device;
  return plan;
}

// A plan with the signature of its Python function.
class Launcher {
 public:
  using Names = std::vector<std::string>;
  using Makers = std::vector<std::tuple<std::string, nb::object>>;

  // `results` and `workspace` make what a launch is not given. `option` is told
  // the name and value of any argument that is none of `tensors`.
  Launcher(const Plan& plan, Names positional, Names tensors, Makers results,
           nb::object workspace, nb::object stream, nb::object option)
      : plan_(plan),
        positional_(std::move(positional)),
        tensors_(std::move(tensors)),
        results_(std::move(results)),
        workspace_(std::move(workspace)),
        stream_(std::move(stream)),
        option_(std::move(option)) {}

  nb::object operator()(const nb::args& args, const nb::kwargs& named) const {
    Given given = Bind(args, named);
    const Writes writes(given, plan_.call.written);
    nb::object result = ResultsIn(given);
    GivenOrMade(given, "workspace", workspace_);
    writes.Make([&] {
      const Tensors tensors(given, plan_.call.written);
      const auto stream = nb::cast<uintptr_t>(Evaluate(stream_));
      plan_.call.function(
          tensors, plan_.call.settings,
          {plan_.LaunchIn(tensors, stream), plan_.handle.get()});
    });
    return result;
  }

 private:
  [[noreturn]] void RefuseArguments() const {
    std::string text = "a launch takes ";
    for (const std::string& name : positional_) text += name + ", ";
    throw nb::type_error((text + "once each").c_str());
  }

  Given Bind(const nb::args& args, const nb::kwargs& named) const {
    if (args.size() > positional_.size()) RefuseArguments();
    const std::span by_place(positional_.data(), args.size());
    Given given;
    given.reserve(args.size() + named.size() + results_.size() + 1);
    for (size_t i = 0; i < by_place.size(); ++i) {
      if (nb::object x = args[i]; !x.is_none())
        given.emplace_back(by_place[i], std::move(x));
    }
    for (const auto& [key, x] : named) {
      const std::string_view name = nb::borrow<nb::str>(key).c_str();
      if (std::ranges::count(by_place, name) > 0) RefuseArguments();
      if (std::ranges::count(tensors_, name) == 0) {
        Evaluate(option_, key, x);
      } else if (!x.is_none()) {
        given.emplace_back(name, nb::borrow(x));
      }
    }
    return given;
  }

  static nb::object GivenOrMade(Given& given, std::string_view name,
                                nb::handle make) {
    const auto found =
        std::ranges::find(given, name, &Given::value_type::first);
    return found != given.end()
               ? found->second
               : given.emplace_back(name, Evaluate(make)).second;
  }

  nb::object ResultsIn(Given& given) const {
    if (results_.size() == 1)
      return GivenOrMade(given, std::get<0>(results_[0]),
                         std::get<1>(results_[0]));
    nb::list all;
    for (const auto& [name, make] : results_)
      all.append(GivenOrMade(given, name, make));
    return nb::tuple(all);
  }

  const Plan& plan_;
  Names positional_;
  Names tensors_;
  Makers results_;
  nb::object workspace_;
  nb::object stream_;
  nb::object option_;
};

}  // namespace

void BindKernels(nb::module_& module) {
  nb::class_<DirectCall>(module, "Call")
      .def(
          "__init__",
          [](DirectCall* self, const std::string& function,
             std::vector<std::string> written, const Text& kernel,
             const nb::kwargs& settings) {
            new (self) DirectCall{FunctionNamed(function), std::move(written),
                                  ReadSettings(kernel, settings)};
          },
          nb::arg("function"), nb::arg("written"), nb::arg("kernel").none(),
          nb::arg("settings"))
      .def("run", Run)
      .def("plan", MakePlan);
  nb::class_<Plan>(module, "Plan")
      .def("kernel",
           [](const Plan& p) { return graft_plan_kernel(p.handle.get()); })
      .def("workspace_bytes",
           [](const Plan& p) {
             return graft_plan_workspace_bytes(p.handle.get());
           })
      .def("check", [](const Plan& p, const nb::dict& given, uintptr_t stream) {
        const Given present = GivenIn(given);
        const Tensors tensors(present, p.call.written);
        const graft_launch launch = p.LaunchIn(tensors, stream);
        Call(graft_varlen_attention_status, p.handle.get(), &launch);
      });
  nb::class_<Launcher>(module, "Launcher")
      .def(nb::init<const Plan&, Launcher::Names, Launcher::Names,
                    Launcher::Makers, nb::object, nb::object, nb::object>(),
           nb::keep_alive<1, 2>())
      .def("__call__", &Launcher::operator());
}

}  // namespace graft::python
