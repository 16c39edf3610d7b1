#include "runtime/device/cuda/GeneratedKernels.h"

#include "runtime/device/Generated.h"
#include "runtime/device/cuda/KernelLibrary.h"
#include "runtime/support/Error.h"

namespace fsdpc::cuda {
namespace {

bool launchGenerated(const LoadedKernel &kernel, CUstream stream, const KernelCall &call) {
  GeneratedCall work(call);
  const auto [blocks, threads] = work.extent;
  if (blocks > INT32_MAX)
    throw Error("its ", blocks, " blocks are more than a GPU's grid holds");
  c10::SmallVector<void *, 48> arguments;
  for (int64_t &number : work.numbers)
    arguments.push_back(&number);
  for (void *&tensor : work.tensors)
    arguments.push_back(static_cast<void *>(&tensor));
  if (blocks > 0)
    kernel.launch({static_cast<unsigned>(blocks), static_cast<unsigned>(threads)}, stream, arguments.data());
  return true;
}

} // namespace

LoadedCode loadGeneratedKernels(const GeneratedCode &code, CUstream stream) {
  if (code.names.empty())
    return {};
  const KernelLibrary library(code.code, "the generated kernels");
  LoadedCode loaded;
  for (const std::string &name : code.names) {
    if (name.starts_with(FSDPC_UPDATE_PREFIX))
      loaded.updates[name] = {library.load(name)};
    else
      loaded.calls[name] = std::bind_front(launchGenerated, library.load(name), stream);
  }
  return loaded;
}

} // namespace fsdpc::cuda
