// The interpreter for C, and so for ctypes. After a result of null or -1, `fsdpc_ptx_error` says why.

#include "runtime/support/Error.h"
#include "test/ptx/Ptx.h"

namespace {

using fsdpc::ptx::Dim3;
using fsdpc::ptx::Kernel;
using fsdpc::ptx::Module;

thread_local std::string lastError;

template <typename Result, typename Body> Result attempt(Result failure, Body body) {
  try {
    return body();
  } catch (const std::exception &error) {
    lastError = error.what();
    return failure;
  }
}

} // namespace

extern "C" {

struct fsdpc_ptx_range {
  uintptr_t start;
  size_t bytes;
};

const char *fsdpc_ptx_error() { return lastError.c_str(); }

Module *fsdpc_ptx_parse(const char *text) {
  return attempt<Module *>(nullptr, [&] { return new Module(text); });
}

void fsdpc_ptx_free(Module *module) { delete module; }

/// Returns null after the last kernel.
const Kernel *fsdpc_ptx_kernel(const Module *module, size_t number) {
  return number < module->kernels().size() ? &module->kernels()[number] : nullptr;
}

const char *fsdpc_ptx_name(const Kernel *kernel) { return kernel->name.c_str(); }

/// Returns 0 after the last parameter.
size_t fsdpc_ptx_parameter_bytes(const Kernel *kernel, size_t number) {
  return number < kernel->parameters.size() ? kernel->parameters[number].bytes : 0;
}

/// Unless `allowed` is null, each byte of global memory that the kernel touches must lie in one of its ranges.
int fsdpc_ptx_launch(const Kernel *kernel, const Dim3 *grid, const Dim3 *block, size_t dynamicSharedBytes,
                     void *const *arguments, const fsdpc_ptx_range *allowed, size_t allowedCount) {
  fsdpc::ptx::Launch launch{*grid, *block, arguments, dynamicSharedBytes};
  if (allowed != nullptr)
    launch.allows = [&](const void *address, size_t bytes, bool /*writes*/) {
      const auto start = reinterpret_cast<uintptr_t>(address);
      return std::any_of(allowed, allowed + allowedCount, [&](const fsdpc_ptx_range &range) {
        return start >= range.start && start + bytes <= range.start + range.bytes;
      });
    };
  return attempt(-1, [&] {
    kernel->launch(launch);
    return 0;
  });
}
}
