#include "runtime/checkpoint/Weights.h"

#include "runtime/checkpoint/Prequantized.h"
#include "runtime/checkpoint/WeightNames.h"
#include "runtime/state/Quantization.h"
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
  std::optional<Prequantized> prequantized = std::nullopt;
};

/// A tensor of the model, and the part of it to fill.
struct Wanted {
  const TensorInfo *info;
  Part part;
  bool isRequired;
  std::vector<Source> sources = {};
  /// Which of the request's paths the sources are in, counted from 1.
  size_t path = 0;
};

bool canConvert(std::optional<Dtype> from, Dtype to) {
  return from == to || (from && c10::isFloatingType(*from) && c10::isFloatingType(to));
}

/// Fills a flat tensor, which stands for the model's elements from `first` on, as far as the source has them.
void readValues(const Source &source, int64_t first, const at::Tensor &values) {
  const SafetensorsReader::Entry &entry = source.tensor->entry;
  const int64_t begin = std::max(first, source.firstElement);
  const int64_t count = std::min(first + values.numel(), source.firstElement + elementsIn(entry.shape)) - begin;
  if (count <= 0)
    return;
  const at::Tensor target = values.narrow(0, begin - first, count);
  const Dtype theirs = entry.dtype.value_or(values.scalar_type());
  const at::Tensor scratch = theirs == values.scalar_type() ? target : at::empty({count}, theirs);
  source.tensor->file->readAt(entry.offsetBytes + bytesOf(theirs, begin - source.firstElement), bytesOf(scratch));
  target.copy_(scratch);
}

/// Each rank that holds any of a quantised weight quantises all of it, since its scales depend on one another.
std::vector<std::byte> readQuantized(const Wanted &wanted, const Quantized &form) {
  return quantize(form, wanted.info->name(), [&](int64_t first, std::span<float> piece) {
    const at::Tensor values = at::empty({std::ssize(piece)}, form.dtype);
    for (const Source &source : wanted.sources)
      readValues(source, first, values);
    at::from_blob(piece.data(), values.sizes(), at::kFloat).copy_(values);
  });
}

void read(const Wanted &wanted, Offload &offload) {
  if (wanted.sources.empty() || wanted.part.elements == 0)
    return;
  const TensorInfo &info = *wanted.info;
  const std::optional<Prequantized> &stored = wanted.sources.front().prequantized;
  std::vector<std::byte> quantized;
  if (stored || info.quantized)
    quantized = stored ? stored->read() : readQuantized(wanted, *info.quantized);
  forEachPiece(wanted.part.bytes, [&](int64_t offset, std::span<std::byte> piece) {
    const int64_t first = wanted.part.firstElement + (offset / bytesOf(info.dtype));
    const int64_t count = std::ssize(piece) / bytesOf(info.dtype);
    offload.write(piece, [&](std::byte *host) {
      if (info.quantized)
        std::copy_n(quantized.begin() + first, count, host);
      else if (stored)
        dequantize({stored->form().format, info.dtype, info.shape}, quantized, first, count, host);
      else
        for (const Source &source : wanted.sources)
          readValues(source, first, at::from_blob(host, {count}, info.dtype));
    });
  });
}

/// Whether two tensors of one dtype and shape differ in the elements of `part`.
bool differ(const WeightFiles::Tensor &one, const WeightFiles::Tensor &other, const Part &part) {
  constexpr int64_t kBlockBytes = 1 << 20;
  if (!one.entry.dtype || one.entry.dtype != other.entry.dtype || one.entry.shape != other.entry.shape)
    return false;
  const Dtype dtype = *one.entry.dtype;
  const int64_t end = bytesOf(dtype, std::min(part.firstElement + part.elements, elementsIn(one.entry.shape)));
  for (int64_t first = bytesOf(dtype, part.firstElement); first < end; first += kBlockBytes) {
    std::vector<std::byte> ones(std::min(kBlockBytes, end - first));
    std::vector<std::byte> others(ones.size());
    one.file->readAt(one.entry.offsetBytes + first, ones);
    other.file->readAt(other.entry.offsetBytes + first, others);
    if (ones != others)
      return true;
  }
  return false;
}

/// Finds a model's tensors in files, and collects all that is wrong with them.
class Matcher {
public:
  Matcher(State &state, const Manifest &manifest, const WeightsRequest &request)
      : offload_(state.offload()), manifest_(manifest), request_(request) {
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
    const size_t unusedBefore = outcome_.unused.size();
    bool hasMatch = false;
    for (Wanted &each : wanted_) {
      if (each.isRequired && (findWhole(each, files, names) || findParts(each, files, names))) {
        each.path = files_.size();
        hasMatch = true;
      }
    }

    std::set<std::string> known;
    for (const std::string &name : spellings)
      known.insert(names.find(name));
    for (const Wanted &each : wanted_)
      if (each.path == files_.size() && each.sources.front().prequantized)
        known.insert(each.sources.front().prequantized->keys().begin(),
                     each.sources.front().prequantized->keys().end());
    for (const auto &[key, tensor] : files.tensors())
      if (!known.contains(key) && !names.isForeign(key) && !otherModels_.contains(key.substr(0, key.find('/') + 1)))
        outcome_.unused.push_back(key);
    if (!hasMatch && !request_.allowsMissing && outcome_.unused.size() > unusedBefore)
      problems_.push_back(concat(files.name(), " matches nothing in the model"));
  }

  WeightsOutcome readAll() {
    checkAdapters();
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
      read(each, offload_);
    outcome_.digest = sampleDigest();
    return outcome_;
  }

  std::vector<Extent> extents() const {
    std::vector<Extent> extents;
    for (const Wanted &each : wanted_) {
      for (const Source &source : each.sources) {
        const SafetensorsReader::Entry &entry = source.tensor->entry;
        extents.push_back({source.tensor->file, entry.offsetBytes,
                           entry.dtype ? bytesOf(*entry.dtype, elementsIn(entry.shape)) : 0,
                           concat(each.info->name(), "@", source.firstElement, entry.dtypeName)});
      }
    }
    return extents;
  }

private:
  std::span<const std::pair<std::string, int64_t>> partsOf(const TensorInfo &info) const {
    const auto found = manifest_.sources.find(info.name());
    return found != manifest_.sources.end() ? std::span(found->second)
                                            : std::span<const std::pair<std::string, int64_t>>();
  }

  /// PEFT computes these tensors from their layer's weight, so they cannot outlast a file that replaces that weight.
  void checkAdapters() {
    for (const Wanted &each : wanted_) {
      for (const std::string_view part : {".lora_magnitude_vector.", ".trainable_tokens_delta."}) {
        const size_t place = each.info->name().find(part);
        if (place == std::string::npos || each.path == 0)
          continue;
        const std::string base = each.info->name().substr(0, place) + ".base_layer.weight";
        if (std::ranges::any_of(wanted_, [&](const Wanted &other) {
              return other.path > each.path && std::ranges::count(other.info->names, base) > 0;
            }))
          problems_.push_back(concat("'", each.info->name(), "' was computed from a '", base,
                                     "' that a later file replaces; export the model with its base loaded"));
      }
    }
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

  /// Takes a weight that bitsandbytes has quantised: as it is, or for a plain tensor by its values.
  bool findPrequantized(Wanted &wanted, const WeightFiles &files, const std::string &key) {
    std::optional<Prequantized> stored = Prequantized::find(files, key);
    if (!stored)
      return false;
    const TensorInfo info = wanted.info->dequantized();
    const Quantized &form = stored->form();
    if (form.shape != info.shape ||
        (info.dtype != Dtype::Float && info.dtype != Dtype::Double && !isNarrow(info.dtype)))
      problems_.push_back(concat("'", key, "' is a quantised ", formatShape(form.shape), ", but the model's is ",
                                 safetensorsNameOf(info.dtype), " ", formatShape(info.shape)));
    else if (const auto &own = wanted.info->quantized; own && own->format != form.format)
      problems_.push_back(concat("'", key, "' is quantised already, to ", form.format,
                                 "; ask for that format, and not for ", own->format));
    wanted.sources = {{&files.tensors().at(key), 0, std::move(stored)}};
    return true;
  }

  bool findWhole(Wanted &wanted, const WeightFiles &files, const WeightNames &names) {
    const TensorInfo info = wanted.info->dequantized();
    for (const std::string &name : info.names) {
      const auto stored = files.tensors().find(names.find(name));
      if (stored != files.tensors().end() && findPrequantized(wanted, files, stored->first))
        return true;
      if (stored == files.tensors().end() ||
          (stored->second.entry.shape != info.shape && request_.reshaped.contains(info.name())))
        continue;
      if (const SafetensorsReader::Entry &entry = stored->second.entry;
          !canConvert(entry.dtype, info.dtype) || entry.shape != info.shape)
        refuse(stored->first, entry, info, formatShape(info.shape));
      for (const std::string &tied : info.names)
        if (const auto other = files.tensors().find(names.find(tied));
            other != files.tensors().end() && other != stored &&
            differ(stored->second, other->second, wanted.info->quantized ? Part{0, info.elements(), {}} : wanted.part))
          problems_.push_back(concat("'", stored->first, "' and '", other->first,
                                     "' have different values, but the model ties them; build it untied, or keep one "
                                     "of them in the files"));
      wanted.sources = {{&stored->second, 0}};
      return true;
    }
    return false;
  }

  bool findParts(Wanted &wanted, const WeightFiles &files, const WeightNames &names) {
    const TensorInfo info = wanted.info->dequantized();
    const auto parts = partsOf(info);
    if (parts.empty() || std::ranges::any_of(parts, [&](const auto &part) { return names.find(part.first).empty(); }))
      return false;
    if (parts.size() == 1 && findPrequantized(wanted, files, names.find(parts.front().first)))
      return true;
    std::vector<Source> sources;
    for (size_t number = 0; number < parts.size(); ++number) {
      const auto &[key, tensor] = *files.tensors().find(names.find(parts[number].first));
      const int64_t elements =
          (number + 1 < parts.size() ? parts[number + 1].second : info.elements()) - parts[number].second;
      if (elementsIn(tensor.entry.shape) != elements && request_.reshaped.contains(info.name()))
        return false;
      if (!canConvert(tensor.entry.dtype, info.dtype) || elementsIn(tensor.entry.shape) != elements)
        refuse(key, tensor.entry, info, concat("with ", elements, " elements, in '", info.name(), "'"));
      sources.push_back({&tensor, parts[number].second});
    }
    wanted.sources = std::move(sources);
    return true;
  }

  Offload &offload_;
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

std::optional<uint64_t> weightsDigestTerm(Trainer &trainer, const WeightsRequest &request, DigestShare share) {
  Matcher matcher(trainer.state(), trainer.manifest(), request);
  for (const std::filesystem::path &path : request.paths)
    matcher.lookIn(path);
  const std::vector<Extent> extents = matcher.extents();
  return extents.empty() ? std::nullopt : std::optional(digestTermOf(extents, share));
}

std::vector<TensorInfo> savedTensorsOf(const State &state) {
  std::vector<TensorInfo> tensors;
  for (const ParameterInfo &parameter : state.parameters())
    if (parameter.isSaved())
      tensors.push_back(parameter.dequantized());
  for (const State::Buffer &buffer : state.buffers())
    if (buffer.info.isInStateDict())
      tensors.push_back(buffer.info);
  return tensors;
}

void saveWeights(Trainer &trainer, const std::filesystem::path &path) {
  std::optional<SafetensorsWriter> writer;
  runTogether(trainer.communicator(), "saving the weights", [&] {
    if (trainer.communicator().rank() == 0)
      writer.emplace(path, savedTensorsOf(trainer.state()));
  });
  trainer.gatherWeights([&](const TensorInfo &info, std::span<const std::byte> bytes) {
    if (std::vector<std::byte> converted; writer)
      writer->write(info.name(), valuesOf(info, bytes, converted));
  });
  runTogether(trainer.communicator(), "saving the weights", [&] {
    if (writer)
      writer->commit();
  });
}

} // namespace fsdpc
