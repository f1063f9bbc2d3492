// Work on single vectors, a warp to each: rotary embedding, RMS norm, cache
// scales, and the append of new keys and values.
#pragma once

#include "graft/backends/cuda/flash/loader.cuh"

namespace graft::cuda {

template <int kWidth>
struct WarpVector {
  static constexpr int kPerLane = (kWidth + 31) / 32;

  float at[kPerLane] = {};

  // Calls `visit(element, channel)` on this lane's channels.
  template <class Visit>
  void ForEach(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int channel = threadIdx.x % 32 + 32 * i;
      if (kWidth % 32 == 0 || channel < kWidth) visit(at[i], channel);
    }
  }

  float Magnitude() {
    float most = 0;
    ForEach([&](float x, int) { most = fmaxf(most, fabsf(x)); });
    return MaxAcrossLanes(most);
  }
};

// A query or a new key after rotary embedding and norm, rounded once.
template <class Config, class Read>
WarpVector<Config::kHeadDim> Embed(const Params& p, const Request& request,
                                   int token, const attention::Table& gain,
                                   Read read) {
  WarpVector<Config::kHeadDim> vector;
  if constexpr (!Config::kRotary) {
    vector.ForEach([&](float& x, int channel) { x = read(channel); });
  } else {
    const Int64 position = RotaryPosition(p, request, token);
    float squares = 0;
    vector.ForEach([&](float& x, int channel) {
      x = Rotated(p.preparation, position, channel, read);
      squares += x * x;
    });
    if (gain.data != nullptr) {
      const float inverse = rsqrtf(SumAcrossLanes(squares) / Config::kHeadDim +
                                   p.preparation.norm_epsilon);
      vector.ForEach(
          [&](float& x, int channel) { x *= inverse * gain.At(channel); });
    }
    vector.ForEach(
        [](float& x, int) { x = Rounded<typename Config::Element>(x); });
  }
  return vector;
}

// Moves the keys' scales onto a query, which then fits an f16 whatever its own
// type. Returns what scores must be multiplied by. One scale for all channels
// costs no rounding.
template <class Config>
float FoldKeyScales(const Params& p, int kv_head,
                    WarpVector<Config::kHeadDim>& query) {
  WarpVector<Config::kHeadDim> scales;
  scales.ForEach([&](float& scale, int channel) {
    scale = p.key_scale.At(kv_head, channel);
  });
  const float largest = fmaxf(scales.Magnitude(), 1e-30F);
  query.ForEach(
      [&](float& x, int channel) { x *= scales.at[channel / 32] / largest; });
  const float size = fminf(fmaxf(query.Magnitude(), 1e-30F), 1e30F);
  const float power_of_two =
      __uint_as_float(__float_as_uint(size) & 0x7f800000);
  query.ForEach([&](float& x, int) { x /= power_of_two; });
  return largest * power_of_two;
}

struct WarpRows {
  int first;
  int end;
  int stride;
};

// Rewrites a warp's share of the block's queries in shared memory, as
// Config::Operand.
template <class Config>
void PrepareQueries(const Params& p, const Work<Config>& work, WarpRows rows,
                    char* queries, float* row_scales) {
  for (int row = rows.first; row < rows.end; row += rows.stride) {
    using Element = typename Config::Element;
    const auto at = [&](int channel) {
      return queries +
             QueryRows<Config>::Offset(row, channel * sizeof(Element));
    };
    auto query = Embed<Config>(
        p, work.request, work.Query(p, row), p.preparation.query_gain,
        [&](int channel) {
          return ToFloat(*reinterpret_cast<const Element*>(at(channel)));
        });
    if constexpr (Config::kScaledCache) {
      const float scale = FoldKeyScales<Config>(p, work.kv_head, query);
      if (threadIdx.x % 32 == 0) row_scales[row] = scale;
    }
    __syncwarp();
    using Operand = typename Config::Operand;
    query.ForEach([&](float x, int channel) {
      *reinterpret_cast<Operand*>(at(channel)) = Narrow<Operand>(x);
    });
  }
}

template <class Config, int kWidth>
void StoreInCache(const Params& p, const attention::Strided& cache,
                  const attention::Table& scale, const Request& request,
                  int kv_head, int token, WarpVector<kWidth> vector) {
  using Cache = typename Config::Cache;
  const int key = static_cast<int>(request.keys) - request.queries + token;
  Cache* row = static_cast<Cache*>(cache.data) +
               CacheOffset(p, cache, request, kv_head, key);
  vector.ForEach([&](float x, int channel) {
    if constexpr (Config::kScaledCache) x /= scale.At(kv_head, channel);
    row[channel * cache.channel] =
        Narrow<Cache>(kIsInteger<Cache> ? rintf(x) : x);
  });
}

// Writes one new token's key or, for odd `item`, value. The token is item / 2.
template <class Config>
void Append(const Params& p, const Request& request, int kv_head, int item) {
  const int token = item / 2;
  const attention::Strided& source =
      item % 2 == 0 ? p.preparation.new_key : p.preparation.new_value;
  const auto* row = static_cast<const typename Config::Element*>(source.data) +
                    RowOffset(source, request, kv_head, token);
  const auto read = [&](int channel) {
    return ToFloat(row[channel * source.channel]);
  };
  if (item % 2 == 0) {
    StoreInCache<Config>(
        p, p.key, p.key_scale, request, kv_head, token,
        Embed<Config>(p, request, token, p.preparation.key_gain, read));
  } else {
    WarpVector<Config::kValueDim> value;
    value.ForEach([&](float& x, int channel) { x = read(channel); });
    StoreInCache<Config>(p, p.value, p.value_scale, request, kv_head, token,
                         value);
  }
}

// Appends the new tokens that fall in this block's own tiles, of those from
// `first` to `end`: no block waits for another. Blocks that share a tile write
// the same bytes.
template <class Config>
void AppendOwnTokens(const Params& p, const Work<Config>& work, int first,
                     int end) {
  const Request& request = work.request;
  for (int item = threadIdx.x / 32; item < 2 * request.queries;
       item += Config::kThreads / 32) {
    const int tile = work.tiles.TileOf(static_cast<int>(request.keys) -
                                       request.queries + item / 2);
    if (tile >= first && tile < end &&
        tile % work.tile_step() / Config::kTeams == work.split)
      Append<Config>(p, request, work.kv_head, item);
  }
}

// A launch of its own appends the tokens of long requests, whose row tiles all
// read the same new keys. It takes their pieces, and writes each token once.
template <class Config>
void AppendRowTile(const FlashLaunch& launch) {
  const Params& p = launch.params;
  const Work<Config> work = FindWork<Config>(launch, blockIdx.x);
  if (work.rows == 0 || work.split != 0) return;
  const int end = 2 * CeilDiv(work.first_row + work.rows, p.group);
  for (int item = 2 * CeilDiv(work.first_row, p.group) + threadIdx.x / 32;
       item < end; item += Config::kThreads / 32) {
    Append<Config>(p, work.request, work.kv_head, item);
  }
}

}  // namespace graft::cuda
