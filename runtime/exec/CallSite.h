#pragma once

#include "runtime/device/Device.h"
#include "runtime/exec/AtenOperator.h"
#include "runtime/program/Manifest.h"

namespace fsdpc {

/// One call in a program. It keeps its arguments ready while their addresses and sizes stay the same.
class CallSite {
public:
  /// Throws if neither the device nor ATen has the operator.
  CallSite(const SiteInfo &info, const Manifest &manifest, Device &device);

  /// `addresses` holds the inputs, then the results. `sizesVersion` changes whenever `sizes` does.
  void run(void *const *addresses, std::span<const int64_t> sizes, uint64_t sizesVersion, uint64_t microBatchSeed);

private:
  void bind(std::span<const int64_t> sizes);

  const SiteInfo &info_;
  const Manifest &manifest_;
  Device &device_;
  Kernel kernel_;
  std::optional<AtenOperator> aten_;

  std::vector<void *> addresses_;
  std::optional<uint64_t> sizesVersion_;
  std::vector<c10::IValue> arguments_;
  std::vector<at::Tensor> results_;
};

} // namespace fsdpc
