#pragma once

#include "runtime/device/AlignedMapping.h"
#include "runtime/device/Device.h"

namespace fsdpc {

/// Private host memory into which a device copies without holding up the caller.
class HostPages {
public:
  HostPages(Device &device, size_t size);

  std::span<std::byte> bytes() const { return mapping_.bytes(); }
  /// Lets the system take the pages back, with their contents, should it need them.
  void offer() const;

private:
  /// With an aligned start, the pages that a copy makes resident are the same in every run.
  AlignedMapping mapping_;
  std::shared_ptr<void> pin_;
};

} // namespace fsdpc
