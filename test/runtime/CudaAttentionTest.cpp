// Our use of ATen's fused CUDA attention. Stand-ins on the CPU insist on what those kernels insist on, and
// allocate their results as those do.

#include "runtime/device/LentResults.h"
#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cuda/Attention.h"
#include "test/runtime/AttentionCases.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>
#include <torch/library.h>

#include <thread>

namespace fsdpc::cuda {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;
using Scale = std::optional<double>;
using Options = std::vector<c10::IValue>;

/// What the stand-ins are told, and what they have seen.
struct {
  at::SDPBackend answer = at::SDPBackend::math;
  bool isCapturing = false;
  std::vector<AttentionKernel> kernels;
  std::vector<const void *> written;
  /// The scores that the memory-efficient kernel was given in forward, and the largest storage of a bias.
  int64_t scores = 0;
  size_t maxBiasBytes = 0;
} gpu;

constexpr int64_t kSeed = -77;
constexpr int64_t kOffset = 12;

/// Writes a kernel's values into what it has allocated.
Tensor filled(const Tensor &allocated, const Tensor &values) {
  gpu.written.push_back(allocated.const_data_ptr());
  return allocated.copy_(values);
}

Tensor emptyTokenMajor(const Tensor &like) { return at::empty(like.transpose(1, 2).sizes()).transpose(1, 2); }
Tensor word(int64_t value) { return at::full({}, value, at::kLong); }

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
    TORCH_CHECK(bias.dim() == 4 && bias.scalar_type() == query.scalar_type(), "bad bias");
    scores = scores + bias;
  }
  return isCausal ? scores.masked_fill(at::ones({query.size(2), key.size(2)}, at::kBool).triu(1), -INFINITY) : scores;
}

std::pair<Tensor, Tensor> forward(const Tensor &query, const Tensor &key, const Tensor &value, const Tensor &bias,
                                  bool isCausal, Scale scale) {
  // A kernel's own arithmetic allocates nothing through the dispatcher.
  const c10::impl::ExcludeDispatchKeyGuard unlent(c10::DispatchKey::DeferredInit);
  requireAligned({query, key, value});
  const Tensor scores = scoresOf(query, key, bias, isCausal, scale);
  // The kernels give zeros for a query whose scores are all minus infinity.
  return {scores.softmax(3).nan_to_num().matmul(repeated(value, query)), scores.logsumexp(3).nan_to_num({}, {}, 0)};
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor &grad, const Tensor &query, const Tensor &key,
                                            const Tensor &value, const Tensor &bias, const Tensor &out,
                                            const Tensor &logSumExp, bool isCausal, Scale scale) {
  const c10::impl::ExcludeDispatchKeyGuard unlent(c10::DispatchKey::DeferredInit);
  requireAligned({grad, query, key, value, out});
  TORCH_CHECK(grad.strides() == out.strides() && out.transpose(1, 2).is_contiguous() && logSumExp.is_contiguous(),
              "bad layout");
  const Tensor weights =
      (scoresOf(query, key, bias, isCausal, scale) - logSumExp.narrow(2, 0, query.size(2)).unsqueeze(3)).exp();
  const Tensor scores = weights * (grad.matmul(repeated(value, query).mT()) - (grad * out).sum(3, true)) * *scale;
  const auto grouped = [&](const Tensor &heads) { return heads.unflatten(1, {key.size(1), -1}).sum(2); };
  return {scores.matmul(repeated(key, query)), grouped(scores.mT().matmul(query)), grouped(weights.mT().matmul(grad))};
}

using Three = std::tuple<Tensor, Tensor, Tensor>;

Three filledLike(const Tensor &q, const Tensor &k, const Tensor &v, const Three &gradients) {
  return {filled(at::empty_like(q), std::get<0>(gradients)), filled(at::empty_like(k), std::get<1>(gradients)),
          filled(at::empty_like(v), std::get<2>(gradients))};
}

void standInForCudnn(torch::Library &library) {
  library.impl("_scaled_dot_product_cudnn_attention",
               [](const Tensor &q, const Tensor &k, const Tensor &v, const Optional &bias, bool savesSums, double,
                  bool isCausal, bool, Scale scale) {
                 gpu.kernels.push_back(AttentionKernel::Cudnn);
                 TORCH_CHECK(savesSums && (!bias || (bias->isfinite().all().item<bool>() && bias->is_contiguous() &&
                                                     bias->size(2) == q.size(2) && bias->size(3) == k.size(2))));
                 const auto [out, logSumExp] = forward(q, k, v, bias.value_or(Tensor()), isCausal, scale);
                 return std::tuple{filled(at::empty_like(q), out),
                                   filled(at::empty({q.size(0), q.size(1), q.size(2), 1}), logSumExp.unsqueeze(3)),
                                   Tensor(),
                                   Tensor(),
                                   c10::SymInt(0),
                                   c10::SymInt(0),
                                   word(kSeed),
                                   word(kOffset),
                                   Tensor()};
               });
  library.impl("_scaled_dot_product_cudnn_attention_backward",
               [](const Tensor &grad, const Tensor &q, const Tensor &k, const Tensor &v, const Tensor &out,
                  const Tensor &logSumExp, const Tensor &seed, const Tensor &offset, const Tensor &bias,
                  const Tensor &queryStarts, const Tensor &, int64_t queries, int64_t keys, double dropout,
                  bool isCausal, Scale scale) {
                 gpu.kernels.push_back(AttentionKernel::Cudnn);
                 TORCH_CHECK(logSumExp.dim() == 4 && !queryStarts.defined() && queries == q.size(2) &&
                             keys == k.size(2));
                 TORCH_CHECK(dropout == 0 || (seed.equal(word(kSeed)) && offset.equal(word(kOffset)) &&
                                              reinterpret_cast<uintptr_t>(offset.const_data_ptr()) % 16 == 0));
                 return filledLike(q, k, v, backward(grad, q, k, v, bias, out, logSumExp.squeeze(3), isCausal, scale));
               });
}

/// Flash attention aligns the last query with the last key.
Tensor causalBiasForFlash(const Tensor &q, const Tensor &k, bool isCausal) {
  const c10::impl::ExcludeDispatchKeyGuard unlent(c10::DispatchKey::DeferredInit);
  return isCausal ? at::full({1, 1, q.size(2), k.size(2)}, -INFINITY).triu(1 + k.size(2) - q.size(2)) : Tensor();
}

void standInForFlash(torch::Library &library) {
  library.impl("_scaled_dot_product_flash_attention",
               [](const Tensor &q, const Tensor &k, const Tensor &v, double, bool isCausal, bool, Scale scale) {
                 gpu.kernels.push_back(AttentionKernel::Flash);
                 const auto [out, logSumExp] = forward(q, k, v, causalBiasForFlash(q, k, isCausal), false, scale);
                 const Tensor state = at::full({2}, kSeed, at::kLong);
                 state[1].fill_(kOffset);
                 return std::tuple{filled(at::empty_like(q.transpose(1, 2)).transpose(1, 2), out),
                                   filled(at::empty(logSumExp.sizes()), logSumExp),
                                   Tensor(),
                                   Tensor(),
                                   c10::SymInt(0),
                                   c10::SymInt(0),
                                   state.view(at::kUInt64),
                                   Tensor(),
                                   Tensor()};
               });
  library.impl("_scaled_dot_product_flash_attention_backward",
               [](const Tensor &grad, const Tensor &q, const Tensor &k, const Tensor &v, const Tensor &out,
                  const Tensor &logSumExp, const Tensor &, const Tensor &, int64_t, int64_t, double dropout,
                  bool isCausal, const Tensor &state, const Tensor &, Scale scale) {
                 gpu.kernels.push_back(AttentionKernel::Flash);
                 TORCH_CHECK(state.scalar_type() == at::kUInt64 && state.numel() == 2, "bad random state");
                 const Tensor words = state.view(at::kLong);
                 TORCH_CHECK(dropout == 0 || (words[0].equal(word(kSeed)) && words[1].equal(word(kOffset))));
                 return filledLike(
                     q, k, v,
                     backward(grad, q, k, v, causalBiasForFlash(q, k, isCausal), out, logSumExp, false, scale));
               });
}

/// [tokens, heads, width] as a batch of one, and back.
Tensor asBatch(const c10::IValue &row) { return row.toTensor().transpose(0, 1).unsqueeze(0); }
Tensor asRow(const Tensor &batch) { return batch[0].transpose(0, 1); }

/// `sequences` is the queries' and the keys' starts, and then their maximum lengths. `window` is its two sides.
Tensor biasOfSequences(const c10::IValue *sequences, const c10::IValue *window) {
  const c10::impl::ExcludeDispatchKeyGuard unlent(c10::DispatchKey::DeferredInit);
  gpu.kernels.push_back(AttentionKernel::Flash);
  const Tensor starts = sequences[0].toTensor();
  const auto longest = starts.diff().max().item<int64_t>();
  TORCH_CHECK(starts.scalar_type() == at::kInt && starts.equal(sequences[1].toTensor()) &&
              sequences[2].toInt() == longest && sequences[3].toInt() == longest);
  const Tensor tokens = at::arange(starts[-1].item());
  const Tensor numbers = tokens.unsqueeze(1).ge(starts).sum(1);
  Tensor visible = numbers.eq(numbers.unsqueeze(1));
  if (const auto before = window[0].toOptional<int64_t>(); before >= 0)
    visible = visible.triu(-*before);
  if (const auto after = window[1].toOptional<int64_t>(); after >= 0)
    visible = visible.tril(*after);
  return visible.to(at::kFloat).log().unsqueeze(0).unsqueeze(0);
}

// These two are boxed, since PyTorch's releases add options after the window.
void flashOverSequences(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const std::vector<c10::IValue> in = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto [out, logSumExp] = forward(asBatch(in[0]), asBatch(in[1]), asBatch(in[2]),
                                        biasOfSequences(&in[3], &in[11]), in[8].toBool(), in[10].toDouble());
  torch::jit::push(*stack, filled(at::empty_like(in[0].toTensor()), asRow(out)), logSumExp[0], Tensor(), Tensor(),
                   Tensor());
}

void flashOverSequencesBackward(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  const std::vector<c10::IValue> in = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto [q, k, v] =
      backward(asBatch(in[0]), asBatch(in[1]), asBatch(in[2]), asBatch(in[3]), biasOfSequences(&in[6], &in[15]),
               asBatch(in[4]), in[5].toTensor().unsqueeze(0), in[11].toBool(), in[14].toDouble());
  const auto [ofQ, ofK, ofV] =
      filledLike(in[1].toTensor(), in[2].toTensor(), in[3].toTensor(), {asRow(q), asRow(k), asRow(v)});
  torch::jit::push(*stack, ofQ, ofK, ofV);
}

void standInForEfficient(torch::Library &library) {
  library.impl("_scaled_dot_product_efficient_attention", [](const Tensor &q, const Tensor &k, const Tensor &v,
                                                             const Optional &bias, bool, double, bool isCausal,
                                                             Scale scale) {
    gpu.kernels.push_back(AttentionKernel::Efficient);
    TORCH_CHECK(q.size(1) == k.size(1), "grouped heads");
    if (bias) {
      requireAligned({*bias});
      gpu.scores += q.size(2) * k.size(2);
      gpu.maxBiasBytes = std::max(gpu.maxBiasBytes, bias->storage().nbytes());
      TORCH_CHECK(bias->sizes() == at::IntArrayRef({q.size(0), q.size(1), q.size(2), k.size(2)}), "bad bias");
    }
    const auto [out, logSumExp] = forward(q, k, v, bias.value_or(Tensor()), isCausal, scale);
    const Tensor sums = at::empty({q.size(0), q.size(1), (q.size(2) + 31) / 32 * 32});
    const Tensor result = filled(emptyTokenMajor(out), out);
    filled(sums.narrow(2, 0, q.size(2)), logSumExp);
    return std::tuple(result, sums, word(kSeed), word(gpu.isCapturing ? kOffset : 0));
  });
  library.impl(
      "_scaled_dot_product_efficient_attention_backward",
      [](const Tensor &grad, const Tensor &q, const Tensor &k, const Tensor &v, const Tensor &bias, const Tensor &out,
         const Tensor &logSumExp, const Tensor &seed, const Tensor &offset, double dropout, std::array<bool, 4>,
         bool isCausal, Scale scale) {
        gpu.kernels.push_back(AttentionKernel::Efficient);
        TORCH_CHECK(q.size(1) == k.size(1) && logSumExp.size(2) % 32 == 0, "grouped heads, or a short logsumexp");
        TORCH_CHECK(dropout == 0 || (seed.equal(word(kSeed)) && offset.equal(word(gpu.isCapturing ? kOffset : 0))));
        const auto [ofQ, ofK, ofV] = backward(grad, q, k, v, bias, out, logSumExp, isCausal, scale);
        return std::tuple{filled(emptyTokenMajor(q), ofQ), filled(emptyTokenMajor(k), ofK),
                          filled(emptyTokenMajor(v), ofV), Tensor()};
      });
}

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  standInForCudnn(library);
  standInForFlash(library);
  standInForEfficient(library);
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<flashOverSequences>());
  library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<flashOverSequencesBackward>());
  library.impl("_fused_sdp_choice", [](const Tensor &q, const Tensor &k, const Tensor &, const Optional &, double, bool,
                                       Scale, bool isGrouped) {
    TORCH_CHECK(q.requires_grad() && at::GradMode::is_enabled() && isGrouped == (q.size(1) != k.size(1)));
    return static_cast<int64_t>(gpu.answer);
  });
}

constexpr std::array kFusedKernels = {std::pair(at::SDPBackend::cudnn_attention, AttentionKernel::Cudnn),
                                      std::pair(at::SDPBackend::flash_attention, AttentionKernel::Flash),
                                      std::pair(at::SDPBackend::efficient_attention, AttentionKernel::Efficient)};

/// Runs a pair of kernels on (query, key, value, gradient). It returns the output, `logsumexp` and three gradients.
std::vector<Tensor> attend(const Kernel &ahead, const Kernel &back, const std::vector<Tensor> &in,
                           const Options &options) {
  const auto like = [](const Tensor &tensor) { return emptyTokenMajor(tensor).fill_(NAN); };
  const std::vector<Tensor> saved = {like(in[3]), at::full(in[0].sizes().slice(0, 3), NAN),
                                     at::full({2}, 0, at::kLong)};
  const auto seed = static_cast<uint64_t>(kSeed);
  EXPECT_TRUE(ahead({withOptions({in[0], in[1], in[2]}, options), saved, seed}));
  const std::vector<Tensor> results = {like(in[0]), like(in[1]), like(in[2])};
  EXPECT_TRUE(back({withOptions({in[3], in[0], in[1], in[2], saved[0], saved[1], saved[2]}, options), results, seed}));
  return {saved[0], saved[1], results[0], results[1], results[2]};
}

std::vector<Tensor> attendOnCpu(const std::vector<Tensor> &in, const Options &options) {
  return attend(cpu::attention, cpu::attentionBackward, in, options);
}

constexpr int64_t kTileQueries = 32;

/// ATen gives `answer` to forward, and another to anyone who asks after that.
std::vector<Tensor> attendOnGpu(at::SDPBackend answer, const std::vector<Tensor> &in, const Options &options,
                                bool isCapturing = false) {
  gpu = {answer, isCapturing, {}, {}, 0, 0};
  AttentionChoice choice(kTileQueries);
  const at::AutoDispatchBelowADInplaceOrView asInTheExecutor;
  const auto back = [&](const KernelCall &call) {
    gpu.answer = at::SDPBackend::math;
    return attentionBackward(choice, isCapturing, call);
  };
  return attend(std::bind_front(attention, std::ref(choice), isCapturing), back, in, options);
}

TEST(CudaAttention, GivesWhatTheCpuKernelGives) {
  at::manual_seed(0);
  for (int number = 0; number < 96; ++number) {
    const int64_t width = std::array{7, 8, 10, 16}[number % 4];
    const int maskKind = number / 4 % 3;
    const int64_t keyHeads = number / 12 % 2 == 0 ? 4 : 2 - (number % 2);
    const bool isCausal = number / 24 % 2 == 1;
    const int64_t queries = number % 7 == 6 ? 1 : 13;
    const int64_t keys = number % 5 == 4 ? 0 : 13;
    // Head-major, token-major, or a misaligned slice of a fused projection.
    const auto heads = [&](int64_t count, int64_t tokens) {
      const int64_t extra = number / 48;
      return number % 3 == 0 ? at::randn({2, count, tokens, width})
                             : at::randn({2, tokens, count, width + extra}).narrow(3, extra, width).transpose(1, 2);
    };
    const std::vector<Tensor> in = {heads(4, queries), heads(keyHeads, keys), heads(keyHeads, keys), heads(4, queries)};
    const Tensor visible = at::rand({2, 1, queries, keys}).lt(0.6);
    visible[1][0][queries - 1].fill_(false);
    const Optional mask = maskKind == 0
                              ? Optional()
                              : (maskKind == 1 ? visible : at::randn({1, 4, 1, keys})).expand({2, 4, queries, keys});

    const Options options = {mask, 0.0, isCausal, 0.4};
    const auto expected = attendOnCpu(in, options);
    for (const auto &[answer, kernel] : kFusedKernels) {
      const auto actual = attendOnGpu(answer, in, options);
      for (const size_t result : {0, 2, 3, 4})
        EXPECT_TRUE(actual[result].allclose(expected[result], 1e-4, 2e-5)) << number << ", " << result;
      const bool takes = kernel == AttentionKernel::Flash ? !mask && (!isCausal || queries == keys)
                                                          : !mask || (maskKind == 1 && !isCausal);
      EXPECT_EQ(gpu.kernels, std::vector(keys > 0 ? 2 : 0, takes ? kernel : AttentionKernel::Efficient)) << number;
    }
  }
}

std::vector<Tensor> groupedInputs(int64_t queries, int64_t keys, int64_t width = 8) {
  const auto heads = [&](int64_t count, int64_t tokens) {
    return at::randn({2, tokens, count, width}).transpose(1, 2);
  };
  return {heads(2, queries), heads(1, keys), heads(1, keys), heads(2, queries)};
}

TEST(CudaAttention, GroupsAndWindowsGiveWhatTheirMaskGivesOnTheCpu) {
  at::manual_seed(0);
  for (int number = 0; number < 2 * AttentionCase::kCount; ++number) {
    const int64_t queries = number % 11 == 3 ? kTileQueries : 65 + (number % 3 * 16);
    const int64_t keys = number % 7 == 0 ? 30 : queries;
    const bool isCausal = number >= AttentionCase::kCount;
    const AttentionCase given(number % AttentionCase::kCount, 2, queries, keys);
    const std::vector<Tensor> in = groupedInputs(queries, keys, number % 4 == 0 ? 7 : 8);
    const auto expected = attendOnCpu(in, given.denseOptions({2, 2, queries, keys}, 0, isCausal));
    const at::SDPBackend answer = number % 13 < 3 ? at::SDPBackend::cudnn_attention : at::SDPBackend::flash_attention;
    const auto actual = attendOnGpu(answer, in, given.options({2, 2, queries, keys}, 0, isCausal));
    for (const size_t result : {0, 2, 3, 4})
      EXPECT_TRUE(actual[result].allclose(expected[result], 1e-4, 2e-5)) << number << ", " << result;
  }
}

TEST(CudaAttention, ARanksPartOfTheCausalQueriesTakesOneCallOfFlashAttention) {
  const std::vector<Tensor> in = groupedInputs(2 * kTileQueries, 6 * kTileQueries);
  const c10::IValue none;
  for (const int64_t first : {int64_t{0}, int64_t{7}, 4 * kTileQueries}) {
    const Options options = {none, 0.0, false, 0.4, none, none, none, first};
    const auto actual = attendOnGpu(at::SDPBackend::flash_attention, in, options);
    EXPECT_EQ(gpu.kernels, std::vector(2, AttentionKernel::Flash));
    const auto expected = attendOnCpu(in, options);
    for (const size_t result : {0, 2, 3, 4})
      EXPECT_TRUE(actual[result].allclose(expected[result], 1e-4, 2e-5)) << first << ", " << result;
  }
}

TEST(CudaAttention, SkipsWhatIsHiddenAndBuildsNoDenseMask) {
  constexpr int64_t kTokens = 8 * kTileQueries;
  const std::vector<Tensor> in = groupedInputs(kTokens, kTokens);
  const Tensor documents = at::arange(kTokens).floor_divide(40).expand({2, kTokens});
  const Tensor padding = at::arange(kTokens).lt(200).expand({2, 2, kTokens, kTokens});
  const c10::IValue none;
  const Options packed = {none, 0.0, true, 0.4, documents, documents};
  const Options windowed = {none, 0.0, true, 0.4, none, none, 20};
  for (const Options &options : {packed, windowed}) {
    const std::vector<Tensor> results = attendOnGpu(at::SDPBackend::flash_attention, in, options);
    EXPECT_EQ(gpu.kernels, std::vector(2, AttentionKernel::Flash));
    EXPECT_TRUE(results[0].allclose(attendOnCpu(in, options)[0], 1e-4, 2e-5));

    attendOnGpu(at::SDPBackend::efficient_attention, in, options);
    EXPECT_LE(gpu.scores, kTokens * (kTileQueries + 40));
    EXPECT_LE(gpu.maxBiasBytes, sizeof(float) * kTileQueries * kTokens);
  }
  attendOnGpu(at::SDPBackend::cudnn_attention, in, {padding, 0.0, false, 0.4});
  EXPECT_EQ(gpu.kernels, std::vector(2, AttentionKernel::Efficient));
  EXPECT_EQ(gpu.maxBiasBytes, sizeof(float) * kTokens);
}

/// The inputs are slices of one projection, as GPT-2's are, or each is dense.
std::vector<Tensor> tokenMajorInputs(int64_t keyHeads, bool isFused) {
  std::vector<Tensor> in = at::randn({2, 32, 4 + (2 * keyHeads), 8}).split_with_sizes({4, keyHeads, keyHeads}, 2);
  in.push_back(at::randn({2, 32, 4, 8}));
  for (Tensor &heads : in)
    heads = (isFused ? heads : heads.contiguous()).transpose(1, 2);
  return in;
}

TEST(CudaAttention, WritesItsFiveResultsWhereTheyWerePlanned) {
  for (const auto &[answer, kernel] : kFusedKernels) {
    for (const bool isFused : {false, true}) {
      const int64_t keyHeads = isFused || kernel == AttentionKernel::Efficient ? 4 : 2;
      const std::vector<Tensor> results =
          attendOnGpu(answer, tokenMajorInputs(keyHeads, isFused), {{}, 0.0, true, 0.4});
      EXPECT_TRUE(
          std::ranges::equal(gpu.written, results, {}, {}, [](const Tensor &each) { return each.const_data_ptr(); }));
    }
  }
}

TEST(CudaAttention, BackwardGetsTheKernelAndTheRandomStateOfForward) {
  for (const auto &[answer, kernel] : kFusedKernels) {
    for (const bool isCapturing : {false, true}) {
      attendOnGpu(answer, tokenMajorInputs(4, false), {{}, 0.25, true, 0.4}, isCapturing);
      EXPECT_EQ(gpu.kernels, std::vector(2, kernel));
    }
  }
}

TEST(CudaAttention, TakesAnotherFusedKernelWhereAtensWillNotDo) {
  const auto heads = [](int64_t tokens, int64_t width = 64) { return at::empty({1, 2, tokens, width}, at::kBFloat16); };
  const auto choose = [](at::SDPBackend answer, const AttentionProblem &problem) {
    gpu.answer = answer;
    return AttentionChoice().kernelFor(problem);
  };
  using enum AttentionKernel;
  constexpr auto kCudnn = at::SDPBackend::cudnn_attention;
  constexpr auto kMath = at::SDPBackend::math;
  const Tensor x = heads(128);
  const Tensor visible = at::ones({1, 2, 128, 128}, at::kBool);
  EXPECT_EQ(choose(kCudnn, {x, x, x, visible, 0.125}), Cudnn);
  EXPECT_EQ(choose(kCudnn, {x, x, x, {}, 0.1}), Flash);
  EXPECT_EQ(choose(kCudnn, {x, heads(192), heads(192), {}}), Flash);
  EXPECT_EQ(choose(kCudnn, {x, x, x, visible.to(at::kBFloat16)}), Efficient);
  EXPECT_EQ(choose(kCudnn, {x, x, x, visible, 0, true}), Efficient);
  EXPECT_EQ(choose(kMath, {x, x, x, {}, 0, true}), Flash);
  EXPECT_EQ(choose(kMath, {heads(5), x, x, {}, 0, true}), Efficient);
  EXPECT_EQ(choose(kMath, {x, x, heads(128, 32), {}}), Efficient);
  EXPECT_EQ(choose(kMath, {heads(8, 200), heads(8, 200), heads(8, 200), {}}), Efficient);
  EXPECT_EQ(choose(kMath, {x.to(at::kFloat), x.to(at::kFloat), x.to(at::kFloat), {}}), Efficient);
}

TEST(LentResults, AreRightHoweverTheOperatorAllocates) {
  const Tensor a = at::randn({4, 4});
  const Tensor b = at::randn({4, 4});
  const auto fresh = [](const Tensor &values) { return at::empty({4, 4}).copy_(values); };
  const std::vector<std::function<std::vector<Tensor>()>> operators = {
      [&] { return std::vector{fresh(a), fresh(b)}; },
      [&] {
        const Tensor second = fresh(b);
        return std::vector{fresh(a), second};
      },
      [&] {
        const Tensor temporary = fresh(b);
        return std::vector{fresh(a), fresh(temporary)};
      },
      [&] { return std::vector{fresh(a.t()).t(), b}; }};
  for (const auto &each : operators) {
    const std::vector results = {at::full({4, 4}, NAN), at::full({4, 4}, NAN)};
    computeInto(results, each);
    EXPECT_TRUE(results[0].equal(a) && results[1].equal(b));
  }
}

TEST(LentResults, GoOnlyToThisThreadDuringTheCallAndOnlyIfAligned) {
  const Tensor planned = at::empty({9});
  const auto isLent = [](const Tensor &result) { return at::empty({8}).const_data_ptr() == result.const_data_ptr(); };
  const Tensor aligned = planned.narrow(0, 0, 8);
  EXPECT_THROW(computeInto({&aligned, 1}, []() -> std::vector<Tensor> { throw std::runtime_error("failed"); }),
               std::runtime_error);
  EXPECT_FALSE(isLent(aligned));
  for (const Tensor &result : {aligned, planned.narrow(0, 1, 8)}) {
    computeInto({&result, 1}, [&] {
      std::thread([&] { EXPECT_FALSE(isLent(result)); }).join();
      EXPECT_EQ(isLent(result), result.is_same(aligned));
      EXPECT_FALSE(isLent(result));
      return std::vector{result};
    });
  }
}

} // namespace
} // namespace fsdpc::cuda
