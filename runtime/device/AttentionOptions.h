#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <span>

namespace fsdpc {

/// The arguments that `fsdpc.attention` and its backward end with. A query sees a key only if all of them allow that.
struct AttentionOptions {
  /// `options` is (mask, dropout, causal, scale, query groups, key groups, window before, window after). A call may
  /// leave out the last four.
  explicit AttentionOptions(std::span<const c10::IValue> options)
      : mask(tensorAt(options, 0)), dropout(options[1].toDouble()), isCausal(options[2].toBool()),
        scale(options[3].toDouble()), queryGroups(tensorAt(options, 4)), keyGroups(tensorAt(options, 5)),
        before(integerAt(options, 6)), after(integerAt(options, 7)) {}

  /// [batch, heads, queries, keys], perhaps broadcast or undefined. It is Boolean, or else added to the scores.
  at::Tensor mask;
  double dropout;
  bool isCausal;
  double scale;
  /// int64 [batch, queries] and [batch, keys], or both undefined. A query sees only the keys of its own group.
  at::Tensor queryGroups;
  at::Tensor keyGroups;
  /// Query i sees only the keys from `i - before` to `i + after`. Either number may be negative.
  std::optional<int64_t> before;
  std::optional<int64_t> after;

private:
  static at::Tensor tensorAt(std::span<const c10::IValue> options, size_t number) {
    return number < options.size() && !options[number].isNone() ? options[number].toTensor() : at::Tensor();
  }
  static std::optional<int64_t> integerAt(std::span<const c10::IValue> options, size_t number) {
    return number < options.size() ? options[number].toOptional<int64_t>() : std::nullopt;
  }
};

} // namespace fsdpc
