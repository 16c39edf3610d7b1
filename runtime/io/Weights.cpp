#include "runtime/io/Weights.h"

#include "runtime/io/Safetensors.h"
#include "runtime/support/Error.h"

#include <set>

namespace fsdpc {
namespace {

struct Read {
  int64_t offsetBytes;
  std::span<std::byte> target;
};

/// Finds tensors in a file, and collects all that is wrong with them.
class Matcher {
public:
  explicit Matcher(const SafetensorsReader &file) : file_(file) {}

  void want(const TensorInfo &info, int64_t firstElement, std::span<std::byte> target) {
    known_.insert(info.names.begin(), info.names.end());
    const auto name =
        std::ranges::find_if(info.names, [&](const std::string &each) { return file_.entries().contains(each); });
    if (name == info.names.end()) {
      problems_.push_back(concat("'", info.name(), "' is missing"));
      return;
    }
    const SafetensorsReader::Entry &entry = file_.entries().at(*name);
    if (entry.dtype != info.dtype || entry.shape != info.shape)
      problems_.push_back(concat("'", *name, "' is ", entry.dtypeName, " ", formatShape(entry.shape),
                                 ", but the model's is ", safetensorsNameOf(info.dtype), " ", formatShape(info.shape)));
    reads_.push_back({entry.offsetBytes + bytesOf(info.dtype, firstElement), target});
  }

  void tolerate(const TensorInfo &info) { known_.insert(info.names.begin(), info.names.end()); }

  std::vector<Read> finish(bool allowUnused) {
    for (const auto &[name, entry] : file_.entries())
      if (!allowUnused && !known_.contains(name))
        problems_.push_back(concat("'", name, "' is not in the model (--allow-unused-weights skips it)"));
    if (!problems_.empty())
      throw Error(file_.file().name(), " does not fit the model:", formatList(problems_));
    return reads_;
  }

private:
  const SafetensorsReader &file_;
  std::set<std::string> known_;
  std::vector<std::string> problems_;
  std::vector<Read> reads_;
};

} // namespace

void loadWeights(State &state, const std::filesystem::path &path, bool allowUnused) {
  const SafetensorsReader file(path);
  Matcher matcher(file);
  for (size_t number = 0; number < state.parameters().size(); ++number) {
    const Part part = state.held(Store::Weights, number);
    matcher.want(state.parameters()[number], part.firstElement, part.bytes);
  }
  for (const State::Buffer &buffer : state.buffers()) {
    if (buffer.info.valueOffset)
      matcher.tolerate(buffer.info);
    else
      matcher.want(buffer.info, 0, bytesOf(buffer.tensor));
  }
  for (const Read &read : matcher.finish(allowUnused))
    file.file().readAt(read.offsetBytes, read.target);
}

void saveWeights(Trainer &trainer, const std::filesystem::path &path) {
  std::optional<SafetensorsWriter> writer;
  runTogether(trainer.communicator(), "saving the weights", [&] {
    std::vector<TensorInfo> tensors(trainer.state().parameters().begin(), trainer.state().parameters().end());
    for (const State::Buffer &buffer : trainer.state().buffers())
      if (!buffer.info.valueOffset)
        tensors.push_back(buffer.info);
    if (trainer.communicator().rank() == 0)
      writer.emplace(path, std::move(tensors));
  });
  trainer.gatherWeights([&](const TensorInfo &info, std::span<const std::byte> bytes) {
    if (writer)
      writer->write(info.name(), bytes);
  });
  runTogether(trainer.communicator(), "saving the weights", [&] {
    if (writer)
      writer->commit();
  });
}

} // namespace fsdpc
