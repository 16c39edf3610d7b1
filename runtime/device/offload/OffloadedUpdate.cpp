// How an `Offload` streams state through the update's kernels.

#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/offload/Offload.h"

#include <ATen/core/Tensor.h>

namespace fsdpc {

void Offload::streamThrough(Stream &stream, std::span<const UpdateRange> ranges, const ApplyUpdate &apply) {
  const auto isOnDisk = [&](const void *tensor) { return spaceOf(tensor) == Space::Disk; };
  const auto needsDisk = [&](const UpdateRange &range) {
    return std::ranges::any_of(std::span(range.tensors).first(range.tensorCount), isOnDisk);
  };
  // Kernels reach the host's memory by themselves.
  if (std::ranges::none_of(ranges, needsDisk))
    return apply({ranges.begin(), ranges.end()});

  DiskPass pass = beginPass(stream);
  std::vector<UpdateRange> chunk;
  for (const UpdateRange &range : ranges) {
    if (!needsDisk(range)) {
      chunk.push_back(range);
      continue;
    }
    int64_t elementBytes = 0;
    for (size_t number = 0; number < range.tensorCount; ++number)
      elementBytes += isOnDisk(range.tensors[number]) ? range.elementBytes[number] : 0;
    // With chunks that are multiples of the CPU's own, the squares are summed as they are on the device.
    const int64_t fitting = pass.chunkBytes(static_cast<int64_t>(range.tensorCount)) / elementBytes;
    const int64_t step = fitting - (fitting > cpu::kUpdateChunkElements ? fitting % cpu::kUpdateChunkElements : 0);
    for (int64_t first = 0; first < range.elements; first += step) {
      UpdateRange &part = chunk.emplace_back(range.slice(first, std::min(step, range.elements - first)));
      for (size_t number = 0; number < part.tensorCount; ++number) {
        void *&tensor = part.tensors[number];
        // The first tensor is the gradient, which no kernel writes.
        if (const Block *block = findBlock(tensor); isOnDisk(tensor))
          tensor = pass.stage(block->fileOffset_ + (static_cast<std::byte *>(tensor) - block->bytes_.data()),
                              part.elements * part.elementBytes[number], /*reads=*/true, /*writes=*/number > 0);
      }
      pass.endChunk([&apply, parts = std::exchange(chunk, {})] { apply(parts); });
    }
  }
  std::move(pass).queueOn(stream);
  if (!chunk.empty())
    apply(std::move(chunk));
}

void Offload::update(Stream &stream, std::span<const UpdateRange> ranges, const double *scale, const double *skip,
                     double *squares) {
  // The CPU runs a larger range on all its threads, and another stream's thread would start a team of its own for that.
  const bool isBesideCompute = device_.torchDevice().is_cpu() && &stream != &device_.computeStream();
  streamThrough(stream, ranges, [&](std::vector<UpdateRange> parts) {
    stream.run([=, this, parts = std::move(parts)] {
      if (!isBesideCompute)
        return device_.update(parts, scale, skip, squares, /*adds=*/true);
      for (const UpdateRange &part : parts) {
        for (int64_t first = 0; first < part.elements; first += cpu::kUpdateChunkElements) {
          const UpdateRange piece = part.slice(first, std::min(cpu::kUpdateChunkElements, part.elements - first));
          device_.update({&piece, 1}, scale, skip, squares, /*adds=*/true);
        }
      }
    });
  });
}

void Offload::updateOnHost(Stream &stream, std::span<const UpdateRange> ranges, const std::shared_ptr<void> &numbers,
                           const double *scale, const double *skip, double *squares) {
  struct Words {
    double scale;
    double skip;
    double squares;
  };
  if (!words_)
    words_.emplace(device_, sizeof(Words));
  auto *words = reinterpret_cast<Words *>(words_->bytes().data());
  const auto copyWord = [&](double *target, const double *source) {
    device_.copyBytes(stream, reinterpret_cast<std::byte *>(target), std::as_bytes(std::span(source, 1)));
  };
  copyWord(&words->scale, scale);
  copyWord(&words->squares, squares);
  if (skip != nullptr)
    copyWord(&words->skip, skip);
  streamThrough(stream, ranges, [&](std::vector<UpdateRange> parts) {
    stream.runOnHost([words, numbers, maySkip = skip != nullptr, parts = std::move(parts)] {
      if (!maySkip || words->skip == 0)
        words->squares = cpu::update(parts, words->scale, words->squares);
    });
  });
  copyWord(squares, &words->squares);
}

} // namespace fsdpc
