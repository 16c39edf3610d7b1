#include "runtime/checkpoint/Resume.h"

#include "runtime/checkpoint/Choice.h"
#include "runtime/support/Json.h"

namespace fsdpc {
namespace {

using Range = CheckpointReader::Range;

/// Whose buffers and blobs this rank takes.
size_t counterpartOf(const Communicator &communicator, const CheckpointIndex &index) {
  return std::ssize(index.files) == communicator.size() ? communicator.rank() : 0;
}

template <typename Saved> std::map<std::string, const Saved *> byName(const std::vector<Saved> &tensors) {
  std::map<std::string, const Saved *> named;
  for (const Saved &tensor : tensors)
    named[tensor.name()] = &tensor;
  return named;
}

/// Takes the tensor out of `saved`, and notes how it fails to fit.
template <typename Saved>
void checkTensor(const TensorInfo &info, bool isRequired, std::map<std::string, const Saved *> &saved,
                 std::vector<std::string> &problems) {
  const auto entry = saved.extract(info.name());
  if (!entry && isRequired)
    problems.push_back(concat("'", info.name(), "' is missing"));
  const auto formatOf = [](const TensorInfo &tensor) {
    return tensor.quantized ? concat("quantised to ", tensor.quantized->format, " from ",
                                     nameOf(tensor.quantized->dtype), " ", formatShape(tensor.quantized->shape))
                            : "not quantised";
  };
  if (entry && entry.mapped()->quantized != info.quantized)
    problems.push_back(
        concat("'", info.name(), "' is ", formatOf(*entry.mapped()), ", but the model's is ", formatOf(info)));
  else if (entry && (entry.mapped()->dtype != info.dtype || entry.mapped()->shape != info.shape))
    problems.push_back(concat("'", info.name(), "' is ", nameOf(entry.mapped()->dtype), " ",
                              formatShape(entry.mapped()->shape), ", but the model's is ", nameOf(info.dtype), " ",
                              formatShape(info.shape)));
}

/// A weight that a checkpoint leaves out may be held in another dtype.
bool isSameWeight(const TensorInfo &saved, const TensorInfo &own) {
  const auto formatOf = [](const TensorInfo &tensor) { return tensor.quantized ? tensor.quantized->format : ""; };
  return saved.dequantized().shape == own.dequantized().shape && formatOf(saved) == formatOf(own);
}

void checkGroups(const std::vector<SavedGroup> &saved, const std::vector<SavedGroup> &own,
                 std::vector<std::string> &problems) {
  std::map<std::string, std::array<std::string, 2>> places;
  for (const size_t side : {0, 1})
    for (size_t number = 0; number < (side == 0 ? saved : own).size(); ++number)
      for (const std::string &name : (side == 0 ? saved : own)[number].parameters)
        places.try_emplace(name, std::array<std::string, 2>{"no optimizer group", "none"}).first->second[side] =
            concat("group ", number);
  if (saved.size() != own.size())
    problems.push_back(concat("it has ", saved.size(), " optimizer group(s), but the optimizer has ", own.size()));
  for (size_t number = 0; number < std::min(saved.size(), own.size()); ++number)
    if (saved[number].settings.algorithm != own[number].settings.algorithm)
      problems.push_back(concat("its optimizer group ", number, " is of ", saved[number].settings.algorithm,
                                ", but the optimizer's is of ", own[number].settings.algorithm));
  for (const auto &[name, place] : places)
    if (place[0] != place[1])
      problems.push_back(concat("'", name, "' was in ", place[0], ", but is now in ", place[1]));
}

/// Calls `visit(parameter's number, saved state, its declared number if it has one)`. The model must fit.
template <typename Visit> void forEachState(const State &state, const CheckpointIndex &index, Visit visit) {
  const auto parameters = byName(index.parameters);
  for (size_t number = 0; number < state.parameters().size(); ++number) {
    if (!state.parameters()[number].isSaved())
      continue;
    const std::map<std::string, size_t> &declared = state.declared().of(number);
    for (const SavedState &saved : parameters.at(state.parameters()[number].name())->states) {
      const auto found = declared.find(saved.key);
      visit(number, saved, found != declared.end() ? std::optional(found->second) : std::nullopt);
    }
  }
}

void checkStates(const State &state, const CheckpointIndex &index, bool allowsUndeclared,
                 std::vector<std::string> &problems) {
  const auto formOf = [](bool onHost, Dtype dtype, const Shape &shape) {
    return onHost ? "a number on the host" : concat(nameOf(dtype), " ", formatShape(shape));
  };
  forEachState(state, index, [&](size_t parameter, const SavedState &saved, std::optional<size_t> declared) {
    if (!declared) {
      if (!allowsUndeclared)
        problems.push_back(concat("'", printable(saved.key), "' of '", state.parameters()[parameter].name(),
                                  "' is no state of the optimizer"));
      return;
    }
    const StateInfo &info = state.declared()[*declared].info;
    const std::string theirs = formOf(saved.value.has_value(), saved.dtype, saved.shape);
    if (const std::string own = formOf(info.onHost, info.dtype, info.shape); own != theirs)
      problems.push_back(
          concat(state.declared().describe(*declared), " is ", theirs, ", but the optimizer's is ", own));
  });
}

void refuseMisfit(const CheckpointReader &checkpoint, const std::vector<std::string> &problems) {
  if (!problems.empty())
    throw Error(checkpoint.folder().string(), " does not fit the model:", formatList(problems));
}

void checkFits(const CheckpointReader &checkpoint, const State &state, const std::vector<SavedGroup> &groups) {
  std::vector<std::string> problems;
  auto parameters = byName(checkpoint.index().parameters);
  auto buffers = byName(checkpoint.index().buffers);
  for (size_t number = 0; number < state.parameters().size(); ++number) {
    const ParameterInfo &info = state.parameters()[number];
    if (const auto saved = parameters.find(info.name());
        saved != parameters.end() && saved->second->isOmitted && state.updates[number] > 0)
      problems.push_back(
          concat("it leaves out '", info.name(), "', which was frozen, but this trainer has changed it"));
    else if (saved != parameters.end() && saved->second->isOmitted && isSameWeight(*saved->second, info))
      parameters.erase(saved);
    else
      checkTensor(info, info.isSaved(), parameters, problems);
  }
  for (const State::Buffer &buffer : state.buffers())
    checkTensor(buffer.info, buffer.info.isInStateDict(), buffers, problems);
  const auto listExtras = [&](const auto &rest) {
    for (const auto &entry : rest)
      problems.push_back(concat("'", entry.first, "' is not in the model"));
  };
  listExtras(parameters);
  listExtras(buffers);
  if (problems.empty())
    checkGroups(checkpoint.index().groups, groups, problems);
  if (problems.empty())
    checkStates(state, checkpoint.index(), /*allowsUndeclared=*/true, problems);
  refuseMisfit(checkpoint, problems);
}

/// Calls `visit(range, target)` for the weights and buffers that this rank reads.
template <typename Visit> void forEachRange(Trainer &trainer, const CheckpointIndex &index, Visit visit) {
  const State &state = trainer.state();
  const auto parameters = byName(index.parameters);
  for (size_t number = 0; number < state.parameters().size(); ++number) {
    const ParameterInfo &info = state.parameters()[number];
    if (!info.isSaved() || parameters.at(info.name())->isOmitted)
      continue;
    const Part part = state.held(Store::Weights, number);
    visit(Range{keyOfWeights(info), bytesOf(info.dtype, part.firstElement), std::ssize(part.bytes)}, part.bytes.data());
  }
  const auto buffers = byName(index.buffers);
  const size_t counterpart = counterpartOf(trainer.communicator(), index);
  for (const State::Buffer &buffer : state.buffers()) {
    const std::string key = concat(kBufferPrefix, buffer.info.name());
    if (buffers.contains(buffer.info.name()))
      visit(Range{key, 0, buffer.info.bytes(), index.files[counterpart].pieces.contains(key) ? counterpart : 0},
            bytesOf(buffer.tensor).data());
  }
}

/// This rank's part of device state. If that is not declared, it is an even share, so that the ranks verify it all.
Range rangeOf(const State &state, size_t parameter, const SavedState &saved, std::optional<size_t> declared) {
  const int64_t elements = elementsIn(saved.shape);
  const Split split =
      declared ? state.declared()[*declared].info.split : Split{elements, (elements / state.mesh().shards) + 1, 0};
  return {keyOfState(saved.key, state.parameters()[parameter]), bytesOf(saved.dtype, split.firstIn(state.shardIndex())),
          bytesOf(saved.dtype, split.countIn(state.shardIndex()))};
}

void readInto(const State &state, std::byte *target, const CheckpointReader &checkpoint, const Range &range) {
  // A chunk that starts inside a block of the file costs a second read of that block. But what is offloaded passes
  // through the host's memory, of which a budget leaves little.
  const int64_t chunkBytes = state.isAnyOffloaded() ? kChecksumBlockBytes : 16 * kChecksumBlockBytes;
  for (int64_t first = 0; first < range.bytes; first += chunkBytes) {
    const Range chunk{range.key, range.firstByte + first, std::min(chunkBytes, range.bytes - first), range.rank};
    state.offload().write({target + first, static_cast<size_t>(chunk.bytes)},
                          [&](std::byte *host) { checkpoint.read(chunk, host); });
  }
}

CheckpointReader openAndVerify(Trainer &trainer, const std::filesystem::path &folder,
                               const std::vector<SavedGroup> &groups) {
  CheckpointReader checkpoint(folder);
  checkFits(checkpoint, trainer.state(), groups);
  const Communicator &communicator = trainer.communicator();
  for (size_t rank = communicator.rank(); rank < checkpoint.index().files.size(); rank += communicator.size())
    checkpoint.verifyHeader(rank);
  forEachRange(trainer, checkpoint.index(),
               [&](const Range &range, std::byte * /*target*/) { checkpoint.read(range, nullptr); });
  forEachState(trainer.state(), checkpoint.index(),
               [&](size_t parameter, const SavedState &saved, std::optional<size_t> declared) {
                 if (!saved.value)
                   checkpoint.read(rangeOf(trainer.state(), parameter, saved, declared), nullptr);
               });
  readBlobs(checkpoint, communicator);
  return checkpoint;
}

/// Collective. If `work` finds a checkpoint damaged on any rank, all ranks throw `DamagedCheckpoint`.
void inspectTogether(Communicator &communicator, const std::function<void()> &work) {
  std::string damage;
  runTogether(communicator, "load", [&] {
    try {
      work();
    } catch (const DamagedCheckpoint &error) {
      damage = error.what();
    }
  });
  for (const std::string &verdict : communicator.exchange(damage))
    if (!verdict.empty())
      throw DamagedCheckpoint(verdict);
}

/// Collective. Rank 0's list counts, in case the folder changes while the ranks look.
std::vector<ListedCheckpoint> listOfRankZero(Communicator &communicator, const std::vector<ListedCheckpoint> &own) {
  using nlohmann::json;
  json entries = json::array();
  for (const ListedCheckpoint &each : own)
    entries.push_back({each.step, each.folder.string(), each.isSuperseded});
  // CBOR, because a path need not be UTF-8.
  std::string bytes;
  json::to_cbor(entries, bytes);
  std::vector<ListedCheckpoint> listed;
  for (const json &entry : json::from_cbor(communicator.exchange(bytes).front()))
    listed.push_back({entry.at(0), entry.at(1).get<std::string>(), entry.at(2)});
  return listed;
}

} // namespace

std::optional<FoundCheckpoint> findCheckpoint(Trainer &trainer, const std::filesystem::path &runFolder,
                                              std::optional<int64_t> step, const std::vector<SavedGroup> &groups,
                                              const std::function<void(const std::string &)> &warn) {
  Communicator &communicator = trainer.communicator();
  std::vector<ListedCheckpoint> candidates;
  const Intent intent{
      .call = "load",
      .facts = {{"the folder to load from", std::filesystem::absolute(runFolder).lexically_normal().string()},
                {"the step to load", step ? concat(*step) : "the newest"}}};
  trainer.agreeOn(intent, [&] {
    if (communicator.rank() == 0)
      candidates = listCheckpoints(runFolder, step);
  });

  candidates = listOfRankZero(communicator, candidates);
  if (candidates.empty())
    return std::nullopt;

  const auto findNonfinite = [&](const std::filesystem::path &folder) {
    Nonfinite found;
    inspectTogether(communicator,
                    [&] { found = CheckpointReader(folder).findNonfinite(communicator.rank(), communicator.size()); });
    for (const std::string &text : communicator.exchange(formatNonfinite(found)))
      found.add(parseNonfinite(text));
    return found;
  };
  std::optional<CheckpointReader> checkpoint;
  const auto verify = [&](const std::filesystem::path &folder) {
    inspectTogether(communicator, [&] { checkpoint = openAndVerify(trainer, folder, groups); });
  };
  const Choice choice = chooseCheckpoint(runFolder, candidates, step, {findNonfinite, verify});
  for (const std::string &warning : choice.warnings)
    warn(warning);
  return FoundCheckpoint{std::move(checkpoint).value(), choice.passedOver};
}

void restore(Trainer &trainer, const CheckpointReader &checkpoint) {
  State &state = trainer.state();
  const CheckpointIndex &index = checkpoint.index();
  std::map<size_t, double> present;
  trainer.agreeOn({.call = "load"}, [&] {
    std::vector<std::string> problems;
    checkStates(state, index, /*allowsUndeclared=*/false, problems);
    refuseMisfit(checkpoint, problems);
    forEachState(state, index, [&](size_t /*parameter*/, const SavedState &saved, std::optional<size_t> declared) {
      present[*declared] = saved.value.value_or(0);
    });
  });
  trainer.replaceOptimizerState(present);
  runTogether(trainer.communicator(), "load", [&] {
    const auto parameters = byName(index.parameters);
    for (size_t number = 0; number < state.parameters().size(); ++number)
      if (const ParameterInfo &info = state.parameters()[number]; info.isSaved())
        state.updates[number] = parameters.at(info.name())->updates;
    forEachState(state, index, [&](size_t parameter, const SavedState &saved, std::optional<size_t> declared) {
      if (!saved.value)
        readInto(state, state.declared().partOf(*declared).bytes.data(), checkpoint,
                 rangeOf(state, parameter, saved, declared));
    });
    forEachRange(trainer, index,
                 [&](const Range &range, std::byte *target) { readInto(state, target, checkpoint, range); });
    // Only a buffer that steps change is saved by every rank, or outside the state dict. It stays such a one.
    for (State::Buffer &buffer : state.buffers())
      buffer.info.written |= (buffer.info.valueOffset || index.files.size() > 1) &&
                             index.files.back().pieces.contains(concat(kBufferPrefix, buffer.info.name()));
    std::vector<GroupSettings> groups(index.groups.size());
    std::ranges::transform(index.groups, groups.begin(), &SavedGroup::settings);
    state.settings.setAll(groups);
    state.step = index.step;
    state.seed = index.seed;
  });
}

std::map<std::string, std::string> readBlobs(const CheckpointReader &checkpoint, const Communicator &communicator) {
  const size_t rank = counterpartOf(communicator, checkpoint.index());
  std::map<std::string, std::string> blobs;
  for (const auto &[key, piece] : checkpoint.index().files[rank].pieces) {
    if (key.starts_with(kBlobPrefix)) {
      blobs[key].resize(piece.bytes);
      checkpoint.read({key, 0, piece.bytes, rank}, reinterpret_cast<std::byte *>(blobs[key].data()));
    }
  }
  return blobs;
}

} // namespace fsdpc
