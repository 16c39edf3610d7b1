#include "runtime/checkpoint/Saver.h"

#include "runtime/checkpoint/RunFolder.h"
#include "runtime/checkpoint/Safetensors.h"
#include "runtime/support/Json.h"

#include <iostream>

namespace fs = std::filesystem;

namespace fsdpc {

/// A piece that this rank writes.
struct Outgoing {
  /// With the piece's key as its name. A whole tensor keeps its shape, and a part is flat.
  TensorInfo info;
  int64_t firstByte = 0;
  std::span<const std::byte> bytes;
  bool isOnDevice = true;
};

namespace {

/// What rank 0 decides for a save. Any rank may be the one to publish it.
struct Decisions {
  std::string draftFolder;
  History::Changes changes;
  Lineage lineage;
  InputDigests inputs;
};

/// Collective.
Decisions decisionsOfRankZero(Communicator &communicator, const Decisions &own) {
  using nlohmann::json;
  json lineage = json::array();
  for (const Attempt &attempt : own.lineage)
    lineage.push_back(json::array({attempt.id, attempt.lastStep}));
  // CBOR, because a path need not be UTF-8.
  std::string bytes;
  json::to_cbor(json::array({own.draftFolder, own.changes.toSupersede, own.changes.toReinstate, own.inputs, lineage}),
                bytes);
  const json fields = json::from_cbor(communicator.exchange(bytes).front());
  Decisions decisions{fields.at(0), {fields.at(1), fields.at(2)}, {}, fields.at(3)};
  for (const json &attempt : fields.at(4))
    decisions.lineage.push_back({attempt.at(0), attempt.at(1)});
  return decisions;
}

} // namespace

/// One rank's share in one save.
class Saver::Draft {
public:
  Draft(Trainer &trainer, SaveRequest request, const Decisions &decisions, std::unique_ptr<HostPages> &snapshot)
      : request_(std::move(request)), changes_(decisions.changes), folder_(decisions.draftFolder),
        hold_(holdDraft(folder_)), rank_(trainer.communicator().rank()), ranks_(trainer.communicator().size()) {
    const State &state = trainer.state();
    index_.step = state.step;
    index_.seed = state.seed;
    index_.data = request_.data;
    index_.recipe = request_.recipe;
    index_.freezeSchedule = request_.freezeSchedule;
    index_.inputs = decisions.inputs;
    index_.lineage = decisions.lineage;
    index_.groups = request_.groups;
    index_.attachments = trainer.manifest().attachments;
    listParameters(state, trainer.manifest());
    listBuffers(state);
    for (const auto &[name, bytes] : request_.blobs)
      outgoing_.push_back(
          {{{concat(kBlobPrefix, name)}, Dtype::Byte, {std::ssize(bytes)}}, 0, std::as_bytes(std::span(bytes)), false});
    std::vector<TensorInfo> tensors(outgoing_.size());
    std::ranges::transform(outgoing_, tensors.begin(), &Outgoing::info);
    layout_ = SafetensorsLayout(std::move(tensors));
    if (state.isAnyOffloaded())
      offload_ = &state.offload();
    else if (request_.inBackground || !trainer.device().isHost())
      copyInto(snapshot, trainer.device());
  }

  const fs::path &folder() const { return folder_; }

  void write() const {
    const std::span header = std::as_bytes(std::span(layout_.header));
    if (copied_.stream != nullptr)
      copied_.stream->synchronize(copied_);
    AtomicFile output(folder_ / fileNameOf(rank_));
    if (!image_.empty())
      output.file().writeUncached(image_);
    else
      output.file().writeAt(0, header);
    SavedFile file{layout_.fileBytes, std::ssize(header), checksumOf(header), {}};
    Nonfinite &nonfinite = file.nonfinite.emplace();
    std::vector<std::byte> fetched;
    for (const Outgoing &each : outgoing_) {
      SavedPiece piece{each.firstByte, std::ssize(each.bytes), layout_.places.at(each.info.name()).offsetBytes, {}};
      for (int64_t start = 0; start < piece.bytes; start += kChecksumBlockBytes) {
        std::span block = each.bytes.subspan(start, std::min(kChecksumBlockBytes, piece.bytes - start));
        if (offload_ != nullptr && each.isOnDevice) {
          fetched.resize(block.size());
          offload_->read(block, fetched.data());
          block = fetched;
        }
        if (image_.empty())
          output.file().writeAt(piece.fileOffset + start, block);
        piece.checksums.push_back(checksumOf(block));
        nonfinite.scan(each.info.name(), each.info.dtype, block);
      }
      file.pieces[each.info.name()] = std::move(piece);
    }
    output.commit();
    writeWholeFile(receiptOf(rank_), formatFile(file));
  }

  /// Publishes the checkpoint, unless a rank is still writing or another has got here first.
  void publishIfComplete() {
    std::error_code lost;
    for (size_t rank = 0; rank < ranks_; ++rank)
      if (!fs::exists(receiptOf(rank), lost))
        return;
    // Only one rank can rename this file.
    const fs::path claimed = folder_ / "claimed";
    if (fs::rename(receiptOf(0), claimed, lost); lost)
      return;
    Nonfinite nonfinite;
    for (size_t rank = 0; rank < ranks_; ++rank) {
      const fs::path receipt = rank == 0 ? claimed : receiptOf(rank);
      index_.files.push_back(parseFile(readWholeFile(receipt)));
      nonfinite.add(index_.files.back().nonfinite.value_or(Nonfinite{}));
      fs::remove(receipt);
    }
    index_.write(folder_);
    refuseToReplaceBetter(nonfinite);
    markOthers();
    publishDraft(folder_, index_.step);
    isPublisher_ = true;
    if (request_.keep == 0)
      return;
    if (const std::string error =
            errorOf([&] { keepLast(folder_.parent_path(), index_.step, request_.keep, nonfinite); });
        !error.empty())
      std::cerr << concat("warning: older checkpoints were not deleted: ", error, "\n");
  }

  bool isPublisher() const { return isPublisher_; }

private:
  /// A rank's receipt says that its file is on disk, and holds its entry for the manifest.
  fs::path receiptOf(size_t rank) const { return folder_ / concat("receipt-", rank); }

  void refuseToReplaceBetter(const Nonfinite &nonfinite) const {
    if (nonfinite.keys.empty())
      return;
    for (const ListedCheckpoint &other : listCheckpoints(folder_.parent_path(), index_.step)) {
      const auto isAmong = [&](const auto &folders) { return std::ranges::count(folders, other.folder.string()) > 0; };
      if (other.isSuperseded ? !isAmong(changes_.toReinstate) : isAmong(changes_.toSupersede))
        continue;
      try {
        if (const Nonfinite theirs = CheckpointReader(other.folder).findNonfinite(); !nonfinite.isWithin(theirs))
          throw Error("it is not finite: it has ", nonfinite.describe(theirs), ", and would replace ",
                      other.folder.string(), ", which has not; save it into another folder");
      } catch (const DamagedCheckpoint &) {
        continue;
      }
    }
  }

  /// The oldest is superseded first, so that a crash in between leaves the same checkpoint to resume from.
  void markOthers() const {
    for (const std::string &folder : changes_.toReinstate)
      reinstate(folder);
    for (const std::string &folder : changes_.toSupersede)
      supersede(folder);
    if (!changes_.toSupersede.empty())
      std::cerr << concat(
          "warning: step ", index_.step, " does not continue these checkpoints, which are of another run ",
          "or were undone by a rewind. They are now superseded: a resume passes them over, and they stay ",
          "until you delete them:", formatList(changes_.toSupersede), "\n");
  }

  /// A whole tensor keeps its shape.
  void listPart(const std::string &key, Dtype dtype, const Shape &shape, const Part &part) {
    if (part.elements > 0)
      outgoing_.push_back({{{key}, dtype, part.elements == elementsIn(shape) ? shape : Shape{part.elements}},
                           bytesOf(dtype, part.firstElement),
                           part.bytes});
  }

  /// The first replica writes the shards, and rank 0 what all ranks hold whole.
  void listParameters(const State &state, const Manifest &manifest) {
    const bool isInFirstReplica = state.replica().first == 0;
    for (size_t number = 0; number < state.parameters().size(); ++number) {
      const ParameterInfo &parameter = state.parameters()[number];
      if (!parameter.isSaved())
        continue;
      const bool isOmitted = request_.omitsFrozen && state.updates[number] == 0 && !manifest.parameters[number].trained;
      index_.parameters.push_back({parameter, state.updates[number], {}, isOmitted});
      if (isInFirstReplica && !isOmitted)
        listPart(keyOfWeights(parameter), parameter.dtype, parameter.shape, state.owned(Store::Weights, number));
      for (const auto &[key, declared] : state.declared().of(number)) {
        const auto &[info, isPresent, value] = state.declared()[declared];
        if (!isPresent)
          continue;
        index_.parameters.back().states.push_back(
            {key, info.dtype, info.shape, info.onHost ? std::optional(value) : std::nullopt});
        if (!info.onHost && (info.split.isWhole() ? rank_ == 0 : isInFirstReplica))
          listPart(keyOfState(key, parameter), info.dtype, info.shape, state.declared().partOf(declared));
      }
    }
  }

  /// What a step changes is each rank's own; of the rest, rank 0's copy of the state dict's is enough.
  void listBuffers(const State &state) {
    for (const auto &[info, tensor] : state.buffers()) {
      if (!info.isSaved())
        continue;
      const bool isInStateDict = info.isInStateDict();
      if (isInStateDict || info.written)
        index_.buffers.push_back({info, isInStateDict});
      if (info.written || (isInStateDict && rank_ == 0))
        outgoing_.push_back({{{concat(kBufferPrefix, info.name())}, info.dtype, info.shape}, 0, bytesOf(tensor)});
    }
  }

  /// From here on, training may change the state: on a GPU, its work is queued behind the copies.
  void copyInto(std::unique_ptr<HostPages> &snapshot, Device &device) {
    if (!snapshot || std::ssize(snapshot->bytes()) < layout_.fileBytes) {
      snapshot.reset();
      // The blobs differ in size from save to save.
      constexpr int64_t kSpareBytes = 16 << 20;
      snapshot = std::make_unique<HostPages>(device, layout_.fileBytes + kSpareBytes);
    }
    const std::span image = snapshot->bytes().first(layout_.fileBytes);
    std::ranges::copy(std::as_bytes(std::span(layout_.header)), image.begin());
    for (Outgoing &each : outgoing_) {
      const std::span place = image.subspan(layout_.places.at(each.info.name()).offsetBytes, each.bytes.size());
      if (each.isOnDevice)
        device.download(device.computeStream(), place.data(), each.bytes);
      else
        std::ranges::copy(each.bytes, place.begin());
      each.bytes = place;
    }
    image_ = image;
    copied_ = device.computeStream().record();
  }

  SaveRequest request_;
  History::Changes changes_;
  fs::path folder_;
  File hold_;
  size_t rank_;
  size_t ranks_;
  CheckpointIndex index_;
  std::vector<Outgoing> outgoing_;
  SafetensorsLayout layout_ = SafetensorsLayout(std::vector<TensorInfo>());
  std::span<const std::byte> image_;
  Event copied_;
  /// If any state is offloaded, all is fetched through this, a block at a time.
  Offload *offload_ = nullptr;
  bool isPublisher_ = false;
};

Saver::Saver() = default;
Saver::~Saver() = default;

void Saver::claim(const fs::path &runFolder) {
  prepareRunFolder(runFolder);
  lock_ = RunLock::take(runFolder);
}

void Saver::save(Trainer &trainer, SaveRequest request) {
  Communicator &communicator = trainer.communicator();
  finish(communicator);
  const bool inBackground = request.inBackground;
  const fs::path runFolder = fs::absolute(request.runFolder).lexically_normal();
  trainer.agreeOn(
      {.call = "save",
       .facts = {{"the folder to save to", runFolder.string()}, {"waiting for the save", inBackground ? "no" : "yes"}}},
      [] {});
  const bool writesInPlace = !trainer.hasRoomToCopyState();
  request.inBackground &= !writesInPlace;
  Decisions decisions;
  runTogether(communicator, "save", [&] {
    if (communicator.rank() != 0)
      return;
    claim(runFolder);
    decisions.changes = history_.changesFor(runFolder, trainer.state());
    decisions.lineage = history_.lineageAt(trainer.state().step);
    decisions.inputs = request.inputs;
    decisions.draftFolder = createDraft(runFolder);
  });
  decisions = decisionsOfRankZero(communicator, decisions);
  std::unique_ptr<Draft> draft;
  runTogether(communicator, "save",
              [&] { draft = std::make_unique<Draft>(trainer, std::move(request), decisions, snapshot_); });

  draft_ = std::move(draft);
  const auto write = [this, inBackground] {
    error_ = errorOf([&] {
      draft_->write();
      draft_->publishIfComplete();
    });
    if (snapshot_)
      snapshot_->offer();
    // The process may end before anything asks.
    if (inBackground && !error_.empty())
      std::cerr << concat("fsdpc: a save in the background failed: ", error_, "\n");
  };
  if (writesInPlace)
    write();
  else
    writer_ = std::jthread(write);
  if (!inBackground)
    finish(communicator);
}

void Saver::finish(Communicator &communicator) {
  if (!draft_)
    return;
  if (writer_.joinable())
    writer_.join();
  // Ranks that are in another call leave the save pending.
  agree(communicator, {.call = "waiting for a save"});
  const std::unique_ptr<Draft> draft = std::move(draft_);
  try {
    const std::string error = error_.empty() ? "" : "the checkpoint was not saved: " + error_;
    if (agree(communicator, {.call = "the end of a save", .error = error, .count = draft->isPublisher() ? 1 : 0})
            .count == 1)
      return;
    // On a network file system, the last ranks to finish may not have seen each other's receipts.
    runTogether(communicator, "the end of a save", [&] {
      if (communicator.rank() == 0 && (draft->publishIfComplete(), !draft->isPublisher()))
        throw Error("the checkpoint was not saved: files of other ranks are missing from ", draft->folder().string());
    });
  } catch (const AgreedError &) {
    std::error_code ignored;
    fs::remove_all(draft->folder(), ignored);
    throw;
  }
}

} // namespace fsdpc
