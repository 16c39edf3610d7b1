// The CPU's own kernels against ATen, on seeded random problems of awkward sizes.

#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cpu/kernels/Vector.h"
#include "test/runtime/AttentionCases.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <pthread.h>

#include <csignal>
#include <cstring>
#include <random>
#include <thread>

namespace fsdpc::cpu {
namespace {

using Arguments = std::vector<c10::IValue>;
using Results = std::vector<at::Tensor>;

class KernelsTest : public testing::Test {
protected:
  void SetUp() override { at::manual_seed(0); }
  int64_t draw(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); }

  /// Row-major, column-major, with gaps between rows, or with gaps everywhere.
  at::Tensor matrices(int64_t count, int64_t rows, int64_t columns) {
    switch (draw(0, 3)) {
    case 0:
      return at::randn({count, rows, columns});
    case 1:
      return at::randn({count, columns, rows}).mT();
    case 2:
      return at::randn({count, rows, columns + 3}).slice(2, 3);
    default:
      return at::randn({count, rows, columns, 2}).select(3, 1);
    }
  }

  std::mt19937_64 random{0}; // NOLINT(bugprone-random-generator-seed): a failure must repeat.
};

at::Tensor unwritten(at::IntArrayRef shape) { return at::full(shape, NAN, at::kFloat); }

#define EXPECT_CLOSE(actual, expected)                                                                                 \
  EXPECT_TRUE((actual).to(at::kDouble).allclose((expected).to(at::kDouble), 1e-4, 2e-5))

TEST_F(KernelsTest, ExpIsAccurateAndKeepsSpecialValues) {
  for (int step = -8690; step < 8800; ++step) {
    const float x = static_cast<float>(step) * 0.01F;
    ASSERT_NEAR(vectorExp(x) / std::exp(static_cast<double>(x)), 1, 2.4e-7) << x;
  }
  EXPECT_EQ(vectorExp(0), 1);
  EXPECT_EQ(vectorExp(-INFINITY), 0);
  EXPECT_EQ(vectorExp(-3e38F), 0);
  EXPECT_TRUE(std::isnan(vectorExp(NAN)));
}

TEST_F(KernelsTest, ASignalDoesNotHarmAMatmul) {
  if (kOneDnnGemm.multiply == nullptr)
    GTEST_SKIP() << "this build has no oneDNN";
  struct sigaction before = {};
  struct sigaction action = {};
  // The handler overwrites whatever lies below the stack pointer.
  action.sa_handler = [](int /*signal*/) {
    std::array<char, 64 << 10> frame;
    ::explicit_bzero(frame.data(), frame.size());
  };
  action.sa_flags = SA_RESTART;
  ASSERT_EQ(::sigaction(SIGUSR1, &action, &before), 0);
  // With rows this long, oneDNN's kernel moves the stack pointer into a buffer.
  const at::Tensor a = at::randint(4, {64, 256}, at::kFloat);
  const at::Tensor b = at::randint(4, {256, 64}, at::kFloat);
  const at::Tensor expected = a.mm(b);
  {
    const std::jthread sender([receiver = ::pthread_self()](const std::stop_token &stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(100)))
        ::pthread_kill(receiver, SIGUSR1);
    });
    for (int round = 0; round < 5000; ++round) {
      const Results results = {unwritten({64, 64})};
      ASSERT_TRUE(matmul(kOneDnnGemm, {Arguments{a, b}, results}));
      ASSERT_TRUE(results[0].equal(expected));
    }
  }
  ::sigaction(SIGUSR1, &before, nullptr);
}

TEST_F(KernelsTest, MatmulsTakeAnyStrides) {
  for (int round = 0; round < 300; ++round) {
    const Gemm gemm = std::array{kOwnGemm, kAtenGemm, kOneDnnGemm}.at(round % 3);
    if (gemm.multiply == nullptr)
      continue;
    const int64_t count = draw(1, 3);
    const at::Tensor a = matrices(count, draw(1, 9), draw(1, 9));
    const at::Tensor b = matrices(count, a.size(2), draw(1, 9));
    const at::Tensor bias = at::randn({b.size(2)});
    const at::Tensor out = unwritten({count, a.size(1), b.size(2)});
    ASSERT_TRUE(matmul(gemm, {Arguments{a, b}, Results{out}}));
    EXPECT_CLOSE(out, a.matmul(b));
    ASSERT_TRUE(addMatmul(gemm, {Arguments{bias, a[0], b[0], 0.5, 2}, Results{out[0]}}));
    EXPECT_CLOSE(out[0], (bias * 0.5) + (a[0].mm(b[0]) * 2));
  }
}

TEST_F(KernelsTest, MatmulsLeaveEmptyAndDoubleToAten) {
  EXPECT_FALSE(matmul(kOwnGemm, {Arguments{at::randn({2, 0}), at::randn({0, 2})}, Results{unwritten({2, 2})}}));
  const at::Tensor doubles = at::ones({2, 2}, at::kDouble);
  EXPECT_FALSE(matmul(kOwnGemm, {Arguments{doubles, doubles}, Results{doubles.clone()}}));
}

TEST_F(KernelsTest, AttentionAndItsGradientsMatchAutograd) {
  for (int round = 0; round < 48; ++round) {
    SCOPED_TRACE(round);
    const int64_t batch = draw(1, 2);
    const int64_t keyHeads = draw(1, 2);
    const int64_t group = draw(1, 3);
    const int64_t heads = keyHeads * group;
    const int64_t queries = draw(1, 150);
    const int64_t keys = draw(1, 150);
    const bool isCausal = round % 2 == 1;
    const double dropout = round / 2 % 2 == 1 ? 0.3 : 0;
    const at::Tensor query = at::randn({batch, queries, heads, draw(1, 20)}).transpose(1, 2);
    const at::Tensor key = at::randn({batch, keyHeads, query.size(3), keys}).mT();
    const at::Tensor value = at::randn({batch, keyHeads, keys, draw(1, 20)});

    // A Boolean mask hides the last keys from all queries, and all keys from the first.
    at::Tensor visible = at::ones({batch, 1, queries, keys}, at::kBool);
    at::Tensor bias = at::full({1, 1, 1, keys}, 0.0F);
    c10::IValue mask;
    if (round % 3 == 1) {
      visible = at::rand({batch, 1, queries, keys}) > 0.3;
      visible.slice(3, draw(0, keys)).fill_(false);
      visible.select(2, 0).fill_(false);
      mask = visible.expand({batch, heads, queries, keys});
    } else if (round % 3 == 2) {
      bias = at::randn({1, 1, 1, keys});
      mask = bias.expand({batch, heads, queries, keys});
    }
    const auto forward = [&](const at::Tensor &values, double probability) {
      const Results results = {unwritten({batch, heads, queries, values.size(3)}), unwritten({batch, heads, queries}),
                               at::ones({}, at::kLong)};
      EXPECT_TRUE(attention({Arguments{query, key, values, mask, probability, isCausal, 0.4}, results, 42}));
      return results;
    };
    const Results out = forward(value, dropout);
    const at::Tensor incoming = at::randn(out[0].sizes());
    const Results gradients = {unwritten(query.sizes()), unwritten(key.sizes()), unwritten(value.sizes())};
    ASSERT_TRUE(attentionBackward(
        {Arguments{incoming, query, key, value, out[0], out[1], out[2], mask, dropout, isCausal, 0.4}, gradients}));

    // With the identity for values, the output is the probabilities, which shows what was dropped.
    const at::Tensor kept = forward(at::eye(keys).expand({batch, keyHeads, keys, keys}), dropout)[0] != 0;
    Results leaves;
    for (const at::Tensor &tensor : {query, key, value})
      leaves.push_back(tensor.to(at::kDouble).requires_grad_());
    const at::Tensor hidden = (isCausal ? visible.tril() : visible).logical_not();
    const at::Tensor scores = (leaves[0].matmul(leaves[1].repeat_interleave(group, 1).mT()) * 0.4) + bias;
    const at::Tensor probabilities =
        scores.masked_fill(hidden, -1e9).softmax(-1).masked_fill(hidden, 0) * kept / (1 - dropout);
    const at::Tensor expected = probabilities.matmul(leaves[2].repeat_interleave(group, 1));
    expected.backward(incoming.to(at::kDouble));
    EXPECT_CLOSE(out[0], expected);
    for (size_t index = 0; index < leaves.size(); ++index)
      EXPECT_CLOSE(gradients[index], leaves[index].grad());
    const auto seen = hidden.logical_not().expand(kept.sizes()).sum().item<double>();
    EXPECT_NEAR(kept.sum().item<double>(), seen * (1 - dropout),
                dropout == 0 ? 0 : 5 * std::sqrt(seen * dropout * (1 - dropout)));
  }
}

TEST_F(KernelsTest, NarrowAttentionIsThatOfFloatsRounded) {
  for (int round = 0; round < 16; ++round) {
    SCOPED_TRACE(round);
    const at::ScalarType narrow = round % 4 == 0 ? at::kHalf : at::kBFloat16;
    const at::Tensor query = at::randn({2, draw(1, 100), 4, draw(1, 70)}, narrow).transpose(1, 2);
    const at::Tensor key = at::randn({2, 2, draw(1, 100), query.size(3)}, narrow);
    const at::Tensor value = at::randn({2, 2, key.size(2), draw(1, 70)}, narrow);
    const at::Tensor incoming = at::randn({2, 4, query.size(2), value.size(3)}, narrow);
    const at::Tensor bias = at::randn({key.size(2)}, narrow);
    const auto attend = [&](at::ScalarType dtype) {
      const auto like = [&](const at::Tensor &tensor) { return unwritten(tensor.sizes()).to(dtype); };
      const Arguments options = {bias.to(dtype).expand({2, 4, query.size(2), key.size(2)}), 0.0, round % 2 == 1, 0.2};
      const Results out = {like(incoming), unwritten({2, 4, query.size(2)}), at::ones({}, at::kLong)};
      EXPECT_TRUE(attention({withOptions({query.to(dtype), key.to(dtype), value.to(dtype)}, options), out}));
      // Backward starts from the same output in both dtypes.
      const at::Tensor output = value.slice(2, 0, 1).repeat({1, 2, query.size(2), 1}).to(dtype);
      const Arguments saved = {
          incoming.to(dtype), query.to(dtype), key.to(dtype), value.to(dtype), output, out[1], out[2]};
      Results results = {like(query), like(key), like(value)};
      EXPECT_TRUE(attentionBackward({withOptions(saved, options), results}));
      results.push_back(out[0]);
      return results;
    };
    const Results actual = attend(narrow);
    const Results expected = attend(at::kFloat);
    for (size_t index = 0; index < actual.size(); ++index)
      EXPECT_TRUE(actual[index].to(at::kFloat).allclose(expected[index], 1.0 / 256, 2e-5)) << index;
  }
}

TEST_F(KernelsTest, GroupsAndWindowsHideWhatTheirMaskWould) {
  for (int number = 0; number < 2 * AttentionCase::kCount; ++number) {
    SCOPED_TRACE(number);
    // Some problems have no samples, or no tokens.
    const int64_t batch = number % 37 == 36 ? 0 : 2;
    const int64_t queries = number % 31 == 1 ? 0 : draw(1, 200);
    const int64_t keys = number % 7 == 0 ? draw(1, 200) : queries;
    const AttentionCase given(number % AttentionCase::kCount, batch, queries, keys);
    const at::Tensor query = at::randn({batch, 2, queries, 16});
    const at::Tensor key = at::randn({batch, 1, keys, 16});
    const at::Tensor value = at::randn(key.sizes());
    const at::Tensor incoming = at::randn(query.sizes());
    const auto attend = [&](const Arguments &options) {
      const Results out = {unwritten(query.sizes()), unwritten({batch, 2, queries}), at::ones({}, at::kLong)};
      EXPECT_TRUE(attention({withOptions({query, key, value}, options), out, 42}));
      Results results = {unwritten(query.sizes()), unwritten(key.sizes()), unwritten(key.sizes())};
      EXPECT_TRUE(
          attentionBackward({withOptions({incoming, query, key, value, out[0], out[1], out[2]}, options), results}));
      results.push_back(out[0]);
      return results;
    };
    const double dropout = draw(0, 1) == 0 ? 0 : 0.3;
    const bool isCausal = number >= AttentionCase::kCount;
    const Results actual = attend(given.options({batch, 2, queries, keys}, dropout, isCausal));
    // A mask of numbers makes the kernel compute every score.
    Arguments options = given.denseOptions({batch, 2, queries, keys}, dropout, isCausal);
    options[0] = options[0].toTensor().to(at::kFloat).log();
    const Results expected = attend(options);
    for (size_t index = 0; index < actual.size(); ++index)
      EXPECT_CLOSE(actual[index], expected[index]);
  }
}

TEST_F(KernelsTest, DropoutHasItsRateAndDependsOnTheSeedAlone) {
  constexpr int64_t kElements = 200'003;
  const at::Tensor in = at::randn({kElements});
  const auto drop = [&](uint64_t seed) {
    const Results results = {unwritten({kElements}), at::ones({kElements}, at::kBool)};
    EXPECT_TRUE(dropout({Arguments{in, 0.25, true}, results, seed}));
    return results;
  };
  const auto share = [](const at::Tensor &mask) { return mask.to(at::kDouble).mean().item<double>(); };
  const Results first = drop(1);
  const at::Tensor &mask = first[1];
  EXPECT_CLOSE(first[0], in * mask / 0.75);
  EXPECT_NEAR(share(mask), 0.75, 0.005);
  EXPECT_TRUE(drop(1)[1].equal(mask));
  // Other seeds, neighbouring elements and other chunks are independent.
  for (const at::Tensor &other : {drop(2)[1], mask.roll(1), mask.roll(1 << 14)})
    EXPECT_NEAR(share(mask.logical_and(other)), 0.75 * 0.75, 0.005);

  const at::Tensor gradient = unwritten({kElements});
  ASSERT_TRUE(dropoutBackward({Arguments{in, mask, 1 / 0.75}, Results{gradient}}));
  EXPECT_CLOSE(gradient, first[0]);
}

TEST_F(KernelsTest, EmbeddingGradientsAddUpAndSkipPadding) {
  const at::Tensor indices = at::randint(7, {3, 11}, at::kLong);
  const at::Tensor incoming = at::randn({11, 3, 5}).transpose(0, 1);
  const at::Tensor table = unwritten({9, 5});
  ASSERT_TRUE(embeddingBackward({Arguments{incoming, indices, 9, 2, false}, Results{table}}));
  EXPECT_CLOSE(table, at::embedding_dense_backward(incoming, indices, 9, 2, false));
}

/// An update kernel for float32 gradients and float64 weights.
double descend(void *const *tensors, const double *numbers, double scale, int64_t elements) {
  double squares = 0;
  for (int64_t i = 0; i < elements; ++i) {
    const double gradient = static_cast<const float *>(tensors[0])[i] * scale;
    static_cast<double *>(tensors[1])[i] -= numbers[0] * gradient;
    squares += gradient * gradient;
  }
  return squares;
}

TEST_F(KernelsTest, AnUpdateCoversItsRangesAndSumsAlikeOnAnyNumberOfThreads) {
  constexpr int64_t kElements = 90'001;
  const UpdateKernel kernel{&descend};
  const double rate = 0.5;
  const at::Tensor gradients = at::randn({kElements});
  const at::Tensor wide = at::randn({kElements}, at::kDouble);
  const at::Tensor scaled = gradients.to(at::kDouble) / 4;
  const int threadsBefore = at::get_num_threads();
  std::vector<double> sums;
  for (const int threads : {1, 3}) {
    at::set_num_threads(threads);
    const at::Tensor weights = at::full({kElements + 1}, 0, at::kDouble);
    std::array<UpdateRange, 3> ranges = {{{&kernel, kElements, &rate}, {nullptr, kElements}, {nullptr, kElements}}};
    ranges[0].addTensor(gradients.data_ptr(), sizeof(float));
    ranges[0].addTensor(weights.data_ptr(), sizeof(double));
    ranges[1].addTensor(gradients.data_ptr(), sizeof(float));
    ranges[2].addTensor(wide.data_ptr(), sizeof(double));
    sums.push_back(update(ranges, 0.25));
    EXPECT_TRUE(weights.slice(0, 0, kElements).equal(scaled * -rate));
    EXPECT_EQ(weights[kElements].item<double>(), 0);
  }
  at::set_num_threads(threadsBefore);
  EXPECT_EQ(sums[0], sums[1]);
  EXPECT_NEAR(sums[0] / ((scaled.square() * 2) + (wide / 4).square()).sum().item<double>(), 1, 1e-5);
}

TEST_F(KernelsTest, NarrowMatmulsAreRoundedOnce) {
  const at::Tensor a = at::randint(-8, 9, {5, 300}).to(at::kBFloat16);
  const at::Tensor b = at::randint(-8, 9, {1, 7}).to(at::kBFloat16).expand({300, 7});
  const at::Tensor out = unwritten({5, 7}).to(at::kBFloat16);
  for (const Gemm gemm : {kOwnGemm, kAtenGemm}) {
    ASSERT_TRUE(matmul(gemm, {Arguments{a, b}, Results{out.fill_(NAN)}}));
    EXPECT_TRUE(out.equal(a.to(at::kDouble).mm(b.to(at::kDouble)).to(at::kBFloat16)));
  }
}

} // namespace
} // namespace fsdpc::cpu
