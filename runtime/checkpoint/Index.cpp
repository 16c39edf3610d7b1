#include "runtime/checkpoint/Index.h"

#include "runtime/checkpoint/Migration.h"
#include "runtime/support/File.h"
#include "runtime/support/Json.h"
#include "schema/Json.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>

using nlohmann::json;

namespace fsdpc {
namespace {

constexpr const char *kFormat = "fsdpc-checkpoint";
constexpr const char *kManifestName = "manifest.json";
constexpr const char *kChecksumName = "manifest.xxh3";
// It lists every piece of every rank.
constexpr int64_t kMaxManifestBytes = int64_t{8} << 30;
constexpr int64_t kMaxChecksumBytes = 1024;
// A pebibyte. No sum of two such sizes overflows.
constexpr int64_t kMaxBytes = int64_t{1} << 50;

int64_t readCount(const json &number) {
  if (!number.is_number_unsigned() || number.get<uint64_t>() > kMaxBytes)
    throw Error(number.dump(), " is not a size");
  return number;
}

json describe(const TensorInfo &tensor) {
  return {{"names", tensor.names}, {"dtype", nameOf(tensor.dtype)}, {"shape", tensor.shape}};
}

/// `names` go into the result, and its first into errors.
TensorInfo readTensor(const json &entry, const std::vector<std::string> &names) {
  const std::optional<Dtype> dtype = dtypeNamed(entry.at("dtype").get<std::string>());
  if (!dtype || names.empty())
    throw Error("a tensor has no name, or the unknown dtype ", entry.at("dtype"));
  TensorInfo tensor{names, *dtype, {}};
  double bytes = 1;
  for (const json &size : entry.at("shape"))
    bytes *= static_cast<double>(std::max<int64_t>(tensor.shape.emplace_back(readCount(size)), 1));
  if (bytes > static_cast<double>(kMaxBytes))
    throw Error("'", tensor.name(), "' has the impossible shape ", formatShape(tensor.shape));
  return tensor;
}

std::string checksumLine(const std::string &manifest) { return checksumOf(std::as_bytes(std::span(manifest))) + "\n"; }

} // namespace

// nlohmann::json finds these by their names.

static void to_json(json &entry, const SavedPiece &piece) {
  entry = {{"first_byte", piece.firstByte},
           {"bytes", piece.bytes},
           {"file_offset", piece.fileOffset},
           {"checksums", piece.checksums}};
}

static void from_json(const json &entry, SavedPiece &piece) {
  piece = {readCount(entry.at("first_byte")), readCount(entry.at("bytes")), readCount(entry.at("file_offset")),
           entry.at("checksums")};
  if (std::ssize(piece.checksums) != (piece.bytes + kChecksumBlockBytes - 1) / kChecksumBlockBytes)
    throw Error("a piece of ", piece.bytes, " bytes has ", piece.checksums.size(), " checksums");
}

static void to_json(json &entry, const Nonfinite &nonfinite) {
  entry = json::object();
  for (const std::string &key : nonfinite.keys)
    entry[key] = nonfinite.nanKeys.contains(key) ? "nan" : "inf";
}

static void from_json(const json &entry, Nonfinite &nonfinite) {
  for (const auto &[key, kind] : entry.get<std::map<std::string, std::string>>()) {
    nonfinite.keys.insert(key);
    if (kind == "nan")
      nonfinite.nanKeys.insert(key);
  }
}

static void to_json(json &entry, const Attempt &attempt) {
  entry = {{"id", attempt.id}, {"last_step", attempt.lastStep}};
}

static void from_json(const json &entry, Attempt &attempt) {
  attempt = {entry.at("id"), readCount(entry.at("last_step"))};
}

static void to_json(json &entry, const SavedFile &file) {
  entry = {{"bytes", file.bytes},
           {"header_bytes", file.headerBytes},
           {"header_checksum", file.headerChecksum},
           {"pieces", file.pieces}};
  if (file.nonfinite)
    entry["nonfinite"] = *file.nonfinite;
}

static void from_json(const json &entry, SavedFile &file) {
  file = {readCount(entry.at("bytes")), readCount(entry.at("header_bytes")), entry.at("header_checksum"),
          entry.at("pieces")};
  if (entry.contains("nonfinite"))
    file.nonfinite = entry.at("nonfinite").get<Nonfinite>();
  const auto isOutside = [&](const auto &piece) { return piece.second.fileOffset + piece.second.bytes > file.bytes; };
  if (file.headerBytes > file.bytes || std::ranges::any_of(file.pieces, isOutside))
    throw Error("a piece lies outside its file");
}

static void to_json(json &entry, const SavedState &state) {
  entry = {{"key", state.key}, {"dtype", nameOf(state.dtype)}, {"shape", state.shape}};
  if (state.value)
    entry["value"] = writeReal(*state.value);
}

static void from_json(const json &entry, SavedState &state) {
  const TensorInfo tensor = readTensor(entry, {entry.at("key").get<std::string>()});
  state = {tensor.name(), tensor.dtype, tensor.shape,
           entry.contains("value") ? std::optional(readReal(entry.at("value"))) : std::nullopt};
}

static void to_json(json &entry, const SavedParameter &parameter) {
  (entry = describe(parameter))["updates"] = parameter.updates;
  entry["states"] = parameter.states;
  if (const std::optional<Quantized> &form = parameter.quantized)
    entry["quantized"] = {{"format", form->format}, {"dtype", nameOf(form->dtype)}, {"shape", form->shape}};
  if (parameter.isOmitted)
    entry["omitted"] = true;
}

static void from_json(const json &entry, SavedParameter &parameter) {
  parameter = {readTensor(entry, entry.at("names")), readCount(entry.at("updates")), entry.at("states"),
               entry.value("omitted", false)};
  if (!entry.contains("quantized"))
    return;
  const TensorInfo values = readTensor(entry.at("quantized"), parameter.names);
  const std::string format = entry.at("quantized").at("format");
  if (std::ranges::count(kQuantizedFormats, format) == 0 || values.shape.empty() || values.elements() == 0 ||
      (values.dtype != Dtype::Float && !isNarrow(values.dtype)) ||
      QuantizedLayout(format, values.shape).bytes != parameter.bytes())
    throw Error("'", parameter.name(), "' is no weight in the format ", entry.at("quantized").dump());
  parameter.quantized = {format, values.dtype, values.shape};
}

static void to_json(json &entry, const SavedBuffer &buffer) {
  (entry = describe(buffer))["in_state_dict"] = buffer.isInStateDict;
}

static void from_json(const json &entry, SavedBuffer &buffer) {
  buffer = {readTensor(entry, entry.at("names")), entry.at("in_state_dict")};
}

static void to_json(json &entry, const SavedGroup &group) { (entry = group.settings)["params"] = group.parameters; }

static void from_json(const json &entry, SavedGroup &group) {
  group = {entry.get<GroupSettings>(), entry.at("params")};
}

static void to_json(json &entry, const LrSchedule &schedule) {
  entry = {{"decay", schedule.decay}, {"warmup_steps", schedule.warmupSteps}, {"min_ratio", schedule.minRatio}};
  writeField(entry["steps"], schedule.steps);
}

static void from_json(const json &entry, LrSchedule &schedule) {
  schedule = {entry.at("decay"), entry.at("warmup_steps"), std::nullopt, entry.at("min_ratio")};
  readField(entry.value("steps", json()), schedule.steps);
  if (schedule.decay != "constant" && schedule.decay != "cosine" && schedule.decay != "linear")
    throw Error("'", schedule.decay, "' is no known schedule");
}

static void to_json(json &entry, const Recipe &recipe) { (entry = recipe.guard)["schedule"] = recipe.schedule; }

static void from_json(const json &entry, Recipe &recipe) { recipe = {entry.at("schedule"), entry}; }

static void to_json(json &entry, const DataPosition &data) {
  entry = {{"position", data.position},
           {"global_batch", data.globalBatch},
           {"samples", data.samples},
           {"shuffle", data.shuffle}};
}

static void from_json(const json &entry, DataPosition &data) {
  data = {readCount(entry.at("position")), readCount(entry.at("global_batch")), readCount(entry.at("samples")),
          entry.at("shuffle")};
}

std::string checksumOf(std::span<const std::byte> bytes) {
  return concat(std::hex, std::setfill('0'), std::setw(16), XXH3_64bits(bytes.data(), bytes.size()));
}

std::vector<TensorInfo> SavedParameter::storedTensors() const {
  std::vector<TensorInfo> tensors;
  if (!isOmitted)
    tensors.push_back({{keyOfWeights(*this)}, dtype, shape});
  for (const SavedState &state : states)
    if (!state.value)
      tensors.push_back({{keyOfState(state.key, *this)}, state.dtype, state.shape});
  return tensors;
}

bool passesThrough(const Lineage &lineage, const Attempt &state) {
  return std::ranges::any_of(
      lineage, [&](const Attempt &each) { return each.id == state.id && each.lastStep >= state.lastStep; });
}

std::string fileNameOf(size_t rank) { return concat("rank-", std::setfill('0'), std::setw(5), rank, ".safetensors"); }

std::string formatFile(const SavedFile &file) { return json(file).dump(); }
SavedFile parseFile(const std::string &text) { return json::parse(text); }
std::string formatNonfinite(const Nonfinite &nonfinite) { return json(nonfinite).dump(); }
Nonfinite parseNonfinite(const std::string &text) { return json::parse(text); }
std::string formatGroups(const std::vector<SavedGroup> &groups) { return json(groups).dump(); }
std::vector<SavedGroup> parseGroups(const std::string &text) { return json::parse(text); }

void CheckpointIndex::write(const std::filesystem::path &folder) const {
  const json root = {{"format", kFormat},
                     {"version", kCheckpointVersion},
                     {"step", step},
                     {"seed", seed},
                     {"data", data ? json(*data) : json()},
                     {"recipe", recipe ? json(*recipe) : json()},
                     {"freeze_schedule", freezeSchedule},
                     {"groups", groups},
                     {"parameters", parameters},
                     {"buffers", buffers},
                     {"attachments", attachments},
                     {"files", files},
                     {"inputs", inputs},
                     {"lineage", lineage}};
  const std::string text = root.dump(1) + "\n";
  writeWholeFile(folder / kManifestName, text);
  writeWholeFile(folder / kChecksumName, checksumLine(text));
}

std::string CheckpointIndex::readChecksum(const std::filesystem::path &folder) {
  return readWholeFile(folder / kChecksumName, kMaxChecksumBytes);
}

CheckpointIndex CheckpointIndex::read(const std::filesystem::path &folder) {
  int64_t version = 0;
  try {
    const std::string text = readWholeFile(folder / kManifestName, kMaxManifestBytes);
    json root = parseWithinLimits(text, kManifestName, INT64_MAX);
    if (!root.is_object() || root.value("format", "") != kFormat)
      throw Error(kManifestName, " is cut short, or no checkpoint's manifest");
    // Before the checksum, which a newer version may keep in another way.
    version = readCount(root.at("version"));
    if (version <= kCheckpointVersion) {
      const std::string checksum = readChecksum(folder);
      if (checksum != checksumLine(text))
        throw Error(kManifestName, " does not match its checksum");
      if (root.at("files").empty())
        throw Error(kManifestName, " lists no files");
      if (version <= 1)
        migrateFromVersion1(root);
      const json &data = root.at("data");
      const json recipe = root.value("recipe", json());
      const int64_t step = readCount(root.at("step"));
      const Lineage lineage = root.value("lineage", Lineage());
      return {step,
              root.at("seed"),
              data.is_null() ? std::nullopt : std::optional(data.get<DataPosition>()),
              recipe.is_null() ? std::nullopt : std::optional(recipe.get<Recipe>()),
              root.at("freeze_schedule"),
              root.at("groups"),
              root.at("parameters"),
              root.at("buffers"),
              root.at("attachments"),
              root.at("files"),
              root.value("inputs", InputDigests()),
              lineage.empty() ? Lineage{{checksum.substr(0, checksum.size() - 1), step}} : lineage,
              !lineage.empty(),
              version};
    }
  } catch (const AccessError &) {
    throw;
  } catch (const std::exception &error) {
    throw DamagedCheckpoint(folder.string(), " is damaged: ", error.what());
  }
  throw Error(folder.string(), " has format version ", version, ", but this release of fsdpc reads versions 1 to ",
              kCheckpointVersion);
}

} // namespace fsdpc
