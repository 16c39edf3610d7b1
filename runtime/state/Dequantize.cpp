#include "runtime/state/Quantization.h"

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstring>

namespace fsdpc {
namespace {

template <typename Real>
void dequantizeAs(const QuantizedLayout &layout, const std::byte *bytes, int64_t first, int64_t end, Real *values) {
  const auto byteAt = [&](int64_t offset) { return std::to_integer<uint8_t>(bytes[offset]); };
  const auto floatAt = [&](int64_t offset, int64_t index) {
    float value = 0;
    std::memcpy(&value, bytes + offset + (index * sizeof(float)), sizeof(float));
    return value;
  };
  for (int64_t block = first / layout.blockElements; first < end; ++block) {
    const float scale = layout.hasGroups ? (floatAt(layout.scaleValues, byteAt(layout.scales + block)) *
                                            floatAt(layout.groupScales, block / QuantizedLayout::kGroupBlocks)) +
                                               floatAt(layout.meanScale, 0)
                                         : floatAt(layout.scales, block);
    for (const int64_t stop = std::min(end, (block + 1) * layout.blockElements); first < stop; ++first)
      *values++ = layout.isFourBit
                      ? floatAt(layout.codeValues, (byteAt(first / 2) >> (first % 2 == 0 ? 4 : 0)) & 15) * scale
                      : static_cast<float>(static_cast<int8_t>(bytes[first])) * scale * QuantizedLayout::kInt8Step;
  }
}

} // namespace

void dequantize(const Quantized &form, std::span<const std::byte> bytes, int64_t first, int64_t count,
                std::byte *values) {
  const auto as = [&]<typename Real>(Real /*tag*/) {
    dequantizeAs(QuantizedLayout(form.format, form.shape), bytes.data(), first, first + count,
                 reinterpret_cast<Real *>(values));
  };
  if (form.dtype == Dtype::BFloat16)
    as(c10::BFloat16());
  else if (form.dtype == Dtype::Half)
    as(c10::Half());
  else if (form.dtype == Dtype::Double)
    as(0.0);
  else
    as(0.0F);
}

std::span<const std::byte> valuesOf(const TensorInfo &info, std::span<const std::byte> stored,
                                    std::vector<std::byte> &converted) {
  if (!info.quantized)
    return stored;
  const TensorInfo weight = info.dequantized();
  converted.resize(weight.bytes());
  dequantize(*info.quantized, stored, 0, weight.elements(), converted.data());
  return converted;
}

} // namespace fsdpc
