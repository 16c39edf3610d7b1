// Attention, dropout and matmuls with a wider result. They are made of other operators on CUDA tensors, and insist on
// what the real kernels insist on.

#include "test/cuda/Operators.h"
#include "test/cuda/Random.h"
#include "test/cuda/Streams.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

namespace fsdpc::standin {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Scale = std::optional<double>;

void queue(const char *name, std::function<bool()> step) {
  C10_CUDA_CHECK(launch(c10::cuda::getCurrentCUDAStream(), {name, std::move(step)}));
}

bool isCapturing() { return captureStatusOf(c10::cuda::getCurrentCUDAStream()) != cudaStreamCaptureStatusNone; }

/// A seed and an offset, as two int64 in GPU memory. Without dropout, nothing writes them.
Tensor drawState(const Tensor &like, double dropout) {
  const Tensor state = at::empty({2}, like.options().dtype(at::kLong));
  if (dropout > 0)
    queue("drawing a seed", [drawn = drawFrom(), target = static_cast<SeedAndOffset *>(state.data_ptr())] {
      touch(target, sizeof(*target), /*writes=*/true);
      *target = unpack(drawn);
      return true;
    });
  return state;
}

/// Whether dropout keeps each element.
Tensor keptBy(const Tensor &state, double dropout, c10::IntArrayRef shape) {
  const Tensor kept = at::empty(shape, state.options().dtype(at::kBool));
  queue("dropout", [dropout, source = static_cast<const SeedAndOffset *>(state.const_data_ptr()),
                    target = kept.data_ptr(), count = kept.numel()] {
    touch(source, sizeof(*source), /*writes=*/false);
    touch(target, count, /*writes=*/true);
    at::from_blob(target, {count}, at::kBool).bernoulli_(1 - dropout, cpuGeneratorAt(*source));
    return true;
  });
  return kept;
}

std::tuple<Tensor, Tensor> nativeDropout(const Tensor &input, double dropout, std::optional<bool> trains) {
  dropout = trains.value_or(true) ? dropout : 0;
  const Tensor kept = dropout > 0 ? keptBy(drawState(input, dropout), dropout, input.sizes())
                                  : at::ones(input.sizes(), input.options().dtype(at::kBool));
  return {input * kept * (dropout < 1 ? 1 / (1 - dropout) : 0), kept};
}

void requireAligned(std::initializer_list<Tensor> tensors) {
  for (const Tensor &tensor : tensors) {
    const auto isAligned = [&](int64_t dim) {
      return tensor.size(dim) == 1 || tensor.stride(dim) * tensor.itemsize() % 16 == 0;
    };
    TORCH_CHECK(tensor.stride(3) == 1 && isAligned(0) && isAligned(1) && isAligned(2) &&
                    reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0,
                "attention's tensors must be aligned to 16 bytes");
  }
}

struct Attention {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor bias;
  double dropout;
  bool isCausal;
  Scale givenScale;
  Tensor state;
  /// Flash attention aligns a causal mask with the last key, and the others with the first.
  bool alignsWithLastKey = false;

  double scale() const { return givenScale.value_or(1 / std::sqrt(query.size(3))); }
  Tensor perHead(const Tensor &heads) const {
    return heads.to(at::kFloat).unsqueeze(2).expand({-1, -1, query.size(1) / heads.size(1), -1, -1}).flatten(1, 2);
  }
  Tensor dropped(const Tensor &weights) const {
    return dropout > 0 ? weights * keptBy(state, dropout, weights.sizes()) / (1 - dropout) : weights;
  }
  /// The kernels give [batch, heads, tokens, width] with tokens outside heads.
  Tensor asResult(const Tensor &heads) const {
    return heads.to(query.scalar_type()).transpose(1, 2).contiguous().transpose(1, 2);
  }

  Tensor scores() const {
    requireAligned({query, key, value});
    TORCH_CHECK(query.numel() > 0 && key.numel() > 0, "attention's tensors must not be empty");
    Tensor scores = query.to(at::kFloat).matmul(perHead(key).mT()) * scale();
    if (bias.defined()) {
      TORCH_CHECK(bias.scalar_type() == query.scalar_type(), "attention's bias must have the query's dtype");
      scores = scores + bias;
    }
    const int64_t firstHidden = 1 + (alignsWithLastKey ? key.size(2) - query.size(2) : 0);
    if (isCausal)
      scores.masked_fill_(at::ones({query.size(2), key.size(2)}, query.options().dtype(at::kBool)).triu(firstHidden),
                          -INFINITY);
    return scores;
  }

  /// A query that sees no key gives zeros.
  std::pair<Tensor, Tensor> forward() const {
    const Tensor all = scores();
    const Tensor sums = all.logsumexp(3);
    const Tensor logSumExp = sums.masked_fill(sums.eq(-INFINITY), 0);
    return {asResult(dropped((all - logSumExp.unsqueeze(3)).exp()).matmul(perHead(value))), logSumExp};
  }

  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor &gradient, const Tensor &out,
                                              const Tensor &logSumExp) const {
    requireAligned({out});
    TORCH_CHECK(logSumExp.is_contiguous() && logSumExp.scalar_type() == at::kFloat, "bad logsumexp");
    const Tensor wide = gradient.to(at::kFloat);
    const Tensor weights = (scores() - logSumExp.flatten(2).narrow(2, 0, query.size(2)).unsqueeze(3)).exp();
    const Tensor ofScores = weights * (dropped(wide.matmul(perHead(value).mT())) - (wide * out).sum(3, true)) * scale();
    const auto grouped = [&](const Tensor &heads) { return asResult(heads.unflatten(1, {key.size(1), -1}).sum(2)); };
    return {asResult(ofScores.matmul(perHead(key))), grouped(ofScores.mT().matmul(query.to(at::kFloat))),
            grouped(dropped(weights).mT().matmul(wide))};
  }
};

void requireSixteenBits(const Tensor &query) {
  TORCH_CHECK(query.itemsize() == 2 && query.size(3) % 8 == 0 && query.size(3) <= 256,
              "this attention takes 16 bits, and widths that are multiples of 8 up to 256");
}

auto flash(const Tensor &q, const Tensor &k, const Tensor &v, double dropout, bool isCausal, bool, Scale scale) {
  requireSixteenBits(q);
  const Tensor state = drawState(q, dropout);
  const auto [out, logSumExp] = Attention{q, k, v, {}, dropout, isCausal, scale, state, true}.forward();
  return std::tuple(out, logSumExp, Tensor(), Tensor(), c10::SymInt(q.size(2)), c10::SymInt(k.size(2)),
                    state.view(at::kUInt64), Tensor(), Tensor());
}

auto flashBackward(const Tensor &gradient, const Tensor &q, const Tensor &k, const Tensor &v, const Tensor &out,
                   const Tensor &logSumExp, const Tensor &, const Tensor &, int64_t, int64_t, double dropout,
                   bool isCausal, const Tensor &state, const Tensor &, Scale scale) {
  requireSixteenBits(q);
  TORCH_CHECK(dropout == 0 || (state.is_cuda() && state.scalar_type() == at::kUInt64 && state.numel() == 2),
              "bad random state");
  return Attention{q, k, v, {}, dropout, isCausal, scale, state, true}.backward(gradient, out, logSumExp);
}

/// [tokens, heads, width] as a batch of one, and back.
Tensor asBatch(const Tensor &row) { return row.transpose(0, 1).unsqueeze(0); }
Tensor asRow(const Tensor &batch) { return batch[0].transpose(0, 1); }

/// What keeps sequences apart and within their window. A sequence that is longer than stated gets NaN.
Tensor biasOfSequences(const Tensor &q, const Tensor &starts, const Tensor &keyStarts, int64_t maxLength,
                       std::optional<int64_t> before, std::optional<int64_t> after) {
  TORCH_CHECK(q.dim() == 3 && starts.is_cuda() && starts.scalar_type() == at::kInt && starts.is_contiguous(),
              "bad starts of sequences");
  TORCH_CHECK(starts.is_same(keyStarts), "the stand-in has sequences only for self-attention");
  const Tensor tokens = at::arange(q.size(0), starts.options());
  const Tensor sequences = at::searchsorted(starts, tokens, /*out_int32=*/false, /*right=*/true);
  const Tensor distance = tokens - tokens.unsqueeze(1);
  Tensor hidden = sequences.ne(sequences.unsqueeze(1));
  if (before >= 0)
    hidden = hidden | distance.lt(-*before);
  if (after >= 0)
    hidden = hidden | distance.gt(*after);
  const Tensor bias = at::zeros(hidden.sizes(), q.options()).masked_fill_(hidden, -INFINITY);
  return bias.masked_fill_(starts.diff().gt(maxLength).any(), NAN);
}

/// PyTorch's releases add options after the window, and we pass none of them.
void flashOverSequences(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const std::vector<c10::IValue> in = torch::jit::pop(*stack, op.schema().arguments().size());
  const Tensor q = asBatch(in[0].toTensor());
  requireSixteenBits(q);
  const Tensor bias =
      biasOfSequences(in[0].toTensor(), in[3].toTensor(), in[4].toTensor(), std::min(in[5].toInt(), in[6].toInt()),
                      in[11].toOptional<int64_t>(), in[12].toOptional<int64_t>());
  const double dropout = in[7].toDouble();
  const Tensor state = drawState(q, dropout);
  const auto [out, logSumExp] = Attention{q,
                                          asBatch(in[1].toTensor()),
                                          asBatch(in[2].toTensor()),
                                          bias,
                                          dropout,
                                          in[8].toBool(),
                                          in[10].toOptional<double>(),
                                          state}
                                    .forward();
  torch::jit::push(*stack, asRow(out), logSumExp[0], state.view(at::kUInt64), Tensor(), Tensor());
}

void flashOverSequencesBackward(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const std::vector<c10::IValue> in = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto heads = [&](size_t number) { return asBatch(in[number].toTensor()); };
  const Tensor &logSumExp = in[5].toTensor();
  requireSixteenBits(heads(1));
  TORCH_CHECK(logSumExp.sizes() == heads(1).sizes().slice(1, 2), "logsumexp must be [heads, tokens]");
  const Tensor bias =
      biasOfSequences(in[1].toTensor(), in[6].toTensor(), in[7].toTensor(), std::min(in[8].toInt(), in[9].toInt()),
                      in[15].toOptional<int64_t>(), in[16].toOptional<int64_t>());
  const auto [q, k, v] =
      Attention{
          heads(1),         heads(2), heads(3), bias, in[10].toDouble(), in[11].toBool(), in[14].toOptional<double>(),
          in[12].toTensor()}
          .backward(heads(0), heads(4), logSumExp.unsqueeze(0));
  torch::jit::push(*stack, asRow(q), asRow(k), asRow(v));
}

// Outside a capture, the memory-efficient kernel keeps its random state on the host.
auto efficient(const Tensor &q, const Tensor &k, const Tensor &v, const OptionalTensor &bias, bool, double dropout,
               bool isCausal, Scale scale) {
  TORCH_CHECK(q.size(1) == k.size(1), "the memory-efficient kernel has no grouped heads");
  if (bias && bias->defined())
    requireAligned({*bias});
  Tensor state = drawState(q, isCapturing() ? dropout : 0);
  Tensor seed = state[0];
  Tensor offset = state[1];
  if (dropout > 0 && !isCapturing()) {
    const SeedAndOffset drawn = unpack(drawFrom());
    seed = at::scalar_tensor(static_cast<int64_t>(drawn[0]), at::kLong);
    offset = at::scalar_tensor(static_cast<int64_t>(drawn[1]), at::kLong);
    state[0].fill_(seed.item());
    state[1].fill_(offset.item());
  }
  const auto [out, logSumExp] = Attention{q, k, v, bias.value_or(Tensor()), dropout, isCausal, scale, state}.forward();
  return std::tuple(out, at::constant_pad_nd(logSumExp, {0, -q.size(2) & 31}, INFINITY), seed, offset);
}

auto efficientBackward(const Tensor &gradient, const Tensor &q, const Tensor &k, const Tensor &v, const Tensor &bias,
                       const Tensor &out, const Tensor &logSumExp, const Tensor &seed, const Tensor &offset,
                       double dropout, std::array<bool, 4>, bool isCausal, Scale scale) {
  TORCH_CHECK(q.size(1) == k.size(1) && logSumExp.size(2) % 32 == 0, "grouped heads, or a short logsumexp");
  Tensor state = drawState(q, 0);
  if (dropout > 0 && isCapturing()) {
    state = at::stack({seed, offset});
  } else if (dropout > 0) {
    state[0].fill_(*seed.const_data_ptr<int64_t>());
    state[1].fill_(*offset.const_data_ptr<int64_t>());
  }
  return std::tuple_cat(Attention{q, k, v, bias, dropout, isCausal, scale, state}.backward(gradient, out, logSumExp),
                        std::tuple(Tensor()));
}

auto cudnn(const Tensor &q, const Tensor &k, const Tensor &v, const OptionalTensor &bias, bool, double dropout,
           bool isCausal, bool, Scale scale) {
  requireSixteenBits(q);
  const Tensor state = drawState(q, dropout);
  const auto [out, logSumExp] = Attention{q, k, v, bias.value_or(Tensor()), dropout, isCausal, scale, state}.forward();
  return std::tuple(out, logSumExp.unsqueeze(3), Tensor(), Tensor(), c10::SymInt(q.size(2)), c10::SymInt(k.size(2)),
                    state[0], state[1], Tensor());
}

auto cudnnBackward(const Tensor &gradient, const Tensor &q, const Tensor &k, const Tensor &v, const Tensor &out,
                   const Tensor &logSumExp, const Tensor &seed, const Tensor &offset, const Tensor &bias,
                   const Tensor &, const Tensor &, int64_t, int64_t, double dropout, bool isCausal, Scale scale) {
  requireSixteenBits(q);
  const Tensor state = dropout > 0 ? at::stack({seed.reshape({}), offset.reshape({})}) : Tensor();
  return Attention{q, k, v, bias, dropout, isCausal, scale, state}.backward(gradient, out, logSumExp);
}

Tensor wideMatmul(const Tensor &a, const Tensor &b, c10::ScalarType dtype) {
  TORCH_CHECK(a.scalar_type() == b.scalar_type() && (dtype == a.scalar_type() || dtype == at::kFloat), "bad dtypes");
  return a.to(at::kFloat).mm(b.to(at::kFloat)).to(dtype);
}

Tensor &wideMatmulOut(const Tensor &a, const Tensor &b, c10::ScalarType dtype, Tensor &out) {
  TORCH_CHECK(out.scalar_type() == dtype, "out_dtype must be the result's");
  return out.copy_(wideMatmul(a, b, dtype));
}

Tensor &wideAddMatmulOut(const Tensor &addend, const Tensor &a, const Tensor &b, c10::ScalarType dtype,
                         const at::Scalar &beta, const at::Scalar &alpha, Tensor &out) {
  TORCH_CHECK(out.scalar_type() == dtype && a.scalar_type() == b.scalar_type(), "bad dtypes");
  return out.copy_(at::addmm(addend.to(at::kFloat), a.to(at::kFloat), b.to(at::kFloat), beta, alpha));
}

} // namespace

void addCudaOnlyOperators(torch::Library &library) {
  library.impl("native_dropout", nativeDropout);
  library.impl("_scaled_dot_product_flash_attention", flash);
  library.impl("_scaled_dot_product_flash_attention_backward", flashBackward);
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<flashOverSequences>());
  library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<flashOverSequencesBackward>());
  library.impl("_scaled_dot_product_efficient_attention", efficient);
  library.impl("_scaled_dot_product_efficient_attention_backward", efficientBackward);
  library.impl("_scaled_dot_product_cudnn_attention", cudnn);
  library.impl("_scaled_dot_product_cudnn_attention_backward", cudnnBackward);
  library.impl("mm.dtype", wideMatmul);
  library.impl("mm.dtype_out", wideMatmulOut);
  library.impl("addmm.dtype_out", wideAddMatmulOut);
}

} // namespace fsdpc::standin
