#pragma once

// The schema's JSON. A struct's form follows from its FSDPC_FIELDS, and only values of several types need code here.

#include "schema/Manifest.h"

#include <nlohmann/json.hpp>

#include <cmath>

namespace fsdpc::schema {

template <typename Value> void writeField(nlohmann::json &entry, const Value &value) { entry = value; }
template <typename Value> void writeField(nlohmann::json &entry, const std::optional<Value> &value) {
  entry = value ? nlohmann::json(*value) : nlohmann::json();
}

template <typename Value> void readField(const nlohmann::json &entry, Value &value) { entry.get_to(value); }
template <typename Value> void readField(const nlohmann::json &entry, std::optional<Value> &value) {
  value = entry.is_null() ? std::nullopt : std::optional(entry.get<Value>());
}

template <typename Struct>
concept HasFields = requires { Struct::kFieldNames; };

/// Calls `visit` with each field's name and the field.
template <typename Struct, typename Visit> void forEachField(Struct &value, Visit visit) {
  std::string_view names = Struct::kFieldNames;
  const auto nextName = [&] {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(names.size(), name.size() + std::string_view(", ").size()));
    return std::string(name);
  };
  std::apply([&](auto &...field) { (visit(nextName(), field), ...); }, value.fields());
}

// nlohmann::json finds these by their names.
template <HasFields Struct> void to_json(nlohmann::json &entry, const Struct &value) {
  forEachField(value, [&](const std::string &name, const auto &field) { writeField(entry[name], field); });
}
template <HasFields Struct> void from_json(const nlohmann::json &entry, Struct &value) {
  forEachField(value, [&](const std::string &name, auto &field) { readField(entry.at(name), field); });
}

inline void to_json(nlohmann::json &entry, Size size) { entry = size.encoded; }
inline void from_json(const nlohmann::json &entry, Size &size) { entry.get_to(size.encoded); }

/// JSON has no infinity or NaN, so those are {"real": "inf"}, {"real": "-inf"} and {"real": "nan"}.
inline nlohmann::json writeReal(double real) {
  if (std::isfinite(real))
    return real;
  const char *infinity = real > 0 ? "inf" : "-inf";
  return {{"real", std::isnan(real) ? "nan" : infinity}};
}

inline double readReal(const nlohmann::json &entry) {
  if (!entry.is_object())
    return entry.get<double>();
  const auto &name = entry.at("real").get_ref<const std::string &>();
  const double infinity = name == "inf" ? HUGE_VAL : -HUGE_VAL;
  return name == "inf" || name == "-inf" ? infinity : std::nan("");
}

/// For a variant that has these alternatives. Its first stands for null.
template <typename Variant> Variant readScalar(const nlohmann::json &entry) {
  if (entry.is_null())
    return {};
  if (entry.is_boolean())
    return entry.get<bool>();
  if (entry.is_number_integer())
    return entry.get<int64_t>();
  if (entry.is_string())
    return entry.get<std::string>();
  return readReal(entry);
}

template <typename Value> nlohmann::json writeScalar(const Value &value) {
  if constexpr (std::is_same_v<Value, double>)
    return writeReal(value);
  else if constexpr (std::is_empty_v<Value>)
    return nullptr;
  else
    return value;
}

inline nlohmann::json writeSetting(const Setting &setting) {
  return std::visit([](const auto &value) { return writeScalar(value); }, setting);
}

inline void to_json(nlohmann::json &entry, const Argument &argument) {
  if (std::holds_alternative<Argument::Input>(argument.value))
    entry = {{"tensor", true}};
  else if (const auto *size = std::get_if<Size>(&argument.value))
    entry = {{"size", size->entry()}};
  else if (const auto *dtype = std::get_if<Dtype>(&argument.value))
    entry = {{"dtype", *dtype}};
  else
    entry = std::visit([](const auto &value) { return writeScalar(value); }, argument.value);
}

inline void from_json(const nlohmann::json &entry, Argument &argument) {
  if (entry.is_array())
    argument.value = entry.get<std::vector<Argument>>();
  else if (entry.contains("tensor"))
    argument.value = Argument::Input{};
  else if (entry.contains("size"))
    argument.value = Size::ofEntry(entry["size"]);
  else if (entry.contains("dtype"))
    argument.value = entry["dtype"].get<Dtype>();
  else
    argument.value = readScalar<decltype(argument.value)>(entry);
}

// Settings have the form that fsdpc/trainer.h documents.
inline void to_json(nlohmann::json &entry, const GroupSettings &group) {
  entry = {{"algorithm", group.algorithm}};
  for (const auto &[name, value] : group.values)
    entry[name] = writeSetting(value);
}

/// `algorithm` stays empty if the JSON has none. A checkpoint's "params" are no setting.
inline void from_json(const nlohmann::json &entry, GroupSettings &group) {
  group = {entry.value("algorithm", ""), {}};
  for (const auto &[name, value] : entry.get_ref<const nlohmann::json::object_t &>())
    if (name != "algorithm" && name != "params")
      group.values[name] = readScalar<Setting>(value);
}

inline void to_json(nlohmann::json &entry, const Guard &guard) {
  entry = {{"max_grad_norm", guard.maxGradNorm ? writeReal(*guard.maxGradNorm) : nlohmann::json()},
           {"skip_nonfinite", guard.skipNonfinite}};
}

inline void from_json(const nlohmann::json &entry, Guard &guard) {
  const nlohmann::json norm = entry.value("max_grad_norm", nlohmann::json());
  guard = {norm.is_null() ? std::nullopt : std::optional(readReal(norm)), entry.value("skip_nonfinite", false)};
}

inline void to_json(nlohmann::json &entry, const StepSettings &settings) {
  entry = settings.guard;
  entry["groups"] = settings.groups;
}

inline void from_json(const nlohmann::json &entry, StepSettings &settings) {
  entry.at("groups").get_to(settings.groups);
  entry.get_to(settings.guard);
}

/// Names from a model need not be UTF-8. Their invalid bytes are replaced.
template <typename Value> std::string printJson(const Value &value) {
  return nlohmann::json(value).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

} // namespace fsdpc::schema
