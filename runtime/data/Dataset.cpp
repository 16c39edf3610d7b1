#include "runtime/data/Dataset.h"

#include "runtime/checkpoint/Safetensors.h"
#include "runtime/data/TokenLayout.h"
#include "runtime/exec/Batch.h"
#include "runtime/support/Error.h"

#include <algorithm>
#include <cstring>

namespace fsdpc {
namespace {

template <typename Number> Number loadAt(std::span<const std::byte> bytes, int64_t index) {
  Number value = 0;
  std::memcpy(&value, bytes.data() + (index * sizeof(Number)), sizeof(Number));
  return value;
}

/// Sample n is the tokens from n * length on. Shifted labels reach one token further.
class TokenFile final : public Dataset {
public:
  TokenFile(File file, const Manifest &manifest, TokenBits tokenBits)
      : file_(std::move(file)), inputs_(manifest.inputs) {
    int64_t lookahead = 0;
    int64_t vocabulary = 0;
    for (const InputInfo &input : inputs_) {
      if (input.role == TokenRole::None || input.sizes.size() != 2)
        throw Error(file_.name(), " is not a safetensors file, and tokens alone cannot fill the batch key '", input.key,
                    "'. If it holds labels, the traced step did not show how they follow from the tokens: export with "
                    "labels=\"shifted\" or \"unshifted\"");
      length_ = manifest.rangeOf(input.sizes[1]).high;
      lookahead = std::max<int64_t>(lookahead, input.role == TokenRole::NextTokens ? 1 : 0);
      vocabulary = std::max(vocabulary, input.indexLimit.value_or(0));
    }
    layout_ = TokenLayout::of(file_, vocabulary, tokenBits);
    const int64_t count = layout_.count;
    samples_ = length_ > 0 ? (count - lookahead) / length_ : 0;
    if (samples_ < 1)
      throw Error(file_.name(), " is too short: it has ", count, " tokens, and one sample needs ", length_ + lookahead);
  }

  int64_t samples() const override { return samples_; }
  Shape sampleShape(size_t /*input*/) const override { return {length_}; }

  void read(size_t number, int64_t sample, std::span<std::byte> target) const override {
    const InputInfo &input = inputs_[number];
    const int64_t first = (sample * length_) + (input.role == TokenRole::NextTokens ? 1 : 0);
    std::vector<int64_t> tokens(length_, 1);
    if (input.role != TokenRole::Ones)
      layout_.read(file_, first, tokens);
    for (int64_t index = 0; index < length_; ++index) {
      const int64_t token = tokens[index];
      if (!isValidIndex(input, token))
        throw Error(file_.name(), ": the token at position ", first + index, " is ", token,
                    ", outside the model's vocabulary of ", input.indexLimit.value_or(0));
      std::byte *place = target.data() + bytesOf(input.dtype, index);
      // A narrower integer is the first bytes of a wider one.
      if (const float one = 1; input.dtype == Dtype::Float)
        std::memcpy(place, &one, sizeof(one));
      else
        std::memcpy(place, &token, bytesOf(input.dtype));
    }
  }

  std::vector<Extent> extents() const override {
    return {{&file_, layout_.offsetBytes, layout_.count * layout_.tokenBytes, concat(layout_.count, " tokens")}};
  }

private:
  File file_;
  std::vector<InputInfo> inputs_;
  TokenLayout layout_;
  int64_t length_ = 0;
  int64_t samples_ = 0;
};

/// One tensor for each batch key, with the samples along dimension 0.
class TensorFile final : public Dataset {
public:
  TensorFile(const std::filesystem::path &path, const Manifest &manifest) : file_(path), inputs_(manifest.inputs) {
    for (const InputInfo &input : inputs_) {
      const auto refuse = [&](const auto &...reason) {
        throw Error(name(), ": the tensor '", input.key, "' ", reason...);
      };
      const auto found = file_.entries().find(input.key);
      if (found == file_.entries().end())
        refuse("is missing; the program takes it as a batch key");
      const SafetensorsReader::Entry &entry = entries_.emplace_back(found->second);
      if (entry.dtype != input.dtype)
        refuse("is ", entry.dtypeName, ", but the program takes ", safetensorsNameOf(input.dtype));
      if (!fitsShape(entry.shape, input, manifest))
        refuse("has the shape ", formatShape(entry.shape), ", but the program takes batches of ",
               describeShape(input, manifest));
      if (entry.shape[0] == 0)
        refuse("has no samples");
      if (entry.shape[0] != samples())
        refuse("has ", entry.shape[0], " samples, but '", inputs_.front().key, "' has ", samples());
    }
  }

  int64_t samples() const override { return entries_.front().shape[0]; }
  Shape sampleShape(size_t input) const override {
    return {entries_[input].shape.begin() + 1, entries_[input].shape.end()};
  }

  void read(size_t number, int64_t sample, std::span<std::byte> target) const override {
    file_.file().readAt(entries_[number].offsetBytes + (sample * std::ssize(target)), target);
    const InputInfo &input = inputs_[number];
    for (int64_t index = 0; input.indexLimit && index < std::ssize(target) / bytesOf(input.dtype); ++index) {
      const int64_t value =
          input.dtype == Dtype::Long ? loadAt<int64_t>(target, index) : loadAt<int32_t>(target, index);
      if (!isValidIndex(input, value))
        throw Error(name(), ": the tensor '", input.key, "' holds ", value, " in sample ", sample, " at position ",
                    index, ", outside the model's vocabulary of ", *input.indexLimit);
    }
  }

  std::vector<Extent> extents() const override {
    std::vector<Extent> extents;
    for (size_t number = 0; number < inputs_.size(); ++number) {
      const SafetensorsReader::Entry &entry = entries_[number];
      extents.push_back({&file_.file(), entry.offsetBytes, bytesOf(inputs_[number].dtype, elementsIn(entry.shape)),
                         concat(inputs_[number].key, formatShape(entry.shape))});
    }
    return extents;
  }

private:
  const std::string &name() const { return file_.file().name(); }

  static bool fitsShape(const Shape &shape, const InputInfo &input, const Manifest &manifest) {
    bool fits = shape.size() == input.sizes.size();
    for (size_t axis = 1; fits && axis < shape.size(); ++axis) {
      const DimInfo range = manifest.rangeOf(input.sizes[axis]);
      fits = shape[axis] >= range.low && shape[axis] <= range.high;
    }
    return fits;
  }

  static std::string describeShape(const InputInfo &input, const Manifest &manifest) {
    Shape shape;
    for (const Size size : input.sizes)
      shape.push_back(manifest.rangeOf(size).high);
    return formatShape(shape);
  }

  SafetensorsReader file_;
  std::vector<InputInfo> inputs_;
  std::vector<SafetensorsReader::Entry> entries_;
};

} // namespace

std::unique_ptr<Dataset> Dataset::open(const std::filesystem::path &path, const Manifest &manifest,
                                       TokenBits tokenBits) {
  if (manifest.inputs.empty())
    throw Error("the program takes no batch, so it cannot train on ", path.string());
  for (const InputInfo &input : manifest.inputs)
    if (input.sizes.empty() || input.sizes[0] != manifest.inputs[0].sizes[0])
      throw Error("the batch key '", input.key, "' does not have the samples along dimension 0, so ", path.string(),
                  " cannot fill it");
  File file = File::openForReading(path);
  if (SafetensorsReader::recognises(file) || path.extension() == ".safetensors")
    return std::make_unique<TensorFile>(path, manifest);
  return std::make_unique<TokenFile>(std::move(file), manifest, tokenBits);
}

} // namespace fsdpc
