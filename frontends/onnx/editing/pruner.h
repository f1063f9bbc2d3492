// Removes from a model what an edit has left without a use.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "graft/frontends/onnx/protos.h"

namespace graft::onnx {

// What was never noted to have a use stays, with all that it reads.
class Pruner {
 public:
  // Before an edit.
  void NoteUses(pb::ModelProto& model);

  // An output that the edit has put out of use.
  void Retire(const std::string& name) { used_.insert(name); }
  void Prune(pb::ModelProto& model) const;

 private:
  void Prune(pb::GraphProto& graph) const;

  absl::flat_hash_set<std::string> used_;
  absl::flat_hash_set<std::string> called_;
};

}  // namespace graft::onnx
