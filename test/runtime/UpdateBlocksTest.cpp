// The CUDA update kernel's threads, one after another on the CPU, against the CPU's own kernel.

#include "runtime/cuda/UpdateBlocks.h"
#include "runtime/cpu/kernels/Kernels.h"
#include "runtime/support/Dtype.h"

#include <ATen/Context.h>
#include <ATen/ops/rand.h>
#include <gtest/gtest.h>

namespace fsdpc::cuda {
namespace {

/// Every rule on every dtype, in more ranges than one launch takes, each with an element beyond its end.
struct Ranges {
  Ranges() {
    at::manual_seed(0);
    const UpdateCoefficients<double> c{0.98, 0.01, 0.1, 0.9, 0.2, 0.95, 0.05, 2, 1e-3, 0.3, 0.7};
    for (const UpdateRule rule : {UpdateRule::Adam, UpdateRule::Plain, UpdateRule::Momentum, UpdateRule::Direction})
      steps.push_back({rule, c});
    for (const UpdateStep &step : steps)
      for (const Dtype dtype : {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf})
        for (const int64_t elements : {int64_t{0}, int64_t{1}, int64_t{1025}, kBlockElements, kBlockElements + 300})
          add(step, dtype, elements);
  }

  void add(const UpdateStep &step, Dtype dtype, int64_t elements) {
    const auto make = [&](const at::Tensor &values) { return tensors.emplace_back(values).data_ptr(); };
    const auto draw = [&] { return at::rand({elements + 1}, gradientDtypeOf(dtype)); };
    const at::Tensor master = draw();
    const at::Tensor weights = master.to(dtype).clone();
    weights[0].fill_(2);
    ranges.push_back({&step, dtype, elements, make(weights), make(draw()), make(draw()), make(draw()),
                      static_cast<float *>(make(master))});
  }

  double runThreads(GradientScale scale, bool changes) const {
    double squares = 0;
    for (const RangeTable &table : tablesFor(ranges))
      for (int block = 0; block < table.blocks(); ++block)
        for (int thread = 0; thread < kBlockThreads; ++thread)
          squares += runThread(table, block, thread, scale, changes);
    return squares;
  }

  void expectCloseTo(const Ranges &other, double tolerance) const {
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

TEST(UpdateBlocks, GiveWhatTheCpuKernelGives) {
  const Ranges gpu;
  const Ranges host;
  ASSERT_EQ(tablesFor(gpu.ranges).size(), 2);
  const double count = 4;
  const double squares = 9;
  const GradientScale scale{&count, &squares, 1.5, &count};
  EXPECT_NEAR(gpu.runThreads(scale, true) / cpu::update(host.ranges, scale.factor()), 1, 1e-6);
  gpu.expectCloseTo(host, 1e-6);
}

TEST(UpdateBlocks, ChangeNothingWhenTheyMeasureOrSkip) {
  const Ranges gpu;
  const Ranges host;
  EXPECT_NEAR(gpu.runThreads({}, false) / cpu::sumSquares(host.ranges, 1), 1, 1e-6);
  const double one = 1;
  const double infinity = INFINITY;
  EXPECT_EQ(gpu.runThreads({&one, &one, 0, &infinity}, true), 0);
  gpu.expectCloseTo(host, 0);
}

} // namespace
} // namespace fsdpc::cuda
