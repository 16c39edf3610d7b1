#pragma once

#include "runtime/support/Dtype.h"

#include <set>
#include <span>
#include <string>

namespace fsdpc {

/// The pieces of a checkpoint, by key, that hold something other than numbers.
///
/// A model may have some by design, such as a mask of -inf. So checkpoints are compared, and not judged alone.
struct Nonfinite {
  /// Those with an infinity or a NaN, and those among them with a NaN.
  std::set<std::string> keys;
  std::set<std::string> nanKeys;

  /// Notes what some of a piece's elements hold.
  void scan(const std::string &key, Dtype dtype, std::span<const std::byte> bytes);
  void add(const Nonfinite &other);

  /// Without the buffers that have only infinities, as a running minimum has at first.
  Nonfinite harmful() const;
  /// Whether this has nothing that `other` lacks, and so is at least as good.
  bool isWithin(const Nonfinite &other) const;
  bool isBetterThan(const Nonfinite &other) const { return isWithin(other) && !other.isWithin(*this); }
  /// "NaN in 'weights/bias'", of a tensor that is worse here than in `other`. There must be one.
  std::string describe(const Nonfinite &other) const;
};

} // namespace fsdpc
