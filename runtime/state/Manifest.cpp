#include "runtime/state/Manifest.h"

#include "runtime/support/Error.h"

#include <nlohmann/json.hpp>

#include <bit>
#include <numeric>

using nlohmann::json;

namespace fsdpc {
namespace {

Dtype readDtype(const json &name) {
  const auto dtype = dtypeNamed(name.get<std::string>());
  if (!dtype)
    throw Error("the program uses the unknown dtype ", name);
  return *dtype;
}

std::optional<int64_t> readOptional(const json &number) {
  return number.is_null() ? std::nullopt : std::optional(number.get<int64_t>());
}

template <typename Read> auto readEach(const json &list, Read read) {
  std::vector<decltype(read(list))> items;
  items.reserve(list.size());
  for (const json &item : list)
    items.push_back(read(item));
  return items;
}

std::vector<Size> readSizes(const json &list) {
  return readEach(list, [](const json &size) { return Size{size.get<int64_t>()}; });
}

TokenRole readRole(const json &role) {
  if (role == "tokens")
    return TokenRole::Tokens;
  if (role == "next_tokens")
    return TokenRole::NextTokens;
  return role == "ones" ? TokenRole::Ones : TokenRole::None;
}

TensorInfo readTensor(const json &entry) {
  return {entry.at("names"), readDtype(entry.at("dtype")), entry.at("shape"), entry.at("frozen_model")};
}

Budget readBudget(const json &entry) {
  return {entry.at("bytes"), entry.at("fixed_bytes"), entry.at("workspace_bytes"), entry.at("has_gradients")};
}

Argument readArgument(const json &argument) {
  if (argument.is_null())
    return {Argument::None{}};
  if (argument.is_boolean())
    return {argument.get<bool>()};
  if (argument.is_number())
    return {argument.get<int64_t>()};
  if (argument.is_string())
    return {argument.get<std::string>()};
  if (argument.is_array())
    return {readEach(argument, readArgument)};
  if (argument.contains("real"))
    return {std::bit_cast<double>(argument["real"].get<int64_t>())};
  if (argument.contains("size"))
    return {Size::ofEntry(argument["size"])};
  if (argument.contains("dtype"))
    return {readDtype(argument["dtype"])};
  return {Argument::Input{}};
}

} // namespace

int64_t elementsIn(std::span<const int64_t> shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Shape evaluate(std::span<const Size> sizes, std::span<const int64_t> table) {
  Shape shape(sizes.size());
  std::ranges::transform(sizes, shape.begin(), [&](Size size) { return size.in(table); });
  return shape;
}

Manifest Manifest::parse(std::string_view text) {
  const json root = json::parse(text);
  return {
      .hash = root.at("hash"),
      .firstStep = root.at("first_step"),
      .isEvaluation = root.at("evaluation"),
      .precision = root.at("precision"),
      .target = root.at("target"),
      .cudaArch = root.at("cuda_arch"),
      .mesh = {root.at("world_size"), root.at("shards"), root.at("resident")},
      .arenaBytes = root.at("arena_bytes"),
      .sizeCount = root.at("size_count"),
      .tallyCount = root.at("tally_count"),
      .dims =
          readEach(root.at("dims"), [](const json &e) { return DimInfo{e.at("low"), e.at("high"), e.at("reason")}; }),
      .inputs = readEach(root.at("inputs"),
                         [](const json &e) {
                           return InputInfo{e.at("key"),
                                            readDtype(e.at("dtype")),
                                            readSizes(e.at("sizes")),
                                            readOptional(e.at("index_limit")),
                                            readOptional(e.at("ignored_index")),
                                            readRole(e.at("role"))};
                         }),
      .parameters = readEach(root.at("parameters"),
                             [](const json &e) {
                               return ParameterInfo{readTensor(e), e.at("segment"), e.at("offset"),
                                                    readOptional(e.at("group")), e.at("trained")};
                             }),
      .buffers = readEach(root.at("buffers"),
                          [](const json &e) {
                            return BufferInfo{readTensor(e), e.at("constant"), e.at("written"),
                                              readOptional(e.at("value_offset"))};
                          }),
      .segments = readEach(root.at("segments"),
                           [](const json &e) {
                             return SegmentInfo{e.at("name"), readDtype(e.at("dtype")), e.at("elements"),
                                                e.value("rounded", false)};
                           }),
      .settings = root.at("settings"),
      .types = readEach(root.at("types"),
                        [](const json &e) {
                          return TensorType{readDtype(e.at("dtype")), readSizes(e.at("sizes")),
                                            readSizes(e.at("strides"))};
                        }),
      .sites = readEach(root.at("sites"),
                        [](const json &e) {
                          return SiteInfo{e.at("operator"), readEach(e.at("arguments"), readArgument), e.at("inputs"),
                                          e.at("results"),  readOptional(e.at("random_key")),          e.at("origin")};
                        }),
      .reports = root.at("reports"),
      .functions = root.at("functions"),
      .attachments = root.at("attachments"),
      .sources = root.at("sources"),
      .kernels = root.at("kernels"),
      .cpuArch = root.at("cpu_arch"),
      .updatesEarly = root.at("updates_early"),
      .tableBytes = root.at("table_bytes"),
      .tableBuffers = root.at("table_buffers"),
      .keptBytes = root.value("kept_bytes", int64_t{0}),
      .budget = root.contains("budget") ? std::optional(readBudget(root["budget"])) : std::nullopt,
      .counts = root.value("counts", int64_t{0}),
      .indivisible = root.value("indivisible", ""),
  };
}

} // namespace fsdpc
