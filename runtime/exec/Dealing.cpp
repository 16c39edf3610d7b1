#include "runtime/exec/Dealing.h"

namespace fsdpc {

std::vector<Piece> piecesToGather(std::span<const DealtTensor> tensors, const Mesh &mesh, int self) {
  std::vector<Piece> pieces;
  for (const auto &[rank, elementBytes, split, part, whole] : tensors) {
    for (int shard = 0; shard < mesh.shards; ++shard) {
      // A rank that has the whole tensor copies it from itself.
      if (split.countIn(shard) == 0 || (split.isWhole() && shard != rank % mesh.shards))
        continue;
      pieces.push_back({shard, part, rank == self ? whole + (split.firstIn(shard) * elementBytes) : nullptr,
                        split.countIn(shard) * elementBytes, ProcessGroup{rank, 1, 1}});
    }
  }
  return pieces;
}

std::vector<Piece> piecesToScatter(std::span<const DealtTensor> tensors, const Mesh &mesh, int self) {
  std::vector<Piece> pieces;
  for (const auto &[rank, elementBytes, split, part, whole] : tensors) {
    if (split.isWhole()) {
      pieces.push_back({rank, whole, part, split.elements * elementBytes});
      continue;
    }
    for (int shard = 0; shard < mesh.shards; ++shard)
      if (split.countIn(shard) > 0)
        pieces.push_back({rank, whole + (split.firstIn(shard) * elementBytes),
                          shard == self % mesh.shards ? part : nullptr, split.countIn(shard) * elementBytes,
                          ProcessGroup{shard, mesh.shards, mesh.ranks / mesh.shards}});
  }
  return pieces;
}

} // namespace fsdpc
