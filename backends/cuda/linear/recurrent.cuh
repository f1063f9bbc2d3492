// Linear attention token by token, in f32 on ordinary cores: any type, any GPU,
// and the least work for a decode step.
#pragma once

#include "graft/backends/cuda/linear/job.cuh"

namespace graft::cuda {

// Four lanes share a channel. Each has four of every sixteen features.
template <class Config>
class Recurrence {
 public:
  Recurrence(const LinearParams& p, const Job& job, int first_channel,
             char* shared)
      : p_(p),
        job_(job),
        first_channel_(first_channel),
        events_(reinterpret_cast<Event*>(shared)) {}

  void Run(bool last_share) {
    const int channel = first_channel_ + threadIdx.x / 4;
    const bool real = channel < Config::kValueDim;
    if (job_.from.present()) {
      ForEachFeature([&](int i, int feature) {
        if (real) state_[i] = job_.from.State(feature, channel);
        normaliser_[i] = job_.from.Normaliser(feature);
      });
    }
    const Int64 count =
        job_.keys + Int64{job_.queries} * (p_.group + p_.causal);
#pragma unroll 1
    for (Int64 first = 0; first < count; first += kLinearEvents) {
      const int events =
          static_cast<int>(min(count - first, Int64{kLinearEvents}));
      __syncthreads();
      for (int i = threadIdx.x / 32; i < events; i += Config::kThreads / 32)
        Fetch(first + i, events_[i]);
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < events; ++i) {
        const Event& event = events_[i];
        if (event.output == nullptr) {
          Add(event);
        } else if (const float output = Answer(event);
                   real && threadIdx.x % 4 == 0) {
          event.output[channel * p_.output.channel] = Narrow<Element>(output);
        }
      }
    }
    // Every thread has read the normaliser.
    __syncthreads();
    if (!job_.to.present()) return;
    ForEachFeature([&](int i, int feature) {
      if (real) job_.to.State(feature, channel) = state_[i];
      if (last_share && threadIdx.x < 4)
        job_.to.Normaliser(feature) = normaliser_[i];
    });
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kOwn = Config::kFeatures / 4;

  // A key with its value, or a query with the row that its answer goes to.
  struct alignas(16) Event {
    float features[Config::kFeatures];
    float values[Config::kChannels];
    Element* output;
  };
  static_assert(kLinearEvents * sizeof(Event) <= Config::kSharedBytes);

  static int Feature(int i) { return i / 4 * 16 + threadIdx.x % 4 * 4 + i % 4; }

  template <class Visit>
  static void ForEachFeature(Visit visit) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (Feature(i) < Config::kHeadDim) visit(i, Feature(i));
    }
  }

  // The job's keys come first. Then, for each query, its own key if causal, and
  // the heads of the group. Whole warps call it.
  void Fetch(Int64 number, Event& event) const {
    const Unit& unit = job_.unit;
    int token = job_.first_key + static_cast<int>(number);
    int member = -1;
    if (number >= job_.keys) {
      const int each = p_.group + p_.causal;
      token = job_.first_query + static_cast<int>((number - job_.keys) / each);
      member = static_cast<int>((number - job_.keys) % each) - p_.causal;
      if (member < 0) token += p_.keys - p_.queries;
    }
    const bool is_key = member < 0;
    const int head = is_key ? unit.kv_head : unit.Head(p_, member);
    const attention::Strided& source = is_key ? p_.key : p_.query;
    const Element* row = unit.Row<Element>(source, head, token);
    const Element* value = unit.Row<Element>(p_.value, unit.kv_head, token);
    // With more queries than keys, the first have no key of their own.
#pragma unroll
    for (int first = 0; first < Config::kFeatures; first += 32) {
      const int i = first + threadIdx.x % 32;
      event.features[i] = token >= 0 && i < Config::kHeadDim
                              ? FeatureMap(ToFloat(row[i * source.channel]))
                              : 0;
    }
#pragma unroll
    for (int first = 0; first < Config::kChannels; first += 32) {
      const int i = first + threadIdx.x % 32;
      event.values[i] =
          is_key && token >= 0 && first_channel_ + i < Config::kValueDim
              ? ToFloat(value[(first_channel_ + i) * p_.value.channel])
              : 0;
    }
    if (threadIdx.x % 32 == 0)
      event.output =
          is_key ? nullptr : unit.Row<Element>(p_.output, head, token);
  }

  void Add(const Event& event) {
    const float value = event.values[threadIdx.x / 4];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      state_[i] += event.features[Feature(i)] * value;
      normaliser_[i] += event.features[Feature(i)];
    }
  }

  float Answer(const Event& event) const {
    float sum = 0;
    float total = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      sum += event.features[Feature(i)] * state_[i];
      total += event.features[Feature(i)] * normaliser_[i];
    }
    return SumAcrossLanes<4>(sum) *
           InverseOf(SumAcrossLanes<4>(total) + p_.epsilon);
  }

  const LinearParams& p_;
  const Job& job_;
  int first_channel_;
  Event* events_;
  float state_[kOwn] = {};
  float normaliser_[kOwn] = {};
};

template <class Config>
void LinearByTokens(const LinearLaunch& launch) {
  extern __shared__ __align__(128) char shared[];
  const Job job(launch);
  AwaitPreviousKernel();
  job.ForEachShare<Config>(launch, [&](int first_channel, bool last) {
    Recurrence<Config>(launch.params, job, first_channel, shared).Run(last);
  });
}

}  // namespace graft::cuda
