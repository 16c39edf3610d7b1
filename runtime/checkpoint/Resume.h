#pragma once

#include "runtime/checkpoint/Reader.h"
#include "runtime/exec/Trainer.h"

namespace fsdpc {

struct FoundCheckpoint {
  CheckpointReader reader;
  /// Newer ones that are damaged or not finite.
  std::vector<std::filesystem::path> passedOver;
};

/// Collective. Finds the checkpoint that `chooseCheckpoint` picks, and verifies all that the ranks will read
/// of it. It changes nothing, and returns nothing if the folder has no checkpoints.
///
/// It throws on all ranks if the checkpoint is of another model, other optimizer groups or a newer
/// version, and if all candidates are damaged. `warn` hears of each one that is passed over.
std::optional<FoundCheckpoint> findCheckpoint(Trainer &trainer, const std::filesystem::path &runFolder,
                                              std::optional<int64_t> step, const std::vector<SavedGroup> &groups,
                                              const std::function<void(const std::string &)> &warn);

/// Collective. Loads weights, buffers, optimizer state and settings, the step and the seed, in place. Unlike
/// `findCheckpoint`, it refuses state that no program has declared, before it changes anything.
void restore(Trainer &trainer, const CheckpointReader &checkpoint);

/// By key: this rank's blobs or, if the checkpoint is of another number of ranks, rank 0's.
std::map<std::string, std::string> readBlobs(const CheckpointReader &checkpoint, const Communicator &communicator);

} // namespace fsdpc
