#pragma once

#include "schema/Fields.h"

#include <cstdint>

namespace fsdpc::schema {

/// Where a tensor is stored. The numbers are those of the dialect's spaces and of the planner's tiers.
enum class Space : uint8_t { Device, Host, Disk };

/// Where a rank stores its part of a segment's state.
struct Places {
  Space weights = Space::Device;
  Space gradient = Space::Device;
  Space state = Space::Device;
  /// Whether the host's processor runs the update's kernels, in place of the GPU.
  bool updatesOnHost = false;
  FSDPC_FIELDS(weights, gradient, state, updatesOnHost)

  bool operator==(const Places &) const = default;
};

/// Direct I/O moves whole pages, and so everything that is offloaded starts on one.
inline constexpr int64_t kPageBytes = 4096;
constexpr int64_t alignedToPage(int64_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

/// On the CPU: the staging buffer through which one stream reads and writes the disk.
inline constexpr int64_t kCpuStagingBytes = int64_t{8} << 20;

} // namespace fsdpc::schema
