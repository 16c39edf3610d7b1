#pragma once

#include "runtime/comm/Backend.h"
#include "runtime/device/cuda/CudaDevice.h"

namespace fsdpc::cuda {

struct ChosenGpu {
  int index = 0;
  /// Whether any two ranks of the job have the same GPU.
  bool isAnyShared = false;
};

/// Collective. If `listGpus` throws on any rank, or a rank has no GPU that is new enough and its own, it throws an
/// `AgreedError` on all.
ChosenGpu chooseGpu(const Rendezvous &rendezvous, const DeviceRequest &request,
                    const std::function<std::vector<Gpu>()> &listGpus);

} // namespace fsdpc::cuda
