// The PTX of runtime/device/cuda/Kernels.cu on the interpreter, against ATen and the CPU's own kernels.

#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/device/cuda/KernelBlocks.h"
#include "runtime/support/Dtype.h"
#include "test/ptx/Ptx.h"

#include <ATen/Context.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/rand.h>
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

/// Every rule on every dtype, in more ranges than one launch takes.
struct UpdatedRanges {
  UpdatedRanges() {
    at::manual_seed(0);
    const UpdateCoefficients<double> c{0.98, 0.01, 0.1, 0.9, 0.2, 0.95, 0.05, 2, 1e-3, 0.3, 0.7};
    for (const UpdateRule rule : {UpdateRule::Adam, UpdateRule::Plain, UpdateRule::Momentum, UpdateRule::Direction})
      steps.push_back({rule, c});
    for (const UpdateStep &step : steps) {
      for (const Dtype dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}) {
        add(step, dtype, 0, 0, -1);
        add(step, dtype, 2, 1, -1);
        add(step, dtype, 1024, 0, -1);
        add(step, dtype, &step == steps.data() ? kUpdatedPerBlock + 302 : 302, 3, -1);
      }
    }
    // One array at a time is out of step with the others.
    for (int array = 0; array < 6; ++array)
      for (const Dtype dtype : {at::kFloat, at::kBFloat16})
        add(steps[0], dtype, 300, 2, array);
  }

  void add(const UpdateStep &step, Dtype dtype, int64_t elements, int64_t offset, int oddArray) {
    int array = 0;
    const auto make = [&](const at::Tensor &values, bool isUsed) {
      void *data = tensors.emplace_back(shifted(values, offset + (array++ == oddArray ? 1 : 0))).data_ptr();
      return isUsed ? data : nullptr;
    };
    const auto draw = [&] { return at::rand({elements}, gradientDtypeOf(dtype)); };
    const at::Tensor master = draw();
    const at::Tensor weights = master.to(dtype).clone();
    // A weight that the user has written counts, and not its master.
    if (step.rule != UpdateRule::Direction)
      weights.slice(0, 0, 1).fill_(2);
    const bool rounds = dtype == at::kFloat && elements != 1024;
    ranges.push_back({&step, dtype, elements, make(weights, true), make(draw(), true),
                      make(draw(), step.rule != UpdateRule::Plain), make(draw(), step.rule == UpdateRule::Adam),
                      static_cast<float *>(make(master, isNarrow(dtype))),
                      static_cast<at::BFloat16 *>(make(at::full({elements}, 7, at::kBFloat16), rounds))});
  }

  /// Returns the sum of squares.
  double runKernels(GradientScale scale, bool changes) const {
    std::vector<Span> reachable = {std::as_bytes(std::span(steps)), spanOf(scale.count), spanOf(scale.squares),
                                   spanOf(scale.loss)};
    for (const at::Tensor &tensor : tensors)
      reachable.push_back(spanOf(tensor));
    double total = 0;
    for (const RangeTable &table : tablesFor(ranges)) {
      const at::Tensor partials = at::full({table.blocks()}, NAN, at::kDouble);
      reachable.push_back(spanOf(partials));
      interpret("fsdpc_update", table.blocks(), kBlockThreads, reachable, table, scale, changes, partials.data_ptr());
      double sum = NAN;
      interpret("fsdpc_sum", 1, kBlockThreads, {spanOf(partials), spanOf(&sum)}, partials.data_ptr(), partials.numel(),
                &sum);
      total += sum;
    }
    return total;
  }

  void expectCloseTo(const UpdatedRanges &other, double tolerance) const {
    for (size_t number = 0; number < tensors.size(); ++number) {
      // A last bit of the master may tip its rounding.
      const double allowed = isNarrow(tensors[number].scalar_type()) && tolerance > 0 ? 0x1p-7 : tolerance;
      EXPECT_TRUE(tensors[number].allclose(other.tensors[number], allowed, tolerance)) << number;
    }
  }

  std::vector<UpdateStep> steps;
  std::vector<at::Tensor> tensors;
  std::vector<UpdateRange> ranges;
};

TEST(CudaKernels, TheUpdateGivesWhatTheCpusGives) {
  const UpdatedRanges gpu;
  const UpdatedRanges host;
  ASSERT_EQ(tablesFor(gpu.ranges).size(), 2);
  const double count = 4;
  const double squares = 9;
  const GradientScale scale{&count, &squares, 1.5, &count};
  EXPECT_NEAR(gpu.runKernels(scale, true) / cpu::update(host.ranges, scale.factor()), 1, 1e-6);
  gpu.expectCloseTo(host, 1e-6);
  for (const UpdateRange &range : gpu.ranges)
    if (range.rounded != nullptr && range.step->rule != UpdateRule::Direction) {
      for (int64_t i = 0; i < range.elements; ++i)
        ASSERT_EQ(range.rounded[i].x, at::BFloat16(static_cast<float *>(range.weights)[i]).x);
    }
}

TEST(CudaKernels, TheUpdateChangesNothingWhenItMeasuresOrSkips) {
  const UpdatedRanges gpu;
  const UpdatedRanges host;
  EXPECT_NEAR(gpu.runKernels({}, false) / cpu::sumSquares(host.ranges, 1), 1, 1e-6);
  const double one = 1;
  const double infinity = INFINITY;
  EXPECT_EQ(gpu.runKernels({&one, &one, 0, &infinity}, true), 0);
  gpu.expectCloseTo(host, 0);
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
