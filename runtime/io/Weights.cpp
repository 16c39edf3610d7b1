#include "runtime/io/Weights.h"

#include "runtime/io/WeightNames.h"
#include "runtime/support/Error.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <deque>
#include <ranges>
#include <set>

namespace fsdpc {
namespace {

/// A tensor of the files, and the element of the model's at which it starts.
struct Source {
  const WeightFiles::Tensor *tensor;
  int64_t firstElement;
};

/// A tensor of the model, and the part of it to fill.
struct Wanted {
  const TensorInfo *info;
  Part part;
  bool isRequired;
  std::vector<Source> sources = {};
};

bool canConvert(std::optional<Dtype> from, Dtype to) {
  return from == to || (from && c10::isFloatingType(*from) && c10::isFloatingType(to));
}

void read(const Source &source, const Wanted &wanted, Device &device) {
  const SafetensorsReader::Entry &entry = source.tensor->entry;
  const Dtype ours = wanted.info->dtype;
  const Dtype theirs = entry.dtype.value_or(ours);
  const int64_t begin = std::max(wanted.part.firstElement, source.firstElement);
  const int64_t end =
      std::min(wanted.part.firstElement + wanted.part.elements, source.firstElement + elementsIn(entry.shape));
  constexpr int64_t kChunkElements = 1 << 20;
  for (int64_t first = begin; first < end; first += kChunkElements) {
    const int64_t count = std::min(kChunkElements, end - first);
    const std::span place =
        wanted.part.bytes.subspan(bytesOf(ours, first - wanted.part.firstElement), bytesOf(ours, count));
    device.write(place, [&](std::byte *host) {
      const at::Tensor target = at::from_blob(host, {count}, ours);
      const at::Tensor room = theirs == ours ? target : at::empty({count}, theirs);
      source.tensor->file->readAt(entry.offsetBytes + bytesOf(theirs, first - source.firstElement), bytesOf(room));
      target.copy_(room);
    });
  }
}

/// Finds a model's tensors in files, and collects all that is wrong with them.
class Matcher {
public:
  Matcher(State &state, const Manifest &manifest, const WeightsRequest &request)
      : device_(state.device()), manifest_(manifest), request_(request) {
    const auto want = [&](const TensorInfo &info, Part part, bool isRequired) {
      if (info.frozenModel == request.frozenModel)
        wanted_.push_back({&info, part, isRequired});
      else
        otherModels_.insert(info.frozenModel + "/");
    };
    for (size_t number = 0; number < state.parameters().size(); ++number)
      want(state.parameters()[number], state.held(Store::Weights, number), true);
    for (const auto &[info, tensor] : state.buffers())
      want(info, {0, info.elements(), bytesOf(tensor)}, !info.valueOffset);
  }

  void lookIn(const std::filesystem::path &path) {
    const WeightFiles &files = files_.emplace_back(path);
    std::vector<std::string> spellings;
    for (const Wanted &each : wanted_) {
      std::ranges::copy(each.info->names, std::back_inserter(spellings));
      std::ranges::copy(partsOf(*each.info) | std::views::keys, std::back_inserter(spellings));
    }
    const WeightNames names(files, spellings, request_.frozenModel, request_.needsModelName);
    for (Wanted &each : wanted_)
      if (each.isRequired && !findWhole(each, files, names))
        findParts(each, files, names);

    std::set<std::string> known;
    for (const std::string &name : spellings)
      known.insert(names.find(name));
    for (const auto &[key, tensor] : files.tensors())
      if (!known.contains(key) && !names.isForeign(key) && !otherModels_.contains(key.substr(0, key.find('/') + 1)))
        outcome_.unused.push_back(key);
  }

  WeightsOutcome readAll() {
    for (const Wanted &each : wanted_)
      if (each.isRequired && each.sources.empty())
        outcome_.missing.push_back(each.info->name());
    for (const std::string &name : request_.allowsMissing ? std::vector<std::string>() : outcome_.missing)
      problems_.push_back(concat("'", name, "' is missing"));
    for (const std::string &key : request_.allowsUnused ? std::vector<std::string>() : outcome_.unused)
      problems_.push_back(concat("'", key, "' is not in the model (--allow-unused-weights skips it)"));
    if (!problems_.empty()) {
      std::string names;
      for (const WeightFiles &files : files_)
        names += (names.empty() ? "" : " with ") + files.name();
      throw Error(names, " does not fit the model",
                  request_.frozenModel.empty() ? "" : " '" + request_.frozenModel + "'", ":", formatList(problems_));
    }
    for (const Wanted &each : wanted_)
      for (const Source &source : each.sources)
        read(source, each, device_);
    outcome_.digest = sampleDigest();
    return outcome_;
  }

private:
  std::span<const std::pair<std::string, int64_t>> partsOf(const TensorInfo &info) const {
    const auto found = manifest_.sources.find(info.name());
    return found != manifest_.sources.end() ? std::span(found->second)
                                            : std::span<const std::pair<std::string, int64_t>>();
  }

  size_t sampleDigest() const {
    constexpr int64_t kSampleElements = 64;
    std::string samples;
    for (const Wanted &each : wanted_) {
      for (const Source &source : each.sources) {
        const SafetensorsReader::Entry &entry = source.tensor->entry;
        std::string sample(
            bytesOf(entry.dtype.value_or(Dtype::Byte), std::min(kSampleElements, elementsIn(entry.shape))), '\0');
        source.tensor->file->readAt(entry.offsetBytes, std::as_writable_bytes(std::span(sample)));
        samples += each.info->name() + sample;
      }
    }
    return std::hash<std::string>()(samples);
  }

  void refuse(const std::string &key, const SafetensorsReader::Entry &entry, const TensorInfo &info,
              const std::string &shape) {
    problems_.push_back(concat("'", key, "' is ", entry.dtypeName, " ", formatShape(entry.shape),
                               ", but the model's is ", safetensorsNameOf(info.dtype), " ", shape));
  }

  bool findWhole(Wanted &wanted, const WeightFiles &files, const WeightNames &names) {
    const TensorInfo &info = *wanted.info;
    for (const std::string &name : info.names) {
      const auto stored = files.tensors().find(names.find(name));
      if (stored == files.tensors().end())
        continue;
      if (const SafetensorsReader::Entry &entry = stored->second.entry;
          !canConvert(entry.dtype, info.dtype) || entry.shape != info.shape)
        refuse(stored->first, entry, info, formatShape(info.shape));
      wanted.sources = {{&stored->second, 0}};
      return true;
    }
    return false;
  }

  void findParts(Wanted &wanted, const WeightFiles &files, const WeightNames &names) {
    const TensorInfo &info = *wanted.info;
    const auto parts = partsOf(info);
    if (parts.empty() || std::ranges::any_of(parts, [&](const auto &part) { return names.find(part.first).empty(); }))
      return;
    wanted.sources.clear();
    for (size_t number = 0; number < parts.size(); ++number) {
      const auto &[key, tensor] = *files.tensors().find(names.find(parts[number].first));
      const int64_t elements =
          (number + 1 < parts.size() ? parts[number + 1].second : info.elements()) - parts[number].second;
      if (!canConvert(tensor.entry.dtype, info.dtype) || elementsIn(tensor.entry.shape) != elements)
        refuse(key, tensor.entry, info, concat("with ", elements, " elements, in '", info.name(), "'"));
      wanted.sources.push_back({&tensor, parts[number].second});
    }
  }

  Device &device_;
  const Manifest &manifest_;
  const WeightsRequest &request_;
  std::vector<Wanted> wanted_;
  /// What their keys start with in an export.
  std::set<std::string> otherModels_;
  std::deque<WeightFiles> files_;
  std::vector<std::string> problems_;
  WeightsOutcome outcome_;
};

} // namespace

WeightsOutcome loadWeights(Trainer &trainer, const WeightsRequest &request) {
  Matcher matcher(trainer.state(), trainer.manifest(), request);
  for (const std::filesystem::path &path : request.paths)
    matcher.lookIn(path);
  return matcher.readAll();
}

void saveWeights(Trainer &trainer, const std::filesystem::path &path) {
  std::optional<SafetensorsWriter> writer;
  runTogether(trainer.communicator(), "saving the weights", [&] {
    std::vector<TensorInfo> tensors;
    std::ranges::copy_if(trainer.state().parameters(), std::back_inserter(tensors), &TensorInfo::isSaved);
    for (const State::Buffer &buffer : trainer.state().buffers())
      if (buffer.info.isInStateDict())
        tensors.push_back(buffer.info);
    if (trainer.communicator().rank() == 0)
      writer.emplace(path, std::move(tensors));
  });
  trainer.gatherWeights([&](const TensorInfo &info, std::span<const std::byte> bytes) {
    if (writer)
      writer->write(info.name(), bytes);
  });
  runTogether(trainer.communicator(), "saving the weights", [&] {
    if (writer)
      writer->commit();
  });
}

} // namespace fsdpc
