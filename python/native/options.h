// The arguments with which sessions, decoders and engines are made.
#pragma once

#include "native.h"

namespace graft::python {

using Tokens = std::vector<int64_t>;

// device, arm, kernel, capacity, batch, bounds as (symbol, min, max), pins as
// (sites, arm, kernel), devices and split_keys.
using Request =
    std::tuple<std::string, std::string, Text, int64_t, int64_t,
               std::vector<std::tuple<std::string, int64_t, int64_t>>,
               std::vector<std::tuple<std::string, Text, Text>>, Text, int64_t>;

// Points into the request.
class Options {
 public:
  explicit Options(const Request& request, int64_t prompt_chunk = 0) {
    const auto& [device, arm, kernel, capacity, batch, bounds, pins, devices,
                 split_keys] = request;
    for (const auto& [symbol, min, max] : bounds)
      bounds_.push_back({symbol.c_str(), min, max});
    for (const auto& [sites, its_arm, its_kernel] : pins)
      pins_.push_back({sites.c_str(), OrNull(its_arm), OrNull(its_kernel)});
    options_ = {sizeof(options_), device.c_str(), arm.c_str(),
                OrNull(kernel),   capacity,       batch,
                bounds_.data(),   bounds_.size(), pins_.data(),
                pins_.size(),     prompt_chunk};
    options_.devices = OrNull(devices);
    options_.split_keys = split_keys;
  }

  const graft_options* get() const { return &options_; }
  const graft_options* ForSession(bool no_copies,
                                  const std::optional<uint64_t>& seed) {
    options_.seed = seed ? &*seed : nullptr;
    options_.no_copies = no_copies ? 1 : 0;
    return &options_;
  }

 private:
  std::vector<graft_bound> bounds_;
  std::vector<graft_pin> pins_;
  graft_options options_ = {};
};

// A DLPack type's code and bits.
using Half = std::optional<std::tuple<uint8_t, uint8_t>>;

// Points into itself.
class Conversion {
 public:
  explicit Conversion(const Half& half) {
    if (half) type_ = {std::get<0>(*half), std::get<1>(*half), 1};
  }

  // Null for the model's own type.
  const DLDataType* get() const { return type_ ? &*type_ : nullptr; }

 private:
  std::optional<DLDataType> type_;
};

}  // namespace graft::python
