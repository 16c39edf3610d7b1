#pragma once

#include "runtime/checkpoint/Index.h"

#include <functional>

namespace fsdpc {

/// Reads a checkpoint. No byte reaches the caller before its checksum has matched; where one does
/// not, it throws `DamagedCheckpoint`.
class CheckpointReader {
public:
  /// Reads the manifest, and checks that every file is there and has its size.
  explicit CheckpointReader(std::filesystem::path folder);

  const std::filesystem::path &folder() const { return folder_; }
  const CheckpointIndex &index() const { return index_; }

  /// Some bytes of a tensor that is spread over the files or, with `rank`, is in that rank's.
  struct Range {
    std::string key;
    int64_t firstByte = 0;
    int64_t bytes = 0;
    std::optional<size_t> rank = std::nullopt;
  };
  /// With a null target, it only verifies.
  void read(const Range &range, std::byte *target) const;

  /// What is not finite in the files of every `stride`th rank from `firstRank` on. It reads them only if the
  /// manifest does not say.
  Nonfinite findNonfinite(size_t firstRank = 0, size_t stride = 1) const;

  void verifyHeader(size_t rank) const;
  /// Every byte of every file, and that no tensor lacks a part.
  void verifyAll() const;

private:
  /// Returns how many of the range's bytes the piece holds.
  int64_t readPiece(size_t rank, const SavedPiece &piece, const Range &range, std::byte *target) const;
  void checked(const std::function<void()> &work) const;

  std::filesystem::path folder_;
  CheckpointIndex index_;
  mutable std::vector<std::byte> block_;
};

} // namespace fsdpc
