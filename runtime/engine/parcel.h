// Tensors that go between host and device in one copy, while the host goes on.
#pragma once

#include <map>
#include <string>

#include "graft/backends/calls/sample_rules.h"
#include "graft/ir/builder.h"
#include "graft/runtime/plan.h"

namespace graft::engine {

// Where each lies. They follow each other, at the sizes of a launch.
class Parcel {
 public:
  Placement Add(int buffer, const std::string& name, const Type& type);

  // The fields as they lie at some sizes.
  class Fields {
   public:
    // Null if there is none of that name.
    template <class T>
    T* Find(const std::string& name) const {
      const auto found = offsets_.find(name);
      return found == offsets_.end()
                 ? nullptr
                 : reinterpret_cast<T*>(base_ + found->second);
    }

   private:
    friend class Parcel;
    friend class Courier;
    std::byte* base_ = nullptr;
    int64_t bytes_ = 0;
    std::map<std::string_view, int64_t> offsets_;
  };

  Fields At(const SymbolValues& sizes) const;

 private:
  std::vector<std::pair<std::string, Dim>> units_;  // Of kBoundAlignment bytes.
};

// A buffer on the device and its copy on the host, which grow on need.
class Courier {
 public:
  explicit Courier(Device& device) : device_(device) {}

  // Makes room for the parcel at its largest sizes, unless that is huge.
  absl::Status Reserve(const Parcel& parcel, const SymbolRanges& ranges);
  // Waits for the last copy, and gives the host's side. Both may move.
  absl::StatusOr<Parcel::Fields> Open(const Parcel& parcel,
                                      const SymbolValues& sizes);
  void* on_device() const { return on_device_.get(); }

  // These two queue a copy of what was opened.
  absl::Status Send() { return Copy(on_device_.get(), on_host_.get()); }
  absl::Status Fetch(const void* from) { return Copy(on_host_.get(), from); }
  absl::Status Wait();

  double waited_seconds() const { return waited_seconds_; }

 private:
  absl::Status Grow(int64_t bytes);
  absl::Status Copy(void* to, const void* from);

  Device& device_;
  Buffer on_host_;
  Buffer on_device_;
  std::unique_ptr<Marker> marker_;
  int64_t room_ = 0;
  int64_t bytes_ = 0;
  double waited_seconds_ = 0;
};

// The buffers of an engine's plans.
enum BufferNumber : uint8_t {
  kParcelBuffer,
  kLogitsBuffer,
  kPickedBuffer,  // A token for each row of logits.
  // The same memory. Under its own number, it is written without a copy.
  kNextPickedBuffer,
  kScoresBuffer,
  kFirstPoolBuffer,
};

inline constexpr const char* kSettingsField = "settings";

// A graph with the places of its inputs and outputs.
struct PlacedGraph {
  Graph graph;
  LoweringOptions layout;
  Parcel parcel;
};

class ParcelBuilder : public Builder {
 public:
  Value PlacedInput(const std::string& name, const Type& type,
                    const Placement& placement);
  // An input in the parcel.
  Value Field(const std::string& name, const Type& type);
  void PlacedOutput(const std::string& name, Value value,
                    const Placement& placement);
  // Adds the field kSettingsField, a sampling::Settings for each row.
  Value Pick(const Sample& op, Value logits);
  absl::StatusOr<PlacedGraph> FinishPlaced(SymbolRanges symbols);

 private:
  PlacedGraph placed_;
  std::vector<std::pair<std::string, Value>> outputs_;
};

}  // namespace graft::engine
