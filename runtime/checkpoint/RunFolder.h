#pragma once

// The folder of a run: a subfolder for each checkpoint, which appears whole or not at all.

#include "runtime/checkpoint/Nonfinite.h"
#include "runtime/support/File.h"

#include <optional>
#include <vector>

namespace fsdpc {

/// A file of this name marks a checkpoint as superseded: it is of another run than the one that saved into the
/// run's folder last, or of steps that a rewind has undone. It is loaded only on request, and never deleted.
inline constexpr std::string_view kSupersededName = "superseded";

struct ListedCheckpoint {
  int64_t step = 0;
  std::filesystem::path folder;
  bool isSuperseded = false;
};

/// Newest first, whole or not. A folder that is missing has none, and one checkpoint's folder has itself.
std::vector<ListedCheckpoint> listCheckpoints(const std::filesystem::path &runFolder,
                                              std::optional<int64_t> onlyStep = std::nullopt);

/// The folder that holds a checkpoint's.
std::filesystem::path runFolderOf(const std::filesystem::path &checkpoint);

/// Creates the folder, and refuses that of a single checkpoint.
void prepareRunFolder(const std::filesystem::path &runFolder);
/// Makes a hidden folder to write a checkpoint into, and removes those that dead jobs left.
std::filesystem::path createDraft(const std::filesystem::path &runFolder);
/// A draft is left alone while some process holds what this returns.
File holdDraft(const std::filesystem::path &draft);
/// Gives a finished draft its name, durably. It replaces a checkpoint of the same step, but renames a superseded one,
/// with a warning.
void publishDraft(const std::filesystem::path &draft, int64_t step);

/// Marks a checkpoint as superseded, or removes the mark.
void supersede(const std::filesystem::path &checkpoint);
void reinstate(const std::filesystem::path &checkpoint);

/// Deletes what is older than the last `keep` checkpoints up to `step`, whose checkpoint has `nonfinite`. One with a
/// damaged manifest or a missing or short file does not count as one of those. If none of those is finite, the
/// newest that is stays too.
void keepLast(const std::filesystem::path &runFolder, int64_t step, int64_t keep, const Nonfinite &nonfinite);

} // namespace fsdpc
