#pragma once

// An interpreter of PTX, with which tests run GPU kernels on the CPU. Global memory is the process's own.
//
// Blocks run one after the other, and each warp runs as far ahead as barriers allow. Shared and local memory start as
// NaN. An `.approx` instruction loses about as many bits as NVIDIA documents, though not the same bits as a GPU.
// Every failure is an `fsdpc::Error` that names the kernel and the instruction.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace fsdpc::ptx {

struct Dim3 {
  uint32_t x = 1;
  uint32_t y = 1;
  uint32_t z = 1;
};

struct Parameter {
  size_t offset;
  size_t bytes;
};

struct Launch {
  Dim3 grid = {};
  Dim3 block = {};
  /// The address of each parameter's value, as for `cuLaunchKernel`.
  void *const *arguments = nullptr;
  size_t dynamicSharedBytes = 0;
  /// If set, it is asked before each access to global memory, and a refusal ends the launch.
  /// Adjacent accesses of a warp come as one range.
  std::function<bool(const void *address, size_t bytes, bool writes)> allows = {};
};

struct Code;

struct Kernel {
  /// Several threads may launch at once.
  void launch(const Launch &launch) const;

  std::string name;
  std::vector<Parameter> parameters;
  /// The most threads in a block, from `.maxntid` or `.reqntid`.
  uint32_t maxThreads = 1024;
  std::shared_ptr<const Code> code;
};

class Module {
public:
  /// Decodes every kernel, and throws at the first instruction that the interpreter does not know.
  explicit Module(std::string_view text);

  const std::vector<Kernel> &kernels() const { return kernels_; }
  /// Returns null if there is no such kernel.
  const Kernel *find(std::string_view name) const;

private:
  std::vector<Kernel> kernels_;
};

} // namespace fsdpc::ptx
