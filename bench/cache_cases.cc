// Decode attention on the caches that servers use, each beside a baseline.
#include "graft/bench/dense_decode.h"
#include "graft/bench/packed_decode.h"

namespace graft::bench {
namespace {

class Cases {
 public:
  explicit Cases(Harness& harness) : harness_(harness) {}

  absl::StatusOr<std::vector<Comparison>> Measure() {
    const Extents uniform(8, 8192);
    const DecodeShape dense{.batch = 8, .keys = 8192};
    const DecodeShape one{.keys = 1024};
    GRAFT_RETURN_IF_ERROR(Add("1 x 1,024 live keys in a capacity of 131,072",
                              Dense(one, 131072), "exact size",
                              Dense(one, one.keys)));
    const absl::StatusOr<CallTimes> contiguous = Dense(dense, dense.keys);
    const absl::StatusOr<CallTimes> packed = Packed({uniform});
    GRAFT_RETURN_IF_ERROR(
        Add("8 x 8,192, packed call", packed, "contiguous", contiguous));
    GRAFT_RETURN_IF_ERROR(Add("8 x 8,192, shuffled pages of 16",
                              Packed({uniform, 16}), "contiguous", contiguous));
    GRAFT_RETURN_IF_ERROR(Add("8 x 8,192, shuffled pages of 1",
                              Packed({uniform, 1}), "contiguous", contiguous));
    GRAFT_RETURN_IF_ERROR(
        Add("8 x 8,192, pages of 16, rotary, norm and append",
            Packed({.lengths = uniform, .page_size = 16, .appends = true}),
            "contiguous", contiguous));
    GRAFT_RETURN_IF_ERROR(Add("8 x 8,192, fp8 cache",
                              Packed({uniform, 0, DType::kF8E4M3}),
                              "bf16, packed", packed));
    GRAFT_RETURN_IF_ERROR(Add("8 x 8,192, int8 cache",
                              Packed({uniform, 0, DType::kI8}), "bf16, packed",
                              packed));
    Extents ragged(63, 512);
    ragged.push_back(100000);
    PackedDecode mixed(harness_, {ragged, 16});
    GRAFT_ASSIGN_OR_RETURN(const CallTimes time, mixed.Time());
    GRAFT_ASSIGN_OR_RETURN(const double read, mixed.TimeRead());
    GRAFT_RETURN_IF_ERROR(Add("63 x 512 and 1 x 100,000, pages of 16", time,
                              "read", CallTimes{read, read}));
    for (const auto& [name, lengths] : {std::pair("1 x 1,024", Extents{1024}),
                                        {"1 x 32,768", {32768}},
                                        {"8 x 8,192", uniform},
                                        {"64 x 1,024", Extents(64, 1024)},
                                        {"63 x 512 and 1 x 100,000", ragged}}) {
      GRAFT_RETURN_IF_ERROR(Add(
          fmt::format("{}, batch-invariant", name),
          Packed(
              {.lengths = lengths, .page_size = 16, .batch_invariant = true}),
          "default", Packed({lengths, 16})));
    }
    return results_;
  }

 private:
  absl::StatusOr<CallTimes> Dense(const DecodeShape& shape, int64_t capacity) {
    GRAFT_ASSIGN_OR_RETURN(DenseDecode bench,
                           DenseDecode::Create(harness_, shape, capacity));
    if (capacity == shape.keys) return bench.TimeCall();
    GRAFT_ASSIGN_OR_RETURN(const cuda::Launches launches, bench.Tune({}));
    return bench.Time(launches);
  }

  absl::StatusOr<CallTimes> Packed(PackedShape shape) {
    return PackedDecode(harness_, std::move(shape)).Time();
  }

  absl::Status Add(const std::string& name,
                   const absl::StatusOr<CallTimes>& time,
                   const std::string& against,
                   const absl::StatusOr<CallTimes>& baseline) {
    GRAFT_RETURN_IF_ERROR(In(name, time.status()));
    GRAFT_RETURN_IF_ERROR(In(name, baseline.status()));
    results_.push_back({name, *time, against, *baseline});
    return absl::OkStatus();
  }

  Harness& harness_;
  std::vector<Comparison> results_;
};

}  // namespace

absl::StatusOr<std::vector<Comparison>> MeasureCacheCases(int gpu) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  return Cases(harness).Measure();
}

}  // namespace graft::bench
