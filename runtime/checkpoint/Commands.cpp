#include "runtime/checkpoint/Commands.h"

#include "runtime/checkpoint/Choice.h"
#include "runtime/checkpoint/Export.h"

#include <CLI/CLI.hpp>

#include <csignal>
#include <iomanip>
#include <iostream>

namespace fs = std::filesystem;

namespace fsdpc {
namespace {

using Checkpoints = std::vector<ListedCheckpoint>;

Checkpoints select(const fs::path &runFolder, std::optional<int64_t> step) {
  openFolder(runFolder);
  Checkpoints checkpoints = listCheckpoints(runFolder, step);
  if (checkpoints.empty())
    throw Error(runFolder.string(), " has no checkpoint", step ? concat(" of step ", *step) : "");
  return checkpoints;
}

void describe(const CheckpointIndex &index) {
  std::cout << "\nstep " << index.step << ": format version " << index.version << ", seed " << index.seed << '\n';
  if (index.data)
    std::cout << "data: " << index.data->position << " samples done, " << index.data->globalBatch << " in a step, "
              << index.data->samples << " in the file, " << (index.data->shuffle ? "shuffled" : "in order") << '\n';
  for (const auto &[settings, parameters] : index.groups) {
    std::cout << printable(settings.algorithm) << " group of " << parameters.size() << ":";
    for (const auto &[name, value] : settings.values)
      std::cout << ' ' << printable(name) << '=' << formatSetting(value);
    std::cout << '\n';
  }
  size_t width = 0;
  for (const TensorInfo &tensor : index.parameters)
    width = std::max(width, tensor.name().size());
  const auto row = [&](const TensorInfo &tensor, const std::string &note) {
    std::cout << "  " << std::left << std::setw(static_cast<int>(width)) << printable(tensor.name()) << "  "
              << std::setw(24) << concat(nameOf(tensor.dtype), formatShape(tensor.shape)) << "  " << note;
    for (const std::string &alias : std::span(tensor.names).subspan(1))
      std::cout << ", tied to " << printable(alias);
    std::cout << '\n';
  };
  for (const SavedParameter &parameter : index.parameters) {
    std::string keys;
    for (const SavedState &state : parameter.states)
      keys += (keys.empty() ? "" : ", ") + printable(state.key);
    const std::string updates = parameter.updates > 0 ? concat(parameter.updates, " updates, ") : "";
    const std::string form =
        concat(parameter.quantized ? parameter.quantized->format + ", " : "", parameter.isOmitted ? "left out, " : "");
    row(parameter.dequantized(), form + updates + (keys.empty() ? "no optimizer state" : concat("state (", keys, ")")));
  }
  for (const SavedBuffer &buffer : index.buffers)
    row(buffer, "buffer");
}

int inspect(const Checkpoints &checkpoints) {
  std::optional<CheckpointIndex> newest;
  bool isSuperseded = false;
  for (const ListedCheckpoint &checkpoint : checkpoints) {
    try {
      const CheckpointReader reader(checkpoint.folder);
      int64_t bytes = 0;
      Nonfinite nonfinite;
      for (const SavedFile &file : reader.index().files) {
        bytes += file.bytes;
        nonfinite.add(file.nonfinite.value_or(Nonfinite{}).harmful());
      }
      std::cout << checkpoint.folder.string() << ": step " << reader.index().step << ", " << reader.index().files.size()
                << " rank(s), " << bytes << " bytes" << (checkpoint.isSuperseded ? ", superseded" : "")
                << (nonfinite.keys.empty() ? "" : ", with " + nonfinite.describe({})) << '\n';
      if (!newest || (isSuperseded && !checkpoint.isSuperseded)) {
        newest = reader.index();
        isSuperseded = checkpoint.isSuperseded;
      }
    } catch (const Error &error) {
      std::cerr << error.what() << '\n';
    }
  }
  if (newest)
    describe(*newest);
  return newest ? 0 : 1;
}

int verify(const Checkpoints &checkpoints) {
  int status = 0;
  for (const ListedCheckpoint &checkpoint : checkpoints) {
    try {
      CheckpointReader(checkpoint.folder).verifyAll();
      std::cout << checkpoint.folder.string() << " is whole\n";
    } catch (const Error &error) {
      std::cerr << "error: " << error.what() << '\n';
      status = 1;
    }
  }
  return status;
}

int exportNewest(const fs::path &runFolder, const Checkpoints &checkpoints, std::optional<int64_t> step,
                 const fs::path &output, bool overwrites) {
  const Choice choice =
      chooseCheckpoint(runFolder, checkpoints, step,
                       {[](const fs::path &folder) { return CheckpointReader(folder).findNonfinite(); },
                        [](const fs::path &folder) { CheckpointReader(folder).verifyAll(); }});
  for (const std::string &warning : choice.warnings)
    std::cerr << "warning: " << warning << '\n';
  exportModel(CheckpointReader(choice.checkpoint.folder), output, overwrites);
  std::cout << "exported step " << choice.checkpoint.step << " to " << output.string() << '\n';
  return 0;
}

} // namespace

int checkpointMain(int argc, char **argv) {
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);
  CLI::App app("Looks into fsdpc's checkpoints, at any world size and without the model.");
  app.footer("Example:\n  fsdp-ckpt export run -o model");
  app.set_version_flag("--version", "fsdp-ckpt " FSDPC_VERSION);
  app.require_subcommand(1);
  std::string runFolder;
  std::string output;
  std::optional<int64_t> step;
  const auto addCommand = [&](const char *name, const char *help) {
    CLI::App *command = app.add_subcommand(name, help);
    command->add_option("run", runFolder, "A run's folder, or that of one checkpoint")->required();
    command->add_option("--step", step, "Only the checkpoint of this step");
    return command;
  };
  const CLI::App *inspecting = addCommand("inspect", "List the checkpoints, and what the newest holds");
  const CLI::App *verifying = addCommand("verify", "Check every byte of every checkpoint against its checksum");
  CLI::App *exporting = addCommand(
      "export",
      "Write the weights of the checkpoint that a resume would load, with a Hugging Face model's configuration");
  exporting->add_option("output,-o,--output", output, "The folder to write (default: RUN/export)");
  bool overwrites = false;
  exporting->add_flag("--overwrite", overwrites, "Write even if the folder holds another model");
  try {
    app.parse(argc, argv);
    const Checkpoints checkpoints = select(runFolder, step);
    if (inspecting->parsed())
      return inspect(checkpoints);
    return verifying->parsed()
               ? verify(checkpoints)
               : exportNewest(runFolder, checkpoints, step,
                              output.empty() ? fs::path(runFolder) / "export" : fs::path(output), overwrites);
  } catch (const CLI::ParseError &error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}

} // namespace fsdpc
