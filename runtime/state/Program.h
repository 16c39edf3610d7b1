#pragma once

#include "runtime/state/Manifest.h"

#include <fsdpc/program_abi.h>

#include <memory>

namespace fsdpc {

/// Compiled code and its manifest.
class Program {
public:
  /// A program that is linked into this process.
  explicit Program(const fsdpc_program &descriptor);
  /// A program that `fsdp-compile --emit=library` wrote.
  static std::shared_ptr<const Program> load(const std::string &path);

  const Manifest &manifest() const { return manifest_; }
  fsdpc_function &function(std::string_view name) const;
  const FunctionInfo &signatureOf(std::string_view name) const;
  fsdpc_rule &rule(size_t number) const { return *descriptor_.rules[number]; }
  const void *kernels() const { return descriptor_.kernels; }
  /// The CPU's form of the update kernels of a program for CUDA, by their names. Empty unless the host updates.
  std::map<std::string, void *> hostUpdates() const;
  /// The table of sizes for a batch with these dimensions, and for a part with these elements.
  std::vector<int64_t> evaluateSizes(std::span<const int64_t> dims, int rank, int64_t firstElement = 0,
                                     int64_t elements = 0) const;
  /// The bytes that the program holds for a buffer; empty if they come from the weights.
  std::span<const std::byte> valueOf(const BufferInfo &buffer) const;

private:
  std::shared_ptr<void> library_;
  const fsdpc_program &descriptor_;
  Manifest manifest_;
};

} // namespace fsdpc
