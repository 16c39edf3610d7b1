#include "runtime/train/Inputs.h"

#include "runtime/comm/Agreement.h"

#include <iostream>

namespace fsdpc {
namespace {

constexpr const char *kData = "data";
constexpr const char *kWeights = "weights";

/// Collective. Each rank reads its share of the bytes. The digest is "" if `termOf` finds nothing to read.
std::string digestTogether(Communicator &communicator,
                           const std::function<std::optional<uint64_t>(DigestShare)> &termOf) {
  std::optional<uint64_t> own;
  runTogether(communicator, "starting", [&] { own = termOf({communicator.rank(), communicator.size()}); });
  uint64_t sum = 0;
  for (const std::string &term : communicator.exchange(own ? std::to_string(*own) : "")) {
    if (term.empty())
      return "";
    sum += std::stoull(term);
  }
  return formatDigest(sum);
}

/// Collective.
std::string identifyWeights(Trainer &trainer, const WeightsRequest &request) {
  return digestTogether(trainer.communicator(),
                        [&](DigestShare share) { return weightsDigestTerm(trainer, request, share); });
}

/// Stores a digest, and says whether another one was there.
bool replaces(InputDigests &digests, const std::string &name, const std::string &digest) {
  const std::string before = std::exchange(digests[name], digest);
  return !before.empty() && before != digest;
}

/// A resume takes the trained model from the checkpoint, so `--weights` can only confirm which run is meant.
void checkUnreadWeights(Trainer &trainer, const Options &options, InputDigests &digests) {
  const std::string folder = options.checkpointFolder.string();
  const std::string remedy = concat(". Choose another --checkpoint-dir for a new run. To resume the one in ", folder,
                                    ", leave --weights out, or pass --allow-other-weights");
  std::string digest;
  try {
    digest = identifyWeights(trainer, weightsRequestFor(options, ""));
  } catch (const AgreedError &error) {
    throw AgreedError(error.what(), remedy);
  }
  const auto isInWeights = [&](const std::string &name) { return !options.frozenWeights.contains(name); };
  if (digest.empty() && std::ranges::any_of(frozenModelsOf(trainer.manifest()), isInWeights))
    return;
  if (digest.empty())
    throw AgreedError("--weights has none of the model's tensors", remedy);
  if (!digests.contains(kWeights) && trainer.communicator().rank() == 0)
    std::cerr << concat("warning: the trained weights come from the checkpoint in ", folder,
                        ", not from --weights, and it does not record which weights it started from\n");
  if (replaces(digests, kWeights, digest))
    throw AgreedError("--weights are not those that the run in ", folder, " started from", remedy);
}

} // namespace

std::set<std::string> frozenModelsOf(const Manifest &manifest) {
  std::set<std::string> names;
  for (const ParameterInfo &parameter : manifest.parameters)
    names.insert(parameter.frozenModel);
  for (const BufferInfo &buffer : manifest.buffers)
    if (!buffer.valueOffset)
      names.insert(buffer.frozenModel);
  names.erase("");
  return names;
}

WeightsRequest weightsRequestFor(const Options &options, const std::string &frozenModel) {
  const auto own = options.frozenWeights.find(frozenModel);
  const bool isInWeights = own == options.frozenWeights.end();
  return {.paths = isInWeights ? options.weights : std::vector{own->second},
          .frozenModel = frozenModel,
          .allowsUnused = options.allowUnusedWeights,
          .needsModelName = isInWeights && !frozenModel.empty()};
}

InputDigests identifyInputs(Trainer &trainer, const Loader &loader, const Options &options,
                            const CheckpointIndex *resumed) {
  const std::string folder = options.checkpointFolder.string();
  InputDigests digests = resumed != nullptr ? resumed->inputs : InputDigests();
  if (resumed == nullptr)
    digests[kWeights] = identifyWeights(trainer, weightsRequestFor(options, ""));
  else if (!options.weights.empty() && !options.allowOtherWeights)
    checkUnreadWeights(trainer, options, digests);

  for (const std::string &name : frozenModelsOf(trainer.manifest()))
    if (replaces(digests, "frozen/" + name, identifyWeights(trainer, weightsRequestFor(options, name))) &&
        !options.allowOtherWeights)
      throw AgreedError(
          "the weights of the frozen model '", name, "' are not those that the run in ", folder,
          " was trained with. Choose another --checkpoint-dir for a new run, or pass --allow-other-weights");

  const int64_t samplesBefore = resumed != nullptr && resumed->data ? resumed->data->samples : loader.samples();
  const bool hasOtherSamples = samplesBefore != loader.samples();
  const std::string data =
      digestTogether(trainer.communicator(), [&](DigestShare share) { return digestTermOf(loader.extents(), share); });
  if ((replaces(digests, kData, data) || hasOtherSamples) && !options.allowOtherData)
    throw AgreedError(options.data.string(), " is not the data that the run in ", folder, " was trained on",
                      hasOtherSamples ? concat(": it has ", loader.samples(), " samples, and that had ", samplesBefore)
                                      : "",
                      ". Choose another --checkpoint-dir for a new run, or pass --allow-other-data");
  return digests;
}

} // namespace fsdpc
