#include "runtime/checkpoint/Choice.h"

#include "runtime/checkpoint/Index.h"

namespace fs = std::filesystem;

namespace fsdpc {
namespace {

/// Compares checkpoints, newest first, and looks into each only once.
class Comparison {
public:
  Comparison(const std::vector<ListedCheckpoint> &candidates, const Inspector &inspector)
      : candidates_(candidates), inspector_(inspector) {}

  const Nonfinite &of(size_t number) {
    if (!found_.contains(number))
      found_.emplace(number, inspector_.findNonfinite(candidates_[number].folder));
    return found_.at(number);
  }

  /// What a checkpoint has that is harmful, and that an older one does not have; or "".
  std::string harmIn(size_t number) {
    const Nonfinite own = of(number).harmful();
    for (size_t older = number + 1; older < candidates_.size() && !own.keys.empty(); ++older)
      if (const Nonfinite *other = unlessDamaged(older); other != nullptr && other->harmful().isBetterThan(own))
        return own.describe(*other);
    return "";
  }

  /// What to warn of in a checkpoint that is loaded all the same; or "".
  std::string doubtAbout(size_t number) {
    const Nonfinite &own = of(number);
    if (!own.harmful().keys.empty())
      return own.harmful().describe({}) + ", and no older checkpoint is better";
    const Nonfinite *before =
        own.keys.empty() || number + 1 == candidates_.size() ? nullptr : unlessDamaged(number + 1);
    if (before == nullptr || own.isWithin(*before))
      return "";
    return concat(own.describe(*before), ", unlike ", candidates_[number + 1].folder.string());
  }

private:
  const Nonfinite *unlessDamaged(size_t number) {
    try {
      return &of(number);
    } catch (const DamagedCheckpoint &) {
      return nullptr;
    }
  }

  const std::vector<ListedCheckpoint> &candidates_;
  const Inspector &inspector_;
  std::map<size_t, Nonfinite> found_;
};

/// An earlier step that was written after a checkpoint which does not record its lineage. A rewind leaves that, but so
/// may a copy of the folder.
const ListedCheckpoint *findEarlierStepWrittenLater(const ListedCheckpoint &chosen,
                                                    const std::vector<ListedCheckpoint> &candidates) {
  const auto timeOf = [](const ListedCheckpoint &checkpoint) {
    std::error_code ignored;
    return fs::last_write_time(checkpoint.folder / fileNameOf(0), ignored);
  };
  const ListedCheckpoint &last = *std::ranges::max_element(candidates, {}, timeOf);
  const bool isSuspect = last.step < chosen.step && timeOf(last) > timeOf(chosen);
  return isSuspect && !CheckpointIndex::read(chosen.folder).recordsLineage ? &last : nullptr;
}

} // namespace

Choice chooseCheckpoint(const fs::path &runFolder, const std::vector<ListedCheckpoint> &listed,
                        std::optional<int64_t> step, const Inspector &inspector) {
  std::vector<ListedCheckpoint> candidates = listed;
  std::erase_if(candidates, [](const ListedCheckpoint &each) { return each.isSuperseded; });
  if (candidates.empty() && !step)
    throw AgreedError(runFolder.string(),
                      " has only superseded checkpoints. Choose one by its step, or remove the file '", kSupersededName,
                      "' from the one to resume from, such as ", listed.front().folder.string());
  if (candidates.empty())
    candidates = {listed.front()};

  Comparison comparison(candidates, inspector);
  Choice choice;
  std::vector<std::string> reasons;
  for (size_t number = 0; number < candidates.size(); choice.passedOver.push_back(candidates[number++].folder)) {
    const std::string folder = candidates[number].folder.string();
    try {
      if (const std::string harm = step ? "" : comparison.harmIn(number); !harm.empty()) {
        reasons.push_back(concat(folder, " is not finite: it has ", harm));
        continue;
      }
      inspector.verify(folder);
    } catch (const DamagedCheckpoint &error) {
      reasons.emplace_back(error.what());
      continue;
    }
    choice.checkpoint = candidates[number];
    for (const ListedCheckpoint &each : listed)
      if (each.isSuperseded && each.step > choice.checkpoint.step)
        reasons.push_back(concat(each.folder.string(), " is a later step, but a save of another run, or of this one "
                                                       "after a rewind, has superseded it"));
    for (const std::string &reason : reasons)
      choice.warnings.push_back(concat(reason, "; loading ", folder, " instead"));
    if (const std::string doubt = step ? "" : comparison.doubtAbout(number); !doubt.empty())
      choice.warnings.push_back(concat(folder, " is not finite: it has ", doubt));
    if (const ListedCheckpoint *later = findEarlierStepWrittenLater(choice.checkpoint, candidates))
      choice.warnings.push_back(concat("loading ", folder, ", but ", later->folder.string(),
                                       " was written after it. If the run was rewound, name the step to load"));
    return choice;
  }
  throw AgreedError(runFolder.string(), " has no whole checkpoint",
                    step ? concat(" of step ", *step) : " to resume from", ":", formatList(reasons));
}

} // namespace fsdpc
