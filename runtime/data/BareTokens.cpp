#include "runtime/data/BareTokens.h"

#include "runtime/support/Error.h"

#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

using namespace std::string_view_literals;

namespace fsdpc {
namespace {

constexpr std::array<int64_t, 3> kWidths = {2, 4, 8};
constexpr std::string_view kRemedy =
    "If it holds tokens, give their width with --token-bits 16, 32 or 64, or write them with numpy.save";

/// Evenly spaced blocks of a file, by their offsets; all of it, if it is small.
class Sample {
public:
  explicit Sample(const File &file) {
    constexpr int64_t kBlockBytes = 16 << 10;
    constexpr int64_t kMaxBlocks = 64;
    const int64_t size = file.size();
    const int64_t blocks = (size + kBlockBytes - 1) / kBlockBytes;
    for (int64_t number = 0; number < std::min(blocks, kMaxBlocks); ++number) {
      const int64_t offset = (blocks <= kMaxBlocks ? number : number * (blocks - 1) / (kMaxBlocks - 1)) * kBlockBytes;
      std::string &bytes = blocks_.emplace_back(offset, std::string(std::min(kBlockBytes, size - offset), 0)).second;
      file.readAt(offset, std::as_writable_bytes(std::span(bytes)));
    }
  }

  std::string_view start() const { return blocks_.front().second; }

  /// Calls `visit(position, number)` for the unsigned numbers of a width.
  template <typename Visit> void forEach(int64_t width, Visit visit) const {
    for (const auto &[offset, bytes] : blocks_) {
      for (int64_t at = 0; at + width <= std::ssize(bytes); at += width) {
        uint64_t number = 0;
        std::memcpy(&number, bytes.data() + at, width);
        visit((offset + at) / width, number);
      }
    }
  }

private:
  std::vector<std::pair<int64_t, std::string>> blocks_;
};

/// What a sample holds, if its tokens have a certain width.
struct Reading {
  Reading(const Sample &sample, int64_t tokenBytes, int64_t vocabulary) : width(tokenBytes) {
    std::array<double, 2> sums = {};
    sample.forEach(width, [&](int64_t position, uint64_t token) {
      ++count;
      if (vocabulary == 0 || std::cmp_less(token, vocabulary))
        sums[position % 2] += static_cast<double>(token);
      else if (outside++ == 0)
        firstOutside = {position, token};
    });
    constexpr double kMaxRatio = 16;
    isLopsided = width < kWidths.back() && std::ranges::max(sums) > kMaxRatio * std::ranges::min(sums);
  }

  int64_t width;
  int64_t count = 0;
  /// How many tokens are outside the vocabulary, and the position and value of the first.
  int64_t outside = 0;
  std::pair<int64_t, uint64_t> firstOutside;
  /// Every other token is far smaller than its neighbour, as the halves of wider numbers are.
  bool isLopsided = false;
};

void refuseOtherFormats(const File &file, std::string_view start) {
  for (const auto &[magic, format] : {std::pair{"PK\x03\x04"sv, "a zip archive, a .npz or a torch.save file"},
                                      {"PAR1"sv, "a Parquet file"},
                                      {"ARROW1"sv, "an Arrow file"},
                                      {"\x89HDF"sv, "an HDF5 file"},
                                      {"\x80\x04\x95"sv, "a pickle"},
                                      {"\x80\x05\x95"sv, "a pickle"},
                                      {"\x80\x02]q"sv, "a pickle"},
                                      {"\x80\x03]q"sv, "a pickle"},
                                      {"\x1F\x8B\x08\x08"sv, "compressed with gzip"},
                                      {"\x1F\x8B\x08\x00"sv, "compressed with gzip"},
                                      {"\x28\xB5\x2F\xFD"sv, "compressed with zstd"},
                                      {"\x04\x22\x4D\x18"sv, "compressed with LZ4"},
                                      {"BZh91AY"sv, "compressed with bzip2"},
                                      {"\xFD\x37zXZ"sv, "compressed with xz"}})
    if (start.starts_with(magic))
      throw Error(file.name(), " is ", format, "; write the tokens with numpy.save");
  if (constexpr size_t kTarMagicAt = 257; start.size() > kTarMagicAt && start.substr(kTarMagicAt).starts_with("ustar"))
    throw Error(file.name(), " is a tar archive; unpack it");
}

/// Common tokens have small numbers, whose high bytes would be control characters in text.
bool isText(std::string_view start) {
  constexpr int64_t kMinBytesOfAnyText = 256;
  const auto isPrintable = [](unsigned char byte) { return byte >= ' ' || std::isspace(byte) != 0; };
  const int64_t size = std::ssize(start);
  const int64_t printable = std::ranges::count_if(start, isPrintable);
  if (size < kMinBytesOfAnyText)
    return printable == size && std::ranges::all_of(start, [](unsigned char byte) { return byte <= '~'; });
  const bool hasUtf16Mark = start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF");
  return hasUtf16Mark ? printable + std::ranges::count(start, '\0') > size * 9 / 10 : printable > size * 49 / 50;
}

/// Whether nearly all numbers are of everyday magnitude as floats of 16 or 32 bits. Small tokens would be subnormal.
bool looksLikeFloats(const Sample &sample) {
  const auto nearlyAllWithin = [&](int64_t width, uint64_t low, uint64_t high) {
    constexpr int64_t kMinNumbers = 64;
    int64_t nonzero = 0;
    int64_t within = 0;
    sample.forEach(width, [&](int64_t /*position*/, uint64_t bits) {
      const uint64_t magnitude = bits & ((uint64_t{1} << (8 * width - 1)) - 1);
      nonzero += magnitude != 0 ? 1 : 0;
      within += magnitude >= low && magnitude <= high ? 1 : 0;
    });
    return nonzero >= kMinNumbers && within > nonzero * 49 / 50;
  };
  // From 2^-10 to the largest float16, a range that holds the everyday bfloat16 too; and from 2^-20 to 2^32 in float32.
  return nearlyAllWithin(2, 0x1400, 0x7BFF) || nearlyAllWithin(4, 0x3580'0000, 0x4F80'0000);
}

/// What else the numbers of a width may be, by the values that their bytes take; or "".
std::string_view otherReadingOf(const Sample &sample, int64_t width, int64_t vocabulary) {
  constexpr int64_t kMinNumbers = 64;
  constexpr int64_t kMaxVocabularyOfCharacters = 1024;
  int64_t count = 0;
  int64_t characters = 0;
  std::array<uint64_t, 2> maxima = {};
  sample.forEach(width, [&](int64_t /*position*/, uint64_t number) {
    ++count;
    characters += number <= '~' && (number >= ' ' || std::isspace(static_cast<int>(number)) != 0) ? 1 : 0;
    maxima = {std::max(maxima[0], number & 0xFF), std::max(maxima[1], number >> 8)};
  });
  if (count < kMinNumbers)
    return "";
  if (vocabulary > kMaxVocabularyOfCharacters && characters > count * 9 / 10)
    return "text in UTF-16 or UTF-32";
  // The low bytes of real tokens take all values, so they would not fit the vocabulary as high bytes.
  const bool fitsSwapped = width == 2 && maxima[1] != 0 && std::cmp_less(maxima[0] << 8, vocabulary);
  return fitsSwapped ? "numbers of 8 bits, or big-endian ones" : "";
}

/// Whether one file of random bytes in a hundred would have as few tokens outside the vocabulary.
bool provesNothing(const Reading &reading, int64_t vocabulary) {
  const double share = std::ldexp(static_cast<double>(vocabulary), static_cast<int>(-8 * reading.width));
  return vocabulary == 0 || std::pow(share, reading.count) > 0.01;
}

/// Explains the reading that comes nearest, if one is plausible.
[[noreturn]] void refuseAllWidths(const File &file, const std::vector<Reading> &readings, int64_t vocabulary) {
  for (const Reading &reading : readings) {
    const int64_t bits = 8 * reading.width;
    if (reading.isLopsided || provesNothing(reading, vocabulary) || 2 * reading.outside > reading.count)
      continue;
    if (reading.outside == 0)
      throw Error(file.name(), " is not a whole file of ", bits, "-bit tokens: it has ",
                  file.size() % 2 != 0 ? "an odd number of bytes, " : "a size in bytes of ", file.size());
    const auto [position, token] = reading.firstOutside;
    throw Error(file.name(), ": the token at position ", position, " is ",
                reading.width == 4 ? static_cast<int32_t>(token) : static_cast<int64_t>(token),
                ", outside the model's vocabulary of ", vocabulary, ", if tokens have ", bits,
                " bits; no other width is known to fit. ", kRemedy);
  }
  throw Error(file.name(), " has no header, and its contents do not show it to be tokens of the model's vocabulary of ",
              vocabulary, ". ", kRemedy);
}

} // namespace

int64_t bareTokenBytes(const File &file, int64_t vocabulary, TokenBits given) {
  if (file.size() == 0)
    return kWidths.front();
  const Sample sample(file);
  refuseOtherFormats(file, sample.start());
  if (isText(sample.start()))
    throw Error(file.name(), " is text; tokenize it first, or give it to fsdpc finetune");

  std::vector<Reading> readings;
  std::vector<int64_t> fitting;
  for (const int64_t width : kWidths) {
    const Reading &reading = readings.emplace_back(sample, width, vocabulary);
    if (file.size() % width == 0 && reading.outside == 0 && !reading.isLopsided && !provesNothing(reading, vocabulary))
      fitting.push_back(width);
  }
  if (const int64_t width = given.bits / 8; width != 0) {
    if (file.size() % width != 0)
      throw Error(file.name(), " is not a whole file of ", given.bits, "-bit tokens: it has ", file.size(), " bytes");
    if (!given.isOfThisFile && fitting.size() == 1 && fitting.front() != width)
      throw Error(file.name(), " reads as tokens of ", 8 * fitting.front(), " bits, but --token-bits is ", given.bits,
                  "; write it with numpy.save, which records the width");
    return width;
  }
  if (fitting.empty())
    refuseAllWidths(file, readings, vocabulary);
  if (fitting.size() > 1)
    throw Error(file.name(), " has no header, and fits the vocabulary as tokens of ", 8 * fitting[0], " and of ",
                8 * fitting[1], " bits. ", kRemedy);
  if (const std::string_view other =
          looksLikeFloats(sample) ? "floating-point numbers" : otherReadingOf(sample, fitting.front(), vocabulary);
      !other.empty())
    throw Error(file.name(), " has no header, and could as well hold ", other, ". ", kRemedy);
  return fitting.front();
}

} // namespace fsdpc
