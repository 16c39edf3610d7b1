#include "runtime/cuda/GeneratedKernels.h"

#include "runtime/cuda/KernelLibrary.h"
#include "runtime/device/Generated.h"

namespace fsdpc::cuda {
namespace {

bool launchGenerated(const LoadedKernel &kernel, CUstream stream, const KernelCall &call) {
  constexpr int64_t kPerBlock = int64_t{FSDPC_BLOCK_THREADS} * FSDPC_THREAD_ELEMENTS;
  GeneratedCall work(call);
  c10::SmallVector<void *, 48> arguments;
  for (int64_t &number : work.numbers)
    arguments.push_back(&number);
  for (void *&tensor : work.tensors)
    arguments.push_back(static_cast<void *>(&tensor));
  const int64_t blocks = work.reduces ? work.rows : (work.elements + kPerBlock - 1) / kPerBlock;
  kernel.launch({static_cast<unsigned>(std::clamp<int64_t>(blocks, 1, INT32_MAX)), FSDPC_BLOCK_THREADS}, stream,
                arguments.data());
  return true;
}

} // namespace

std::map<std::string, Kernel> loadGeneratedKernels(const GeneratedCode &code, CUstream stream) {
  if (code.names.empty())
    return {};
  const KernelLibrary library(code.code, "the generated kernels");
  std::map<std::string, Kernel> kernels;
  for (const std::string &name : code.names)
    kernels[name] = std::bind_front(launchGenerated, library.load(name), stream);
  return kernels;
}

} // namespace fsdpc::cuda
