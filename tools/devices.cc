// `graft devices`.
#include "graft/runtime/devices.h"

#include "graft/backends/cpu/vector/vector.h"
#include "graft/backends/cuda/cuda_device.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"
#include "graft/tools/site_list.h"

namespace graft::tools {

absl::StatusOr<std::shared_ptr<Device>> ChosenDevice(
    const Arguments& arguments) {
  if (arguments.devices)
    return OpenDevices(*arguments.devices,
                       {.split_keys = arguments.split_keys});
  GRAFT_ASSIGN_OR_RETURN(std::shared_ptr<Device> device,
                         OpenDevice(arguments.device));
  if (arguments.device == "auto" &&
      Describe(*device).backend == Backend::kCpu) {
    for (const absl::Status& cause : cuda::UnusableGpus())
      fmt::print(stderr, "Running on the CPU: {}\n", Message(cause));
  }
  return device;
}

std::string NameOf(const Device& device) {
  const int ranks = PlaceOf(device).ranks;
  const std::string first = Describe(device).ToString();
  return ranks == 1 ? first
                    : fmt::format("{} ranks, the first on {}", ranks, first);
}

absl::Status Devices(const Arguments& arguments) {
  const FlashArmCapability capability = ProductionCapability();
  Json json = {{"devices", Json::array()},
               {"libraries", Json::array()},
               {"kernels", Json::array()}};
  std::vector<Row> rows = {{"Devices"}};
  for (const DeviceInfo& device : capability.topology) {
    json["devices"].push_back({{"device", device.ToString()},
                               {"name", device.name},
                               {"sm", device.sm}});
    rows.push_back({"  " + device.ToString(), device.name});
    if (device.backend != Backend::kCpu) continue;
    json["devices"].back().update(
        {{"threads", ThreadCount()}, {"vectors", cpu::InstructionSet()}});
    rows.back().back() += fmt::format(
        "; {}, {}", Counted(ThreadCount(), "thread"), cpu::InstructionSet());
  }
  rows.push_back({"CUDA"});
  for (const auto& [name, version] : cuda::Survey()) {
    const std::string detail =
        version.ok() ? *version : Message(version.status());
    json["libraries"].push_back(
        {{"name", name}, {"found", version.ok()}, {"detail", detail}});
    rows.push_back({"  " + name, (version.ok() ? "" : "missing: ") + detail});
  }
  rows.push_back({"Kernels"});
  for (const KernelEnvelope& kernel : capability.kernels) {
    std::vector<std::string> hosts;
    for (const DeviceInfo& device : capability.topology) {
      if (device.backend == kernel.backend && kernel.sm.Contains(device.sm))
        hosts.push_back(device.ToString());
    }
    const std::string dtypes = Join(kernel.dtypes, ", ", [](DType dtype) {
      return std::string(Name(dtype));
    });
    json["kernels"].push_back({{"name", kernel.name}, {"devices", hosts}});
    rows.push_back(
        {"  " + kernel.name,
         fmt::format(
             "{}; {}", dtypes,
             hosts.empty()
                 ? fmt::format("needs a GPU of sm_{} or newer", kernel.sm.min)
                 : "runs on " + Join(hosts, ", "))});
  }
  arguments.json ? PrintJson(json) : PrintTable(rows);
  return absl::OkStatus();
}

}  // namespace graft::tools
