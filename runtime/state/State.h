#pragma once

#include "runtime/state/DeclaredState.h"
#include "runtime/state/Program.h"
#include "runtime/state/Settings.h"

#include <ATen/core/Tensor.h>

#include <array>

namespace fsdpc {

/// What a step changes on the host, unless it is skipped.
struct StepChanges {
  struct AssignedSetting {
    size_t group;
    std::string key;
    double value;
  };
  /// The parameters that are trained, and that the step has used.
  std::vector<size_t> updated;
  /// The declared state that is present afterwards, with the values of that on the host.
  std::vector<std::pair<size_t, double>> states;
  std::vector<AssignedSetting> settings;
};

/// All that outlives a step and a program: shards, declared state, settings and buffers. A tensor in it moves only
/// where a program that trains has chosen another space for it.
class State {
public:
  /// Takes the layout, and the values that it holds for buffers, and the places of the state, from the first program.
  /// `offloadFolder` replaces the program's, unless it is empty.
  State(const Program &program, Device &device, int rank, const std::filesystem::path &offloadFolder);
  State(const State &) = delete;
  State &operator=(const State &) = delete;

  /// Throws unless a later program has the same layout.
  void checkLayout(const Manifest &other) const;
  /// Makes sure that the disk has room for all that a program keeps there.
  void reserveDiskFor(const Manifest &manifest);
  bool isArrangedFor(const Manifest &manifest) const;
  /// Throws if `arrangeFor` would move weights that are lent.
  void checkMovable(const Manifest &manifest) const;
  /// Moves the state to a program's places. It involves no other rank, and no work may be in flight.
  void arrangeFor(const Manifest &manifest);
  /// It changes whenever something has moved.
  uint64_t arrangement() const { return arrangement_; }
  const std::vector<Places> &places() const { return places_; }
  bool isAnyOffloaded() const { return Offloading{places_, 0, 0, {}}.isAny(); }
  Offload &offload() const { return offload_; }

  const Memory &memory(Store store) const { return *stores_[static_cast<size_t>(store)]; }

  /// Memory for a few float64 that the runtime itself sums over the ranks.
  const Memory &words() const { return *words_; }

  Device &device() const { return device_; }
  const Mesh &mesh() const { return mesh_; }
  /// The ranks that hold one replica with this one.
  ProcessGroup replica() const { return {rank_ - shardIndex(), 1, mesh_.shards}; }
  /// The ranks that differ from this one only along a set of axes, which may skip one of the mesh's.
  ProcessGroup groupOver(int64_t axes) const;
  int rank() const { return rank_; }
  int shardIndex() const { return rank_ % mesh_.shards; }

  const std::vector<ParameterInfo> &parameters() const { return parameters_; }
  const std::vector<SegmentInfo> &segments() const { return segments_; }
  /// This rank's shard of a segment, padding included.
  std::span<std::byte> shard(Store store, size_t segment) const;
  /// The whole of a segment's weights, or of their rounded copy. Only for a mesh that is resident or has one shard.
  std::byte *resident(Store store, size_t segment) const;

  /// The ranks that hold a shard.
  ProcessGroup holdersOf(int shard) const { return {shard, mesh_.shards, mesh_.ranks / mesh_.shards}; }

  Split splitOf(size_t parameter) const;
  /// The part of a parameter that this rank updates and saves.
  Part owned(Store store, size_t parameter) const;
  /// The part that this rank keeps: the same, but for resident weights, which it keeps whole.
  /// Weights may be written through it until the next step or evaluation, or for as long as they are lent.
  Part held(Store store, size_t parameter) const;

  /// Says whether code outside the runtime holds parts of the weights, and so may write them between any two steps.
  void setWeightsLent(bool areLent);
  /// Whether weights may have been written since `roundAll`, other than by an update, which renews their copies itself.
  bool hasStaleCopies() const;
  /// Queues the renewal of the rounded copies, as far as this rank stores them.
  void roundAll();

  /// Gradients take no memory until this asks for it.
  void provideGradients(size_t segment);

  DeclaredState &declared() { return declared_; }
  const DeclaredState &declared() const { return declared_; }
  void commit(const StepChanges &changes);

  /// The name of a tensor that training has filled with something other than numbers; or "".
  std::string findNonfinite() const;

  struct Buffer {
    /// `written` covers every program so far.
    BufferInfo info;
    at::Tensor tensor;
  };
  /// The model's buffers; a program's constants are not among them.
  std::vector<Buffer> &buffers() { return buffers_; }
  const std::vector<Buffer> &buffers() const { return buffers_; }

  /// Steps completed.
  int64_t step = 0;
  /// With the step, all the random state there is.
  uint64_t seed = 0;
  /// By parameter: the steps that have trained it, and were not skipped.
  std::vector<int64_t> updates;
  PresentSettings settings;

private:
  bool isWhole(Store store) const { return (store == Store::Weights || store == Store::Rounded) && mesh_.resident; }
  int64_t shardBytes(Store store, size_t segment) const;
  Home &homeOf(Store store, size_t segment) { return homes_[static_cast<size_t>(store)][segment]; }

  Device &device_;
  int rank_;
  Mesh mesh_;
  std::vector<SegmentInfo> segments_;
  std::vector<ParameterInfo> parameters_;
  mutable Offload offload_;
  std::vector<Places> places_;
  uint64_t arrangement_ = 1;
  std::array<std::unique_ptr<Memory>, kStores.size()> stores_;
  /// By store and segment.
  std::array<std::vector<Home>, kStores.size()> homes_;
  std::unique_ptr<Memory> words_;
  std::vector<bool> hasGradients_;
  DeclaredState declared_;
  std::vector<Buffer> buffers_;
  /// `held` sets it, so that no writer of weights can forget to.
  mutable bool mayBeWritten_ = true;
  bool areWeightsLent_ = false;
};

/// What a rank with this shard keeps in a space, with each part on pages of its own.
int64_t offloadedBytes(const Manifest &manifest, Space space, int shardIndex);

/// A buffer on the device, with the value that the program holds for it, or zeros.
at::Tensor makeBuffer(const Program &program, const BufferInfo &info, const Device &device);

inline std::span<std::byte> bytesOf(const at::Tensor &contiguous) {
  return {static_cast<std::byte *>(contiguous.data_ptr()), contiguous.nbytes()};
}

} // namespace fsdpc
