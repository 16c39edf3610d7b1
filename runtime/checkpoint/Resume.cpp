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
  if (entry && (entry.mapped()->dtype != info.dtype || entry.mapped()->shape != info.shape))
    problems.push_back(concat("'", info.name(), "' is ", nameOf(entry.mapped()->dtype), " ",
                              formatShape(entry.mapped()->shape), ", but the model's is ", nameOf(info.dtype), " ",
                              formatShape(info.shape)));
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
      problems.push_back(concat("its optimizer group ", number, " is of ", nameOf(saved[number].settings.algorithm),
                                ", but the optimizer's is of ", nameOf(own[number].settings.algorithm)));
  for (const auto &[name, place] : places)
    if (place[0] != place[1])
      problems.push_back(concat("'", name, "' was in ", place[0], ", but is now in ", place[1]));
}

void checkFits(const CheckpointReader &checkpoint, const State &state, const std::vector<SavedGroup> &groups) {
  std::vector<std::string> problems;
  auto parameters = byName(checkpoint.index().parameters);
  auto buffers = byName(checkpoint.index().buffers);
  for (const ParameterInfo &info : state.parameters())
    checkTensor(info, info.isSaved(), parameters, problems);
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
  if (!problems.empty())
    throw Error(checkpoint.folder().string(), " does not fit the model:", formatList(problems));
}

/// Calls `visit(range, target)` for all that this rank reads into its state.
template <typename Visit> void forEachRange(Trainer &trainer, const CheckpointIndex &index, Visit visit) {
  const State &state = trainer.state();
  const auto parameters = byName(index.parameters);
  for (size_t number = 0; number < state.parameters().size(); ++number) {
    const ParameterInfo &info = state.parameters()[number];
    for (const Store store : info.isSaved() ? parameters.at(info.name())->record.withWeights() : std::set<Store>()) {
      const Part part = state.held(store, number);
      visit(Range{keyOf(store, info), bytesOf(dtypeIn(store, info.dtype), part.firstElement), std::ssize(part.bytes)},
            part.bytes.data());
    }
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

void readInto(Device &device, std::byte *target, const CheckpointReader &checkpoint, const Range &range) {
  constexpr int64_t kChunkBytes = 64 << 20;
  for (int64_t first = 0; first < range.bytes; first += kChunkBytes) {
    const Range chunk{range.key, range.firstByte + first, std::min(kChunkBytes, range.bytes - first), range.rank};
    device.write({target + first, static_cast<size_t>(chunk.bytes)},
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
  const auto parameters = byName(index.parameters);
  const auto recordOf = [&](size_t number) {
    const ParameterInfo &info = state.parameters()[number];
    return info.isSaved() ? parameters.at(info.name())->record : OptimizerRecord();
  };
  // Memory first: if there is none, nothing has changed.
  runTogether(trainer.communicator(), "load",
              [&] { state.provideOptimizerState([&](size_t number) { return recordOf(number).stores; }); });
  runTogether(trainer.communicator(), "load", [&] {
    for (size_t number = 0; number < state.parameters().size(); ++number)
      state.setRecord(number, recordOf(number));
    forEachRange(trainer, index,
                 [&](const Range &range, std::byte *target) { readInto(trainer.device(), target, checkpoint, range); });
    // Only a buffer that steps change is saved by every rank, or outside the state dict. It stays such a one.
    for (State::Buffer &buffer : state.buffers())
      buffer.info.written |= (buffer.info.valueOffset || index.files.size() > 1) &&
                             index.files.back().pieces.contains(concat(kBufferPrefix, buffer.info.name()));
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
