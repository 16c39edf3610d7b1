#pragma once

#include "runtime/device/Device.h"
#include "runtime/exec/AtenOperator.h"
#include "runtime/state/Manifest.h"

namespace fsdpc {

/// One call in a program. It keeps its arguments ready while their addresses and sizes stay the same.
class CallSite {
public:
  /// Throws if neither the device nor ATen has a kernel for the operator.
  CallSite(const SiteInfo &info, const Manifest &manifest, Device &device,
           const std::map<std::string, Kernel> &generated);

  /// For the profile.
  const std::string &name() const { return name_; }
  const std::string &origin() const { return info_.origin; }

  struct Operands {
    std::vector<c10::IValue> arguments;
    std::vector<at::Tensor> results;
    /// Whether the call's condition does not hold, or it is a derivative of nothing.
    bool isSkipped = false;
    bool hasEmptyInput = false;
    uint64_t randomKey = 0;
  };
  /// `addresses` holds the inputs, then the results. `sizesVersion` changes whenever `sizes` does.
  std::shared_ptr<const Operands> bind(void *const *addresses, std::span<const int64_t> sizes, uint64_t sizesVersion);
  /// For work on the compute stream.
  void run(const Operands &operands);

  // A call that binds dimensions has three steps in place of `run`. Its operands are bound again before the last.
  bool binds() const { return !info_.binds.empty(); }
  /// For work on the compute stream.
  std::vector<at::Tensor> runAllocating(const Operands &operands);
  /// Writes what the call has bound into `dims`. Throws if a size is outside its bounds.
  void measure(const Operands &operands, std::span<const at::Tensor> yielded, std::span<int64_t> dims) const;
  /// For work on the compute stream.
  void place(const Operands &operands, std::span<const at::Tensor> yielded);

private:
  Operands operandsFor(std::span<const int64_t> sizes) const;
  int64_t sizeIn(std::span<const at::Tensor> yielded, int64_t dim) const;
  void skip(const Operands &operands) const;
  void runSeeded(const Operands &operands, const std::function<void()> &call);
  [[noreturn]] void fail(const std::exception &error) const;

  const SiteInfo &info_;
  const Manifest &manifest_;
  Device &device_;
  std::string name_;
  Kernel kernel_;
  std::optional<AtenOperator> aten_;

  std::vector<void *> addresses_;
  std::optional<uint64_t> sizesVersion_;
  std::shared_ptr<const Operands> operands_;
};

} // namespace fsdpc
