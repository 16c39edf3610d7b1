#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/device/Device.h"
#include "runtime/state/Home.h"
#include "runtime/state/Manifest.h"
#include "runtime/state/Store.h"

namespace fsdpc {

/// The state that programs have declared for their parameters. State that is absent holds zeros.
///
/// A rank declares state by itself, so numbers may differ between ranks. Addresses are given out only for lists that
/// the ranks have agreed on. So each rank knows where the others keep their parts, which collectives rely on.
class DeclaredState {
public:
  struct Entry {
    StateInfo info;
    bool isPresent = false;
    /// Of host state.
    double value = 0;
  };

  /// `parameters` and `places` must outlive it. State lies where `places` says for its parameter's segment.
  DeclaredState(const std::vector<ParameterInfo> &parameters, const std::vector<Places> &places, Device &device,
                Offload &offload, int shards, int shardIndex);

  /// Returns the state's number. Throws if it has been declared in another way.
  size_t declare(const StateInfo &info);
  size_t size() const { return entries_.size(); }
  const Entry &operator[](size_t number) const { return entries_[number]; }
  /// The numbers of a parameter's state, by key.
  const std::map<std::string, size_t> &of(size_t parameter) const { return numbers_[parameter]; }
  /// "'average' of 'layer.weight'"
  std::string describe(size_t number) const;

  /// Both are collective, with the same state on all ranks, and involve no other rank if there is nothing to do.
  /// `place` gives device state its addresses, which only `move` changes, and `provide` also backs those with memory.
  void place(Communicator &communicator, std::span<const size_t> numbers);
  void provide(Communicator &communicator, std::span<const size_t> numbers);

  /// Brings the state of a segment's parameters into another space. It involves no other rank.
  void move(size_t segment, Space space);
  bool isOffloaded(size_t number) const {
    return places_[parameters_[entries_[number].info.parameter].segment].state != Space::Device;
  }
  /// This rank's part of state that has been placed.
  Part partOf(size_t number) const;
  /// What brings the replica's parts together at `whole`, which is null if this rank does not want them. Each rank
  /// sends an offloaded part from its place there.
  std::vector<Piece> piecesOf(size_t number, std::byte *whole) const;

  /// Device state must have been provided, and keeps its contents.
  void makePresent(size_t number, double value);
  void clear(size_t number);

private:
  struct Placed {
    /// Null until the state is placed.
    Memory *memory = nullptr;
    /// Where the parts start in their ranks' memory, for the shards from `firstShard` on that have any elements.
    int firstShard = 0;
    std::vector<int64_t> offsetsBytes;
    bool isProvided = false;
    /// Of this rank's part.
    Home own;
  };
  /// Its bytes say where the part would lie if the shard were this rank's.
  Part partIn(int shard, size_t number) const;

  const std::vector<ParameterInfo> &parameters_;
  const std::vector<Places> &places_;
  Device &device_;
  Offload &offload_;
  int shards_;
  int shardIndex_;
  std::vector<Entry> entries_;
  std::vector<Placed> homes_;
  std::vector<std::map<std::string, size_t>> numbers_;
  /// One for each call of `place` that found new state.
  std::vector<std::unique_ptr<Memory>> memories_;
};

} // namespace fsdpc
