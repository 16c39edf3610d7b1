#include "runtime/checkpoint/Export.h"

#include "runtime/checkpoint/Digest.h"
#include "runtime/checkpoint/RunFolder.h"
#include "runtime/checkpoint/WeightFiles.h"
#include "runtime/state/Quantization.h"
#include "runtime/support/Json.h"

namespace fs = std::filesystem;
using nlohmann::json;

namespace fsdpc {
namespace {

constexpr const char *kWeightsName = "model.safetensors";
// This file says which checkpoint a folder's export is of, and has the digest of each file that was written.
constexpr const char *kRecordName = ".fsdpc-export";

std::vector<TensorInfo> tensorsOf(const CheckpointIndex &index) {
  std::vector<TensorInfo> tensors;
  for (const SavedParameter &parameter : index.parameters) {
    if (parameter.isOmitted)
      throw Error("the checkpoint holds only what was trained, and not '", printable(parameter.name()),
                  "'; load it into a trainer that has the frozen weights");
    tensors.push_back(parameter.dequantized());
  }
  std::ranges::copy_if(index.buffers, std::back_inserter(tensors), &SavedBuffer::isInStateDict);
  return tensors;
}

/// `number` is the tensor's place in `tensorsOf`.
void readTensor(const CheckpointReader &checkpoint, size_t number, const TensorInfo &tensor,
                std::vector<std::byte> &bytes) {
  const bool isBuffer = number >= checkpoint.index().parameters.size();
  const TensorInfo &stored = isBuffer ? tensor : checkpoint.index().parameters[number];
  bytes.resize(stored.bytes());
  checkpoint.read({isBuffer ? concat(kBufferPrefix, tensor.name()) : keyOfWeights(tensor), 0, std::ssize(bytes),
                   isBuffer ? std::optional<size_t>(0) : std::nullopt},
                  bytes.data());
  if (std::vector<std::byte> values; valuesOf(stored, bytes, values).data() != bytes.data())
    bytes = std::move(values);
}

std::string digestOfFile(const fs::path &path) {
  const File file = File::openForReading(path);
  return formatDigest(digestTermOf({{&file, 0, file.size(), ""}}));
}

/// Whether a file is, byte for byte, what an export of the checkpoint writes under its name.
bool isExportOf(const CheckpointReader &checkpoint, const fs::path &path) {
  const File file = File::openForReading(path);
  if (path.filename() != kWeightsName) {
    const auto &attachments = checkpoint.index().attachments;
    const auto found = attachments.find(path.filename());
    return found != attachments.end() && std::ssize(found->second) == file.size() &&
           found->second == readWholeFile(path);
  }
  const std::vector<TensorInfo> tensors = tensorsOf(checkpoint.index());
  const SafetensorsLayout layout(tensors);
  bool isSame = layout.describes(file);
  std::vector<std::byte> saved;
  std::vector<std::byte> present;
  for (size_t number = 0; isSame && number < tensors.size(); ++number) {
    readTensor(checkpoint, number, tensors[number], saved);
    present.resize(saved.size());
    file.readAt(layout.places.at(tensors[number].name()).offsetBytes, present);
    isSame = saved == present;
  }
  return isSame;
}

/// The checkpoint that the folder's record gives for a file, unless the file has changed since.
std::optional<Attempt> recordedSourceOf(const fs::path &path) {
  const fs::path recordPath = path.parent_path() / kRecordName;
  if (!fs::exists(recordPath))
    return std::nullopt;
  const json record = parseWithinLimits(readWholeFile(recordPath, kMaxHeaderBytes), recordPath, kMaxHeaderValues);
  try {
    if (record.at("files").at(path.filename().string()) == digestOfFile(path))
      return Attempt{record.at("attempt"), record.at("step")};
  } catch (const json::exception &) {
    return std::nullopt;
  }
  return std::nullopt;
}

/// Whether a file was exported from a checkpoint beside this one, or from one that such a checkpoint descends from.
bool isOfThisRun(const CheckpointReader &checkpoint, const fs::path &path) {
  const std::optional<Attempt> source = recordedSourceOf(path);
  const auto accountsForIt = [&](const CheckpointReader &each) {
    return (source && passesThrough(each.index().lineage, *source)) || isExportOf(each, path);
  };
  return accountsForIt(checkpoint) ||
         std::ranges::any_of(listCheckpoints(runFolderOf(checkpoint.folder())), [&](const ListedCheckpoint &each) {
           try {
             return accountsForIt(CheckpointReader(each.folder));
           } catch (const Error &) {
             return false;
           }
         });
}

void refuseOtherFiles(const CheckpointReader &checkpoint, const fs::path &output,
                      const std::vector<std::string> &names) {
  constexpr const char *kRemedy = "; choose another folder, or pass --overwrite";
  for (const std::string &name : names)
    if (fs::exists(output / name) && !isOfThisRun(checkpoint, output / name))
      throw Error("the export would replace ", (output / name).string(), ", which is not an export of this run",
                  kRemedy);
  if (const fs::path other = findWeightsHiddenBy(output / kWeightsName); !other.empty())
    throw Error("the export would be mixed with the model in ", other.string(), kRemedy);
}

} // namespace

void exportModel(const CheckpointReader &checkpoint, const fs::path &output, bool overwrites) {
  const CheckpointIndex &index = checkpoint.index();
  std::vector<std::string> names = {kWeightsName};
  for (const auto &[name, contents] : index.attachments) {
    if (fs::path(name).filename() != name || !name.ends_with(".json"))
      throw Error(checkpoint.folder().string(), " has the attachment '", printable(name),
                  "', which is not the plain name of a JSON file");
    names.push_back(name);
  }
  if (!overwrites)
    refuseOtherFiles(checkpoint, output, names);

  const std::vector<TensorInfo> tensors = tensorsOf(index);
  createFolder(output);
  SafetensorsWriter writer(output / kWeightsName, tensors);
  std::vector<std::byte> bytes;
  for (size_t number = 0; number < tensors.size(); ++number) {
    readTensor(checkpoint, number, tensors[number], bytes);
    writer.write(tensors[number].name(), bytes);
  }
  writer.commit();
  for (const auto &[name, contents] : index.attachments)
    writeWholeFile(output / name, contents);

  json record = {{"attempt", index.lineage.back().id}, {"step", index.step}};
  for (const std::string &name : names)
    record["files"][name] = digestOfFile(output / name);
  writeWholeFile(output / kRecordName, record.dump(1) + "\n");
}

} // namespace fsdpc
