#pragma once

// How a job's ranks are arranged.

#include "schema/Fields.h"

#include <array>
#include <cstdint>

namespace fsdpc::schema {

/// Ranks are numbered in row-major order of the axes, so those along the last are neighbours.
enum class Axis : uint8_t { Replica, Shard, Expert, Context, Tensor };
inline constexpr std::array kAxes = {Axis::Replica, Axis::Shard, Axis::Expert, Axis::Context, Axis::Tensor};
inline constexpr std::array kAxisNames = {"replica", "shard", "expert", "context", "tensor"};

/// A set of axes is a number with one bit for each.
constexpr int64_t bitOf(Axis axis) { return int64_t{1} << static_cast<int>(axis); }
/// The ranks along these axes hold one replica of the state.
inline constexpr int64_t kStateAxes =
    bitOf(Axis::Shard) | bitOf(Axis::Expert) | bitOf(Axis::Context) | bitOf(Axis::Tensor);
/// The ranks along these axes pool their micro-batches, and work on each of them together.
inline constexpr int64_t kPoolAxes = bitOf(Axis::Context) | bitOf(Axis::Tensor);

struct Mesh {
  int ranks = 1;
  /// Each run of so many ranks holds one replica of the state.
  int shards = 1;
  /// Whether every rank keeps the weights whole.
  bool resident = false;
  int expert = 1;
  int context = 1;
  int tensor = 1;
  FSDPC_FIELDS(ranks, shards, resident, expert, context, tensor)

  int poolSize() const { return context * tensor; }
  bool splitsWork() const { return poolSize() * expert > 1; }
  /// Micro-batches are dealt to the ranks in this order, so that few of them still keep many pools busy.
  int dealingPositionOf(int rank) const { return (rank % poolSize() * (ranks / poolSize())) + (rank / poolSize()); }
  int sizeOf(Axis axis) const {
    return std::array{ranks / shards, shards / (expert * poolSize()), expert, context, tensor}[static_cast<int>(axis)];
  }
  int strideOf(Axis axis) const {
    return std::array{shards, expert * poolSize(), poolSize(), tensor, 1}[static_cast<int>(axis)];
  }
  bool operator==(const Mesh &) const = default;
};

} // namespace fsdpc::schema
