#pragma once

// The folder of a run: a subfolder for each checkpoint, which appears whole or not at all.

#include "runtime/support/File.h"

#include <optional>
#include <vector>

namespace fsdpc {

struct ListedCheckpoint {
  int64_t step = 0;
  std::filesystem::path folder;
};

/// Newest first, whole or not. A folder that is missing has none, and one checkpoint's folder has itself.
std::vector<ListedCheckpoint> listCheckpoints(const std::filesystem::path &runFolder,
                                              std::optional<int64_t> onlyStep = std::nullopt);

/// Creates the folder, and refuses that of a single checkpoint.
void prepareRunFolder(const std::filesystem::path &runFolder);
/// Makes a hidden folder to write a checkpoint into, and removes those that dead jobs left.
std::filesystem::path createDraft(const std::filesystem::path &runFolder);
/// A draft is left alone while some process holds what this returns.
File holdDraft(const std::filesystem::path &draft);
/// Gives a finished draft its name, durably. It replaces a checkpoint of the same step.
void publishDraft(const std::filesystem::path &draft, int64_t step);

/// Deletes what is older than the last `keep` checkpoints up to `step`. One with a damaged manifest
/// or a missing or short file does not count as one of those.
void keepLast(const std::filesystem::path &runFolder, int64_t step, int64_t keep);

} // namespace fsdpc
