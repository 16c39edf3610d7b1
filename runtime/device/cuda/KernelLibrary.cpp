#include "runtime/device/cuda/KernelLibrary.h"

#include "runtime/device/cuda/Driver.h"

namespace fsdpc::cuda {

void LoadedKernel::launch(LaunchGrid grid, CUstream stream, void **arguments) const {
  checkDriver(DRIVER(cuLaunchKernel)(function_, grid.blocks, grid.blocksY, 1, grid.threads, 1, 1, grid.sharedBytes,
                                     stream, arguments, nullptr),
              "launch a kernel");
}

KernelLibrary::KernelLibrary(const void *code, std::string description) : action_("load " + std::move(description)) {
  const auto unload = DRIVER(cuLibraryUnload);
  CUlibrary library = nullptr;
  checkDriver(DRIVER(cuLibraryLoadData)(&library, code, nullptr, nullptr, 0, nullptr, nullptr, 0), action_.c_str());
  library_ = {library, unload};
}

LoadedKernel KernelLibrary::load(const std::string &name) const {
  CUkernel kernel = nullptr;
  CUfunction function = nullptr;
  checkDriver(DRIVER(cuLibraryGetKernel)(&kernel, library_.get(), name.c_str()), action_.c_str());
  checkDriver(DRIVER(cuKernelGetFunction)(&function, kernel), action_.c_str());
  return {library_, function};
}

} // namespace fsdpc::cuda
