#include "runtime/train/Outputs.h"

#include "runtime/checkpoint/WeightFiles.h"
#include "runtime/checkpoint/Weights.h"
#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

namespace fs = std::filesystem;

namespace fsdpc {
namespace {

bool isSameFile(const fs::path &a, const fs::path &b) {
  std::error_code ignored;
  return !a.empty() && !b.empty() &&
         (fs::equivalent(a, b, ignored) ||
          fs::weakly_canonical(fs::absolute(a), ignored) == fs::weakly_canonical(fs::absolute(b), ignored));
}

/// Whether writing to a path could cost something: it is a file that is not empty, and not our own log.
bool hasContents(const fs::path &path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && !fs::is_empty(path, ignored) && !isSameFile(path, "/dev/stdout") &&
         !isSameFile(path, "/dev/stderr");
}

std::string firstLineOf(const fs::path &path) {
  constexpr int64_t kMaxBytes = 1 << 20;
  const File file = File::openForReading(path);
  std::string start(std::min(file.size(), kMaxBytes), '\0');
  file.readAt(0, std::as_writable_bytes(std::span(start)));
  return start.substr(0, start.find('\n'));
}

bool holdsMetrics(const fs::path &path) {
  const nlohmann::json first = parseWithinLimits(firstLineOf(path), path, kMaxHeaderValues);
  return first.is_object() && first.contains("step");
}

/// An output may replace or extend what the same flag wrote before, and nothing else.
void refuseOtherFiles(const Options &options, const State &state) {
  constexpr const char *kRemedy = "; choose another file, or pass --overwrite";
  if (hasContents(options.saveWeights)) {
    for (const fs::path &path : options.weights) {
      std::vector<fs::path> files;
      // Weights that cannot be read are reported where they are needed.
      errorOf([&] { files = WeightFiles(path).paths(); });
      if (std::ranges::any_of(files, [&](const fs::path &file) { return isSameFile(options.saveWeights, file); }))
        throw Error("--save-weights would overwrite the weights that the run starts from, ",
                    options.saveWeights.string(), kRemedy);
    }
    if (!SafetensorsLayout(savedTensorsOf(state)).describes(File::openForReading(options.saveWeights)))
      throw Error("--save-weights would overwrite ", options.saveWeights.string(),
                  ", which is not an earlier output for this model", kRemedy);
  }
  if (const fs::path other = findWeightsHiddenBy(options.saveWeights); !other.empty())
    throw Error("--save-weights would be mixed with the model in ", other.string(), kRemedy);
  if (hasContents(options.metrics) && !holdsMetrics(options.metrics))
    throw Error("--metrics would write into ", options.metrics.string(), ", which does not hold metrics", kRemedy);
  if (hasContents(options.trace) && !firstLineOf(options.trace).starts_with(R"({"displayTimeUnit")"))
    throw Error("--trace would overwrite ", options.trace.string(), ", which is not a trace", kRemedy);
}

} // namespace

void checkOutputs(const Options &options, const State &state, bool hasFrozenModelInWeights) {
  std::vector<fs::path> inputs = {options.data, options.validationData};
  for (const fs::path &input : inputs)
    if (isSameFile(options.saveWeights, input))
      throw Error("--save-weights would overwrite the data, ", input.string());
  std::vector<fs::path> frozen = hasFrozenModelInWeights ? options.weights : std::vector<fs::path>();
  for (const auto &[name, path] : options.frozenWeights)
    frozen.push_back(path);
  for (const fs::path &path : frozen) {
    for (const fs::path &file : WeightFiles(path).paths()) {
      if (isSameFile(options.saveWeights, file))
        throw Error("--save-weights would overwrite the frozen model in ", file.string());
      inputs.push_back(file);
    }
  }
  inputs.insert(inputs.end(), options.weights.begin(), options.weights.end());
  inputs.push_back(options.saveWeights);
  for (const fs::path &other : inputs)
    if (isSameFile(options.metrics, other))
      throw Error("--metrics would write into ", options.metrics.string(), ", which another flag names too");
  inputs.push_back(options.metrics);
  for (const fs::path &other : inputs)
    if (isSameFile(options.trace, other))
      throw Error("--trace would overwrite ", options.trace.string(), ", which another flag names too");
  if (!options.overwrites)
    refuseOtherFiles(options, state);
  if (!options.trace.empty())
    const AtomicFile probe(options.trace);
  if (!options.checkpointFolder.empty())
    const AtomicFile probe(options.checkpointFolder / "probe");
  if (!options.saveWeights.empty())
    const AtomicFile probe(options.saveWeights);
}

} // namespace fsdpc
