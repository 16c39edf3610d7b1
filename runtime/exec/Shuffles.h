#pragma once

// Which bytes the collectives on activations move. All ranks have a source, and a target, at the same place in the
// arena.

#include "runtime/comm/Communicator.h"
#include "runtime/state/Manifest.h"

namespace fsdpc {

/// `fsdp.shuffle`, whose reference describes the parts.
struct Shuffle {
  struct Dim {
    /// -1 for none.
    int64_t number = -1;
    bool isFolded = false;
  };
  int64_t elementBytes = 1;
  /// With the joined dimension and the split one both whole. If they are the same, the shuffle regroups, and these are
  /// the source's shape and then the target's.
  Shape wholeShape;
  Dim joined;
  Dim split;
  std::byte *source = nullptr;
  std::byte *target = nullptr;

  std::span<std::byte> sentBy(ProcessGroup group, int rank) const;
  std::vector<Piece> piecesFor(ProcessGroup group, int rank) const;
};

/// `fsdp.dispatch`. A rank's own rows are sorted by expert. Those that it receives are too, and then by their rank.
struct Dispatch {
  bool goesBack = false;
  int64_t experts = 1;
  int64_t rowBytes = 0;
  int64_t maxRows = 0;
  std::byte *source = nullptr;
  std::byte *target = nullptr;

  /// `ends` is [ranks, experts], and says where each expert's rows end among a rank's own.
  std::vector<Piece> piecesFor(ProcessGroup group, int rank, std::span<const int32_t> ends) const;
};

} // namespace fsdpc
