// The PTX of runtime/device/cuda/Kernels.cu on the interpreter, against ATen.

#include "runtime/device/cuda/KernelBlocks.h"
#include "runtime/device/cuda/UpdateLaunches.h"
#include "runtime/support/Dtype.h"
#include "test/ptx/Ptx.h"

#include <ATen/Context.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <fstream>
#include <sstream>

namespace fsdpc::cuda {
namespace {

const ptx::Module &ownKernels() {
  static const ptx::Module kModule = [] {
    std::stringstream image;
    image << std::ifstream(FSDPC_KERNEL_IMAGE, std::ios::binary).rdbuf();
    const std::string bytes = image.str();
    return ptx::Module(std::string_view(bytes).substr(bytes.find(".version ")));
  }();
  return kModule;
}

using Span = std::span<const std::byte>;

Span spanOf(const at::Tensor &flat) { return {static_cast<const std::byte *>(flat.const_data_ptr()), flat.nbytes()}; }
template <typename T> Span spanOf(const T *value) { return std::as_bytes(std::span(value, 1)); }

/// The kernel may touch only `reachable`.
template <typename... Arguments>
void interpret(const char *name, int64_t blocks, int threads, const std::vector<Span> &reachable,
               Arguments... arguments) {
  const ptx::Kernel *kernel = ownKernels().find(name);
  ASSERT_NE(kernel, nullptr);
  ASSERT_TRUE(std::ranges::equal(kernel->parameters, std::array{sizeof(Arguments)...}, {}, &ptx::Parameter::bytes));
  void *const pointers[] = {static_cast<void *>(&arguments)...};
  const auto allows = [&](const void *address, size_t bytes, bool /*writes*/) {
    const auto *first = static_cast<const std::byte *>(address);
    for (const Span &span : reachable)
      if (span.data() <= first && first + bytes <= span.data() + span.size())
        return true;
    return false;
  };
  kernel->launch({{static_cast<uint32_t>(blocks)}, {static_cast<uint32_t>(threads)}, pointers, 0, allows});
}

/// A copy that starts `offset` elements after an aligned address.
at::Tensor shifted(const at::Tensor &flat, int64_t offset) {
  return flat.new_empty({offset + flat.numel()}).narrow(0, offset, flat.numel()).copy_(flat);
}

TEST(CudaKernels, SquaresAreSummedAtAnyOffsetUnlessTheStepIsSkipped) {
  at::manual_seed(0);
  const double scale = 0.25;
  std::vector<at::Tensor> gradients;
  std::vector<UpdateRange> ranges;
  std::vector<Span> reachable = {spanOf(&scale)};
  double expected = 0;
  for (int64_t number = 0; number < 100; ++number) {
    const int64_t elements = number % 50 < 2 ? FSDPC_UPDATE_BLOCK_ELEMENTS + 301 : 7 * (number - 2);
    const at::Tensor &gradient =
        gradients.emplace_back(shifted(at::randn({elements}, number % 5 == 0 ? at::kDouble : at::kFloat), number % 4));
    ranges.emplace_back(nullptr, elements).addTensor(gradient.data_ptr(), gradient.element_size());
    reachable.push_back(spanOf(gradient));
    expected += gradient.to(at::kDouble).mul(scale).square().sum().item<double>();
  }
  const std::vector<UpdateLaunch> launches = launchesFor(ranges);
  ASSERT_EQ(launches.size(), 3);
  const auto sumUnless = [&](const double *skip) {
    double total = 0;
    for (const UpdateLaunch &launch : launches) {
      const at::Tensor partials = at::full({launch.blocks}, NAN, at::kDouble);
      reachable.insert(reachable.end(), {spanOf(partials), spanOf(skip != nullptr ? skip : &scale)});
      interpret(launch.gradientBytes == sizeof(double) ? "fsdpc_squares_f64" : "fsdpc_squares_f32", launch.blocks,
                kBlockThreads, reachable, launch.table, &scale, skip, partials.data_ptr());
      double sum = NAN;
      interpret("fsdpc_sum", 1, kBlockThreads, {spanOf(partials), spanOf(&sum)}, partials.data_ptr(), partials.numel(),
                &sum);
      total += sum;
    }
    return total;
  };
  EXPECT_NEAR(sumUnless(nullptr) / expected, 1, 1e-6);
  const double one = 1;
  EXPECT_EQ(sumUnless(&one), 0);
}

TEST(CudaKernels, ALaunchTakesTheRangesOfOneKernelThatFitInItsTable) {
  const std::array<UpdateKernel, 2> kernels;
  std::array<float, kMaxUpdateTensors> data = {};
  std::vector<UpdateRange> ranges;
  for (size_t number = 0; number < 60; ++number) {
    ranges.emplace_back(&kernels[number % 2], FSDPC_UPDATE_BLOCK_ELEMENTS + 1);
    for (float &tensor : std::span(data).first(number % 2 == 0 ? kMaxUpdateTensors : 2))
      ranges.back().addTensor(&tensor, sizeof(float));
  }
  const std::vector<UpdateLaunch> launches = launchesFor(ranges);
  ASSERT_EQ(launches.size(), 3);
  EXPECT_EQ(launches[0].ranges, 24);
  EXPECT_EQ(launches[1].ranges, 30);
  EXPECT_EQ(launches[2].kernel, kernels.data());
  EXPECT_EQ(launches[2].blocks, 12);
  EXPECT_EQ(launches[1].table.first_blocks[29], 58);
  EXPECT_EQ(launches[1].table.words[4 + FSDPC_UPDATE_WORD_TENSORS + 1], reinterpret_cast<int64_t>(&data[1]));
}

TEST(CudaKernels, RoundingIsAtensAtAnyOffset) {
  at::manual_seed(0);
  for (const int64_t count : {int64_t{1}, int64_t{21}, kRoundedPerBlock + 9}) {
    for (const auto &[from, to] : {std::pair(0, 0), {3, 3}, {1, 5}, {2, 0}, {0, 7}}) {
      const at::Tensor source = shifted(at::randn({count}), from);
      for (int64_t i = 1; const float special : {INFINITY, NAN, -0.0F, 1e-40F, 0x1.01p0F, 0x1.03p0F, 0x1.fffffep127F})
        source[(2 * i++) % count].fill_(special);
      const at::Tensor target = shifted(at::full({count}, 7, at::kBFloat16), to);
      interpret("fsdpc_round", (count + kRoundedPerBlock - 1) / kRoundedPerBlock, kBlockThreads,
                {spanOf(source), spanOf(target)}, target.data_ptr(), source.data_ptr(), count);
      EXPECT_TRUE(target.allclose(source.to(at::kBFloat16), 0, 0, /*equal_nan=*/true)) << count << from << to;
    }
  }
}

TEST(CudaKernels, ColumnsAreSummedAtAnySize) {
  at::manual_seed(0);
  for (const auto &[rows, columns] : {std::pair(1, 1), {5, 8}, {127, 13}, {528, 19}}) {
    const at::Tensor matrix = at::randn({rows, columns});
    const at::Tensor sums = at::full({columns}, NAN);
    interpret("fsdpc_sum_columns", (columns + kSummedColumns - 1) / kSummedColumns, kMaxBlockThreads,
              {spanOf(matrix), spanOf(sums)}, sums.data_ptr(), matrix.data_ptr(), rows, columns);
    EXPECT_TRUE(sums.allclose(matrix.sum(0), 1e-5, 1e-5)) << rows << " x " << columns;
  }
}

constexpr int64_t kIgnoredLabel = -100;

/// Overwrites the logits, and returns the rows' losses.
at::Tensor interpretLoss(const at::Tensor &logits, const at::Tensor &labels, int threads, bool wantsGradient = true) {
  at::Tensor losses = at::full({logits.size(0)}, 7, at::kDouble);
  std::vector<Span> reachable = {spanOf(losses)};
  for (int64_t row = 0; row < logits.size(0); ++row)
    reachable.insert(reachable.end(), {spanOf(logits[row]), spanOf(labels[row])});
  interpret(logits.scalar_type() == at::kFloat ? "fsdpc_loss_f32" : "fsdpc_loss_bf16", logits.size(0), threads,
            reachable,
            LossRows{logits.data_ptr(), logits.stride(0), labels.const_data_ptr<int64_t>(), labels.stride(0),
                     kIgnoredLabel, losses.data_ptr<double>(), static_cast<int>(logits.size(1)), wantsGradient});
  return losses;
}

/// The oracle is autograd in float64. A gradient in bfloat16 may be off by its rounding, and by no more.
void expectAtensLoss(const at::Tensor &logits, const at::Tensor &labels, int threads) {
  const at::Tensor exact = logits.to(at::kDouble).requires_grad_();
  const at::Tensor expected = at::cross_entropy_loss(exact, labels, {}, at::Reduction::None, kIgnoredLabel);
  expected.sum().backward();
  const at::Tensor before = logits.clone();
  EXPECT_TRUE(interpretLoss(logits, labels, threads, false).allclose(expected.detach(), 1e-6, 1e-6, true));
  EXPECT_TRUE(logits.allclose(before, 0, 0, true));
  EXPECT_TRUE(interpretLoss(logits, labels, threads).allclose(expected.detach(), 1e-6, 1e-6, true));
  // Only at the label, where 1 is subtracted, does float32 lose the digits of a small gradient.
  const at::Tensor slack =
      at::full(logits.sizes(), 1e-37, at::kDouble).scatter_(1, labels.clamp_min(0).unsqueeze(1), 3e-7);
  const double relative = 1e-5 + (logits.scalar_type() == at::kFloat ? 0 : 0x1p-8);
  const at::Tensor actual = logits.to(at::kDouble);
  EXPECT_TRUE(actual.isnan().equal(exact.grad().isnan()));
  EXPECT_FALSE(actual.sub(exact.grad()).abs().gt(slack.add(exact.grad().abs(), relative)).any().item<bool>());
}

class CudaLoss : public testing::TestWithParam<Dtype> {
  void SetUp() override { at::manual_seed(0); }
};
INSTANTIATE_TEST_SUITE_P(, CudaLoss, testing::Values(at::kFloat, at::kBFloat16),
                         [](const auto &info) { return c10::toString(info.param); });

TEST_P(CudaLoss, MatchesAtenAtEveryWidthAndAlignment) {
  for (const auto &[classes, threads] :
       {std::pair(1, 32), {3, 32}, {8, 32}, {15, 32}, {512, 32}, {777, 32}, {1025, 64}, {1025, 1024}, {50257, 1024}}) {
    // An odd distance between the rows puts each of eight at another offset.
    const int64_t rows = classes > 10000 ? 3 : 9;
    const at::Tensor logits = at::randn({rows, classes | 1}).mul(4).to(GetParam()).narrow(1, 0, classes);
    const at::Tensor labels = at::randint(classes, {rows, 2}, at::kLong).select(1, 0);
    labels[0].fill_(kIgnoredLabel);
    labels[1].fill_(0);
    labels[2].fill_(classes - 1);
    SCOPED_TRACE(classes);
    expectAtensLoss(logits, labels, threads);
  }
}

TEST_P(CudaLoss, MatchesAtenOnHugeAndNonFiniteLogits) {
  const at::Tensor logits = at::randn({13, 1101});
  const at::Tensor labels = at::full({13}, 1000, at::kLong);
  logits[0].add_(3e4);
  logits[1].mul_(1e30);
  logits[2].fill_(-3e38)[1000].fill_(3e38);
  logits[3].slice(0, 0, 999).fill_(-INFINITY);
  logits[4][1000].fill_(-INFINITY);
  logits[5].fill_(-INFINITY);
  logits[6][17].fill_(INFINITY);
  logits[7][17].fill_(NAN);
  logits[8][1100].fill_(NAN);
  logits[9][1000].fill_(40);
  logits[10].fill_(-INFINITY);
  logits[11][17].fill_(NAN);
  logits[12].slice(0, 5).fill_(-INFINITY);
  labels.slice(0, 10).fill_(kIgnoredLabel);
  expectAtensLoss(logits.to(GetParam()), labels, 64);
}

TEST_P(CudaLoss, MarksALabelOutsideTheClassesAndStaysInItsRow) {
  const at::Tensor labels = at::full({3}, 40, at::kLong);
  labels[1].fill_(-1);
  labels[2].fill_(int64_t{1} << 32);
  EXPECT_TRUE(interpretLoss(at::randn({3, 40}).to(GetParam()), labels, 32).isneginf().all().item<bool>());
}

} // namespace
} // namespace fsdpc::cuda
