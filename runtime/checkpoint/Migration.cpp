// Version 1 knew four optimizers, and four kinds of state with their parameter's shape.

#include "runtime/checkpoint/Migration.h"

#include "runtime/checkpoint/Index.h"

#include <nlohmann/json.hpp>

using nlohmann::json;

namespace fsdpc {
namespace {

bool isStateOfVersion1(std::string_view key) {
  return key == "exp_avg" || key == "exp_avg_sq" || key == "momentum_buffer" || key == "master";
}

void migrateParameter(json &parameter) {
  const json steps = parameter.at("steps");
  const json keys = parameter.value("states", steps > 0 ? json::array({"exp_avg", "exp_avg_sq"}) : json::array());
  const std::optional<Dtype> dtype = dtypeNamed(parameter.at("dtype").get<std::string>());
  if (!dtype)
    throw Error("a parameter has the unknown dtype ", parameter.at("dtype"));
  json states = json::array();
  for (const json &key : keys) {
    if (!isStateOfVersion1(key.get<std::string>()))
      throw Error("a parameter has the unknown optimizer state ", key);
    states.push_back({{"key", key}, {"dtype", nameOf(gradientDtypeOf(*dtype))}, {"shape", parameter.at("shape")}});
    // Adam's step was the parameter's count of updates.
    if (key == "exp_avg")
      states.push_back({{"key", "step"}, {"dtype", "float32"}, {"shape", json::array()}, {"value", steps}});
  }
  parameter["states"] = std::move(states);
  parameter["updates"] = steps;
  parameter.erase("steps");
}

/// The headers keep the old keys, but pieces are found through the manifest alone.
void renamePieces(json &byKey) {
  json renamed = json::object();
  for (auto &[key, value] : byKey.get_ref<json::object_t &>())
    renamed[isStateOfVersion1(key.substr(0, key.find('/'))) ? concat(kStatePrefix, key) : key] = std::move(value);
  byKey = std::move(renamed);
}

} // namespace

void migrateFromVersion1(json &manifest) {
  for (json &group : manifest.at("groups"))
    group.emplace("algorithm", "adamw");
  for (json &parameter : manifest.at("parameters"))
    migrateParameter(parameter);
  for (json &file : manifest.at("files")) {
    renamePieces(file.at("pieces"));
    if (file.contains("nonfinite"))
      renamePieces(file.at("nonfinite"));
  }
}

} // namespace fsdpc
