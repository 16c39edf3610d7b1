// Our use of ATen's fused CUDA attention. Stand-ins on the CPU insist on what those kernels insist on.

#include "runtime/cpu/kernels/Kernels.h"
#include "runtime/cuda/Attention.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <torch/library.h>

namespace fsdpc::cuda {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Scale = std::optional<double>;

void requireAligned(std::initializer_list<Tensor> tensors) {
  for (const Tensor &tensor : tensors)
    TORCH_CHECK(tensor.stride(3) == 1 && tensor.stride(0) % 8 == 0 && tensor.stride(1) % 8 == 0 &&
                    tensor.stride(2) % 8 == 0 && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0,
                "misaligned");
}

Tensor repeated(const Tensor &heads, const Tensor &query) {
  return heads.repeat_interleave(query.size(1) / heads.size(1), 1);
}

Tensor scoresOf(const Tensor &query, const Tensor &key, const Tensor &bias, bool isCausal, Scale scale) {
  TORCH_CHECK(query.size(3) % 8 == 0, "the width is no multiple of 8");
  Tensor scores = query.matmul(repeated(key, query).mT()) * *scale;
  if (bias.defined()) {
    requireAligned({bias});
    TORCH_CHECK(bias.sizes() == scores.sizes() && bias.scalar_type() == query.scalar_type(), "bad bias");
    scores = scores + bias;
  }
  return isCausal ? scores.masked_fill(at::ones({query.size(2), key.size(2)}, at::kBool).triu(1), -INFINITY) : scores;
}

std::pair<Tensor, Tensor> forward(const Tensor &query, const Tensor &key, const Tensor &value, const Tensor &bias,
                                  bool isCausal, Scale scale) {
  requireAligned({query, key, value});
  const Tensor scores = scoresOf(query, key, bias, isCausal, scale);
  return {scores.softmax(3).matmul(repeated(value, query)), scores.logsumexp(3)};
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor &grad, const Tensor &query, const Tensor &key,
                                            const Tensor &value, const Tensor &bias, const Tensor &out,
                                            const Tensor &logSumExp, bool isCausal, Scale scale) {
  requireAligned({grad, query, key, value, out});
  TORCH_CHECK(out.transpose(1, 2).is_contiguous() && logSumExp.is_contiguous(), "bad layout");
  const Tensor weights =
      (scoresOf(query, key, bias, isCausal, scale) - logSumExp.narrow(2, 0, query.size(2)).unsqueeze(3)).exp();
  const Tensor scores = weights * (grad.matmul(repeated(value, query).mT()) - (grad * out).sum(3, true)) * *scale;
  const auto grouped = [&](const Tensor &heads) { return heads.unflatten(1, {key.size(1), -1}).sum(2); };
  return {scores.matmul(repeated(key, query)), grouped(scores.mT().matmul(query)), grouped(weights.mT().matmul(grad))};
}

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("_scaled_dot_product_flash_attention", [](const Tensor &q, const Tensor &k, const Tensor &v, double,
                                                         bool isCausal, bool, Scale scale) {
    const auto [out, logSumExp] = forward(q, k, v, {}, isCausal, scale);
    return std::tuple(out, logSumExp, Tensor(), Tensor(), c10::SymInt(0), c10::SymInt(0), Tensor(), Tensor(), Tensor());
  });
  library.impl("_scaled_dot_product_flash_attention_backward",
               [](const Tensor &grad, const Tensor &q, const Tensor &k, const Tensor &v, const Tensor &out,
                  const Tensor &logSumExp, const Tensor &, const Tensor &, int64_t, int64_t, double, bool isCausal,
                  const Tensor &state, const Tensor &, Scale scale) {
                 TORCH_CHECK(state.scalar_type() == at::kUInt64 && state.numel() == 2, "bad random state");
                 return backward(grad, q, k, v, {}, out, logSumExp, isCausal, scale);
               });
  library.impl("_scaled_dot_product_efficient_attention",
               [](const Tensor &q, const Tensor &k, const Tensor &v, const Optional &bias, bool, double, bool isCausal,
                  Scale scale) {
                 TORCH_CHECK(q.size(1) == k.size(1), "grouped heads");
                 const auto [out, logSumExp] = forward(q, k, v, bias.value_or(Tensor()), isCausal, scale);
                 return std::tuple(out, at::constant_pad_nd(logSumExp, {0, -q.size(2) & 31}), Tensor(), Tensor());
               });
  library.impl(
      "_scaled_dot_product_efficient_attention_backward",
      [](const Tensor &grad, const Tensor &q, const Tensor &k, const Tensor &v, const Tensor &bias, const Tensor &out,
         const Tensor &logSumExp, const Tensor &, const Tensor &, double, std::array<bool, 4>, bool isCausal,
         Scale scale) {
        TORCH_CHECK(q.size(1) == k.size(1) && logSumExp.size(2) % 32 == 0, "grouped heads, or a short logsumexp");
        return std::tuple_cat(backward(grad, q, k, v, bias, out, logSumExp, isCausal, scale), std::tuple(Tensor()));
      });
}

/// Runs a pair of kernels, and returns the output and the three gradients.
std::vector<Tensor> attend(const Kernel &ahead, const Kernel &back, const std::vector<Tensor> &in, const Optional &mask,
                           bool isCausal) {
  const auto like = [](const Tensor &tensor) { return at::full(tensor.transpose(1, 2).sizes(), NAN).transpose(1, 2); };
  const std::vector<Tensor> saved = {like(in[3]), at::full(in[0].sizes().slice(0, 3), NAN),
                                     at::full({2}, 0, at::kLong)};
  EXPECT_TRUE(ahead({std::vector<c10::IValue>{in[0], in[1], in[2], mask, 0.0, isCausal, 0.4}, saved}));
  std::vector<Tensor> results = {like(in[0]), like(in[1]), like(in[2])};
  EXPECT_TRUE(back(
      {std::vector<c10::IValue>{in[3], in[0], in[1], in[2], saved[0], saved[1], saved[2], mask, 0.0, isCausal, 0.4},
       results}));
  results.push_back(saved[0]);
  return results;
}

TEST(CudaAttention, GivesWhatTheCpuKernelGives) {
  at::manual_seed(0);
  for (int number = 0; number < 48; ++number) {
    const int64_t width = std::array{7, 8, 10, 16}[number % 4];
    const int maskKind = number / 4 % 3;
    const int64_t keyHeads = number / 12 % 2 == 0 ? 4 : 2;
    const bool isCausal = number >= 24;
    const int64_t keys = number % 5 == 4 ? 0 : 13;
    // Contiguous, or a misaligned slice of a fused projection.
    const auto heads = [&](int64_t count, int64_t tokens) {
      return number % 3 == 0 ? at::randn({2, count, tokens, width})
                             : at::randn({2, tokens, count, width + 1}).narrow(3, 1, width).transpose(1, 2);
    };
    const std::vector<Tensor> in = {heads(4, 13), heads(keyHeads, keys), heads(keyHeads, keys), heads(4, 13)};
    const Tensor visible =
        at::rand({2, 1, 13, keys}).lt(0.6).logical_or(at::ones({13, keys}, at::kBool).tril(0).triu(0));
    const Optional mask =
        maskKind == 0 ? Optional() : (maskKind == 1 ? visible : at::randn({1, 4, 1, keys})).expand({2, 4, 13, keys});

    const auto expected = attend(std::bind_front(cpu::attention, cpu::atenGemm),
                                 std::bind_front(cpu::attentionBackward, cpu::atenGemm), in, mask, isCausal);
    std::vector<std::vector<Tensor>> outcomes = {attend(std::bind_front(efficientAttention, false),
                                                        std::bind_front(efficientAttentionBackward, false), in, mask,
                                                        isCausal)};
    if (!mask)
      outcomes.push_back(attend(flashAttention, flashAttentionBackward, in, mask, isCausal));
    for (const std::vector<Tensor> &actual : outcomes)
      for (size_t result = 0; result < expected.size(); ++result)
        EXPECT_TRUE(actual[result].allclose(expected[result], 1e-4, 2e-5)) << number << ", " << result;
  }
}

} // namespace
} // namespace fsdpc::cuda
