#include "runtime/device/cuda/Attention.h"

#include "runtime/device/cuda/LentResults.h"

#include <ATen/core/ivalue.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

namespace fsdpc::cuda {
namespace {

// What the kernels need widths and strides, addresses, and rows of `logsumexp` to be multiples of.
constexpr int64_t kAlignedElements = 8;
constexpr uintptr_t kAlignedBytes = 16;
constexpr int64_t kAlignedQueries = 32;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// What PyTorch adds to a hidden score for cuDNN, in place of minus infinity.
constexpr double kHiddenForCudnn = -65504;

int64_t roundUp(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

bool isAligned(const at::Tensor &tensor) {
  for (int64_t dim = 0; dim < 3; ++dim)
    if (tensor.stride(dim) % kAlignedElements != 0 || (tensor.stride(dim) == 0 && tensor.size(dim) > 1))
      return false;
  return tensor.stride(3) == 1 && tensor.size(3) % kAlignedElements == 0 &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignedBytes == 0;
}

/// A copy of [batch, heads, tokens, width] that is dense, with the heads of a token adjacent. Each head comes
/// `repeats` times, and zeros fill the width up, which changes no score.
at::Tensor tokenMajorCopy(const at::Tensor &tensor, int64_t repeats = 1) {
  const int64_t width = tensor.size(3);
  const int64_t padded = roundUp(width, kAlignedElements);
  const std::array shape = {tensor.size(0), tensor.size(2), tensor.size(1), repeats, padded};
  const at::Tensor copy = padded == width ? at::empty(shape, tensor.options()) : at::zeros(shape, tensor.options());
  copy.narrow(4, 0, width).copy_(tensor.transpose(1, 2).unsqueeze(3));
  return copy.flatten(2, 3).transpose(1, 2);
}

/// A query, key or value as the kernels take it.
at::Tensor prepareInput(const c10::IValue &argument) {
  const at::Tensor &tensor = argument.toTensor();
  // A dimension of size 1 may have any stride in a plan, but cuDNN reads that too.
  c10::DimVector strides(tensor.strides());
  for (const auto &[dim, inner] : {std::pair(1, 3), {2, 1}, {0, 2}})
    if (tensor.size(dim) == 1)
      strides[dim] = std::max(strides[inner] * tensor.size(inner), dim == 0 ? strides[1] * tensor.size(1) : 0);
  const at::Tensor same = tensor.as_strided(tensor.sizes(), strides);
  return isAligned(same) ? same : tokenMajorCopy(tensor);
}

/// The output or its gradient, for backward. They must always have the same layout, since ATen keeps cuDNN's plans by
/// the layouts of the other operands alone.
at::Tensor prepareOutput(const c10::IValue &argument) {
  const at::Tensor &tensor = argument.toTensor();
  return tensor.transpose(1, 2).is_contiguous() ? prepareInput(argument) : tokenMajorCopy(tensor);
}

/// Undoes `tokenMajorCopy`. The gradients of a repeated head add up.
at::Tensor shapedAs(const at::Tensor &result, const at::Tensor &computed) {
  const at::Tensor used = computed.narrow(3, 0, result.size(3));
  return used.size(1) == result.size(1) ? used : used.unflatten(1, {result.size(1), -1}).sum(2);
}

/// The mask with size 1 in those of its first `dims` dimensions along which it is broadcast.
at::Tensor withoutRepeats(at::Tensor mask, int64_t dims) {
  for (int64_t dim = 0; dim < dims; ++dim)
    if (mask.stride(dim) == 0)
      mask = mask.narrow(dim, 0, 1);
  return mask;
}

/// A problem in the form that its kernel takes.
struct Operands : AttentionProblem {
  /// `tensors` is (query, key, value), and `options` is (mask, dropout, causal, scale).
  Operands(AttentionChoice &choice, std::span<const c10::IValue> tensors, std::span<const c10::IValue> options)
      : AttentionProblem{prepareInput(tensors[0]), prepareInput(tensors[1]),
                         prepareInput(tensors[2]), options[0].isNone() ? at::Tensor() : options[0].toTensor(),
                         options[1].toDouble(),    options[2].toBool(),
                         options[3].toDouble()},
        kernel(choice.kernelFor(*this)) {
    if (const int64_t repeats = query.size(1) / key.size(1); kernel == AttentionKernel::Efficient && repeats > 1) {
      key = tokenMajorCopy(key, repeats);
      value = tokenMajorCopy(value, repeats);
    }
    if (mask.defined())
      kernel == AttentionKernel::Cudnn ? makeCudnnBias() : makeEfficientBias();
  }

  void makeCudnnBias() {
    const at::Tensor visible = withoutRepeats(mask, 2);
    bias = at::full(visible.sizes(), kHiddenForCudnn, query.options()).masked_fill_(visible, 0);
    seesNoKey = visible.any(3, /*keepdim=*/true).logical_not();
  }

  void makeEfficientBias() {
    const at::Tensor distinct = withoutRepeats(mask, 3);
    const std::array shape = {distinct.size(0), distinct.size(1), distinct.size(2),
                              roundUp(mask.size(3), 2 * kAlignedElements)};
    bias = at::zeros(shape, query.options()).narrow(3, 0, mask.size(3));
    if (mask.scalar_type() == at::kBool)
      bias.masked_fill_(distinct.logical_not(), -kInfinity);
    else
      bias.copy_(distinct);
    bias = bias.expand(mask.sizes());
  }

  AttentionKernel kernel;
  /// What is added to the scores.
  at::Tensor bias;
  /// For cuDNN with a mask, the queries whose output must be 0. Its finite bias would let them see every key.
  at::Tensor seesNoKey;
};

struct Outputs {
  at::Tensor out;
  at::Tensor logSumExp;
  /// The random state, where it is in device memory.
  at::Tensor seed = {};
  at::Tensor offset = {};
};

Outputs runForward(const Operands &p, bool isCapturing) {
  const std::optional<at::Tensor> bias = p.bias.defined() ? std::optional(p.bias) : std::nullopt;
  if (p.kernel == AttentionKernel::Cudnn) {
    const auto all =
        at::_scaled_dot_product_cudnn_attention(p.query, p.key, p.value, bias, /*compute_log_sumexp=*/true, p.dropout,
                                                p.isCausal, /*return_debug_mask=*/false, p.scale);
    if (p.seesNoKey.defined())
      std::get<0>(all).masked_fill_(p.seesNoKey, 0);
    return {std::get<0>(all), std::get<1>(all).squeeze(3), std::get<6>(all), std::get<7>(all)};
  }
  if (p.kernel == AttentionKernel::Flash) {
    const auto all = at::_scaled_dot_product_flash_attention(p.query, p.key, p.value, p.dropout, p.isCausal,
                                                             /*return_debug_mask=*/false, p.scale);
    if (p.dropout == 0)
      return {std::get<0>(all), std::get<1>(all)};
    const at::Tensor state = std::get<6>(all).view(at::kLong);
    return {std::get<0>(all), std::get<1>(all), state[0], state[1]};
  }
  const auto [out, padded, seed, offset] = at::_scaled_dot_product_efficient_attention(
      p.query, p.key, p.value, bias, /*compute_log_sumexp=*/true, p.dropout, p.isCausal, p.scale);
  const at::Tensor logSumExp = padded.narrow(2, 0, p.query.size(2));
  // This kernel keeps its random state on the host, except during a capture.
  return isCapturing ? Outputs{out, logSumExp, seed, offset} : Outputs{out, logSumExp};
}

using Gradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

/// `saved` has the random state on the device, or on the host where the kernel wants it there.
Gradients runBackward(const Operands &p, const at::Tensor &grad, const Outputs &saved) {
  const int64_t queries = p.query.size(2);
  const int64_t keys = p.key.size(2);
  if (p.kernel == AttentionKernel::Cudnn)
    return at::_scaled_dot_product_cudnn_attention_backward(
        grad, p.query, p.key, p.value, saved.out, saved.logSumExp.unsqueeze(3), saved.seed, saved.offset, p.bias,
        /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, queries, keys, p.dropout, p.isCausal, p.scale);
  if (p.kernel == AttentionKernel::Flash)
    return at::_scaled_dot_product_flash_attention_backward(grad, p.query, p.key, p.value, saved.out, saved.logSumExp,
                                                            /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, queries, keys,
                                                            p.dropout, p.isCausal, saved.seed, saved.offset, p.scale);
  const int64_t missing = roundUp(queries, kAlignedQueries) - queries;
  const auto all = at::_scaled_dot_product_efficient_attention_backward(
      grad, p.query, p.key, p.value, p.bias, saved.out,
      missing == 0 ? saved.logSumExp : at::constant_pad_nd(saved.logSumExp, {0, missing}, kInfinity), saved.seed,
      saved.offset, p.dropout, {true, true, true, false}, p.isCausal, p.scale);
  return {std::get<0>(all), std::get<1>(all), std::get<2>(all)};
}

/// Turns the two words that forward saved into the seed and offset that the kernel's backward takes.
std::pair<at::Tensor, at::Tensor> randomStateFor(const Operands &p, const at::Tensor &words, bool isCapturing,
                                                 uint64_t seed) {
  if (p.kernel == AttentionKernel::Flash)
    return {words.view(at::kUInt64), words.view(at::kUInt64)[1]};
  // cuDNN takes every tensor to be aligned to 16 bytes.
  if (p.kernel == AttentionKernel::Cudnn)
    return {words[0], p.dropout > 0 ? words[1].clone() : words[0]};
  if (isCapturing)
    return {words[0], words[1]};
  // The call has its forward's key, so the host knows the state without asking the device.
  return {at::scalar_tensor(static_cast<int64_t>(seed), at::kLong), at::scalar_tensor(0, at::kLong)};
}

/// The kernels refuse empty tensors.
bool zeroIfEmpty(std::span<const c10::IValue> tensors, const KernelCall &call) {
  if (std::ranges::none_of(tensors.first(3), [](const c10::IValue &each) { return each.toTensor().numel() == 0; }))
    return false;
  for (const at::Tensor &result : call.results)
    result.zero_();
  return true;
}

} // namespace

bool attention(AttentionChoice &choice, bool isCapturing, const KernelCall &call) {
  if (zeroIfEmpty(call.arguments, call))
    return true;
  const Operands p(choice, call.arguments, call.arguments.subspan(3));
  computeInto(call.results.first(2), [&] {
    const Outputs outputs = runForward(p, isCapturing);
    if (p.dropout > 0 && outputs.seed.defined()) {
      call.results[2][0].copy_(outputs.seed);
      call.results[2][1].copy_(outputs.offset);
    }
    return std::vector{shapedAs(call.results[0], outputs.out), outputs.logSumExp};
  });
  return true;
}

bool attentionBackward(AttentionChoice &choice, bool isCapturing, const KernelCall &call) {
  const auto &arguments = call.arguments;
  if (zeroIfEmpty(arguments.subspan(1), call))
    return true;
  const Operands p(choice, arguments.subspan(1), arguments.subspan(7));
  const at::Tensor grad = p.seesNoKey.defined() ? tokenMajorCopy(arguments[0].toTensor()).masked_fill_(p.seesNoKey, 0)
                                                : prepareOutput(arguments[0]);
  Outputs saved{prepareOutput(arguments[4]), arguments[5].toTensor()};
  std::tie(saved.seed, saved.offset) = randomStateFor(p, arguments[6].toTensor(), isCapturing, call.seed);
  computeInto(call.results, [&] {
    const auto [query, key, value] = runBackward(p, grad, saved);
    return std::vector{shapedAs(call.results[0], query), shapedAs(call.results[1], key),
                       shapedAs(call.results[2], value)};
  });
  return true;
}

} // namespace fsdpc::cuda
