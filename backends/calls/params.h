// One attention call as plain data, and the rules for reading it. The CPU and
// CUDA kernels both compile this file, so it includes nothing.
#pragma once

namespace graft::attention {

using Int64 = long long;  // NOLINT(google-runtime-int)

// Addresses [batch, head, token, channel]; strides are in elements. In a paged
// cache `batch` steps over pages and `token` within one. In a bias or a mask
// `channel` steps over keys.
struct Strided {
  void* data = nullptr;
  Int64 batch = 0;
  Int64 head = 0;
  Int64 token = 0;
  Int64 channel = 0;
};

// i32 or i64 entries.
struct Indices {
  const void* data = nullptr;
  int stride = 0;
  bool wide = false;

  Int64 operator[](Int64 i) const {
    return wide ? static_cast<const Int64*>(data)[i * stride]
                : static_cast<const int*>(data)[i * stride];
  }
};

// Entries by [head or position, channel].
struct Table {
  enum Format : unsigned char { kF32, kF16, kBF16 };

  const void* data = nullptr;
  int row = 0;
  int channel = 0;
  Format format = kF32;

  float At(Int64 i, int j = 0) const {
    const Int64 offset = i * row + Int64{j} * channel;
    if (format == kF32) return static_cast<const float*>(data)[offset];
    const unsigned bits = static_cast<const unsigned short*>(
        data)[offset];  // NOLINT(google-runtime-int)
    if (format == kBF16) return __builtin_bit_cast(float, bits << 16);
    // The same fields in an f32, whose exponent bias is larger by 112.
    const unsigned special = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
    return __builtin_bit_cast(
               float, (bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | special) *
           0x1p112F;
  }
};

// The first bad index that a device met. `instruction` is 0 while there is
// none.
struct Fault {
  int instruction = 0;
  int what = 0;
  Int64 index = 0;
  Int64 extent = 0;
  Int64 where = 0;
};

// As graft::EmptyRow.
enum EmptyRowRule : unsigned char {
  kEmptyIsZero,
  kEmptyIsNan,
  kEmptyIsMean,
  kNanIsZero
};

// Rotary embedding and RMS norm for queries and new keys, and the new keys and
// values themselves, which the call appends to the cache.
struct Preparation {
  Strided new_key;
  Strided new_value;
  Table cos;
  Table sin;
  Table query_gain;
  Table key_gain;
  Indices positions;        // By token.
  Indices position_offset;  // By request.
  int rotary_pairs = 0;
  bool interleaved = false;
  float norm_epsilon = 0;
};

// As graft::kMaxScoreSides.
inline constexpr int kSides = 6;

// A side tensor of a score program, with the last index of each axis.
struct Side {
  Strided at;
  int last[4] = {};  // NOLINT(modernize-avoid-c-arrays)
};

// The keys that each query sees, by [batch, KV head, query, entry]. In a call
// with a list, each query is a request, and its keys are the list's entries.
struct KeyList {
  Strided at;
  int length = 0;
  int queries = 0;  // Of each batch entry; 0 if there is no list.
  bool wide = false;

  bool present() const { return queries > 0; }
};

struct Params {
  Strided query;
  Strided key;
  Strided value;
  Strided output;
  int batch = 0;
  int kv_heads = 0;
  int group = 0;
  // The query head of (kv_head, g) is kv_head * head_step + g * group_step.
  int head_step = 0;
  int group_step = 0;
  int queries = 0;  // Of each request, unless there are `query_starts`.
  int keys = 0;     // The most that a request can have.
  int key_length_offset = 0;
  Indices key_length;    // By request; `key_length_offset` is added.
  Indices query_starts;  // Prefix sums: the requests' tokens are packed.
  Indices key_starts;    // Prefix sums, in place of `key_length`.
  Indices slots;         // The cache row of each request.
  Indices pages;         // By [request, page].
  Int64 pages_row = 0;
  int page_size = 0;  // 0 unless paged.
  float scale = 1;
  float softcap = 0;
  float mask_fill = 0;
  int position_shift = 0;
  int window = 0;
  bool causal = false;
  EmptyRowRule empty_row = kEmptyIsZero;
  bool averages_empty_rows =
      false;  // Under kEmptyIsMean, or beside kNanIsZero.
  bool zero_sink = false;
  bool latent = false;   // As Attention::latent.
  Indices kept_prefix;   // By request.
  int fixed_prefix = 0;  // In place of `kept_prefix`.
  Table sinks;
  Table alibi;
  Table key_scale;  // Real = stored * scale.
  Table value_scale;
  Strided log_sum_exp;  // See StoreLogSumExp.
  Strided bias;
  Strided mask;
  KeyList list;
  Preparation preparation;
  Side sides[kSides];  // NOLINT(modernize-avoid-c-arrays)
};

struct Request {
  int index = 0;
  int first_token = 0;
  int queries = 0;
  Int64 keys = 0;  // As given: possibly out of range.
  int kept_prefix = 0;
};

inline Int64 LiveKeys(const Params& p, int index) {
  return p.key_length[index] + p.key_length_offset;
}

inline Request ListedRequest(const Params& p, int index) {
  return {index / p.list.queries, index % p.list.queries, 1, p.list.length};
}

// The key that an entry names, or -1 if that is not live.
inline int ListedKey(const Params& p, const Request& request, int kv_head,
                     int entry) {
  const Strided& at = p.list.at;
  const Int64 key =
      Indices{at.data, 1,
              p.list.wide}[request.index * at.batch + kv_head * at.head +
                           request.first_token * at.token + entry * at.channel];
  const Int64 live =
      p.key_length.data != nullptr ? LiveKeys(p, request.index) : p.keys;
  return key >= 0 && key < live && key < p.keys ? static_cast<int>(key) : -1;
}

inline Request FindRequest(const Params& p, int index) {
  if (p.list.present()) return ListedRequest(p, index);
  Request request{index, 0, p.queries, p.keys, p.fixed_prefix};
  if (p.query_starts.data != nullptr) {
    request.first_token = static_cast<int>(p.query_starts[index]);
    request.queries =
        static_cast<int>(p.query_starts[index + 1]) - request.first_token;
    request.keys = p.key_starts[index + 1] - p.key_starts[index];
  } else if (p.key_length.data != nullptr) {
    request.keys = LiveKeys(p, index);
  }
  if (p.kept_prefix.data != nullptr) {
    const Int64 kept = p.kept_prefix[index];
    request.kept_prefix =
        static_cast<int>(kept < request.keys ? kept : request.keys);
  }
  return request;
}

inline Int64 Position(const Params& p, const Request& request, int query) {
  return request.keys - request.queries + query + p.position_shift;
}

// The keys that a query sees: those below `end`, if they are from `begin` on or
// in the kept prefix.
struct KeySpan {
  int begin = 0;
  int end = 0;

  bool Shows(int key, int kept_prefix) const {
    return key < end && (key >= begin || key < kept_prefix);
  }
};

inline KeySpan VisibleKeys(const Params& p, const Request& request, int query) {
  const auto clamp = [&](Int64 key) {
    return static_cast<int>(key < 0              ? 0
                            : key > request.keys ? request.keys
                                                 : key);
  };
  const Int64 position = Position(p, request, query);
  return {p.window > 0 ? clamp(position - p.window + 1) : 0,
          clamp(p.causal ? position + 1 : request.keys)};
}

// The offset of one query's row in a tensor that is laid out like the queries.
inline Int64 RowOffset(const Strided& tensor, const Request& request, int head,
                       int query) {
  return request.index * tensor.batch + head * tensor.head +
         (request.first_token + query) * tensor.token;
}

// Stores shift + log_total. A tensor with a second channel also gets what the
// rounding took from that sum.
inline void StoreLogSumExp(const Strided& tensor, Int64 offset, float shift,
                           float log_total) {
  constexpr float kLowest = -0x1.FFFFFEp127F;
  float* to = static_cast<float*>(tensor.data) + offset;
  const float rounded = to[0] = shift + log_total;
  if (tensor.channel != 0)
    to[tensor.channel] = rounded < kLowest ? 0 : shift - rounded + log_total;
}

inline Int64 CacheRow(const Params& p, const Request& request) {
  return p.slots.data != nullptr ? p.slots[request.index] : request.index;
}

inline Int64 PageOf(const Params& p, const Request& request, int page) {
  const Indices all{p.pages.data, 1, p.pages.wide};
  return all[request.index * p.pages_row + Int64{page} * p.pages.stride];
}

inline Int64 CacheOffset(const Params& p, const Strided& cache,
                         const Request& request, int kv_head, int key) {
  const Int64 head = kv_head * cache.head;
  if (p.page_size == 0)
    return CacheRow(p, request) * cache.batch + head + key * cache.token;
  return PageOf(p, request, key / p.page_size) * cache.batch + head +
         key % p.page_size * cache.token;
}

// The row of the rotary tables for one of a request's new tokens.
inline Int64 RotaryPosition(const Params& p, const Request& request,
                            int query) {
  const Preparation& prepare = p.preparation;
  if (prepare.positions.data != nullptr)
    return prepare.positions[request.first_token + query];
  const Int64 offset = prepare.position_offset.data != nullptr
                           ? prepare.position_offset[request.index]
                           : 0;
  return Position(p, request, query) + offset;
}

// One channel of a vector after rotary embedding; `read` gives any channel.
template <class Read>
float Rotated(const Preparation& prepare, Int64 position, int channel,
              Read read) {
  const int pairs = prepare.rotary_pairs;
  if (channel >= 2 * pairs) return read(channel);
  const bool second = prepare.interleaved ? channel % 2 != 0 : channel >= pairs;
  const int distance = prepare.interleaved ? 1 : pairs;
  const int first = second ? channel - distance : channel;
  const int pair = prepare.interleaved ? channel / 2 : first;
  const float other = second ? read(first) : -read(first + distance);
  return read(channel) * prepare.cos.At(position, pair) +
         other * prepare.sin.At(position, pair);
}

}  // namespace graft::attention
