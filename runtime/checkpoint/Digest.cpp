#include "runtime/checkpoint/Digest.h"

#include "runtime/support/Error.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <iomanip>

namespace fsdpc {

uint64_t digestTermOf(std::vector<Extent> extents, DigestShare share) {
  constexpr int64_t kBlockBytes = 4 << 20;
  std::ranges::sort(extents, {}, &Extent::label);
  uint64_t sum = 0;
  int64_t turn = 0;
  std::vector<std::byte> buffer(kBlockBytes);
  for (const Extent &extent : extents) {
    // An empty extent has one empty block, so that its label counts.
    for (int64_t start = 0; start < std::max<int64_t>(extent.bytes, 1); start += kBlockBytes) {
      if (turn++ % share.count != share.index)
        continue;
      const std::string heading = concat(extent.label, ":", extent.bytes, ":", start);
      const std::span block = std::span(buffer).first(std::min(kBlockBytes, extent.bytes - start));
      extent.file->readAt(extent.offsetBytes + start, block);
      sum += XXH3_64bits_withSeed(block.data(), block.size(), XXH3_64bits(heading.data(), heading.size()));
    }
  }
  return sum;
}

std::string formatDigest(uint64_t digest) { return concat(std::hex, std::setfill('0'), std::setw(16), digest); }

} // namespace fsdpc
