#include "runtime/comm/Backend.h"

#include "runtime/comm/Agreement.h"
#include "runtime/device/cpu/CpuDevice.h"
#include "runtime/device/cpu/StressDevice.h"
#include "runtime/support/Error.h"
#include "runtime/support/Module.h"

namespace fsdpc {

Backend openBackend(const Rendezvous &rendezvous, const DeviceRequest &request) {
  Backend backend{nullptr, rendezvous.communicator, request.replays};
  decltype(&fsdpc_open_cuda) openCuda = nullptr;
  const std::string error = errorOf([&] {
    if (request.target == "cpu" && request.sharesGpus)
      throw Error("only ranks that train on GPUs can share them");
    if (request.target == "cpu")
      backend.device = request.isStressed ? makeStressDevice(request.gemm) : std::make_unique<CpuDevice>(request.gemm);
    else if (request.target != "cuda")
      throw Error("the device must be 'cpu' or 'cuda', not '", request.target, "'");
    else if (request.isStressed)
      throw Error("the stress mode is for the CPU");
    else
      openCuda = reinterpret_cast<decltype(openCuda)>(findInModule("libfsdpc_cuda.so", "fsdpc_open_cuda", "CUDA"));
  });
  const auto said = [](bool flag) { return flag ? "yes" : "no"; };
  agree(*rendezvous.communicator, {.call = "starting",
                                   .error = error,
                                   .facts = {{"the device", request.target},
                                             {"sharing GPUs", said(request.sharesGpus)},
                                             {"CUDA graphs", said(request.replays)},
                                             {"the stress mode", said(request.isStressed)}}});
  if (openCuda != nullptr)
    openCuda(rendezvous, request, backend);
  return backend;
}

} // namespace fsdpc
