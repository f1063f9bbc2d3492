// A decoder's state table in JSON reports.
#pragma once

#include "graft/passes/state_table.h"
#include "graft/runtime/json.h"

namespace graft {

inline Json StateAsJson(const StateTable& table) {
  Json list = Json::array();
  for (const StateTensor& tensor : table) {
    list.push_back({{"name", tensor.name},
                    {"kind", Name(tensor.kind)},
                    {"type", tensor.type.ToString()},
                    {"bytes", tensor.bytes}});
    if (tensor.kind == StateKind::kWindowed)
      list.back()["window"] = tensor.window;
  }
  return list;
}

}  // namespace graft
