#pragma once

#include "runtime/checkpoint/Nonfinite.h"
#include "runtime/checkpoint/RunFolder.h"

#include <functional>

namespace fsdpc {

/// How to look into a checkpoint's folder. Both functions may throw `DamagedCheckpoint`.
struct Inspector {
  std::function<Nonfinite(const std::filesystem::path &)> findNonfinite;
  std::function<void(const std::filesystem::path &)> verify;
};

struct Choice {
  /// The last that `Inspector::verify` was called for.
  ListedCheckpoint checkpoint;
  /// Newer ones that are damaged or not finite.
  std::vector<std::filesystem::path> passedOver;
  /// About those, about later steps that are superseded, and about the chosen one if it is not finite itself.
  std::vector<std::string> warnings;
};

/// Chooses the checkpoint to resume from or to export among `listed`, which is not empty. With `step`, they are
/// all of that step. Without it, the choice is the newest that is whole, not superseded, and as finite as any older.
Choice chooseCheckpoint(const std::filesystem::path &runFolder, const std::vector<ListedCheckpoint> &listed,
                        std::optional<int64_t> step, const Inspector &inspector);

} // namespace fsdpc
