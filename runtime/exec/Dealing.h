#pragma once

// How whole tensors are dealt out to single ranks and come back: `fsdpc_gather` and `fsdpc_scatter`.

#include "runtime/comm/Communicator.h"
#include "runtime/state/Manifest.h"

namespace fsdpc {

/// A tensor that one rank works on whole. Both addresses are at the same place in every rank's arena.
struct DealtTensor {
  int rank = 0;
  int64_t elementBytes = 0;
  Split split;
  std::byte *part = nullptr;
  std::byte *whole = nullptr;
};

/// For a broadcast within each replica, as rank `self` issues it.
std::vector<Piece> piecesToGather(std::span<const DealtTensor> tensors, const Mesh &mesh, int self);
/// For a broadcast among all ranks.
std::vector<Piece> piecesToScatter(std::span<const DealtTensor> tensors, const Mesh &mesh, int self);

} // namespace fsdpc
