#pragma once

// Which keys attention's queries see, so that the kernel computes no other scores.

#include "runtime/device/AttentionOptions.h"

#include <vector>

namespace fsdpc::cpu {

/// The keys from `begin` up to, but without, `end`.
struct KeyRange {
  int64_t begin = 0;
  int64_t end = 0;

  bool isEmpty() const { return end <= begin; }
  int64_t size() const { return end - begin; }
  KeyRange intersect(KeyRange other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  /// The smallest range that holds both.
  KeyRange join(KeyRange other) const {
    if (isEmpty() || other.isEmpty())
      return isEmpty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
};

/// Consecutive queries of a sample, and consecutive keys. They see no other keys, and no other queries see these.
struct Span {
  int64_t sample = 0;
  int64_t firstQuery = 0;
  int64_t endQuery = 0;
  KeyRange keys;
};

class Visibility {
public:
  Visibility(const AttentionOptions &options, int64_t queries, int64_t keys);

  /// A range outside which the query sees no key. Gaps within it are left to `hide`.
  KeyRange rangeOf(int64_t sample, int64_t head, int64_t query) const;
  /// Cuts the queries and keys of all samples into spans, at the borders of documents. No span is empty.
  std::vector<Span> findSpans(int64_t samples) const;
  /// Applies the mask, the groups and the window to a query's scores, which are those of `keys`. That range
  /// may reach past the last key.
  void hide(int64_t sample, int64_t head, int64_t query, KeyRange keys, float *scores) const;

private:
  /// The keys from a group's first to its last.
  struct GroupRange {
    KeyRange keys;
    /// Whether keys of other groups lie among them.
    bool hasGaps = false;
  };

  void findGroupRanges(int64_t sample);
  /// What the window and the groups leave.
  KeyRange unmaskedRangeOf(int64_t sample, int64_t query) const;
  bool hasBooleanMask() const { return mask_.defined() && mask_.scalar_type() == at::kBool; }
  template <typename Element> const Element *maskRow(int64_t sample, int64_t head, int64_t query) const {
    return static_cast<const Element *>(mask_.const_data_ptr()) + (sample * mask_.stride(0)) +
           (head * mask_.stride(1)) + (query * mask_.stride(2));
  }

  int64_t queries_;
  int64_t keys_;
  /// Each side of the window is given, and is at most all tokens wide.
  int64_t before_;
  int64_t after_;
  /// The keys of these three are contiguous.
  at::Tensor mask_;
  at::Tensor queryGroups_;
  at::Tensor keyGroups_;
  /// [batch, queries], or empty without groups.
  std::vector<GroupRange> groupRanges_;
};

} // namespace fsdpc::cpu
