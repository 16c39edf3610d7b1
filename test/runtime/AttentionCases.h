#pragma once

// Groups and windows for the tests of attention on each device.

#include <ATen/TensorOperators.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>

namespace fsdpc {

/// What hides keys from queries, apart from causality.
struct AttentionCase {
  static constexpr int kCount = 60;

  /// Case `number` of `kCount`, with random contents.
  AttentionCase(int number, int64_t batch, int64_t queries, int64_t keys) {
    const auto runs = [&](int64_t rows, int64_t tokens) {
      return at::rand({rows, tokens}).lt(0.04).cumsum(1).expand({batch, tokens});
    };
    const auto scattered = [&](int64_t tokens) { return at::randint(-2, 2, {batch, tokens}, at::kLong) * (1LL << 61); };
    // No groups; documents; documents that all samples share; groups in any order; and other ones for the keys.
    if (const int kind = number % 5; kind > 0) {
      const auto make = [&](int64_t tokens) {
        return kind >= 3 ? scattered(tokens) : runs(kind == 1 ? batch : 1, tokens);
      };
      queryGroups = make(queries);
      keyGroups = kind < 4 && queries == keys ? queryGroups : make(keys);
    }
    using Window = std::pair<std::optional<int64_t>, std::optional<int64_t>>;
    std::tie(before, after) =
        std::array<Window, 6>{{{{}, {}}, {20, {}}, {5, 17}, {{}, -1}, {-2, 1000}, {0, 0}}}[number / 5 % 6];
    if (number / 30 % 2 == 1) {
      const at::Tensor places = at::arange(keys);
      padding = (places.ge(at::randint(keys / 3 + 1, {batch, 1})) & at::rand({batch, keys}).lt(0.9) &
                 places.lt(keys - at::randint(keys / 3 + 1, {batch, 1})))
                    .view({batch, 1, 1, keys});
    }

    const at::Tensor distance = at::arange(keys) - at::arange(queries).unsqueeze(1);
    dense = (distance.ge(-before.value_or(queries)) & distance.le(after.value_or(keys))).expand({batch, 1, -1, -1});
    if (queryGroups)
      dense = dense & queryGroups->unsqueeze(2).eq(keyGroups->unsqueeze(1)).unsqueeze(1);
    if (padding)
      dense = dense & *padding;
  }

  /// The operator's last arguments, for scores of this shape.
  std::vector<c10::IValue> options(at::IntArrayRef scores, double dropout, bool isCausal) const {
    return {padding ? c10::IValue(padding->expand(scores)) : c10::IValue(),
            dropout,
            isCausal,
            0.4,
            queryGroups,
            keyGroups,
            before,
            after};
  }
  /// The same, with everything in one mask.
  std::vector<c10::IValue> denseOptions(at::IntArrayRef scores, double dropout, bool isCausal) const {
    return {dense.expand(scores), dropout, isCausal, 0.4};
  }

  std::optional<at::Tensor> padding;
  std::optional<at::Tensor> queryGroups;
  std::optional<at::Tensor> keyGroups;
  std::optional<int64_t> before;
  std::optional<int64_t> after;
  at::Tensor dense;
};

/// A call's tensors followed by its options.
inline std::vector<c10::IValue> withOptions(std::vector<c10::IValue> tensors, const std::vector<c10::IValue> &options) {
  tensors.insert(tensors.end(), options.begin(), options.end());
  return tensors;
}

} // namespace fsdpc
