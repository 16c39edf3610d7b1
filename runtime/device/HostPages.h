#pragma once

#include "runtime/device/Device.h"

namespace fsdpc {

/// Private host memory into which a device copies without holding up the caller.
class HostPages {
public:
  HostPages(Device &device, size_t bytes);
  HostPages(const HostPages &) = delete;
  HostPages &operator=(const HostPages &) = delete;
  ~HostPages();

  std::span<std::byte> bytes() const { return bytes_; }
  /// Lets the system take the pages back, with their contents, should it need them.
  void offer() const;

private:
  std::span<std::byte> mapping_;
  std::span<std::byte> bytes_;
  std::shared_ptr<void> pin_;
};

} // namespace fsdpc
