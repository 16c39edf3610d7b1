#pragma once

#include "runtime/device/Device.h"

namespace fsdpc {

enum class GemmLibrary : uint8_t {
  OneDnn,
  /// Whatever PyTorch was built with. It is there to measure what oneDNN is worth.
  Aten,
};

/// "onednn" or "aten".
GemmLibrary gemmLibraryNamed(std::string_view name);

std::unique_ptr<Device> makeCpuDevice(GemmLibrary library = GemmLibrary::OneDnn);

} // namespace fsdpc
