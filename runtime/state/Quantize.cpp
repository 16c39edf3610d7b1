#include "runtime/state/Quantization.h"
#include "runtime/support/Error.h"

#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/tensor.h>
#include <c10/util/ScopeExit.h>

#include <cmath>
#include <cstring>

namespace fsdpc {
namespace {

/// NF4's values, from appendix E of the QLoRA paper by Dettmers and others.
constexpr std::array<float, QuantizedLayout::kCodeValues> kNormalFloats = {-1.0F,
                                                                           -0.6961928009986877F,
                                                                           -0.5250730514526367F,
                                                                           -0.39491748809814453F,
                                                                           -0.28444138169288635F,
                                                                           -0.18477343022823334F,
                                                                           -0.09105003625154495F,
                                                                           0.0F,
                                                                           0.07958029955625534F,
                                                                           0.16093020141124725F,
                                                                           0.24611230194568634F,
                                                                           0.33791524171829224F,
                                                                           0.44070982933044434F,
                                                                           0.5626170039176941F,
                                                                           0.7229568362236023F,
                                                                           1.0F};

/// Dettmers' dynamic 8-bit type, in rising order. Besides 0 and 1, it has the middles of 2^n equal parts of a decade,
/// for each of seven decades and either sign.
std::vector<float> dynamicValues() {
  constexpr int kDecades = 7;
  std::vector<at::Tensor> parts = {at::tensor({0.0F, 1.0F}, at::kFloat)};
  for (int decade = 0; decade < kDecades; ++decade) {
    const at::Tensor edges = at::linspace(0.1, 1, (1 << decade) + 1, at::kFloat);
    const at::Tensor middles =
        edges.slice(0, 1).add(edges.slice(0, 0, -1)).div(2).mul(std::pow(10, decade + 1 - kDecades));
    parts.insert(parts.end(), {middles, middles.neg()});
  }
  const at::Tensor sorted = std::get<0>(at::cat(parts).sort());
  return {sorted.const_data_ptr<float>(), sorted.const_data_ptr<float>() + sorted.numel()};
}

/// The points between neighbouring values at which the nearest one changes.
std::vector<float> boundariesOf(std::span<const float> values) {
  std::vector<float> boundaries;
  for (size_t index = 1; index < values.size(); ++index)
    boundaries.push_back((values[index - 1] + values[index]) / 2);
  return boundaries;
}

float largestMagnitudeOf(std::span<const float> values) {
  float largest = 0;
  for (const float value : values)
    largest = std::max(largest, std::abs(value));
  return largest;
}

template <typename Values> void put(std::span<std::byte> bytes, int64_t offset, const Values &values) {
  std::ranges::copy(std::as_bytes(std::span(values)), bytes.begin() + offset);
}

void encodeFourBits(std::span<const float> block, float scale, std::byte *codes) {
  static const std::vector<float> kBoundaries = boundariesOf(kNormalFloats);
  constexpr int64_t kElements = QuantizedLayout::kNf4BlockElements;
  // A block of zeros must not divide by its scale. The last block, if it is short, divides as bitsandbytes does there.
  const float divisor = std::max(scale, 1e-38F);
  std::array<float, kElements> scaled = {};
  for (size_t index = 0; index < block.size(); ++index)
    scaled[index] = block.size() == kElements ? block[index] * (1 / divisor) : block[index] / divisor;
  std::array<int32_t, kElements> nearest = {};
  for (const float boundary : kBoundaries)
    for (size_t index = 0; index < kElements; ++index)
      nearest[index] += scaled[index] > boundary ? 1 : 0;
  for (size_t pair = 0; pair < kElements / 2; ++pair)
    codes[pair] = static_cast<std::byte>((nearest[2 * pair] << 4) | nearest[(2 * pair) + 1]);
}

void encodeBytes(std::span<const float> row, float scale, std::byte *codes) {
  // The reciprocal comes first, as in PyTorch's division of a number by a tensor.
  const float factor = std::isfinite(1 / scale * 127) ? 1 / scale * 127 : 0;
  for (const float value : row)
    *codes++ = static_cast<std::byte>(static_cast<int8_t>(std::nearbyint(value * factor)));
}

/// A sum on several threads would depend on how many they are, and so on the number of ranks.
float meanOf(std::vector<float> &values) {
  const auto restore = c10::make_scope_exit([threads = at::get_num_threads()] { at::set_num_threads(threads); });
  at::set_num_threads(1);
  return at::from_blob(values.data(), {std::ssize(values)}, at::kFloat).mean().item<float>();
}

void encodeScales(const QuantizedLayout &layout, std::vector<float> scales, std::span<std::byte> bytes) {
  static const std::vector<float> kValues = dynamicValues();
  static const std::vector<float> kBoundaries = boundariesOf(kValues);
  // On the CPU, bitsandbytes looks the nearest value up in a table with so many steps from -1 to 1.
  constexpr float kSteps = 65535;
  const float mean = meanOf(scales);
  for (float &scale : scales)
    scale -= mean;
  std::vector<float> ofGroups;
  for (int64_t first = 0; first < layout.blocks; first += QuantizedLayout::kGroupBlocks) {
    const std::span group =
        std::span(scales).subspan(first, std::min(QuantizedLayout::kGroupBlocks, layout.blocks - first));
    const float largest = ofGroups.emplace_back(largestMagnitudeOf(group));
    const float factor = std::isfinite(1 / largest) ? 1 / largest : 0;
    for (std::byte *code = &bytes[layout.scales + first]; const float scale : group) {
      const float step = std::floor(((std::clamp(scale * factor, -1.0F, 1.0F) + 1) * 0.5F * kSteps) + 0.5F);
      *code++ =
          static_cast<std::byte>(std::ranges::lower_bound(kBoundaries, -1 + (2 * step / kSteps)) - kBoundaries.begin());
    }
  }
  put(bytes, layout.groupScales, ofGroups);
  put(bytes, layout.meanScale, std::array{mean});
  put(bytes, layout.scaleValues, kValues);
}

} // namespace

std::vector<std::byte> quantize(const Quantized &form, const std::string &name, const ReadValues &read) {
  constexpr int64_t kPieceElements = 1 << 19;
  const QuantizedLayout layout(form.format, form.shape);
  std::vector<std::byte> bytes(layout.bytes);
  std::vector<float> scales;
  std::vector<float> piece;
  const int64_t step = std::max<int64_t>(kPieceElements / layout.blockElements, 1) * layout.blockElements;
  for (int64_t first = 0; first < layout.elements; first += step) {
    piece.resize(std::min(step, layout.elements - first));
    read(first, piece);
    if (!std::ranges::all_of(piece, [](float value) { return std::isfinite(value); }))
      throw Error("'", name, "' has values that are not finite, which cannot be quantised");
    for (int64_t start = 0; start < std::ssize(piece); start += layout.blockElements) {
      const std::span block =
          std::span(piece).subspan(start, std::min(layout.blockElements, std::ssize(piece) - start));
      const float scale = scales.emplace_back(largestMagnitudeOf(block));
      if (layout.isFourBit)
        encodeFourBits(block, scale, &bytes[(first + start) / 2]);
      else
        encodeBytes(block, scale, &bytes[first + start]);
    }
  }
  if (layout.isFourBit)
    put(bytes, layout.codeValues, kNormalFloats);
  if (layout.hasGroups)
    encodeScales(layout, std::move(scales), bytes);
  else
    put(bytes, layout.scales, scales);
  return bytes;
}

} // namespace fsdpc
