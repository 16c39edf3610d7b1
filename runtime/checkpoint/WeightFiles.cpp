#include "runtime/checkpoint/WeightFiles.h"

#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

namespace fs = std::filesystem;
using nlohmann::json;

namespace fsdpc {
namespace {

fs::path findIn(const fs::path &folder) {
  // In the order in which `transformers` looks, and then what an export writes.
  constexpr std::array<std::string_view, 3> kNames = {"model.safetensors", "model.safetensors.index.json",
                                                      "weights.safetensors"};
  for (const std::string_view name : kNames)
    if (fs::exists(folder / name))
      return folder / name;
  throw Error(folder.string(), " has no ", kNames[0], ", ", kNames[1], " or ", kNames[2], "; name the file itself");
}

} // namespace

WeightFiles::WeightFiles(const fs::path &path) {
  std::error_code ignored;
  const fs::path file = fs::is_directory(path, ignored) ? findIn(path) : path;
  name_ = file.string();
  if (file.extension() == ".json") {
    openIndex(file);
    return;
  }
  const SafetensorsReader &reader = files_.try_emplace(name_, file).first->second;
  for (const auto &[key, entry] : reader.entries())
    tensors_[key] = {&reader.file(), entry};
}

std::vector<fs::path> WeightFiles::paths() const {
  std::vector<fs::path> paths;
  paths.reserve(files_.size());
  for (const auto &[name, reader] : files_)
    paths.emplace_back(reader.file().name());
  return paths;
}

void WeightFiles::openIndex(const fs::path &index) {
  const json root = parseWithinLimits(readWholeFile(index, kMaxHeaderBytes), name_, kMaxHeaderValues);
  if (!root.is_object() || !root.contains("weight_map") || !root["weight_map"].is_object())
    throw Error(name_, " is not an index of safetensors files: it has no \"weight_map\"");
  for (const auto &[key, place] : root["weight_map"].items()) {
    const std::string shard = place.is_string() ? place.get<std::string>() : "";
    if (shard.empty() || shard.find_first_of(std::string_view("/\0", 2)) != std::string::npos)
      throw Error(name_, " does not put '", printable(key), "' in a file of its own folder");
    const SafetensorsReader &reader = files_.try_emplace(shard, index.parent_path() / shard).first->second;
    const auto entry = reader.entries().find(key);
    if (entry == reader.entries().end())
      throw Error(reader.file().name(), " lacks '", printable(key), "', which its index says it has");
    tensors_[key] = {&reader.file(), entry->second};
  }
}

fs::path findWeightsHiddenBy(const fs::path &path) {
  std::error_code ignored;
  if (path.filename() != "model.safetensors" || fs::exists(path, ignored))
    return {};
  for (const char *name : {"model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
                           "adapter_model.safetensors", "adapter_model.bin", "tf_model.h5", "flax_model.msgpack"})
    if (fs::exists(path.parent_path() / name, ignored))
      return path.parent_path() / name;
  return {};
}

} // namespace fsdpc
