#include "runtime/device/cpu/kernels/Visibility.h"

#include "runtime/device/cpu/kernels/Vector.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <unordered_map>

namespace fsdpc::cpu {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

FSDPC_VECTORISED void hideUnless(float *scores, const uint8_t *visible, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    scores[i] = visible[i] != 0 ? scores[i] : kHidden;
}

FSDPC_VECTORISED void hideOtherGroups(float *scores, const int64_t *groups, int64_t own, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    scores[i] = groups[i] == own ? scores[i] : kHidden;
}

FSDPC_VECTORISED void addBias(float *scores, const float *bias, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    scores[i] += bias[i];
}

/// The mask with contiguous keys, Boolean or in float32. What is broadcast along the other dimensions stays so.
at::Tensor asRows(const at::Tensor &mask) {
  if (!mask.defined())
    return mask;
  const at::ScalarType dtype = mask.scalar_type() == at::kBool ? at::kBool : at::kFloat;
  if (mask.stride(3) == 1 && mask.scalar_type() == dtype)
    return mask;
  at::Tensor distinct = mask;
  for (int64_t dim = 0; dim < 3; ++dim)
    if (mask.stride(dim) == 0 && mask.size(dim) > 1)
      distinct = distinct.narrow(dim, 0, 1);
  return distinct.to(dtype).contiguous().expand(mask.sizes());
}

int64_t windowSide(std::optional<int64_t> side, int64_t tokens) {
  return std::clamp(side.value_or(tokens), -tokens, tokens);
}

} // namespace

Visibility::Visibility(const AttentionOptions &options, int64_t queries, int64_t keys)
    : queries_(queries), keys_(keys), before_(windowSide(options.before, queries + keys)),
      after_(std::min(windowSide(options.after, queries + keys), options.isCausal ? 0 : keys)),
      mask_(asRows(options.mask)) {
  if (!options.queryGroups.defined())
    return;
  queryGroups_ = options.queryGroups.contiguous();
  keyGroups_ = options.keyGroups.contiguous();
  groupRanges_.reserve(queryGroups_.numel());
  for (int64_t sample = 0; sample < queryGroups_.size(0); ++sample)
    findGroupRanges(sample);
}

void Visibility::findGroupRanges(int64_t sample) {
  const std::span ofKeys(keyGroups_.const_data_ptr<int64_t>() + (sample * keys_), keys_);
  std::unordered_map<int64_t, GroupRange> ranges;
  for (int64_t begin = 0, end = 0; begin < keys_; begin = end) {
    while (end < keys_ && ofKeys[end] == ofKeys[begin])
      ++end;
    GroupRange &range = ranges[ofKeys[begin]];
    range = {range.keys.join({begin, end}), !range.keys.isEmpty()};
  }
  const std::span ofQueries(queryGroups_.const_data_ptr<int64_t>() + (sample * queries_), queries_);
  for (int64_t query = 0; query < queries_; ++query) {
    const bool continues = query > 0 && ofQueries[query] == ofQueries[query - 1];
    groupRanges_.push_back(continues ? groupRanges_.back() : ranges[ofQueries[query]]);
  }
}

KeyRange Visibility::unmaskedRangeOf(int64_t sample, int64_t query) const {
  const KeyRange window{query - before_, query + after_ + 1};
  return window.intersect(groupRanges_.empty() ? KeyRange{0, keys_} : groupRanges_[(sample * queries_) + query].keys);
}

KeyRange Visibility::rangeOf(int64_t sample, int64_t head, int64_t query) const {
  const KeyRange range = unmaskedRangeOf(sample, query);
  if (range.isEmpty() || !hasBooleanMask())
    return range;
  const auto *visible = maskRow<uint8_t>(sample, head, query);
  const auto *first = static_cast<const uint8_t *>(std::memchr(visible + range.begin, 1, range.size()));
  if (first == nullptr)
    return {};
  const auto *last = static_cast<const uint8_t *>(::memrchr(visible + range.begin, 1, range.size()));
  return {first - visible, last - visible + 1};
}

std::vector<Span> Visibility::findSpans(int64_t samples) const {
  // Shorter documents share a span, since their matmuls would fill no vector.
  constexpr int64_t kMinKeys = 16;
  std::vector<Span> spans;
  // For each query, what it and all later ones see.
  std::vector<KeyRange> seenFrom(groupRanges_.empty() ? 0 : queries_ + 1);
  for (int64_t sample = 0; sample < samples; ++sample) {
    spans.push_back({sample, 0, queries_, {0, keys_}});
    if (seenFrom.empty())
      continue;
    for (int64_t query = queries_ - 1; query >= 0; --query)
      seenFrom[query] = seenFrom[query + 1].join(unmaskedRangeOf(sample, query));
    KeyRange seen;
    for (int64_t query = 0; query < queries_; ++query) {
      if (seen.size() >= kMinKeys && !seenFrom[query].isEmpty() && seenFrom[query].begin >= seen.end) {
        spans.back().endQuery = query;
        spans.back().keys.end = seen.end;
        spans.push_back({sample, query, queries_, {seen.end, keys_}});
        seen = {};
      }
      seen = seen.join(unmaskedRangeOf(sample, query));
    }
  }
  return spans;
}

void Visibility::hide(int64_t sample, int64_t head, int64_t query, KeyRange keys, float *scores) const {
  const KeyRange seen = unmaskedRangeOf(sample, query).intersect(keys);
  if (seen.isEmpty()) {
    std::fill_n(scores, keys.size(), kHidden);
    return;
  }
  float *inside = scores + (seen.begin - keys.begin);
  std::fill(scores, inside, kHidden);
  std::fill(inside + seen.size(), scores + keys.size(), kHidden);
  if (hasBooleanMask())
    hideUnless(inside, maskRow<uint8_t>(sample, head, query) + seen.begin, seen.size());
  else if (mask_.defined())
    addBias(inside, maskRow<float>(sample, head, query) + seen.begin, seen.size());
  if (const int64_t row = (sample * queries_) + query; !groupRanges_.empty() && groupRanges_[row].hasGaps)
    hideOtherGroups(inside, keyGroups_.const_data_ptr<int64_t>() + (sample * keys_) + seen.begin,
                    queryGroups_.const_data_ptr<int64_t>()[row], seen.size());
}

} // namespace fsdpc::cpu
