#pragma once

// How a quantised weight lies in its bytes. docs/formats.md describes the formats.

#include "schema/Dtype.h"
#include "schema/Fields.h"

#include <numeric>
#include <span>
#include <string>
#include <vector>

namespace fsdpc::schema {

inline int64_t elementsIn(std::span<const int64_t> shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

inline constexpr std::string_view kNf4 = "nf4";
/// NF4 whose scales are not quantised themselves.
inline constexpr std::string_view kNf4Single = "nf4-single";
inline constexpr std::string_view kInt8 = "int8";
inline constexpr std::array kQuantizedFormats = {kNf4, kNf4Single, kInt8};

/// The weight that a tensor of bytes stands for.
struct Quantized {
  std::string format;
  Dtype dtype = kDefaultDtype;
  std::vector<int64_t> shape;
  FSDPC_FIELDS(format, dtype, shape)

  bool operator==(const Quantized &) const = default;
};

/// A weight is cut into blocks, each with a scale. Its codes come first, and the other fields are offsets in bytes.
struct QuantizedLayout {
  static constexpr int64_t kNf4BlockElements = 64;
  /// The number of blocks whose quantised scales share a scale.
  static constexpr int64_t kGroupBlocks = 256;
  static constexpr int64_t kCodeValues = 16;
  static constexpr int64_t kScaleValues = 256;
  /// An int8 code times its row's largest magnitude and this factor is the value.
  static constexpr float kInt8Step = 1.0F / 127;

  /// `shape` has at least one dimension, and no size of 0.
  QuantizedLayout(std::string_view format, std::span<const int64_t> shape)
      : isFourBit(format != kInt8), hasGroups(format == kNf4), elements(elementsIn(shape)),
        blockElements(isFourBit ? kNf4BlockElements : shape.back()),
        blocks((elements + blockElements - 1) / blockElements),
        groups(hasGroups ? (blocks + kGroupBlocks - 1) / kGroupBlocks : 0) {
    const auto append = [&](int64_t size) {
      constexpr int64_t kAlignmentBytes = 64;
      const int64_t start = bytes;
      bytes += (size + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
      return start;
    };
    constexpr int64_t kFloat = sizeof(float);
    append(blocks * blockElements / (isFourBit ? 2 : 1));
    scales = append(blocks * (hasGroups ? 1 : kFloat));
    groupScales = append(groups * kFloat);
    meanScale = append(hasGroups ? kFloat : 0);
    scaleValues = append(hasGroups ? kScaleValues * kFloat : 0);
    codeValues = append(isFourBit ? kCodeValues * kFloat : 0);
  }

  bool isFourBit;
  bool hasGroups;
  int64_t elements;
  int64_t blockElements;
  int64_t blocks;
  int64_t groups;
  /// With groups, a block's scale is `scaleValues[scales[block]] * groupScales[group] + meanScale`.
  int64_t scales = 0;
  int64_t groupScales = 0;
  int64_t meanScale = 0;
  int64_t scaleValues = 0;
  /// What each code of four bits stands for. The first of two elements has the high bits of their byte.
  int64_t codeValues = 0;
  int64_t bytes = 0;
};

} // namespace fsdpc::schema
