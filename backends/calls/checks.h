// The rules for a packed call's indices. The CPU and a CUDA kernel both apply
// them before anything is written.
#pragma once

#include "graft/backends/calls/params.h"

namespace graft::attention {

// A Fault's `what`.
enum Rule : unsigned char {
  kKeyLength,
  kQueryStarts,
  kQueryTotal,
  kQueryBound,
  kKeyStarts,
  kCapacity,
  kKeyBound,
  kMaskWidth,
  kKeysBelowQueries,
  kKeysWithoutPast,
  kKeptPrefix,
  kPositionOffset,
  kPosition,
  kSlotRange,
  kSlotTwice,
  kPageRange,
  kPageMissing,
  kPageTwice,
  kPageShared,
};

struct Limits {
  int tokens = 0;
  bool all_tokens_live = false;  // Else the requests may cover fewer.
  bool has_past = false;
  bool checks_slots = false;
  int max_queries = 0;
  int max_keys = 0;
  int mask_keys = 0;
  int cache_rows = 0;  // Slots or pages.
  int pages_per_request = 0;
  int positions = 0;  // Rows of the rotary tables.
};

// A fault with `instruction` 1 unless the rule holds.
inline Fault Require(bool holds, Rule rule, Int64 index, Int64 extent,
                     Int64 where) {
  return holds ? Fault{} : Fault{1, rule, index, extent, where};
}

inline Fault FirstOf(const Fault& a) { return a; }

template <class... Rest>
Fault FirstOf(const Fault& a, const Rest&... rest) {
  return a.instruction != 0 ? a : FirstOf(rest...);
}

// After these, FindRequest is safe.
inline Fault CheckStarts(const Params& p, const Limits& limits, int b) {
  const Int64 q0 = p.query_starts[b];
  const Int64 q1 = p.query_starts[b + 1];
  const Int64 k0 = p.key_starts[b];
  const Int64 k1 = p.key_starts[b + 1];
  const bool must_end = b + 1 == p.batch && limits.all_tokens_live;
  return FirstOf(Require(b == 0 ? q0 == 0 : q0 >= 0, kQueryStarts, q0, 0, b),
                 Require(q1 >= q0, kQueryStarts, q1, 0, b + 1),
                 Require(must_end ? q1 == limits.tokens : q1 <= limits.tokens,
                         kQueryTotal, q1, limits.tokens, b + 1),
                 Require(b == 0 ? k0 == 0 : k0 >= 0, kKeyStarts, k0, 0, b),
                 Require(k1 >= k0, kKeyStarts, k1, 0, b + 1));
}

inline Fault CheckRequest(const Params& p, const Limits& limits,
                          const Request& request) {
  const int b = request.index;
  const Int64 keys = request.keys;
  const Preparation& prepare = p.preparation;
  const Int64 kept = p.kept_prefix.data != nullptr ? p.kept_prefix[b] : 0;
  const Int64 offset =
      prepare.position_offset.data != nullptr ? prepare.position_offset[b] : 0;
  const Int64 slot = limits.checks_slots ? p.slots[b] : 0;
  return FirstOf(
      Require(request.queries <= limits.max_queries, kQueryBound,
              request.queries, limits.max_queries, b),
      Require(limits.has_past || keys == request.queries, kKeysWithoutPast,
              keys, request.queries, b),
      Require(keys <= p.keys, kCapacity, keys, p.keys, b),
      Require(keys <= limits.max_keys, kKeyBound, keys, limits.max_keys, b),
      Require(keys <= limits.mask_keys, kMaskWidth, keys, limits.mask_keys, b),
      Require(prepare.new_key.data == nullptr || keys >= request.queries,
              kKeysBelowQueries, keys, request.queries, b),
      Require(kept >= 0, kKeptPrefix, kept, 0, b),
      Require(offset >= 0 && offset < Int64{1} << 62, kPositionOffset, offset,
              0, b),
      Require(!limits.checks_slots || (slot >= 0 && slot < limits.cache_rows),
              kSlotRange, slot, limits.cache_rows, b));
}

// For a request that passed CheckRequest, in a call with rotary tables.
inline Fault CheckPosition(const Params& p, const Limits& limits,
                           const Request& request, int query) {
  const Int64 position = RotaryPosition(p, request, query);
  return Require(position >= 0 && position < limits.positions, kPosition,
                 position, limits.positions, request.first_token + query);
}

inline Fault CheckPage(const Params& p, const Limits& limits,
                       const Request& request, int entry, Int64 page) {
  return FirstOf(
      Require(page >= -1 && page < limits.cache_rows, kPageRange, page,
              limits.cache_rows, request.index),
      Require(page != -1 || Int64{entry} * p.page_size >= request.keys,
              kPageMissing, entry, request.keys, request.index));
}

// The `nth` page that a request appends to, or -1 if there are fewer. For one
// that passed CheckRequest, in a paged call with new keys.
inline Int64 AppendedPage(const Params& p, const Request& request, int nth) {
  const int keys = static_cast<int>(request.keys);
  const Int64 entry = Int64{(keys - request.queries) / p.page_size} + nth;
  return request.queries > 0 && entry * p.page_size < keys
             ? PageOf(p, request, static_cast<int>(entry))
             : -1;
}

inline bool AppendsToPages(const Params& p) {
  return p.page_size > 0 && p.preparation.new_key.data != nullptr;
}

}  // namespace graft::attention
