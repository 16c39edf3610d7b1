#include "runtime/device/offload/DiskPass.h"

#include "runtime/support/Error.h"
#include "schema/Spaces.h"

#include <algorithm>
#include <array>
#include <map>

namespace fsdpc {
namespace {

using schema::alignedToPage;
using schema::kPageBytes;

int64_t pageStartOf(int64_t offset) { return offset / kPageBytes * kPageBytes; }

struct alignas(kPageBytes) Page {
  std::array<std::byte, kPageBytes> bytes;
};

} // namespace

void DiskFailure::note(const std::string &message) {
  const std::scoped_lock lock(mutex_);
  message_ = message_.empty() ? message : message_;
}

std::string DiskFailure::message() const {
  const std::scoped_lock lock(mutex_);
  return message_;
}

/// What the stream's own thread does between the chunks' work.
struct DiskPass::Progress {
  struct Range {
    int64_t fileOffset;
    std::span<std::byte> bytes;
    bool reads;
    bool writes;
  };

  static constexpr size_t kReadsAhead = 2;
  static constexpr size_t kMaxPartialPages = 64;

  DiskFile &file;
  DiskFailure &failure;
  std::span<std::byte> staging;
  std::vector<std::vector<Range>> chunks = {{}};
  size_t nextToRead = 0;
  /// By slot.
  std::array<std::vector<std::future<void>>, kSlots> requests = {};
  /// A page that a range covers only in part is shared with its neighbour. Such bytes wait here, by their pages and
  /// their offsets in them, until they can be merged with what the file has.
  std::map<int64_t, std::map<int64_t, std::vector<std::byte>>> partialPages = {};

  int64_t slotBytes() const { return std::ssize(staging) / kSlots; }

  void await(std::vector<std::future<void>> &started) const {
    for (std::future<void> &request : std::exchange(started, {})) {
      try {
        request.get();
      } catch (const Error &error) {
        failure.note(error.what());
      }
    }
  }

  void startReads(size_t chunk) {
    await(requests[chunk % kSlots]);
    for (const auto &[offset, bytes, reads, writes] : chunks[chunk]) {
      const int64_t start = pageStartOf(offset);
      const auto size = static_cast<size_t>(alignedToPage(offset + std::ssize(bytes)) - start);
      if (reads && failure.message().empty())
        requests[chunk % kSlots].push_back(file.read(start, {bytes.data() - (offset - start), size}));
    }
  }

  void keepPartial(int64_t offset, std::span<const std::byte> bytes) {
    if (!bytes.empty())
      partialPages[pageStartOf(offset)][offset % kPageBytes].assign(bytes.begin(), bytes.end());
  }

  void startWrites(size_t chunk) {
    for (const auto &[offset, bytes, reads, writes] : chunks[chunk]) {
      if (!writes || !failure.message().empty())
        continue;
      const int64_t head = std::min(alignedToPage(offset) - offset, std::ssize(bytes));
      const int64_t whole = pageStartOf(std::ssize(bytes) - head);
      keepPartial(offset, bytes.first(head));
      keepPartial(offset + head + whole, bytes.subspan(head + whole));
      if (whole > 0)
        requests[chunk % kSlots].push_back(file.write(offset + head, bytes.subspan(head, whole)));
    }
    if (partialPages.size() >= kMaxPartialPages)
      mergePartialPages();
  }

  void mergePartialPages() {
    std::vector<Page> pages(partialPages.size());
    std::vector<std::future<void>> started;
    started.reserve(pages.size());
    for (auto page = pages.begin(); const auto &[start, pieces] : partialPages)
      started.push_back(file.read(start, (page++)->bytes));
    await(started);
    for (auto page = pages.begin(); const auto &[start, pieces] : partialPages) {
      for (const auto &[offset, bytes] : pieces)
        std::ranges::copy(bytes, page->bytes.begin() + offset);
      started.push_back(file.write(start, (page++)->bytes));
    }
    await(started);
    partialPages.clear();
  }

  void prepare(size_t chunk) {
    if (chunk > 0)
      startWrites(chunk - 1);
    // A chunk that is only written needs its slot no earlier than its turn.
    for (; nextToRead < std::min(chunk + kReadsAhead + 1, chunks.size()) &&
           (nextToRead == chunk || std::ranges::any_of(chunks[nextToRead], &Range::reads));
         ++nextToRead)
      startReads(nextToRead);
    await(requests[chunk % kSlots]);
    if (!failure.message().empty())
      for (const Range &range : chunks[chunk])
        std::ranges::fill(range.bytes, std::byte{0});
  }

  void finish() {
    startWrites(chunks.size() - 1);
    mergePartialPages();
    for (std::vector<std::future<void>> &ofSlot : requests)
      await(ofSlot);
  }
};

DiskPass::DiskPass(DiskFile &file, DiskFailure &failure, std::span<std::byte> staging)
    : progress_(std::make_shared<Progress>(Progress{file, failure, staging})) {}

int64_t DiskPass::chunkBytes(int64_t ranges) const { return progress_->slotBytes() - (2 * kPageBytes * ranges); }

std::byte *DiskPass::stage(int64_t fileOffset, int64_t bytes, bool reads, bool writes) {
  const int64_t slot = std::ssize(work_) % kSlots * progress_->slotBytes();
  const int64_t start = usedBytes_ + (fileOffset % kPageBytes);
  usedBytes_ = alignedToPage(start + bytes);
  return progress_->chunks.back()
      .emplace_back(Progress::Range{fileOffset, progress_->staging.subspan(slot + start, bytes), reads, writes})
      .bytes.data();
}

void DiskPass::endChunk(std::function<void()> queueWork) {
  work_.push_back(std::move(queueWork));
  progress_->chunks.emplace_back();
  usedBytes_ = 0;
}

void DiskPass::queueOn(Stream &stream) && {
  progress_->chunks.pop_back();
  if (work_.empty())
    return;
  for (size_t chunk = 0; chunk < work_.size(); ++chunk) {
    stream.runOnHost([progress = progress_, chunk] { progress->prepare(chunk); });
    work_[chunk]();
  }
  stream.runOnHost([progress = progress_] { progress->finish(); });
}

} // namespace fsdpc
