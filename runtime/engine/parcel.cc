#include "graft/runtime/engine/parcel.h"

#include <bit>
#include <chrono>

#include "graft/ir/support/status.h"

namespace graft::engine {

Placement Parcel::Add(int buffer, const std::string& name, const Type& type) {
  Dim offset;
  for (const auto& [field, units] : units_) offset = offset + units;
  const int64_t each = kBoundAlignment / SizeOf(type.dtype);
  units_.emplace_back(name,
                      FloorDiv(ElementCount(type.shape) + (each - 1), each));
  return {buffer, offset * each};
}

Parcel::Fields Parcel::At(const SymbolValues& sizes) const {
  Fields fields;
  for (const auto& [name, units] : units_) {
    fields.offsets_[name] = fields.bytes_;
    fields.bytes_ += units.Evaluate(sizes).value_or(0) * kBoundAlignment;
  }
  return fields;
}

absl::Status Courier::Grow(int64_t bytes) {
  if (bytes <= room_) return absl::OkStatus();
  room_ = 0;
  const auto room =
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(bytes)));
  GRAFT_ASSIGN_OR_RETURN(on_host_, device_.AllocatePinned(room));
  GRAFT_ASSIGN_OR_RETURN(on_device_, device_.Allocate(room));
  GRAFT_ASSIGN_OR_RETURN(marker_, device_.NewMarker());
  room_ = room;
  return absl::OkStatus();
}

absl::Status Courier::Reserve(const Parcel& parcel,
                              const SymbolRanges& ranges) {
  constexpr int64_t kMostReserved = 16 << 20;
  SymbolValues most;
  for (const auto& [name, range] : ranges) most[name] = range.max;
  return Grow(std::min(parcel.At(most).bytes_, kMostReserved));
}

absl::StatusOr<Parcel::Fields> Courier::Open(const Parcel& parcel,
                                             const SymbolValues& sizes) {
  GRAFT_RETURN_IF_ERROR(Wait());
  Parcel::Fields fields = parcel.At(sizes);
  GRAFT_RETURN_IF_ERROR(Grow(fields.bytes_));
  bytes_ = fields.bytes_;
  fields.base_ = static_cast<std::byte*>(on_host_.get());
  return fields;
}

absl::Status Courier::Copy(void* to, const void* from) {
  GRAFT_RETURN_IF_ERROR(device_.Copy(to, from, bytes_));
  return marker_ == nullptr ? absl::OkStatus() : marker_->Set();
}

absl::Status Courier::Wait() {
  if (marker_ == nullptr) return absl::OkStatus();
  const auto start = std::chrono::steady_clock::now();
  absl::Status status = marker_->Wait();
  waited_seconds_ +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start)
          .count();
  return status;
}

Value ParcelBuilder::PlacedInput(const std::string& name, const Type& type,
                                 const Placement& placement) {
  placed_.layout.inputs.push_back(placement);
  return Input(name, type);
}

Value ParcelBuilder::Field(const std::string& name, const Type& type) {
  return PlacedInput(name, type, placed_.parcel.Add(kParcelBuffer, name, type));
}

void ParcelBuilder::PlacedOutput(const std::string& name, Value value,
                                 const Placement& placement) {
  placed_.layout.outputs.push_back(placement);
  outputs_.emplace_back(name, value);
}

Value ParcelBuilder::Pick(const Sample& op, Value logits) {
  using sampling::Settings;
  if (!status().ok()) return {};
  const Dim rows = type(logits).shape[0];
  const Placement words = placed_.parcel.Add(
      kParcelBuffer, kSettingsField,
      {DType::kI64, {rows, sizeof(Settings) / sizeof(int64_t)}});
  const auto member = [&](const char* name, DType dtype, size_t offset) {
    const auto elements = [&](size_t bytes) {
      return static_cast<int64_t>(bytes) / SizeOf(dtype);
    };
    return PlacedInput(
        name, {dtype, {rows}},
        {kParcelBuffer,
         words.offset * elements(sizeof(int64_t)) + elements(offset),
         {elements(sizeof(Settings))}});
  };
  return Add(
      op,
      {logits,
       member("temperature", DType::kF32, offsetof(Settings, temperature)),
       member("top_p", DType::kF32, offsetof(Settings, top_p)),
       member("top_k", DType::kI64, offsetof(Settings, top_k)),
       member("seed", DType::kI64, offsetof(Settings, seed)),
       member("draw", DType::kI64, offsetof(Settings, draw)),
       member("min_p", DType::kF32, offsetof(Settings, min_p))},
      "next_tokens");
}

absl::StatusOr<PlacedGraph> ParcelBuilder::FinishPlaced(SymbolRanges symbols) {
  GRAFT_ASSIGN_OR_RETURN(placed_.graph, Finish(outputs_, std::move(symbols)));
  return std::move(placed_);
}

}  // namespace graft::engine
