// The threads that work out one row of a fused instruction.
#pragma once

#include "graft/backends/cuda/tile/ptx.cuh"

namespace graft::cuda {

// Neighbouring elements, aligned to their size or to 16 bytes.
template <class T, int kWidth>
class Chunk {
 public:
  struct Elements {
    T at[kWidth];
  };

  Chunk() = default;
  explicit Chunk(const Elements& elements)
      : words_(__builtin_bit_cast(Words, elements)) {}
  explicit Chunk(const T* from)
      : words_(*reinterpret_cast<const Words*>(from)) {}

  T operator[](int i) const {
    if constexpr (kSame<T, BFloat16> && kWidth > 1) {
      // Taken from its word, an element is widened by one shift or mask.
      struct Pairs {
        unsigned at[kWidth / 2];
      };
      return {static_cast<UInt16>(__builtin_bit_cast(Pairs, words_).at[i / 2] >>
                                  16 * (i % 2))};
    } else {
      return __builtin_bit_cast(Elements, words_).at[i];
    }
  }
  void Store(void* to) const { *static_cast<Words*>(to) = words_; }

  // The compiler may split a plain load or store into words of four bytes, but
  // not these. `Fetch` gives the elements in turn, and loads all with the
  // first.
  T Fetch(const T* from, int i) {
#pragma unroll
    for (int word = 0; i == 0 && word < kBytes / sizeof(Word); ++word)
      words_.at[word] = __ldca(reinterpret_cast<const Word*>(from) + word);
    return (*this)[i];
  }
  void StoreGlobal(void* to) const {
#pragma unroll
    for (int i = 0; i < kBytes / sizeof(Word); ++i)
      __stwb(static_cast<Word*>(to) + i, words_.at[i]);
  }

 private:
  static constexpr int kBytes = sizeof(Elements);
  using Word = decltype(ZeroChunk<(kBytes < 16 ? kBytes : 16)>());
  struct Words {
    Word at[kBytes / sizeof(Word)];
  };

  Words words_;
};

// A thread takes `kWidth` neighbouring elements in each round. Callbacks get an
// element's position in the row and its slot among those of the thread. Teams
// of more than a warp meet at the block's barrier, so all must make each call,
// unless they work `kApart`.
template <int kThreads, int kLength, int kWidth, bool kUnrolled,
          bool kApart = false>
class RowTeam {
 public:
  static constexpr int kRounds = (kLength / kWidth + kThreads - 1) / kThreads;

  // A thread's elements of a row, in registers.
  template <class T>
  struct Held {
    Chunk<T, kWidth> chunks[kRounds];

    T operator[](int slot) const {
      return chunks[slot / kWidth][slot % kWidth];
    }
  };

  static bool leads() { return threadIdx.x % kThreads == 0; }

  template <class T>
  static Held<T> Hold(const T* row) {
    Held<T> held{};
    EachRound([&](int x, int round) {
      held.chunks[round] = Chunk<T, kWidth>(row + x);
    });
    return held;
  }

  // The same for elements that lie anywhere, which `load(x)` gives.
  template <class Load>
  static auto HoldEach(Load load) {
    struct {
      decltype(load(0)) at[kRounds * kWidth];
      auto operator[](int slot) const { return at[slot]; }
    } held{};
    EachRound([&](int x, int round) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        held.at[round * kWidth + i] = load(x + i);
    });
    return held;
  }

  // Every thread gets the result. A barrier must come between two runs of the
  // same call.
  template <class T, class Combine, class Element>
  static T Fold(T folded, Combine combine, Element element) {
    EachRound([&](int x, int round) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        folded = combine(folded, element(x + i, round * kWidth + i));
    });
    folded = AcrossLanes(folded, combine);
    if constexpr (kThreads > 32) {
      __shared__ T of_warp[32];
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = folded;
      if constexpr (kApart) {
        SyncThreadsOf<kThreads>(1 + threadIdx.x / kThreads);
      } else {
        __syncthreads();
      }
      const T* own = of_warp + threadIdx.x / kThreads * (kThreads / 32);
      folded = own[0];
#pragma unroll
      for (int warp = 1; warp < kThreads / 32; ++warp)
        folded = combine(folded, own[warp]);
    }
    return folded;
  }

  // `place(x, chunk)` stores the elements from x on.
  template <class T, class Element, class Place>
  static void Write(Element element, Place place) {
    EachRound([&](int x, int round) {
      typename Chunk<T, kWidth>::Elements elements;
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        elements.at[i] = Narrow<T>(element(x + i, round * kWidth + i));
      place(x, Chunk<T, kWidth>(elements));
    });
  }

 private:
  template <class Visit>
  static void EachRound(Visit visit) {
#pragma unroll(kUnrolled ? kRounds : 1)
    for (int round = 0; round < kRounds; ++round) {
      const int x = (round * kThreads + threadIdx.x % kThreads) * kWidth;
      if (kLength % (kThreads * kWidth) == 0 || x < kLength) visit(x, round);
    }
  }
};

}  // namespace graft::cuda
