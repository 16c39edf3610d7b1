#include "runtime/checkpoint/History.h"

#include "runtime/checkpoint/RunFolder.h"

#include <random>
#include <ranges>

namespace fs = std::filesystem;

namespace fsdpc {
namespace {

Attempt newAttempt() {
  std::random_device entropy;
  return {concat(std::hex, entropy(), entropy(), entropy()), INT64_MAX};
}

bool isOfModel(const CheckpointIndex &index, const State &state) {
  std::map<std::string, Shape> saved;
  std::map<std::string, Shape> own;
  for (const SavedParameter &parameter : index.parameters)
    saved[parameter.name()] = parameter.shape;
  for (const ParameterInfo &parameter : state.parameters())
    if (parameter.isSaved())
      own[parameter.name()] = parameter.shape;
  return saved == own;
}

/// Whether a parameter that has been updated is known to hold a NaN, which no model does by design.
bool hasDiverged(const CheckpointIndex &index) {
  Nonfinite found;
  for (const SavedFile &file : index.files)
    found.add(file.nonfinite.value_or(Nonfinite{}));
  return std::ranges::any_of(index.parameters, [&](const SavedParameter &parameter) {
    return parameter.updates > 0 && found.nanKeys.contains(keyOfWeights(parameter));
  });
}

} // namespace

History::History() : lineage_{newAttempt()} {}

History::History(const FoundCheckpoint &loaded)
    : lineage_(loaded.reader.index().lineage), loadedFrom_(runFolderOf(loaded.reader.folder())),
      loadedStep_(loaded.reader.index().step) {
  lineage_.push_back(newAttempt());
  for (const fs::path &folder : loaded.passedOver)
    passedOver_.insert(folder.filename());
}

Lineage History::lineageAt(int64_t step) const {
  Lineage lineage = lineage_;
  lineage.back().lastStep = step;
  return lineage;
}

History::Relation History::relationTo(const fs::path &checkpoint, const State &state) {
  try {
    const std::string checksum = CheckpointIndex::readChecksum(checkpoint);
    if (const auto known = relations_.find(checksum); known != relations_.end())
      return known->second;
    const CheckpointIndex index = CheckpointIndex::read(checkpoint);
    Relation relation = index.recordsLineage ? Relation::Other : Relation::Unrecorded;
    if (passesThrough(lineage_, index.lineage.back()))
      relation = Relation::Own;
    else if (!isOfModel(index, state))
      relation = Relation::OtherModel;
    else if (hasDiverged(index))
      relation = Relation::Diverged;
    return relations_[checksum] = relation;
  } catch (const AccessError &) {
    throw;
  } catch (const Error &) {
    return Relation::Unrecorded;
  }
}

History::Changes History::changesFor(const fs::path &runFolder, const State &state) {
  std::error_code ignored;
  const bool wasLoadedHere = fs::equivalent(runFolder, loadedFrom_, ignored);
  Changes changes;
  for (const std::vector<ListedCheckpoint> listed = listCheckpoints(runFolder);
       const ListedCheckpoint &checkpoint : std::views::reverse(listed)) {
    const Relation relation = relationTo(checkpoint.folder, state);
    if (checkpoint.isSuperseded && relation == Relation::Own)
      changes.toReinstate.push_back(checkpoint.folder);
    if (checkpoint.isSuperseded || relation == Relation::Own)
      continue;
    // A resumed run must be able to save, whatever else its folder holds.
    if (relation == Relation::OtherModel && !wasLoadedHere)
      throw Error(checkpoint.folder.string(), " is a checkpoint of another model, whose parameters have other names or "
                                              "shapes; save into another folder");
    // A checkpoint that does not say where it comes from belongs to the run that was resumed beside it.
    const bool isPast = relation == Relation::Unrecorded && checkpoint.step <= loadedStep_;
    const bool isOfNoUse = relation == Relation::Diverged || passedOver_.contains(checkpoint.folder.filename());
    if (!wasLoadedHere || !(isPast || isOfNoUse))
      changes.toSupersede.push_back(checkpoint.folder);
  }
  return changes;
}

} // namespace fsdpc
