#include "runtime/checkpoint/Safetensors.h"

#include "runtime/support/Error.h"
#include "runtime/support/Json.h"

#include <bit>
#include <utility>

using nlohmann::json;

namespace fsdpc {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr const char *kMetadata = "__metadata__";

bool isCountList(const json &list) {
  return list.is_array() &&
         std::ranges::all_of(list, [](const json &n) { return n.is_number_unsigned() && n.get<int64_t>() >= 0; });
}

std::optional<uint64_t> checkedBytes(Dtype dtype, const Shape &shape) {
  auto bytes = static_cast<uint64_t>(bytesOf(dtype));
  // The sizes of an empty tensor must be ones that can be multiplied too.
  for (const int64_t size : shape)
    if (__builtin_mul_overflow(bytes, std::max<uint64_t>(size, 1), &bytes) || bytes > INT64_MAX)
      return std::nullopt;
  return std::ranges::count(shape, 0) == 0 ? bytes : 0;
}

SafetensorsReader::Entry readEntry(const std::string &name, const json &fields, const File &file, int64_t dataStart) {
  const auto refuse = [&](const auto &...reason) {
    throw Error(file.name(), ": the tensor '", printable(name), "' ", reason...);
  };
  const bool isWellFormed =
      fields.is_object() && fields.contains("dtype") && fields["dtype"].is_string() && fields.contains("shape") &&
      isCountList(fields["shape"]) && fields.contains("data_offsets") && isCountList(fields["data_offsets"]) &&
      fields["data_offsets"].size() == 2 && fields["data_offsets"][0] <= fields["data_offsets"][1];
  if (!isWellFormed)
    refuse("has no valid dtype, shape and data_offsets");
  if (fields["shape"].size() > kMaxDimensions)
    refuse("has more than the limit of ", kMaxDimensions, " dimensions");
  const int64_t begin = fields["data_offsets"][0];
  const int64_t end = fields["data_offsets"][1];
  if (const int64_t present = file.size() - dataStart; end > present)
    refuse("ends ", end - present, " bytes after the file does; the file is cut short");
  SafetensorsReader::Entry entry{fields["dtype"], std::nullopt, fields["shape"], dataStart + begin};
  entry.dtype = dtypeInSafetensors(entry.dtypeName);
  const std::optional<uint64_t> bytes = checkedBytes(entry.dtype.value_or(Dtype::Byte), entry.shape);
  if (!bytes || (entry.dtype && std::cmp_not_equal(*bytes, end - begin)))
    refuse("has ", end - begin, " bytes, which is not the size of ", entry.dtypeName, " ", formatShape(entry.shape));
  return entry;
}

} // namespace

bool SafetensorsReader::recognises(const File &file) {
  std::array<std::byte, 2 * kLengthBytes> start = {};
  if (file.size() < kLengthBytes + 2)
    return false;
  const std::span present = std::span(start).first(std::min(std::ssize(start), file.size()));
  file.readAt(0, present);
  uint64_t headerBytes = 0;
  std::memcpy(&headerBytes, start.data(), sizeof(headerBytes));
  // Wide tokens can look like a length and a brace, but JSON has no zero bytes.
  const auto maxBytes = static_cast<uint64_t>(std::max(kMaxHeaderBytes, file.size()));
  const std::span text = present.subspan(kLengthBytes, std::min<uint64_t>(headerBytes, present.size() - kLengthBytes));
  return headerBytes >= 2 && headerBytes <= maxBytes && text[0] == std::byte{'{'} &&
         std::ranges::count(text, std::byte{0}) == 0;
}

SafetensorsReader::SafetensorsReader(const std::filesystem::path &path) : file_(File::openForReading(path)) {
  if (!recognises(file_))
    throw Error(file_.name(), " is not a safetensors file");
  int64_t headerBytes = 0;
  file_.readAt(0, std::as_writable_bytes(std::span(&headerBytes, 1)));
  if (headerBytes > kMaxHeaderBytes)
    throw Error(file_.name(), " has a header of ", headerBytes, " bytes, and the limit is ", kMaxHeaderBytes);
  if (kLengthBytes + headerBytes > file_.size())
    throw Error(file_.name(), " is cut short: its header needs ", kLengthBytes + headerBytes, " bytes, and it has ",
                file_.size());
  std::string text(headerBytes, '\0');
  file_.readAt(kLengthBytes, std::as_writable_bytes(std::span(text)));
  const json header = parseWithinLimits(text, "the header of " + file_.name(), kMaxHeaderValues);
  if (!header.is_object())
    throw Error(file_.name(), " is damaged: its header is not valid JSON");
  for (const auto &[name, fields] : header.items())
    if (name != kMetadata)
      entries_[name] = readEntry(name, fields, file_, kLengthBytes + headerBytes);
}

SafetensorsLayout::SafetensorsLayout(std::vector<TensorInfo> tensors) {
  // Widest elements first, so that every tensor is aligned with no gaps, which the format forbids.
  std::ranges::stable_sort(tensors, std::greater<>(), [](const TensorInfo &tensor) { return bytesOf(tensor.dtype); });
  json entries = {{kMetadata, {{"format", "pt"}}}};
  for (const TensorInfo &tensor : tensors) {
    entries[tensor.name()] = {{"dtype", safetensorsNameOf(tensor.dtype)},
                              {"shape", tensor.shape},
                              {"data_offsets", {fileBytes, fileBytes + tensor.bytes()}}};
    places[tensor.name()] = {fileBytes, tensor.bytes()};
    fileBytes += tensor.bytes();
  }
  std::string text = entries.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t textBytes = text.size();
  header = std::string(reinterpret_cast<const char *>(&textBytes), kLengthBytes) + text;
  for (auto &[name, place] : places)
    place.offsetBytes += std::ssize(header);
  fileBytes += std::ssize(header);
}

bool SafetensorsLayout::describes(const File &file) const {
  if (file.size() != fileBytes)
    return false;
  std::string start(header.size(), '\0');
  file.readAt(0, std::as_writable_bytes(std::span(start)));
  return start == header;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path &path, std::vector<TensorInfo> tensors)
    : output_(path), layout_(std::move(tensors)) {
  output_.file().writeAt(0, std::as_bytes(std::span(layout_.header)));
}

void SafetensorsWriter::write(const std::string &name, std::span<const std::byte> bytes) {
  const auto place = layout_.places.extract(name);
  if (!place || place.mapped().bytes != std::ssize(bytes))
    throw Error(output_.file().name(), " has no place for ", bytes.size(), " bytes of '", name, "'");
  output_.file().writeAt(place.mapped().offsetBytes, bytes);
}

void SafetensorsWriter::commit() {
  if (!layout_.places.empty())
    throw Error(output_.file().name(), " would lack '", layout_.places.begin()->first, "'");
  output_.commit();
}

} // namespace fsdpc
