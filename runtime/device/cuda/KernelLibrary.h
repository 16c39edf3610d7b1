#pragma once

// Loads and launches kernels through the driver: both those of Kernels.cu and those that the compiler generates.

#include <cuda.h>

#include <memory>
#include <string>

namespace fsdpc::cuda {

struct LaunchGrid {
  unsigned blocks = 1;
  unsigned threads = 1;
  unsigned sharedBytes = 0;
  unsigned blocksY = 1;
};

/// A kernel that is loaded on one GPU. It keeps its library alive.
class LoadedKernel {
public:
  LoadedKernel(std::shared_ptr<CUlib_st> library, CUfunction function)
      : library_(std::move(library)), function_(function) {}

  /// `arguments` points to each of the kernel's arguments.
  void launch(LaunchGrid grid, CUstream stream, void **arguments) const;

  /// Each argument must have exactly the type of the kernel's parameter.
  template <typename... Arguments> void operator()(LaunchGrid grid, CUstream stream, Arguments... arguments) const {
    void *pointers[] = {static_cast<void *>(&arguments)...};
    launch(grid, stream, pointers);
  }

private:
  std::shared_ptr<CUlib_st> library_;
  CUfunction function_;
};

class KernelLibrary {
public:
  /// `code` is a fat binary, or PTX that ends with a zero byte. Errors call it by `description`.
  KernelLibrary(const void *code, std::string description);

  /// Loads a kernel on the current GPU now. One that is loaded only at its first launch may have to wait for a
  /// running collective, which in turn waits for another rank.
  LoadedKernel load(const std::string &name) const;

private:
  std::string action_;
  std::shared_ptr<CUlib_st> library_;
};

} // namespace fsdpc::cuda
