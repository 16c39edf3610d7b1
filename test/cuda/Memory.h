#pragma once

// GPU memory is host memory behind a protection key, which only the GPU's thread holds. No address is used twice.

#include <cstddef>
#include <memory>

namespace fsdpc::standin {

/// False where the processor or the kernel has no protection keys. The host can then touch GPU memory unnoticed.
bool protectsGpuMemory();
void gainAccessToGpuMemory();

/// Whether the GPU can reach all of these bytes.
bool isReachable(const void *start, size_t bytes);
/// Returns null unless the bytes lie in one shareable allocation of `cuMemCreate`.
/// That must not be unmapped while the result lives.
std::shared_ptr<void> holdShareable(const void *start, size_t bytes);

} // namespace fsdpc::standin
