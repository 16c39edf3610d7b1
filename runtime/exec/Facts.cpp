#include "runtime/exec/Facts.h"

#include "runtime/support/Error.h"

#include <iomanip>

namespace fsdpc {
namespace {

std::string describe(const TensorInfo &tensor) {
  std::string text = concat(nameOf(tensor.dtype), " ", formatShape(tensor.shape));
  for (const std::string &alias : std::span(tensor.names).subspan(1))
    text += concat(", tied to '", alias, "'");
  return text;
}

std::string describe(const InputInfo &input, const Manifest &manifest) {
  std::string sizes;
  for (const Size size : input.sizes)
    sizes += concat(sizes.empty() ? "" : ", ", size.isConstant() ? "" : "up to ", manifest.rangeOf(size).high);
  return concat(nameOf(input.dtype), " [", sizes, "]");
}

struct ArgumentText {
  std::string operator()(Argument::None /*none*/) const { return "None"; }
  std::string operator()(Argument::Input /*input*/) const { return "a tensor"; }
  std::string operator()(Size /*size*/) const { return "a size"; }
  std::string operator()(Dtype dtype) const { return std::string(nameOf(dtype)); }
  std::string operator()(const std::vector<Argument> &list) const {
    std::string text;
    for (const Argument &item : list)
      text += (text.empty() ? "" : ", ") + std::visit(*this, item.value);
    return concat("(", text, ")");
  }
  template <typename Value> std::string operator()(const Value &value) const {
    return concat(std::boolalpha, std::setprecision(15), value);
  }
};

} // namespace

std::vector<Fact> factsOf(const Program &program) {
  const Manifest &manifest = program.manifest();
  std::vector<Fact> facts = {
      {"the precision", manifest.precision},
      {"the strategy", concat(manifest.mesh.shards, " shard(s)", manifest.mesh.resident ? " and whole weights" : "")}};
  facts.push_back({"the mesh", concat("expert=", manifest.mesh.expert, ",context=", manifest.mesh.context,
                                      ",tensor=", manifest.mesh.tensor)});
  facts.push_back({"the memory budget", manifest.budget ? concat(manifest.budget->bytes, " bytes") : "none"});
  for (const ParameterInfo &parameter : manifest.parameters)
    facts.push_back({concat("the parameter '", parameter.name(), "'"), describe(parameter)});
  for (const BufferInfo &buffer : manifest.buffers)
    if (!buffer.constant)
      facts.push_back({concat("the buffer '", buffer.name(), "'"), describe(buffer)});
  for (const InputInfo &input : manifest.inputs)
    facts.push_back({concat("the batch key '", input.key, "'"), describe(input, manifest)});
  for (const ParameterInfo &parameter : manifest.parameters) {
    const std::string group = parameter.group ? concat("group ", *parameter.group, " of ",
                                                       manifest.settings.groups[*parameter.group].algorithm)
                                              : "no group";
    facts.push_back({concat("the optimizer group of '", parameter.name(), "'"), group});
    if (!manifest.isEvaluation)
      facts.push_back({concat("whether '", parameter.name(), "' is frozen"),
                       parameter.trained ? "it trained" : "it frozen or unused"});
  }
  for (size_t number = 0; number < manifest.settings.groups.size(); ++number)
    for (const auto &[key, value] : manifest.settings.groups[number].values)
      if (!std::holds_alternative<double>(value))
        facts.push_back({concat("the settings of optimizer group ", number, " (", key, ")"), formatSetting(value)});
  for (const StateInfo &state : manifest.states)
    facts.push_back(
        {concat("the optimizer's state '", state.key, "' of '", manifest.parameters[state.parameter].name(), "'"),
         concat(nameOf(state.dtype), " ", formatShape(state.shape))});
  for (size_t number = 0; number < manifest.rules.size(); ++number)
    facts.push_back(
        {concat("the optimizer's code, in rule ", number + 1),
         manifest.rules[number].kernel.empty() ? "operators" : "the kernel " + manifest.rules[number].kernel});
  for (const ParameterInfo &parameter : manifest.parameters)
    facts.push_back({concat("where '", parameter.name(), "' is stored"),
                     concat("segment '", manifest.segments[parameter.segment].name, "'")});
  if (!manifest.protocol.empty()) {
    facts.push_back({"the model's collectives, their order or the bounds of their sizes", manifest.protocol});
    return facts;
  }
  for (size_t number = 0; number < manifest.sites.size(); ++number) {
    const SiteInfo &site = manifest.sites[number];
    facts.push_back({concat("the model's code, mode or constants, from operator ", number + 1, " on"),
                     site.op + ArgumentText()(site.arguments), " at " + site.origin});
  }
  for (const BufferInfo &buffer : manifest.buffers) {
    const std::span<const std::byte> bytes = program.valueOf(buffer);
    const size_t digest = std::hash<std::string_view>()({reinterpret_cast<const char *>(bytes.data()), bytes.size()});
    facts.push_back(
        {concat("the values of a constant tensor that the step reads, ", describe(buffer), " '", buffer.name(), "'"),
         concat("digest ", std::hex, digest)});
  }
  return facts;
}

std::vector<Fact> factsOf(const StepSettings &settings) {
  const std::optional<double> norm = settings.guard.maxGradNorm;
  std::vector<Fact> facts = {{"max_grad_norm", norm ? concat(std::setprecision(17), *norm) : "None"},
                             {"skip_nonfinite", settings.guard.skipNonfinite ? "True" : "False"}};
  for (size_t number = 0; number < settings.groups.size(); ++number)
    for (const auto &[name, value] : settings.groups[number].values)
      facts.push_back({concat("the settings of optimizer group ", number, " (", name, ")"), formatSetting(value)});
  return facts;
}

} // namespace fsdpc
