#pragma once

#include "runtime/exec/Backend.h"

namespace fsdpc::cuda {

/// What a process sees of a GPU.
struct Gpu {
  std::string name;
  std::string uuid;
  /// Such as 90.
  int arch = 0;
};

struct ChosenGpu {
  int index = 0;
  /// Whether any two ranks of the job have the same GPU.
  bool isAnyShared = false;
};

/// Collective. If `listGpus` throws on any rank, or a rank has no GPU that is new enough and its own, it throws an
/// `AgreedError` on all.
ChosenGpu chooseGpu(const Meeting &meeting, const DeviceRequest &request,
                    const std::function<std::vector<Gpu>()> &listGpus);

} // namespace fsdpc::cuda
