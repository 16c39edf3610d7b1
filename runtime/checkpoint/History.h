#pragma once

#include "runtime/checkpoint/Resume.h"

namespace fsdpc {

/// Where a trainer's state comes from, and so which of a folder's checkpoints are its own past.
class History {
public:
  /// That of a new run.
  History();
  /// That of a trainer that has just loaded a checkpoint.
  explicit History(const FoundCheckpoint &loaded);

  /// For a checkpoint of this step.
  Lineage lineageAt(int64_t step) const;

  /// What must change in a run's folder when a checkpoint is saved there.
  struct Changes {
    /// Checkpoints of another run, or of steps that a rewind has undone. The oldest comes first.
    std::vector<std::string> toSupersede;
    /// Superseded checkpoints that the state descends from after all.
    std::vector<std::string> toReinstate;
  };
  /// Throws if the folder is in use for another model.
  Changes changesFor(const std::filesystem::path &runFolder, const State &state);

private:
  enum class Relation : uint8_t { Own, Diverged, Unrecorded, Other, OtherModel };
  Relation relationTo(const std::filesystem::path &checkpoint, const State &state);

  /// The last entry is this trainer's own.
  Lineage lineage_;
  /// The run's folder and the step that were loaded, and the newer checkpoints that were of no use.
  std::filesystem::path loadedFrom_;
  int64_t loadedStep_ = -1;
  std::set<std::filesystem::path> passedOver_;
  /// By the manifest's checksum, since a large manifest takes long to parse.
  std::map<std::string, Relation> relations_;
};

} // namespace fsdpc
