#include "runtime/data/TokenLayout.h"

#include "runtime/support/Error.h"

#include <array>
#include <charconv>
#include <cstring>
#include <optional>
#include <vector>

using namespace std::string_view_literals;

namespace fsdpc {
namespace {

constexpr int64_t kInspectedBytes = 16 << 10;
constexpr std::string_view kNpyMagic = "\x93NUMPY";

std::string bytesAt(const File &file, int64_t offset, int64_t most) {
  std::string bytes(std::clamp<int64_t>(file.size() - offset, 0, most), '\0');
  file.readAt(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

uint64_t unsignedAt(std::string_view bytes, size_t offset, size_t width) {
  uint64_t value = 0;
  std::memcpy(&value, bytes.data() + offset, width);
  return value;
}

TokenLayout checkedAgainstSize(const File &file, TokenLayout layout) {
  const int64_t present = file.size() - layout.offsetBytes;
  if (present % layout.tokenBytes != 0 || present / layout.tokenBytes != layout.count)
    throw Error(file.name(), ": its header announces ", layout.count, " tokens, but it holds ",
                present / layout.tokenBytes, present % layout.tokenBytes != 0 ? " and a part of one" : "");
  return layout;
}

/// llm.c's files start with 256 32-bit words: a magic number, a version and the count.
std::optional<TokenLayout> findLlmcLayout(const File &file, std::string_view start) {
  constexpr int64_t kHeaderBytes = 1024;
  struct Kind {
    uint64_t magic;
    uint64_t version;
    int64_t tokenBytes;
  };
  constexpr std::array<Kind, 2> kKinds = {{{20240520, 1, 2}, {20240801, 7, 4}}};
  const auto word = [&](size_t index) { return unsignedAt(start, index * sizeof(uint32_t), sizeof(uint32_t)); };
  const auto *kind = start.size() >= sizeof(uint32_t) ? std::ranges::find(kKinds, word(0), &Kind::magic) : kKinds.end();
  if (kind == kKinds.end())
    return std::nullopt;
  if (std::ssize(start) < kHeaderBytes)
    throw Error(file.name(), " is cut short inside its llm.c header");
  if (word(1) != kind->version)
    throw Error(file.name(), " is an llm.c token file of version ", word(1), ", not ", kind->version);
  return checkedAgainstSize(file, {kHeaderBytes, static_cast<int64_t>(word(2)), kind->tokenBytes});
}

/// The sizes in the text between a tuple's brackets, such as "3,4".
std::optional<std::vector<int64_t>> parseSizes(std::string_view text) {
  std::vector<int64_t> sizes;
  while (!text.empty()) {
    const std::string_view digits = text.substr(0, text.find(','));
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), sizes.emplace_back());
    if (error != std::errc() || end != digits.data() + digits.size() || sizes.back() < 0)
      return std::nullopt;
    text.remove_prefix(std::min(digits.size() + 1, text.size()));
  }
  return sizes;
}

/// After a version and a length comes a Python dict: {'descr': '<u2', 'fortran_order': False, 'shape': (9,), }
TokenLayout readNpyLayout(const File &file, std::string_view start) {
  const auto refuse = [&](const auto &...reason) { return Error(file.name(), " is a .npy file ", reason...); };
  const size_t lengthAt = kNpyMagic.size() + 2;
  if (start.size() < lengthAt + sizeof(uint32_t))
    throw refuse("that is cut short");
  const uint64_t version = unsignedAt(start, kNpyMagic.size(), 1);
  if (version < 1 || version > 3)
    throw refuse("of the unknown version ", version);
  const size_t textAt = lengthAt + (version == 1 ? sizeof(uint16_t) : sizeof(uint32_t));
  const uint64_t length = unsignedAt(start, lengthAt, textAt - lengthAt);
  if (textAt + length > start.size())
    throw refuse("whose header is cut short, or longer than the limit of ", kInspectedBytes, " bytes");
  std::string header(start.substr(textAt, length));
  std::erase(header, ' ');
  std::ranges::replace(header, '"', '\'');
  const auto field = [&](std::string_view opening, char closing) {
    const size_t at = header.find(opening);
    const size_t end = at == std::string::npos ? at : header.find(closing, at + opening.size());
    if (end == std::string::npos)
      throw refuse("whose header does not describe a plain array");
    return header.substr(at + opening.size(), end - at - opening.size());
  };

  const std::string type = field("'descr':'", '\'');
  if (type.size() != 3 || (type[0] != '<' && (type[0] != '|' || type[2] != '1')) ||
      (type[1] != 'i' && type[1] != 'u') || "1248"sv.find(type[2]) == std::string_view::npos)
    throw refuse("of the type '", printable(type), "'; tokens are little-endian integers, as from astype('uint32')");
  const std::optional<std::vector<int64_t>> sizes = parseSizes(field("'shape':(", ')'));
  if (!sizes || sizes->empty() || sizes->size() > 2)
    throw refuse("whose shape does not have 1 or 2 dimensions");
  if (sizes->size() == 2 && header.find("'fortran_order':False") == std::string::npos)
    throw refuse("in Fortran order; save numpy.ascontiguousarray(tokens)");
  int64_t count = sizes->front();
  if (sizes->size() == 2 && __builtin_mul_overflow(count, sizes->back(), &count))
    throw refuse("of the impossible shape ", formatShape(*sizes));
  return checkedAgainstSize(file, {static_cast<int64_t>(textAt + length), count, type[2] - '0', type[1] == 'i'});
}

} // namespace

TokenLayout TokenLayout::of(const File &file, int64_t vocabulary, TokenBits given) {
  const std::string start = bytesAt(file, 0, kInspectedBytes);
  if (start.starts_with(kNpyMagic))
    return readNpyLayout(file, start);
  if (const std::optional<TokenLayout> layout = findLlmcLayout(file, start))
    return *layout;
  const int64_t tokenBytes = bareTokenBytes(file, vocabulary, given);
  // No vocabulary reaches 2^31, and a padding of -100 is best reported as that.
  return {0, file.size() / tokenBytes, tokenBytes, tokenBytes > 2};
}

void TokenLayout::read(const File &file, int64_t first, std::span<int64_t> tokens) const {
  std::string bytes(tokens.size() * tokenBytes, '\0');
  file.readAt(offsetBytes + (first * tokenBytes), std::as_writable_bytes(std::span(bytes)));
  const int64_t spareBits = isSigned ? 64 - (8 * tokenBytes) : 0;
  for (size_t index = 0; index < tokens.size(); ++index)
    tokens[index] = static_cast<int64_t>(unsignedAt(bytes, index * tokenBytes, tokenBytes) << spareBits) >> spareBits;
}

} // namespace fsdpc
