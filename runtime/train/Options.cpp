#include "runtime/train/Options.h"

#include "runtime/support/Error.h"

#include <CLI/CLI.hpp>

#include <set>

namespace fsdpc {
namespace {

/// Unlike CLI11's own range, it refuses NaN and names the range plainly.
CLI::Validator within(double low, double high, const std::string &description) {
  const auto check = [=](const std::string &text) {
    double value = 0;
    return CLI::detail::lexical_cast(text, value) && value >= low && value < high
               ? ""
               : concat("must be ", description, ", not ", text);
  };
  return {check, ""};
}

/// Throws unless some group has this setting, and as a number that a step may change.
void checkSetting(const char *flag, const std::string &key, const Manifest &manifest) {
  std::set<std::string> inputs;
  bool isOption = false;
  for (const GroupSettings &group : manifest.settings.groups) {
    isOption |= group.values.contains(key);
    for (const auto &[name, value] : group.values)
      if (std::holds_alternative<double>(value))
        inputs.insert(name);
  }
  if (inputs.contains(key))
    return;
  if (isOption)
    throw CLI::ValidationError(
        flag, concat("the update was traced for one value of '", key, "'; export the model with another"));
  std::string names;
  for (const std::string &name : inputs)
    names += (names.empty() ? "; it has " : ", ") + name;
  throw CLI::ValidationError(flag, "this model's optimizer has no such setting" + names);
}

} // namespace

std::variant<Options, int> Options::parse(int argc, char **argv, const Manifest &manifest) {
  Options options;
  CLI::App app(concat("Trains the model that was compiled into this program, on ", manifest.mesh.ranks, " rank(s).\n",
                      "Started alone, it starts the ranks itself; under `torchrun --no-python`, `mpirun` or `srun`, it "
                      "is one of them."));
  app.footer("Example:\n  ./train --weights weights.safetensors --data tokens.bin --steps 100 \\\n"
             "          --metrics metrics.jsonl --save-weights out.safetensors");
  app.set_version_flag("--version", "fsdpc " FSDPC_VERSION);
  const CLI::Validator count = within(1, 1e9, "from 1 to 999999999");
  const CLI::Validator amount = within(0, HUGE_VAL, "0 or more");
  const CLI::Validator fraction = within(0, 1, "at least 0 and below 1");

  const auto addPath = [&](const char *flag, std::filesystem::path &path, const char *help) {
    return app.add_option_function<std::string>(
                  flag, [&path](const std::string &text) { path = text; }, help)
        ->type_name("FILE");
  };
  app.add_option_function<std::vector<std::string>>(
         "--weights",
         [&](const std::vector<std::string> &paths) { options.weights.assign(paths.begin(), paths.end()); },
         "The weights to start from: a safetensors file, an index, or a folder with either; or several")
      ->type_name("FILE");
  const auto addFrozen = [&](const std::vector<std::string> &entries) {
    for (const std::string &entry : entries) {
      const std::string name = entry.substr(0, entry.find('='));
      const auto isItsOwn = [&](const TensorInfo &tensor) { return !tensor.isSaved() && tensor.frozenModel == name; };
      if (name == entry ||
          (std::ranges::none_of(manifest.parameters, isItsOwn) && std::ranges::none_of(manifest.buffers, isItsOwn)))
        throw CLI::ValidationError("--frozen-weights",
                                   concat("'", entry, "' is not NAME=FILE with the name of a frozen model"));
      options.frozenWeights[name] = entry.substr(name.size() + 1);
    }
  };
  app.add_option_function<std::vector<std::string>>("--frozen-weights", addFrozen,
                                                    "A frozen model's weights (default: those in --weights)")
      ->type_name("NAME=FILE");
  app.add_option("--library", options.libraries,
                 "A shared library with custom operators that the model calls; or several")
      ->check(CLI::ExistingFile);
  addPath("--data", options.data,
          "Tokens as nanoGPT, llm.c or numpy.save write them, or safetensors with a tensor for each batch key")
      ->required();
  app.add_option("--token-bits", options.tokenBits,
                 "The width of tokens in a file without a header (default: the only one that fits)")
      ->check(CLI::IsMember({16, 32, 64}));
  app.add_option("--steps", options.steps, "The step to train up to, counting those before a resume")
      ->required()
      ->check(within(0, 1e9, "from 0 to 999999999"));
  addPath("--metrics", options.metrics, "Append one JSON object for each step");
  addPath("--save-weights", options.saveWeights, "Write the trained weights, as safetensors");
  app.add_flag("--overwrite", options.overwrites,
               "Let --save-weights, --metrics and --trace write to a file that is not such an output of this model");
  app.add_option("--global-batch", options.globalBatch,
                 "Samples in a step, by accumulation (default: one batch for each rank)")
      ->check(count);
  app.add_flag_callback("--no-shuffle", [&] { options.shuffle = false; }, "Take the samples in the file's order");
  app.add_option("--seed", options.seed, "Seeds shuffling and dropout (default: 0)")->check(amount);
  app.add_flag("--allow-unused-weights", options.allowUnusedWeights,
               "Skip tensors in --weights that the model does not have");

  const std::string checkpoints = "Checkpoints";
  CLI::Option *folder = addPath("--checkpoint-dir", options.checkpointFolder,
                                "Resume from the newest whole checkpoint here, and save here at the end")
                            ->type_name("DIR")
                            ->group(checkpoints);
  app.add_option("--checkpoint-every", options.checkpointEvery, "Also save every so many steps, in the background")
      ->check(count)
      ->needs(folder)
      ->group(checkpoints);
  app.add_option("--checkpoint-keep", options.checkpointKeep, "Delete all but the last so many (default: delete none)")
      ->check(count)
      ->needs(folder)
      ->group(checkpoints);
  app.add_flag("--allow-other-data", options.allowOtherData, "Resume even if --data is not what the run was trained on")
      ->needs(folder)
      ->group(checkpoints);
  app.add_flag("--allow-other-weights", options.allowOtherWeights,
               "Resume even if --weights or a frozen model's weights are not those that the run started from")
      ->needs(folder)
      ->group(checkpoints);

  const std::string validation = "Validation";
  CLI::Option *heldOut =
      addPath("--validation-data", options.validationData, "Evaluate on this at the end; a file like --data")
          ->group(validation);
  app.add_option("--validate-every", options.validateEvery, "Also evaluate every so many steps")
      ->check(count)
      ->needs(heldOut)
      ->group(validation);
  app.add_option("--validation-samples", options.validationSamples, "Evaluate on the first so many (default: all)")
      ->check(count)
      ->needs(heldOut)
      ->group(validation);

  const std::string optimizer = "Optimizer (by default as exported, or as in the checkpoint)";
  const auto addSetting = [&](const char *flag, const char *key, const CLI::Validator &range) {
    const auto assign = [&options, &manifest, flag, key](double value) {
      checkSetting(flag, key, manifest);
      options.settings[key] = value;
    };
    app.add_option_function<double>(flag, assign, "For all groups that have it")->check(range)->group(optimizer);
  };
  addSetting("--lr", "lr", amount);
  addSetting("--beta1", "beta1", fraction);
  addSetting("--beta2", "beta2", fraction);
  addSetting("--eps", "eps", amount);
  addSetting("--momentum", "momentum", amount);
  addSetting("--weight-decay", "weight_decay", amount);
  const auto assignAll = [&](const std::vector<std::string> &entries) {
    for (const std::string &entry : entries) {
      const std::string key = entry.substr(0, entry.rfind('='));
      double value = 0;
      if (key.size() + 1 >= entry.size() || !CLI::detail::lexical_cast(entry.substr(key.size() + 1), value) ||
          std::isnan(value))
        throw CLI::ValidationError("--setting", concat("'", entry, "' is not NAME=NUMBER"));
      checkSetting("--setting", key, manifest);
      options.settings[key] = value;
    }
  };
  app.add_option_function<std::vector<std::string>>("--setting", assignAll,
                                                    "Any other number, for all groups that have it")
      ->type_name("NAME=NUMBER")
      ->group(optimizer);
  app.add_option("--max-grad-norm", options.maxGradNorm, "Clip the gradient to this global norm; 0 does not clip")
      ->check(amount)
      ->group(optimizer);
  app.add_flag_callback(
         "--skip-nonfinite", [&] { options.skipNonfinite = true; }, "Skip a step whose loss or gradient is not finite")
      ->group(optimizer);
  app.add_flag_callback(
         "--no-skip-nonfinite", [&] { options.skipNonfinite = false; }, "Stop at such a gradient")
      ->group(optimizer);
  app.add_option("--warmup-steps", options.warmupSteps, "Raise the learning rates from 0 over so many steps")
      ->check(within(0, 1e9, "from 0 to 999999999"))
      ->group(optimizer);
  app.add_option("--schedule", options.decay, "How they fall after that")
      ->check(CLI::IsMember({"constant", "cosine", "linear"}))
      ->group(optimizer);
  app.add_option("--schedule-steps", options.scheduleSteps, "The step at which they stop falling (default: --steps)")
      ->check(count)
      ->group(optimizer);
  app.add_option("--min-lr-ratio", options.minLrRatio, "The share of them that is then left (default: 0)")
      ->check(fraction)
      ->group(optimizer);

  const std::string running = "Running";
  app.add_option("--threads", options.threads,
                 "For each rank (default: OMP_NUM_THREADS, or the cores divided among the ranks)")
      ->check(within(1, 4097, "from 1 to 4096"))
      ->group(running);
  if (const std::string folder = manifest.offloading.folder.value_or(""); !folder.empty())
    addPath("--offload-to", options.offloadFolder,
            concat("The folder for what does not fit (default: ", printable(folder), ")").c_str())
        ->type_name("DIR")
        ->group(running);
  app.add_option("--log-every", options.logEvery, "Steps between lines of progress off a terminal (default: 1)")
      ->check(count)
      ->group(running);
  app.add_option("--timeout", options.timeoutSeconds, "Seconds to wait for a rank that does not answer (default: 1800)")
      ->check(within(0.001, HUGE_VAL, "above 0"))
      ->group(running);
  options.device = {.target = manifest.target, .cudaArch = manifest.cudaArch};
  app.add_option("--gemm", options.device.gemm, "The CPU's library for matmuls (default: auto, which is fsdpc's own)")
      ->check(CLI::IsMember({"auto", "onednn", "aten"}))
      ->group(running);
  app.add_flag("--profile", options.showsProfile,
               "Print the time in each operator and collective, after two steps of warm-up")
      ->group(running);
  addPath("--trace", options.trace, "Write the first profiled steps of all ranks, for Perfetto")->group(running);
  app.add_flag("--stress", options.device.isStressed, "Make the CPU as unforgiving as a GPU, to test a schedule; slow")
      ->group(running);
  app.add_flag("--share-gpus", options.device.sharesGpus, "Let ranks share a GPU; slow, and meant for tests")
      ->group(running);
  app.add_flag_callback(
         "--no-cuda-graphs", [&] { options.device.replays = false; }, "Launch every step operator by operator")
      ->group(running);

  try {
    app.parse(argc, argv);
    if (options.weights.empty() && options.checkpointFolder.empty())
      throw CLI::RequiredError("--weights");
  } catch (const CLI::ParseError &error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return options;
}

} // namespace fsdpc
