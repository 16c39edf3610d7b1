#include "runtime/comm/HostCollectives.h"

#include "runtime/device/cpu/kernels/Vector.h"

#include <cmath>

namespace fsdpc {

std::vector<Piece> piecesOfGather(ProcessGroup group, int rank, const std::vector<Transfer> &bucket) {
  std::vector<Piece> pieces;
  for (const Transfer &transfer : bucket) {
    const bool isInPlace = transfer.shard == transfer.whole + (group.indexOf(rank) * transfer.shardBytes);
    for (int index = 0; index < group.size; ++index) {
      std::byte *place = transfer.whole + (index * transfer.shardBytes);
      pieces.push_back({index, isInPlace ? place : transfer.shard, place, transfer.shardBytes});
    }
  }
  return pieces;
}

std::vector<Piece> slicesOf(ProcessGroup group, const std::vector<Transfer> &bucket) {
  std::vector<Piece> slices;
  for (const Transfer &transfer : bucket) {
    const auto elementBytes = bytesOf(transfer.dtype);
    const auto startOf = [&](int index) {
      return transfer.shardBytes / elementBytes * index / group.size * elementBytes;
    };
    for (int index = 0; index < group.size; ++index)
      slices.push_back({index, transfer.shard + startOf(index), transfer.shard + startOf(index),
                        startOf(index + 1) - startOf(index)});
  }
  return slices;
}

namespace {

template <typename Number>
[[gnu::always_inline]] inline void addAs(std::byte *sums, const std::byte *a, const std::byte *b, size_t bytes) {
#pragma omp simd
  for (size_t i = 0; i < bytes / sizeof(Number); ++i)
    reinterpret_cast<Number *>(sums)[i] =
        reinterpret_cast<const Number *>(a)[i] + reinterpret_cast<const Number *>(b)[i];
}

FSDPC_VECTORISED void addFloats(std::byte *sums, const std::byte *a, const std::byte *b, size_t bytes) {
  addAs<float>(sums, a, b, bytes);
}

void takeMaxima(double *maxima, const double *a, const double *b, size_t count) {
  for (size_t i = 0; i < count; ++i)
    maxima[i] = a[i] >= b[i] || std::isnan(a[i]) ? a[i] : b[i];
}

} // namespace

void combineValues(Reduction reduction, c10::ScalarType dtype, std::byte *results, const std::byte *a,
                   const std::byte *b, size_t bytes) {
  if (reduction == Reduction::Maximum)
    takeMaxima(reinterpret_cast<double *>(results), reinterpret_cast<const double *>(a),
               reinterpret_cast<const double *>(b), bytes / sizeof(double));
  else if (dtype == c10::ScalarType::Double)
    addAs<double>(results, a, b, bytes);
  else
    addFloats(results, a, b, bytes);
}

} // namespace fsdpc
