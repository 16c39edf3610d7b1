#pragma once

// What the communicators for host memory share, so that they give the same bits.

#include "runtime/comm/Communicator.h"

namespace fsdpc {

/// Gathers go in one ordered series, and reductions in another.
constexpr size_t laneOf(Collective kind) {
  return kind == Collective::AllGather || kind == Collective::Broadcast ? 0 : 1;
}

/// An all-gather, as the pieces that `rank` takes.
std::vector<Piece> piecesOfGather(ProcessGroup group, int rank, const std::vector<Transfer> &bucket);
/// Cuts each shard into a slice for each member, in place.
std::vector<Piece> slicesOf(ProcessGroup group, const std::vector<Transfer> &bucket);

/// Sums are of float32 or float64, and maxima of float64. `results` may be either of the others.
void combineValues(Reduction reduction, c10::ScalarType dtype, std::byte *results, const std::byte *a,
                   const std::byte *b, size_t bytes);

} // namespace fsdpc
