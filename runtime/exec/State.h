#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/device/Device.h"
#include "runtime/program/Program.h"

#include <ATen/core/Tensor.h>

#include <array>

namespace fsdpc {

/// The kinds of value that a rank keeps for each element of its shards.
enum class Store : uint8_t { Weights, Gradients, Averages, AverageSquares };

/// This rank's part of a parameter: some consecutive elements of it, flattened; perhaps none.
struct Part {
  int64_t firstElement = 0;
  int64_t elements = 0;
  /// Where they lie in this rank's shard of the segment.
  int64_t shardOffset = 0;
};

/// All that outlives a step and a program: shards, optimizer state and buffers. Nothing in it ever moves.
class State {
public:
  /// Takes the layout, and the values that it holds for buffers, from the first program.
  State(const Program &program, Device &device, int rank);

  /// Throws unless a later program has the same layout.
  void checkLayout(const Manifest &other) const;
  const Memory &memory(Store store) const { return *stores_[static_cast<size_t>(store)]; }

  const std::vector<ParameterInfo> &parameters() const { return parameters_; }
  const std::vector<SegmentInfo> &segments() const { return segments_; }
  std::byte *shard(Store store, size_t segment) const;
  Part partOf(size_t parameter) const;
  /// The bytes of that part.
  std::span<std::byte> bytesOf(Store store, size_t parameter) const;

  /// Gives a segment its gradient and optimizer storage, which it lacks while it is frozen.
  void makeTrainable(size_t segment);
  /// How often a parameter has been updated.
  int64_t &stepsOf(size_t parameter) { return parameterSteps_[parameter]; }

  struct Buffer {
    BufferInfo info;
    at::Tensor tensor;
  };
  /// The model's buffers; a program's constants are not among them.
  const std::vector<Buffer> &buffers() const { return buffers_; }

  /// Steps completed.
  int64_t step = 0;

private:
  int rank_;
  std::vector<SegmentInfo> segments_;
  std::vector<ParameterInfo> parameters_;
  /// Of each segment's shard, the same in every store.
  std::vector<int64_t> offsetsBytes_;
  std::array<std::unique_ptr<Memory>, 4> stores_;
  std::vector<bool> isTrainable_;
  std::vector<int64_t> parameterSteps_;
  std::vector<Buffer> buffers_;
};

/// A buffer on the device, with the value that the program holds for it, or zeros.
at::Tensor makeBuffer(const Program &program, const BufferInfo &info, const Device &device);

inline std::span<std::byte> bytesOf(const at::Tensor &contiguous) {
  return {static_cast<std::byte *>(contiguous.data_ptr()), contiguous.nbytes()};
}

} // namespace fsdpc
