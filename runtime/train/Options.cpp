#include "runtime/train/Options.h"

#include "runtime/support/Error.h"

#include <CLI/CLI.hpp>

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

} // namespace

std::variant<Options, int> Options::parse(int argc, char **argv, const Manifest &manifest) {
  Options options;
  CLI::App app(concat("Trains the model that was compiled into this program, on ", manifest.mesh.ranks, " rank(s).\n",
                      "Started alone, it starts the ranks itself; under `torchrun --no-python`, it is one of them."));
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
  addPath("--weights", options.weights, "The weights to start from, as safetensors; not read on resuming");
  addPath("--data", options.data,
          "Tokens as nanoGPT or llm.c write them, or safetensors with a tensor for each batch key")
      ->required();
  app.add_option("--steps", options.steps, "The step to train up to, counting those before a resume")
      ->required()
      ->check(within(0, 1e9, "from 0 to 999999999"));
  addPath("--metrics", options.metrics, "Append one JSON object for each step");
  addPath("--save-weights", options.saveWeights, "Write the trained weights, as safetensors");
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

  const auto addSetting = [&](const char *flag, double GroupSettings::*setting, const CLI::Validator &range) {
    const auto assign = [&options, setting](double value) { options.settings.emplace_back(setting, value); };
    app.add_option_function<double>(flag, assign, "For all groups (default: as exported, or as in the checkpoint)")
        ->check(range)
        ->group("AdamW");
  };
  addSetting("--lr", &GroupSettings::lr, amount);
  addSetting("--beta1", &GroupSettings::beta1, fraction);
  addSetting("--beta2", &GroupSettings::beta2, fraction);
  addSetting("--eps", &GroupSettings::eps, amount);
  addSetting("--weight-decay", &GroupSettings::weightDecay, amount);

  const std::string running = "Running";
  app.add_option("--threads", options.threads,
                 "For each rank (default: OMP_NUM_THREADS, or the cores divided among the ranks)")
      ->check(within(1, 4097, "from 1 to 4096"))
      ->group(running);
  app.add_option("--log-every", options.logEvery, "Steps between lines of progress off a terminal (default: 1)")
      ->check(count)
      ->group(running);
  app.add_option("--timeout", options.timeoutSeconds, "Seconds to wait for a rank that does not answer (default: 1800)")
      ->check(within(0.001, HUGE_VAL, "above 0"))
      ->group(running);
  app.add_option("--gemm", options.gemm, "The library for matrix products (default: onednn)")
      ->check(CLI::IsMember({"onednn", "aten"}))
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
