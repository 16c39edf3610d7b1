#include "runtime/checkpoint/Prequantized.h"

#include "runtime/support/Json.h"

#include <cstring>

namespace fsdpc {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

int64_t bytesIn(const SafetensorsReader::Entry &entry) {
  return entry.dtype ? bytesOf(*entry.dtype, elementsIn(entry.shape)) : -1;
}

} // namespace

void Prequantized::addField(const WeightFiles &files, const std::string &key, std::optional<Dtype> dtype,
                            int64_t offset, int64_t bytes) {
  const auto found = files.tensors().find(key);
  if (found == files.tensors().end())
    throw Error(files.name(), " has a weight that bitsandbytes has quantised, but lacks its '", printable(key), "'");
  if (const SafetensorsReader::Entry &entry = found->second.entry;
      bytesIn(entry) != bytes || (dtype && entry.dtype != dtype))
    throw Error("'", printable(key), "' in ", files.name(), " is ", entry.dtypeName, " ", formatShape(entry.shape),
                ", which does not fit a quantised weight of the shape ", formatShape(form_.shape));
  keys_.push_back(key);
  fields_.push_back({&found->second, offset, bytes});
}

void Prequantized::describeFourBits(const WeightFiles &files, const std::string &key, const std::string &stateKey) {
  constexpr int64_t kMaxStateBytes = 1 << 16;
  const WeightFiles::Tensor &stored = files.tensors().at(stateKey);
  std::string text(std::clamp<int64_t>(bytesIn(stored.entry), 0, kMaxStateBytes), '\0');
  stored.file->readAt(stored.entry.offsetBytes, std::as_writable_bytes(std::span(text)));
  keys_.push_back(stateKey);
  const auto refuse = [&](const auto &...why) {
    return Error("'", printable(stateKey), "' in ", files.name(), why...);
  };
  try {
    const nlohmann::json state = parseWithinLimits(text, stateKey, kMaxStateBytes);
    const bool isNested = state.contains("nested_offset");
    form_ = {std::string(isNested ? kNf4 : kNf4Single), Dtype::Float, state.at("shape")};
    meanScale_ = state.value("nested_offset", 0.0F);
    if (state.at("blocksize") != QuantizedLayout::kNf4BlockElements ||
        (isNested && state.at("nested_blocksize") != QuantizedLayout::kGroupBlocks))
      throw refuse(" has other blocks than those of 64 elements and 256 scales, which alone can be read");
  } catch (const nlohmann::json::exception &error) {
    throw refuse(" does not describe a quantised weight: ", error.what());
  }
  double elements = form_.shape.empty() ? 0 : 1;
  for (const int64_t size : form_.shape)
    elements *= static_cast<double>(std::max<int64_t>(size, 0));
  if (elements < 1 || elements > 1e15)
    throw refuse(" has the impossible shape ", formatShape(form_.shape));

  const QuantizedLayout layout(form_.format, form_.shape);
  // For FSDP, the codes may be stored as any dtype.
  addField(files, key, std::nullopt, 0, (layout.elements + 1) / 2);
  addField(files, key + ".quant_map", Dtype::Float, layout.codeValues, QuantizedLayout::kCodeValues * kFloatBytes);
  const Dtype ofScales = layout.hasGroups ? Dtype::Byte : Dtype::Float;
  addField(files, key + ".absmax", ofScales, layout.scales, bytesOf(ofScales, layout.blocks));
  if (layout.hasGroups) {
    addField(files, key + ".nested_absmax", Dtype::Float, layout.groupScales, layout.groups * kFloatBytes);
    addField(files, key + ".nested_quant_map", Dtype::Float, layout.scaleValues,
             QuantizedLayout::kScaleValues * kFloatBytes);
  }
}

std::optional<Prequantized> Prequantized::find(const WeightFiles &files, const std::string &key) {
  Prequantized weight;
  // FP4 differs from NF4 only in its table, which comes with the weight.
  for (const char *type : {"nf4", "fp4"}) {
    if (const std::string stateKey = concat(key, ".quant_state.bitsandbytes__", type);
        files.tensors().contains(stateKey)) {
      weight.describeFourBits(files, key, stateKey);
      return weight;
    }
  }
  const SafetensorsReader::Entry &entry = files.tensors().at(key).entry;
  const std::string layer = key.substr(0, key.rfind('.') + 1);
  if (entry.dtype != Dtype::Char || entry.shape.size() != 2 || elementsIn(entry.shape) == 0 ||
      !files.tensors().contains(layer + "SCB"))
    return std::nullopt;
  if (const auto order = files.tensors().find(layer + "weight_format"); order != files.tensors().end()) {
    std::byte format{1};
    if (bytesIn(order->second.entry) == 1)
      order->second.file->readAt(order->second.entry.offsetBytes, {&format, 1});
    if (format != std::byte{0})
      throw Error("'", printable(key), "' in ", files.name(),
                  " is not stored by rows; save it with a newer bitsandbytes");
    weight.keys_.push_back(order->first);
  }
  weight.form_ = {std::string(kInt8), Dtype::Float, entry.shape};
  const QuantizedLayout layout(kInt8, entry.shape);
  weight.addField(files, key, Dtype::Char, 0, layout.elements);
  weight.addField(files, layer + "SCB", Dtype::Float, layout.scales, layout.blocks * kFloatBytes);
  return weight;
}

std::vector<std::byte> Prequantized::read() const {
  const QuantizedLayout layout(form_.format, form_.shape);
  std::vector<std::byte> bytes(layout.bytes);
  for (const auto &[tensor, offset, size] : fields_)
    tensor->file->readAt(tensor->entry.offsetBytes, std::span(bytes).subspan(offset, size));
  if (layout.hasGroups)
    std::memcpy(&bytes[layout.meanScale], &meanScale_, sizeof(meanScale_));
  return bytes;
}

} // namespace fsdpc
