// A tile of rows in shared memory.
#pragma once

#include "graft/backends/cuda/tile/ptx.cuh"
#include "graft/backends/cuda/tile/row_pitch.h"

namespace graft::cuda {

// Each `kCount` rows lie `stride` elements apart in global memory. With
// `kOnce`, they leave the L2 cache first. With `kHoles`, a row whose address is
// null is zero.
template <int kCount, bool kOnce, bool kHoles = false>
struct RowRuns {
  Int64 stride;
};

// Rows of `kWidth` elements, padded with zeros to `kPadded`. Rows start on the
// 128-byte lines that asynchronous copies move whole, and their 16-byte chunks
// are permuted so that eight rows use different banks. With `kPanelRows`, the
// first lines of that many rows lie together, then their second lines: that is
// how TMA and warpgroup products have them.
template <class T, int kWidth, int kPadded, int kCopyBytes, int kPanelRows = 0>
struct RowTile {
  static constexpr int kPitch = RowPitch(kPadded * sizeof(T));
  static constexpr int kLine = kPitch < 128 ? kPitch : 128;

  // Where a byte of a row lies.
  static unsigned Offset(unsigned row, unsigned byte) {
    const unsigned plain =
        kPanelRows == 0 ? row * kPitch + byte
                        : (byte / 128 * kPanelRows + row) * 128 + byte % 128;
    return plain ^ (row * kLine / 128 % (kLine / 16) * 16);
  }

  // The same from the Offset of another place: `rows` is a multiple of 8, and
  // `bytes` shares no bit with that place's byte. Constants fold into
  // addresses.
  static unsigned Move(unsigned offset, unsigned rows, unsigned bytes) {
    static_assert(kPanelRows == 0);
    // Knowing its bits, the compiler would merge the sum into the exclusive or.
    asm("" : "+r"(offset));
    return (offset ^ bytes % kLine) + (rows * kPitch + bytes / kLine * kLine);
  }

  // This lane's address for the four matrices in 16 rows of 32 bytes, when the
  // second matrix is beside the first, or below it.
  static unsigned Across(const char* tile, unsigned row, unsigned byte) {
    const unsigned lane = threadIdx.x % 32;
    return SharedAddress(tile) +
           Move(Offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16), row, byte);
  }
  static unsigned Down(const char* tile, unsigned row, unsigned byte) {
    const unsigned lane = threadIdx.x % 32;
    return SharedAddress(tile) +
           Move(Offset(lane % 16, lane / 16 * 16), row, byte);
  }

  // `kThreads` threads copy `valid_rows` rows and zero the rest. All call
  // `source(a, b)` alike for the first element of row a + b. If `kWidth` is not
  // `kPadded`, `width` may stand in for it.
  template <int kRows, int kThreads, class Source>
  static void Load(char* tile, unsigned thread, int valid_rows,
                   Int64 channel_stride, Source source, int width = kWidth) {
    Load<kRows, kThreads>(tile, thread, valid_rows, channel_stride, source,
                          RowRuns<1, false>{}, width);
  }

  // It asks `source` only for the start of each run.
  template <int kRows, int kThreads, class Source, int kRun, bool kOnce,
            bool kHoles>
  static void Load(char* tile, unsigned thread, int valid_rows,
                   Int64 channel_stride, Source source,
                   RowRuns<kRun, kOnce, kHoles> runs, int width = kWidth) {
    constexpr int kPerChunk = kCopyBytes / sizeof(T);
    // The threads of a row cover one line, or two if those lie together.
    constexpr unsigned kSpan =
        kPitch % 256 == 0 && kPanelRows == 0 ? 256 : kLine;
    constexpr unsigned kAcross =
        kSpan / kCopyBytes < kThreads ? kSpan / kCopyBytes : kThreads;
    constexpr int kDown = kThreads / kAcross;
    // Copies that pass through registers must not all be in flight at once, and
    // the warps that fill panels have few registers.
    constexpr bool kAsynchronous = __CUDA_ARCH__ >= 800 && kCopyBytes >= 8;
    constexpr bool kWalks = kRun > kDown && kRun % kDown == 0;
    const int first_row = thread / kAcross;
    const int first_channel = thread % kAcross * kPerChunk;
    const Int64 unit = kPerChunk == 1 ? channel_stride : 1;
    const T* from = nullptr;
#pragma unroll(!kAsynchronous ? 1 : kPanelRows == 0 ? kRows : 2)
    for (int down = 0; down < kRows; down += kDown) {
      from =
          kWalks && down % kRun != 0
              ? from + kDown * runs.stride
              : source(first_row, down) + (kWalks ? first_channel * unit : 0);
      // Or else the compiler works out each address anew.
      if constexpr (kWalks) asm("" : "+l"(from));
      const int row = first_row + down;
      if ((kRows % kDown != 0 && row >= kRows) ||
          (kThreads % kAcross != 0 && first_row == kDown))
        continue;
#pragma unroll
      for (int across = 0; across < kPadded; across += kAcross * kPerChunk) {
        const int channel = first_channel + across;
        if (kPadded % (kAcross * kPerChunk) != 0 && channel >= kPadded)
          continue;
        const unsigned offset =
            Offset(first_row + down % 8, channel * sizeof(T)) +
            down / 8 * 8 * (kPanelRows == 0 ? kPitch : 128);
        const auto* chunk = reinterpret_cast<const char*>(
            from + (kWalks ? across : channel) * unit);
        const bool valid = row < valid_rows && (!kHoles || from != nullptr) &&
                           (kWidth == kPadded || channel < width);
        if constexpr (kOnce && kCopyBytes == 16) {
          StreamChunk(tile, 0, chunk, valid, offset);
        } else {
          CopyChunk<kCopyBytes>(tile, offset, chunk, valid);
        }
      }
    }
  }
};

}  // namespace graft::cuda
