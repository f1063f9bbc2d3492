// The shared memory of a backward pass on Hopper, and the warp that fills it.
#pragma once

#include "graft/backends/cuda/backward/job.cuh"
#include "graft/backends/cuda/flash/hopper_pipeline.cuh"
#include "graft/backends/cuda/tile/counter.cuh"

namespace graft::cuda {

// The rows of one warpgroup.
inline constexpr int kGroupRows = 64;

// The block's shared memory, as one thread sees it. A job comes with its own
// rows. In the pass over queries, its first tiles then bring each warpgroup its
// rows of the output, in the place of values.
template <class Config>
struct BackwardPipeline {
  using Layout = BackwardLayout<Config>;
  using OwnRing = BarrierRing<Config::kOwnStages, Layout::kOwnBytes, 32>;
  // Ordinary loads read the Summaries.
  using TileRing = BarrierRing<Config::kStages, Layout::kTileBytes,
                               Config::kOwnsKeys ? 32 : 1>;
  static constexpr int kSummaries = OwnRing::kBytes + TileRing::kBytes;
  static constexpr int kBarriers =
      kSummaries + Config::kStages * Layout::kSummaryBytes;
  static constexpr int kJobs =
      kBarriers + OwnRing::kBarrierBytes + TileRing::kBarrierBytes;
  static_assert(kJobs + Config::kOwnStages * sizeof(Job<Config>) <=
                Config::kSharedBytes);
  static_assert(Config::kTileKeys >= kGroupRows && Config::kStages >= 2);

  explicit BackwardPipeline(char* memory)
      : own(memory, memory + kBarriers),
        tiles(memory + OwnRing::kBytes,
              memory + kBarriers + OwnRing::kBarrierBytes),
        shared(memory) {}

  void Init() const {
    own.Init(Config::kThreads / 32, 1);
    tiles.Init(Config::kThreads / 32, 1);
    ShowToAsyncUnits();
  }

  // Those that go with the rings' present buffers.
  Job<Config>& job() const {
    return reinterpret_cast<Job<Config>*>(shared + kJobs)[own.stage()];
  }
  const Summaries* summaries() const {
    return reinterpret_cast<const Summaries*>(
        shared + kSummaries + tiles.stage() * Layout::kSummaryBytes);
  }

  OwnRing own;
  TileRing tiles;
  char* shared;
};

// One warp runs it, and the first lane of that drives TMA.
template <class Config>
class BackwardProducer {
 public:
  BackwardProducer(const BackwardHopperLaunch& launch, char* shared)
      : launch_(launch), p_(launch.pass), pipeline_(shared) {}

  // Every ticket that a block takes draws one more, so as many are drawn as
  // there are tickets.
  void Run() {
#pragma unroll 1
    for (unsigned ticket = blockIdx.x; ticket < launch_.tickets;) {
      const auto job = Job<Config>::Find(p_, ticket);
      LoadOwnRows(job);
      if constexpr (!Config::kOwnsKeys) LoadOutputs(job);
      LoadTiles(job);
      if (issues()) {
        const Counter drawn(launch_.drawn, launch_.tickets);
        if (ticket == blockIdx.x) drawn.Open();
        ticket = gridDim.x + drawn.Draw();
      }
      ticket = __shfl_sync(kAllLanes, ticket, 0);
    }
    pipeline_.own.AwaitEmpty();
    if (issues()) pipeline_.job().rows = 0;
    pipeline_.own.Publish();
  }

 private:
  using Layout = BackwardLayout<Config>;

  static bool issues() { return threadIdx.x % 32 == 0; }

  struct Place {
    int batch;
    int head;
    int token;
  };

  // One box for each panel of `kPanelRows` rows.
  template <int kPair, int kPanelRows>
  static void Fetch(const CopyMap& map, const attention::Strided& tensor,
                    Place from, unsigned to, unsigned barrier) {
#pragma unroll
    for (int byte = 0; byte < OwnRows<Config, kPair>::kPitch; byte += 128) {
      CopyBox(to + byte * kPanelRows, &map,
              byte / sizeof(typename Config::Element), from.token,
              tensor.head != 0 ? from.head : 0,
              tensor.batch != 0 ? from.batch : 0, barrier);
    }
  }

  void LoadOwnRows(const Job<Config>& job) {
    auto& ring = pipeline_.own;
    ring.AwaitEmpty();
    if (issues()) {
      pipeline_.job() = job;
      const Place from{job.batch, job.head, job.first_row};
      Fetch<0, Config::kBlockRows>(launch_.own[0], p_.own[0], from,
                                   ring.address(), ring.full());
      Fetch<1, Config::kBlockRows>(launch_.own[1], p_.own[1], from,
                                   ring.address() + Layout::kSecondOwn,
                                   ring.full());
    }
    ring.Publish(issues() ? Layout::kOwnBytes : 0);
  }

  void LoadOutputs(const Job<Config>& job) {
    auto& ring = pipeline_.tiles;
#pragma unroll 1
    for (int row = 0; row < Config::kBlockRows; row += kGroupRows) {
      ring.AwaitEmpty();
      if (issues()) {
        Fetch<1, Config::kTileKeys>(launch_.output, p_.output,
                                    {job.batch, job.head, job.first_row + row},
                                    ring.address() + Layout::kSecondTile,
                                    ring.full());
      }
      ring.Publish(kGroupRows * OwnRows<Config, 1>::kPitch);
    }
  }

  void LoadTiles(const Job<Config>& job) {
    auto& ring = pipeline_.tiles;
    RoundCursor<Config> cursor(p_, job.rounds.begin);
#pragma unroll 1
    for (int left = job.rounds.end - job.rounds.begin; left > 0; --left) {
      const Place from{job.batch, cursor.Head(p_, job), cursor.column()};
      ring.AwaitEmpty();
      if (issues()) {
        Fetch<0, Config::kTileKeys>(launch_.streamed[0], p_.streamed[0], from,
                                    ring.address(), ring.full());
        Fetch<1, Config::kTileKeys>(launch_.streamed[1], p_.streamed[1], from,
                                    ring.address() + Layout::kSecondTile,
                                    ring.full());
        if constexpr (Config::kOwnsKeys) {
          CopyRun(SharedAddress(pipeline_.summaries()),
                  job.SummariesOf(p_, from.head, from.token),
                  Layout::kSummaryBytes, ring.full());
        }
      }
      ring.Publish(issues() ? Layout::kTileBytes + Layout::kSummaryBytes : 0);
      cursor.Advance(p_);
    }
  }

  const BackwardHopperLaunch& launch_;
  const BackwardLaunch& p_;
  BackwardPipeline<Config> pipeline_;
};

}  // namespace graft::cuda
