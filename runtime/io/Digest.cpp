#include "runtime/io/Digest.h"

#include "runtime/support/Error.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>
#include <vector>

namespace fsdpc {

std::string digestOf(std::span<const Extent> extents) {
  constexpr int64_t kMaxWholeBytes = 256 << 20;
  constexpr int64_t kBlockBytes = 64 << 10;
  constexpr int64_t kSampledBlocks = 1024;
  int64_t totalBytes = 0;
  for (const Extent &extent : extents)
    totalBytes += extent.bytes;

  uint64_t digest = 0;
  std::vector<std::byte> buffer(kBlockBytes);
  for (const Extent &extent : extents) {
    const std::string heading = concat(extent.label, ":", extent.bytes);
    digest = XXH3_64bits_withSeed(heading.data(), heading.size(), digest);
    const int64_t blocks = (extent.bytes + kBlockBytes - 1) / kBlockBytes;
    const int64_t wanted =
        totalBytes <= kMaxWholeBytes ? blocks : std::min(blocks, 3 + (extent.bytes / (totalBytes / kSampledBlocks)));
    for (int64_t number = 0; number < wanted; ++number) {
      const int64_t start = (wanted == blocks ? number : number * (blocks - 1) / (wanted - 1)) * kBlockBytes;
      const std::span block = std::span(buffer).first(std::min(kBlockBytes, extent.bytes - start));
      extent.file->readAt(extent.offsetBytes + start, block);
      digest = XXH3_64bits_withSeed(block.data(), block.size(), digest);
    }
  }
  return concat(std::hex, std::setfill('0'), std::setw(16), digest);
}

} // namespace fsdpc
