#include "runtime/checkpoint/Commands.h"

#include "runtime/checkpoint/Reader.h"
#include "runtime/checkpoint/RunFolder.h"
#include "runtime/io/Safetensors.h"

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
  std::cout << "\nstep " << index.step << ": format version " << kCheckpointVersion << ", seed " << index.seed << '\n';
  if (index.data)
    std::cout << "data: " << index.data->position << " samples done, " << index.data->globalBatch << " in a step, "
              << index.data->samples << " in the file, " << (index.data->shuffle ? "shuffled" : "in order") << '\n';
  for (const auto &[settings, parameters] : index.groups) {
    std::cout << nameOf(settings.algorithm) << " group of " << parameters.size() << ":";
    for (const auto &[name, value] : settings.describe())
      std::cout << ' ' << name << '=' << value;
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
  for (const SavedParameter &parameter : index.parameters)
    row(parameter, parameter.record.steps > 0 ? concat(parameter.record.steps, " updates") : "no optimizer state");
  for (const SavedBuffer &buffer : index.buffers)
    row(buffer, "buffer");
}

int inspect(const Checkpoints &checkpoints) {
  std::optional<CheckpointIndex> newest;
  for (const ListedCheckpoint &checkpoint : checkpoints) {
    try {
      const CheckpointReader reader(checkpoint.folder);
      int64_t bytes = 0;
      for (const SavedFile &file : reader.index().files)
        bytes += file.bytes;
      std::cout << checkpoint.folder.string() << ": step " << reader.index().step << ", " << reader.index().files.size()
                << " rank(s), " << bytes << " bytes\n";
      if (!newest)
        newest = reader.index();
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

void exportModel(const CheckpointReader &checkpoint, const fs::path &output) {
  const CheckpointIndex &index = checkpoint.index();
  for (const auto &[name, contents] : index.attachments)
    if (fs::path(name).filename() != name || !name.ends_with(".json"))
      throw Error(checkpoint.folder().string(), " has the attachment '", printable(name),
                  "', which is not the plain name of a JSON file");
  checkpoint.verifyAll();

  std::vector<TensorInfo> tensors(index.parameters.begin(), index.parameters.end());
  std::ranges::copy_if(index.buffers, std::back_inserter(tensors), &SavedBuffer::isInStateDict);
  createFolder(output);
  SafetensorsWriter writer(output / "model.safetensors", tensors);
  std::vector<std::byte> bytes;
  for (size_t number = 0; number < tensors.size(); ++number) {
    const bool isBuffer = number >= index.parameters.size();
    bytes.resize(tensors[number].bytes());
    checkpoint.read({isBuffer ? concat(kBufferPrefix, tensors[number].name()) : keyOf(Store::Weights, tensors[number]),
                     0, std::ssize(bytes), isBuffer ? std::optional<size_t>(0) : std::nullopt},
                    bytes.data());
    writer.write(tensors[number].name(), bytes);
  }
  writer.commit();
  for (const auto &[name, contents] : index.attachments)
    writeWholeFile(output / name, contents);
}

int exportNewest(const Checkpoints &checkpoints, const fs::path &output) {
  for (const ListedCheckpoint &checkpoint : checkpoints) {
    try {
      exportModel(CheckpointReader(checkpoint.folder), output);
      std::cout << "exported step " << checkpoint.step << " to " << output.string() << '\n';
      return 0;
    } catch (const DamagedCheckpoint &error) {
      std::cerr << "warning: " << error.what() << '\n';
    }
  }
  throw Error("there is no whole checkpoint to export");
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
  addCommand("export", "Write the newest whole checkpoint's weights, with a Hugging Face model's configuration")
      ->add_option("output,-o,--output", output, "The folder to write (default: RUN/export)");
  try {
    app.parse(argc, argv);
    const Checkpoints checkpoints = select(runFolder, step);
    if (inspecting->parsed())
      return inspect(checkpoints);
    return verifying->parsed()
               ? verify(checkpoints)
               : exportNewest(checkpoints, output.empty() ? fs::path(runFolder) / "export" : fs::path(output));
  } catch (const CLI::ParseError &error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}

} // namespace fsdpc
