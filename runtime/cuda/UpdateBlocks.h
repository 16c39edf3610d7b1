#pragma once

// What each thread of the update kernel does. It is plain C++, so that tests can run it on the CPU.

#include "runtime/device/Update.h"

#include <span>
#include <vector>

namespace fsdpc::cuda {

inline constexpr int kBlockThreads = 256;
inline constexpr int64_t kBlockElements = 1 << 14;
inline constexpr int kRoundedPerThread = 8;

/// The ranges of one launch. It is the kernel's argument, and so must stay under 4 KiB.
struct RangeTable {
  static constexpr int kMostRanges = 48;

  UpdateRange ranges[kMostRanges] = {};
  /// For each range, the first block after its own.
  int ends[kMostRanges] = {};
  int count = 0;

  int blocks() const { return ends[count - 1]; }
};
static_assert(sizeof(RangeTable) + sizeof(GradientScale) < 4000);

inline std::vector<RangeTable> tablesFor(std::span<const UpdateRange> ranges) {
  std::vector<RangeTable> tables;
  for (const UpdateRange &range : ranges) {
    if (range.elements == 0)
      continue;
    if (tables.empty() || tables.back().count == RangeTable::kMostRanges)
      tables.emplace_back();
    RangeTable &table = tables.back();
    const auto blocks = static_cast<int>((range.elements + kBlockElements - 1) / kBlockElements);
    table.ends[table.count] = (table.count > 0 ? table.blocks() : 0) + blocks;
    table.ranges[table.count++] = range;
  }
  return tables;
}

/// One element's numbers, in registers.
template <typename Real> struct Element {
  Real gradient = 0;
  Real weight = 0;
  Real first = 0;
  Real second = 0;

  FSDPC_SHARED void step(UpdateRule rule, const UpdateCoefficients<Real> &c) {
    if (rule == UpdateRule::Direction) {
      gradient = c.momentumDirection(gradient, first);
      return;
    }
    const Real decayed = c.withDecay(gradient, weight);
    if (rule == UpdateRule::Adam)
      weight = c.moved(weight, c.adamDirection(decayed, first, second));
    else
      weight = c.moved(weight, rule == UpdateRule::Momentum ? c.momentumDirection(decayed, first) : decayed);
  }
};

/// Takes every `kBlockThreads`-th element from `start` to `end`, and returns the sum of their gradients' squares.
template <typename Weight, typename Real>
FSDPC_SHARED Real stepLane(const UpdateRange &range, int64_t start, int64_t end, Real scale, bool changes) {
  constexpr bool kHasMaster = sizeof(Weight) < sizeof(Real);
  // All of a round's loads are issued before its first store, which might alias them.
  constexpr int kRound = 4;
  const UpdateRule rule = range.step->rule;
  const UpdateCoefficients<Real> c = range.step->coefficients.template as<Real>();
  const bool hasWeights = changes && rule != UpdateRule::Direction;
  const bool hasFirst = changes && rule != UpdateRule::Plain;
  const bool hasSecond = changes && rule == UpdateRule::Adam;
  auto *weights = static_cast<Weight *>(range.weights);
  auto *gradients = static_cast<Real *>(range.gradients);
  auto *first = static_cast<Real *>(range.first);
  auto *second = static_cast<Real *>(range.second);

  Real squares = 0;
  for (; start < end; start += kRound * kBlockThreads) {
    Element<Real> round[kRound];
    for (int number = 0; number < kRound; ++number) {
      const int64_t i = start + (number * kBlockThreads);
      if (i >= end)
        continue;
      round[number] = {gradients[i] * scale, 0, hasFirst ? first[i] : 0, hasSecond ? second[i] : 0};
      if constexpr (kHasMaster)
        round[number].weight = changes ? unrounded(weights[i], range.master[i]) : 0;
      else
        round[number].weight = hasWeights ? weights[i] : 0;
    }
    for (int number = 0; number < kRound; ++number) {
      const int64_t i = start + (number * kBlockThreads);
      Element<Real> &element = round[number];
      squares += element.gradient * element.gradient;
      if (i >= end || !changes)
        continue;
      element.step(rule, c);
      if (hasWeights)
        weights[i] = Weight(element.weight);
      else
        gradients[i] = element.gradient;
      if constexpr (kHasMaster)
        range.master[i] = element.weight;
      if (hasFirst)
        first[i] = element.first;
      if (hasSecond)
        second[i] = element.second;
    }
  }
  return squares;
}

/// Without `changes`, it only returns its share of the sum of squares.
FSDPC_SHARED double runThread(const RangeTable &table, int block, int thread, const GradientScale &scale,
                              bool changes) {
  if (scale.skips())
    return 0;
  int number = 0;
  while (table.ends[number] <= block)
    ++number;
  const UpdateRange &range = table.ranges[number];
  const int64_t first = (block - (number > 0 ? table.ends[number - 1] : 0)) * kBlockElements;
  const int64_t end = first + kBlockElements < range.elements ? first + kBlockElements : range.elements;
  const double factor = scale.factor();
  switch (range.dtype) {
  case c10::ScalarType::Double:
    return stepLane<double>(range, first + thread, end, factor, changes);
  case c10::ScalarType::BFloat16:
    return stepLane<c10::BFloat16>(range, first + thread, end, static_cast<float>(factor), changes);
  case c10::ScalarType::Half:
    return stepLane<c10::Half>(range, first + thread, end, static_cast<float>(factor), changes);
  default:
    return stepLane<float>(range, first + thread, end, static_cast<float>(factor), changes);
  }
}

} // namespace fsdpc::cuda
