// A hash that is the same in every process, for names of stored things.
// Header-only, so that only its users need xxHash.
#pragma once

#include <spdlog/fmt/fmt.h>

#include <string>
#include <string_view>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace graft {

class Digest {
 public:
  Digest& Add(std::string_view bytes) {
    const XXH128_hash_t part = XXH3_128bits(bytes.data(), bytes.size());
    parts_.append(reinterpret_cast<const char*>(&part), sizeof(part));
    return *this;
  }

  // 32 digits.
  std::string Hex() const {
    const XXH128_hash_t whole = XXH3_128bits(parts_.data(), parts_.size());
    return fmt::format("{:016x}{:016x}", whole.high64, whole.low64);
  }

 private:
  std::string parts_;
};

}  // namespace graft
