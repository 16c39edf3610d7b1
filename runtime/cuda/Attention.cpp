#include "runtime/cuda/Attention.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

namespace fsdpc::cuda {
namespace {

// What the kernels need widths and strides, addresses, and rows of `logsumexp` to be multiples of.
constexpr int64_t kAlignedElements = 8;
constexpr uintptr_t kAlignedBytes = 16;
constexpr int64_t kAlignedQueries = 32;

int64_t roundUp(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

bool isAligned(const at::Tensor &tensor) {
  const auto isMultiple = [](int64_t stride) { return stride % kAlignedElements == 0; };
  return tensor.stride(3) == 1 && std::ranges::all_of(tensor.strides().slice(0, 3), isMultiple) &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kAlignedBytes == 0;
}

/// [batch, heads, tokens, width] as the kernels take it. Each head comes `repeats` times, and zeros
/// fill the width up, which changes no score. Backward assumes that results are `tokenMajor`.
at::Tensor prepared(const at::Tensor &tensor, int64_t repeats = 1, bool tokenMajor = false) {
  const int64_t width = tensor.size(3);
  const int64_t padded = roundUp(width, kAlignedElements);
  if (repeats == 1 && padded == width && isAligned(tensor) && (!tokenMajor || tensor.transpose(1, 2).is_contiguous()))
    return tensor;
  const std::array shape = {tensor.size(0), tensor.size(2), tensor.size(1), repeats, padded};
  const at::Tensor room = padded == width ? at::empty(shape, tensor.options()) : at::zeros(shape, tensor.options());
  room.narrow(4, 0, width).copy_(tensor.transpose(1, 2).unsqueeze(3));
  return room.flatten(2, 3).transpose(1, 2);
}

/// The reverse. The gradients of a repeated head add up.
void store(const at::Tensor &result, const at::Tensor &computed) {
  const at::Tensor used = computed.narrow(3, 0, result.size(3));
  result.copy_(used.size(1) == result.size(1) ? used : used.unflatten(1, {result.size(1), -1}).sum(2));
}

/// What is added to the scores, still broadcast wherever the mask is.
at::Tensor biasFor(const at::Tensor &mask, at::ScalarType dtype) {
  at::Tensor distinct = mask;
  for (int64_t dim = 0; dim < 3; ++dim)
    if (mask.stride(dim) == 0)
      distinct = distinct.narrow(dim, 0, 1);
  const std::array shape = {distinct.size(0), distinct.size(1), distinct.size(2),
                            roundUp(mask.size(3), 2 * kAlignedElements)};
  const at::Tensor bias = at::zeros(shape, mask.options().dtype(dtype)).narrow(3, 0, mask.size(3));
  if (mask.scalar_type() == at::kBool)
    bias.masked_fill_(distinct.logical_not(), -std::numeric_limits<double>::infinity());
  else
    bias.copy_(distinct);
  return bias.expand(mask.sizes());
}

/// What forward and backward share.
struct Problem {
  /// `tensors` is (query, key, value), and `options` is (mask, dropout, causal, scale).
  Problem(std::span<const c10::IValue> tensors, std::span<const c10::IValue> options, bool takesGroups)
      : dropout(options[1].toDouble()), isCausal(options[2].toBool()), scale(options[3].toDouble()) {
    const int64_t repeats = takesGroups ? 1 : tensors[0].toTensor().size(1) / tensors[1].toTensor().size(1);
    query = prepared(tensors[0].toTensor());
    key = prepared(tensors[1].toTensor(), repeats);
    value = prepared(tensors[2].toTensor(), repeats);
    if (!options[0].isNone())
      bias = biasFor(options[0].toTensor(), query.scalar_type());
  }

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
  double dropout;
  bool isCausal;
  double scale;
};

/// The kernels refuse empty tensors.
bool zeroIfEmpty(std::span<const c10::IValue> tensors, const KernelCall &call) {
  if (std::ranges::none_of(tensors.first(3), [](const c10::IValue &each) { return each.toTensor().numel() == 0; }))
    return false;
  for (const at::Tensor &result : call.results)
    result.zero_();
  return true;
}

at::Tensor preparedResult(const c10::IValue &tensor) { return prepared(tensor.toTensor(), 1, /*tokenMajor=*/true); }

template <typename Gradients> void storeGradients(const KernelCall &call, const Gradients &gradients) {
  store(call.results[0], std::get<0>(gradients));
  store(call.results[1], std::get<1>(gradients));
  store(call.results[2], std::get<2>(gradients));
}

} // namespace

bool flashAttention(const KernelCall &call) {
  if (zeroIfEmpty(call.arguments, call))
    return true;
  const Problem p(call.arguments, call.arguments.subspan(3), /*takesGroups=*/true);
  const auto computed = at::_scaled_dot_product_flash_attention(p.query, p.key, p.value, p.dropout, p.isCausal,
                                                                /*return_debug_mask=*/false, p.scale);
  store(call.results[0], std::get<0>(computed));
  call.results[1].copy_(std::get<1>(computed));
  if (p.dropout > 0)
    call.results[2].copy_(std::get<6>(computed).view(at::kLong));
  return true;
}

bool flashAttentionBackward(const KernelCall &call) {
  const auto &arguments = call.arguments;
  if (zeroIfEmpty(arguments.subspan(1), call))
    return true;
  const Problem p(arguments.subspan(1), arguments.subspan(7), /*takesGroups=*/true);
  const at::Tensor state = arguments[6].toTensor().view(at::kUInt64);
  storeGradients(call, at::_scaled_dot_product_flash_attention_backward(
                           preparedResult(arguments[0]), p.query, p.key, p.value, preparedResult(arguments[4]),
                           arguments[5].toTensor(), /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, p.query.size(2), p.key.size(2),
                           p.dropout, p.isCausal, state, /*philox_offset=*/state[1], p.scale));
  return true;
}

bool efficientAttention(bool isCapturing, const KernelCall &call) {
  if (zeroIfEmpty(call.arguments, call))
    return true;
  const Problem p(call.arguments, call.arguments.subspan(3), /*takesGroups=*/false);
  const auto [out, logSumExp, seed, offset] = at::_scaled_dot_product_efficient_attention(
      p.query, p.key, p.value, p.bias.defined() ? std::optional(p.bias) : std::nullopt, /*compute_log_sumexp=*/true,
      p.dropout, p.isCausal, p.scale);
  store(call.results[0], out);
  call.results[1].copy_(logSumExp.narrow(2, 0, p.query.size(2)));
  if (p.dropout > 0 && isCapturing) {
    call.results[2][0].copy_(seed);
    call.results[2][1].copy_(offset);
  }
  return true;
}

bool efficientAttentionBackward(bool isCapturing, const KernelCall &call) {
  const auto &arguments = call.arguments;
  if (zeroIfEmpty(arguments.subspan(1), call))
    return true;
  const Problem p(arguments.subspan(1), arguments.subspan(7), /*takesGroups=*/false);
  const int64_t queries = p.query.size(2);
  const at::Tensor logSumExp =
      at::constant_pad_nd(arguments[5].toTensor(), {0, roundUp(queries, kAlignedQueries) - queries},
                          std::numeric_limits<double>::infinity());
  // The call has its forward's key, so the host knows the state without asking the device.
  const auto state = [&](int64_t index, uint64_t known) {
    return isCapturing ? arguments[6].toTensor()[index] : at::scalar_tensor(static_cast<int64_t>(known), at::kLong);
  };
  storeGradients(call, at::_scaled_dot_product_efficient_attention_backward(
                           preparedResult(arguments[0]), p.query, p.key, p.value, p.bias, preparedResult(arguments[4]),
                           logSumExp, state(0, call.seed), state(1, 0), p.dropout, {true, true, true, false},
                           p.isCausal, p.scale));
  return true;
}

} // namespace fsdpc::cuda
