#pragma once

#include "runtime/checkpoint/History.h"
#include "runtime/checkpoint/RunLock.h"
#include "runtime/exec/Trainer.h"

#include <thread>

namespace fsdpc {

struct SaveRequest {
  std::filesystem::path runFolder;
  std::vector<SavedGroup> groups;
  /// How many checkpoints to leave; 0 deletes none.
  int64_t keep = 0;
  bool inBackground = false;
  std::optional<DataPosition> data = std::nullopt;
  std::optional<Recipe> recipe = std::nullopt;
  FreezeSchedule freezeSchedule = {};
  /// Rank 0's count.
  InputDigests inputs = {};
  /// This rank's own, by name.
  std::map<std::string, std::string> blobs = {};
  /// Leaves out the weights that the present program does not train, and that no step has changed.
  bool omitsFrozen = false;
};

/// Writes checkpoints. Each rank writes what it owns into a draft, and the last to finish publishes
/// it. So nothing is gathered, and a save in the background never waits for another rank.
class Saver {
public:
  Saver();
  Saver(const Saver &) = delete;
  Saver &operator=(const Saver &) = delete;
  /// Lets a save in the background end.
  ~Saver();

  /// For rank 0. Creates the folder, and keeps other jobs out of it until another is claimed. A save does that too.
  void claim(const std::filesystem::path &runFolder);
  /// Says that the state now comes from this checkpoint. No save may be under way.
  void continueFrom(const FoundCheckpoint &loaded) { history_ = History(loaded); }
  /// Collective. In the background, it returns once it has a copy of the state.
  void save(Trainer &trainer, SaveRequest request);
  /// Collective. Waits until the last save is on disk, and throws on all ranks if it failed.
  void finish(Communicator &communicator);

private:
  class Draft;
  /// Only rank 0's is used.
  History history_;
  std::shared_ptr<RunLock> lock_;
  /// The image of this rank's file. The next save uses it again, which spares that the page faults.
  std::unique_ptr<HostPages> snapshot_;
  std::unique_ptr<Draft> draft_;
  std::string error_;
  std::jthread writer_;
};

} // namespace fsdpc
