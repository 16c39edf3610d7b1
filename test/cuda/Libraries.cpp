// Kernels that are loaded through the driver. They run on the interpreter of PTX.

#include "test/cuda/Devices.h"
#include "test/cuda/Rules.h"
#include "test/cuda/Streams.h"
#include "test/ptx/Ptx.h"

#include <cuda.h>

#include <cstring>
#include <iostream>
#include <map>

using namespace fsdpc::standin;

/// A `CUfunction` points to this too.
struct CUkern_st {
  fsdpc::ptx::Kernel kernel;
  bool isLoaded = false;
  size_t maxDynamicSharedBytes = 48 << 10;
};

struct CUlib_st {
  std::map<std::string, CUkern_st> kernels;
};

namespace {

/// `image` is PTX, or a fat binary that holds it uncompressed.
std::string_view findPtx(const void *image) {
  struct FatBinaryHeader {
    uint32_t magic;
    uint16_t version;
    uint16_t headerBytes;
    uint64_t contentBytes;
  };
  constexpr uint32_t kMagic = 0xBA55ED50;
  FatBinaryHeader header = {};
  std::memcpy(&header, image, sizeof(header));
  const auto *text = static_cast<const char *>(image);
  if (header.magic != kMagic)
    return text;
  const size_t start = std::string_view(text, header.headerBytes + header.contentBytes).find("\n.version ");
  return start != std::string_view::npos ? text + start : "";
}

CUkern_st &kernelOf(CUfunction function) { return *reinterpret_cast<CUkern_st *>(function); }

} // namespace

extern "C" {

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option * /*jitOptions*/, void ** /*jitValues*/,
                           unsigned /*jitCount*/, CUlibraryOption * /*options*/, void ** /*values*/,
                           unsigned /*count*/) {
  try {
    const fsdpc::ptx::Module module(findPtx(image));
    *library = new CUlib_st();
    for (const fsdpc::ptx::Kernel &kernel : module.kernels())
      (*library)->kernels[kernel.name] = {kernel};
    return CUDA_SUCCESS;
  } catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return CUDA_ERROR_INVALID_PTX;
  }
}

CUresult cuLibraryUnload(CUlibrary library) {
  delete library;
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
  const auto found = library->kernels.find(name);
  if (found == library->kernels.end())
    return CUDA_ERROR_NOT_FOUND;
  *kernel = &found->second;
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
  useContext();
  kernel->isLoaded = !isPlanted("skip:cuKernelGetFunction");
  *function = reinterpret_cast<CUfunction>(kernel);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
    return CUDA_ERROR_NOT_SUPPORTED;
  kernelOf(function).maxDynamicSharedBytes = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX,
                        unsigned blockY, unsigned blockZ, unsigned sharedBytes, CUstream stream, void **arguments,
                        void ** /*extra*/) {
  constexpr unsigned kMaxGridHeight = 65535;
  useContext();
  const auto &[kernel, isLoaded, maxSharedBytes] = kernelOf(function);
  require(isLoaded, "lazy-loading", kernel.name + " is loaded only by its first launch");
  const unsigned threads = blockX * blockY * blockZ;
  if (gridX == 0 || gridX > INT32_MAX || gridY == 0 || gridZ == 0 || std::max(gridY, gridZ) > kMaxGridHeight ||
      threads == 0 || threads > kernel.maxThreads || sharedBytes > maxSharedBytes)
    return CUDA_ERROR_INVALID_VALUE;
  std::vector<std::string> values;
  values.reserve(kernel.parameters.size());
  for (const fsdpc::ptx::Parameter &parameter : kernel.parameters)
    values.emplace_back(static_cast<const char *>(*arguments++), parameter.bytes);
  const auto run = [=, kernel = kernel]() mutable {
    std::vector<void *> addresses(values.size());
    std::ranges::transform(values, addresses.begin(), [](std::string &value) { return value.data(); });
    const auto declare = [](const void *address, size_t bytes, bool writes) {
      touch(address, bytes, writes);
      return true;
    };
    kernel.launch({{gridX, gridY, gridZ}, {blockX, blockY, blockZ}, addresses.data(), sharedBytes, declare});
    return true;
  };
  return static_cast<CUresult>(launch(stream, {kernel.name, run}));
}

} // extern "C"
