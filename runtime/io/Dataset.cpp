#include "runtime/io/Dataset.h"

#include "runtime/exec/Batch.h"
#include "runtime/io/Safetensors.h"
#include "runtime/support/Error.h"

#include <algorithm>
#include <array>
#include <cstring>

using namespace std::string_view_literals;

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
  TokenFile(File file, const Manifest &manifest) : file_(std::move(file)), mapped_(file_), inputs_(manifest.inputs) {
    int64_t lookahead = 0;
    for (const InputInfo &input : inputs_) {
      if (input.role == TokenRole::None || input.sizes.size() != 2)
        throw Error(file_.name(), " is not a safetensors file, and tokens alone cannot fill the batch key '", input.key,
                    "'. If it holds labels, export with labels=\"shifted\" or \"unshifted\"");
      length_ = manifest.rangeOf(input.sizes[1]).high;
      lookahead = std::max<int64_t>(lookahead, input.role == TokenRole::NextTokens ? 1 : 0);
    }
    locateTokens();
    const int64_t count = std::ssize(tokens_) / tokenBytes_;
    samples_ = length_ > 0 ? (count - lookahead) / length_ : 0;
    if (samples_ < 1)
      throw Error(file_.name(), " is too short: it has ", count, " tokens, and one sample needs ", length_ + lookahead);
  }

  int64_t samples() const override { return samples_; }
  Shape sampleShape(size_t /*input*/) const override { return {length_}; }

  void read(size_t number, int64_t sample, std::span<std::byte> target) const override {
    const InputInfo &input = inputs_[number];
    const int64_t first = (sample * length_) + (input.role == TokenRole::NextTokens ? 1 : 0);
    for (int64_t index = 0; index < length_; ++index) {
      const int64_t token = input.role == TokenRole::Ones ? 1 : tokenAt(first + index);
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

private:
  /// llm.c's files start with 256 32-bit words: a magic number, a version and the count. nanoGPT's
  /// are bare 16-bit tokens.
  void locateTokens() {
    constexpr int64_t kHeaderBytes = 1024;
    struct Layout {
      int32_t magic;
      int32_t version;
      int64_t tokenBytes;
    };
    constexpr std::array<Layout, 2> kLayouts = {{{20240520, 1, 2}, {20240801, 7, 4}}};

    tokens_ = mapped_.bytes();
    const auto *layout = tokens_.size() >= sizeof(int32_t)
                             ? std::ranges::find(kLayouts, loadAt<int32_t>(tokens_, 0), &Layout::magic)
                             : kLayouts.end();
    if (layout == kLayouts.end()) {
      refuseOtherFormats();
      if (tokens_.size() % 2 != 0)
        throw Error(file_.name(), " is not a file of 16-bit tokens: it has an odd number of bytes, ", tokens_.size());
      return;
    }
    if (std::ssize(tokens_) < kHeaderBytes)
      throw Error(file_.name(), " is cut short inside its llm.c header");
    if (const auto version = loadAt<int32_t>(tokens_, 1); version != layout->version)
      throw Error(file_.name(), " is an llm.c token file of version ", version, ", not ", layout->version);
    const int64_t count = loadAt<uint32_t>(tokens_, 2);
    tokenBytes_ = layout->tokenBytes;
    tokens_ = tokens_.subspan(kHeaderBytes);
    if (std::ssize(tokens_) != count * tokenBytes_)
      throw Error(file_.name(), ": its header announces ", count, " tokens, but it holds ",
                  std::ssize(tokens_) / tokenBytes_);
  }

  /// Bare tokens have no signature, so these files would otherwise train on nonsense.
  void refuseOtherFormats() const {
    constexpr size_t kInspectedBytes = 4096;
    constexpr size_t kLeastToJudge = 256;
    const std::string_view start(reinterpret_cast<const char *>(tokens_.data()),
                                 std::min(tokens_.size(), kInspectedBytes));
    for (const auto &[magic, format] :
         {std::pair{"\x93NUMPY"sv, "a .npy file"}, {"PK\x03\x04"sv, "a zip archive or a torch.save file"}})
      if (start.starts_with(magic))
        throw Error(file_.name(), " is ", format, "; write the tokens with array.astype('uint16').tofile(path)");
    if (start.size() < kLeastToJudge)
      return;
    // Common tokens have small numbers, whose high bytes would be control characters in text.
    if (std::ranges::all_of(start, [](unsigned char byte) { return byte >= ' ' || std::isspace(byte) != 0; }))
      throw Error(file_.name(), " is text; tokenize it first, and write the tokens as 16-bit integers");
    bool looksWide = start.find_first_not_of('\0') != std::string_view::npos;
    for (int64_t index = 1; looksWide && index < std::ssize(start) / 2; index += 2)
      looksWide = loadAt<uint16_t>(tokens_, index) == 0;
    if (looksWide)
      throw Error(file_.name(),
                  " has a zero after every token, so it holds 32-bit or 64-bit integers; write them as 16-bit "
                  "integers, or with llm.c's header");
  }

  int64_t tokenAt(int64_t position) const {
    return tokenBytes_ == 2 ? loadAt<uint16_t>(tokens_, position) : loadAt<uint32_t>(tokens_, position);
  }

  File file_;
  MappedFile mapped_;
  std::vector<InputInfo> inputs_;
  std::span<const std::byte> tokens_;
  int64_t tokenBytes_ = 2;
  int64_t length_ = 0;
  int64_t samples_ = 0;
};

/// One tensor for each batch key, with the samples along dimension 0.
class TensorFile final : public Dataset {
public:
  TensorFile(const std::filesystem::path &path, const Manifest &manifest)
      : file_(path), mapped_(file_.file()), inputs_(manifest.inputs) {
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
    std::ranges::copy(mapped_.bytes().subspan(entries_[number].offsetBytes + (sample * target.size()), target.size()),
                      target.begin());
    const InputInfo &input = inputs_[number];
    for (int64_t index = 0; input.indexLimit && index < std::ssize(target) / bytesOf(input.dtype); ++index) {
      const int64_t value =
          input.dtype == Dtype::Long ? loadAt<int64_t>(target, index) : loadAt<int32_t>(target, index);
      if (!isValidIndex(input, value))
        throw Error(name(), ": the tensor '", input.key, "' holds ", value, " in sample ", sample, " at position ",
                    index, ", outside the model's vocabulary of ", *input.indexLimit);
    }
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
  MappedFile mapped_;
  std::vector<InputInfo> inputs_;
  std::vector<SafetensorsReader::Entry> entries_;
};

} // namespace

std::unique_ptr<Dataset> Dataset::open(const std::filesystem::path &path, const Manifest &manifest) {
  if (manifest.inputs.empty())
    throw Error("the program takes no batch, so it cannot train on ", path.string());
  for (const InputInfo &input : manifest.inputs)
    if (input.sizes.empty() || input.sizes[0] != manifest.inputs[0].sizes[0])
      throw Error("the batch key '", input.key, "' does not have the samples along dimension 0, so ", path.string(),
                  " cannot fill it");
  File file = File::openForReading(path);
  if (SafetensorsReader::recognises(file) || path.extension() == ".safetensors")
    return std::make_unique<TensorFile>(path, manifest);
  return std::make_unique<TokenFile>(std::move(file), manifest);
}

} // namespace fsdpc
