#include "runtime/device/cuda/FusedAttention.h"

#include "runtime/device/cuda/AttentionLayout.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

namespace fsdpc::cuda {
namespace {

/// What the memory-efficient kernel needs rows of `logsumexp` to be a multiple of.
constexpr int64_t kAlignedQueries = 32;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// What PyTorch adds to a hidden score for cuDNN, in place of minus infinity.
constexpr double kHiddenForCudnn = -65504;

/// [batch, heads, tokens, width] as [batch * tokens, heads, width].
at::Tensor inOneRow(const at::Tensor &heads) { return heads.transpose(1, 2).flatten(0, 1); }
at::Tensor bySample(const at::Tensor &row, int64_t batch) { return row.unflatten(0, {batch, -1}).transpose(1, 2); }

template <typename Tuple> AttentionGradients firstThree(const Tuple &all) {
  return {std::get<0>(all), std::get<1>(all), std::get<2>(all)};
}

/// Flash attention has its random state in one tensor, which it writes only if there is dropout.
AttentionOutputs withFlashState(AttentionOutputs outputs, const at::Tensor &state, double dropout) {
  if (dropout > 0) {
    outputs.seed = state.view(at::kLong)[0];
    outputs.offset = state.view(at::kLong)[1];
  }
  return outputs;
}

} // namespace

FusedAttention::FusedAttention(AttentionProblem problem, AttentionKernel kernel)
    : p_(std::move(problem)), kernel_(kernel) {
  if (const int64_t repeats = p_.query.size(1) / p_.key.size(1); kernel == AttentionKernel::Efficient && repeats > 1) {
    p_.key = tokenMajorCopy(p_.key, repeats);
    p_.value = tokenMajorCopy(p_.value, repeats);
  }
  if (p_.mask.defined())
    kernel == AttentionKernel::Cudnn ? makeCudnnBias() : makeEfficientBias();
}

FusedAttention::FusedAttention(AttentionProblem problem, Sequences sequences, const AttentionOptions &options)
    : p_(std::move(problem)), kernel_(AttentionKernel::Flash), sequences_(std::move(sequences)),
      before_(options.before), after_(options.after) {}

void FusedAttention::makeCudnnBias() {
  const at::Tensor visible = withoutRepeats(p_.mask, 2);
  bias_ = at::full(visible.sizes(), kHiddenForCudnn, p_.query.options()).masked_fill_(visible, 0);
  seesNoKey_ = visible.any(3, /*keepdim=*/true).logical_not();
}

void FusedAttention::makeEfficientBias() {
  const at::Tensor distinct = withoutRepeats(p_.mask, 3);
  const std::array shape = {distinct.size(0), distinct.size(1), distinct.size(2),
                            roundUp(p_.mask.size(3), 2 * kAlignedElements)};
  bias_ = at::zeros(shape, p_.query.options()).narrow(3, 0, p_.mask.size(3));
  if (p_.mask.scalar_type() == at::kBool)
    bias_.masked_fill_(distinct.logical_not(), -kInfinity);
  else
    bias_.copy_(distinct);
  bias_ = bias_.expand(p_.mask.sizes());
}

AttentionOutputs FusedAttention::forward() const {
  if (sequences_.starts.defined())
    return forwardOverSequences();
  const std::optional<at::Tensor> bias = bias_.defined() ? std::optional(bias_) : std::nullopt;
  if (kernel_ == AttentionKernel::Cudnn) {
    const auto all =
        at::_scaled_dot_product_cudnn_attention(p_.query, p_.key, p_.value, bias, /*compute_log_sumexp=*/true,
                                                p_.dropout, p_.isCausal, /*return_debug_mask=*/false, p_.scale);
    if (seesNoKey_.defined())
      std::get<0>(all).masked_fill_(seesNoKey_, 0);
    return {std::get<0>(all), std::get<1>(all).squeeze(3), std::get<6>(all), std::get<7>(all)};
  }
  if (kernel_ == AttentionKernel::Flash) {
    const auto all = at::_scaled_dot_product_flash_attention(p_.query, p_.key, p_.value, p_.dropout, p_.isCausal,
                                                             /*return_debug_mask=*/false, p_.scale);
    return withFlashState({std::get<0>(all), std::get<1>(all)}, std::get<6>(all), p_.dropout);
  }
  const auto [out, padded, seed, offset] = at::_scaled_dot_product_efficient_attention(
      p_.query, p_.key, p_.value, bias, /*compute_log_sumexp=*/true, p_.dropout, p_.isCausal, p_.scale);
  return {out, padded.narrow(2, 0, p_.query.size(2)), seed, offset};
}

// The kernel's `logsumexp` is [heads, batch * tokens].
AttentionOutputs FusedAttention::forwardOverSequences() const {
  const auto &[starts, maxLength] = sequences_;
  const int64_t batch = p_.query.size(0);
  const auto all = at::_flash_attention_forward(inOneRow(p_.query), inOneRow(p_.key), inOneRow(p_.value), starts,
                                                starts, maxLength, maxLength, p_.dropout, p_.isCausal,
                                                /*return_debug_mask=*/false, p_.scale, before_, after_);
  return withFlashState({bySample(std::get<0>(all), batch), std::get<1>(all).unflatten(1, {batch, -1}).transpose(0, 1)},
                        std::get<2>(all), p_.dropout);
}

at::Tensor FusedAttention::prepareGradient(const at::Tensor &gradient) const {
  return seesNoKey_.defined() ? tokenMajorCopy(gradient).masked_fill_(seesNoKey_, 0) : prepareOutput(gradient);
}

AttentionGradients FusedAttention::backward(const at::Tensor &gradient, const AttentionOutputs &saved) const {
  if (sequences_.starts.defined())
    return backwardOverSequences(gradient, saved);
  const int64_t queries = p_.query.size(2);
  const int64_t keys = p_.key.size(2);
  if (kernel_ == AttentionKernel::Cudnn)
    return firstThree(at::_scaled_dot_product_cudnn_attention_backward(
        gradient, p_.query, p_.key, p_.value, saved.out, saved.logSumExp.unsqueeze(3), saved.seed, saved.offset, bias_,
        /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, queries, keys, p_.dropout, p_.isCausal, p_.scale));
  if (kernel_ == AttentionKernel::Flash)
    return firstThree(at::_scaled_dot_product_flash_attention_backward(
        gradient, p_.query, p_.key, p_.value, saved.out, saved.logSumExp,
        /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, queries, keys, p_.dropout, p_.isCausal, saved.seed, saved.offset,
        p_.scale));
  const int64_t missing = roundUp(queries, kAlignedQueries) - queries;
  return firstThree(at::_scaled_dot_product_efficient_attention_backward(
      gradient, p_.query, p_.key, p_.value, bias_, saved.out,
      missing == 0 ? saved.logSumExp : at::constant_pad_nd(saved.logSumExp, {0, missing}, kInfinity), saved.seed,
      saved.offset, p_.dropout, {true, true, true, false}, p_.isCausal, p_.scale));
}

AttentionGradients FusedAttention::backwardOverSequences(const at::Tensor &gradient,
                                                         const AttentionOutputs &saved) const {
  const auto &[starts, maxLength] = sequences_;
  AttentionGradients gradients = firstThree(at::_flash_attention_backward(
      inOneRow(gradient), inOneRow(p_.query), inOneRow(p_.key), inOneRow(p_.value), inOneRow(saved.out),
      saved.logSumExp.transpose(0, 1).flatten(1).contiguous(), starts, starts, maxLength, maxLength, p_.dropout,
      p_.isCausal, saved.seed, saved.offset, p_.scale, before_, after_));
  for (at::Tensor &each : gradients)
    each = bySample(each, p_.query.size(0));
  return gradients;
}

} // namespace fsdpc::cuda
