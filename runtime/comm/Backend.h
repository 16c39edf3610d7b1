#pragma once

#include "runtime/comm/Rendezvous.h"
#include "runtime/device/Device.h"

namespace fsdpc {

/// Where a rank is to compute.
struct DeviceRequest {
  /// "cpu" or "cuda".
  std::string target = "cpu";
  /// Of the GPU. Without it, the rank's place on its host decides.
  std::optional<int> index = std::nullopt;
  /// The oldest GPU that will do, such as 80.
  int64_t cudaArch = 0;
  bool sharesGpus = false;
  /// Whether a steady step is recorded and replayed, where the device can.
  bool replays = true;
  bool isStressed = false;
  std::string gemm = "auto";
};

/// The communicator may use the device, and so ends first.
struct Backend {
  std::unique_ptr<Device> device;
  std::shared_ptr<Communicator> communicator;
  bool replays = true;
};

/// Collective. If any rank lacks its device, it throws an `AgreedError` on all.
Backend openBackend(const Rendezvous &rendezvous, const DeviceRequest &request);

/// What libfsdpc_cuda.so provides for that.
extern "C" void fsdpc_open_cuda(const Rendezvous &rendezvous, const DeviceRequest &request, Backend &backend);

} // namespace fsdpc
