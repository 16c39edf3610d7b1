#include "runtime/device/Parts.h"
#include "runtime/state/Manifest.h"
#include "test/runtime/Helpers.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/full.h>

#include <random>

namespace fsdpc {
namespace {

TEST(Split, CoversEachElementOnce) {
  const Split split{10, 4, 7};
  Shape firsts;
  Shape counts;
  for (int shard = 0; shard < 6; ++shard) {
    firsts.push_back(split.firstIn(shard));
    counts.push_back(split.countIn(shard));
  }
  EXPECT_THAT(firsts, testing::ElementsAre(0, 0, 1, 5, 9, 10));
  EXPECT_THAT(counts, testing::ElementsAre(0, 1, 4, 4, 1, 0));
  EXPECT_EQ((Split{10, 0, 0}.firstIn(3)), 0);
  EXPECT_EQ((Split{10, 0, 0}.countIn(3)), 10);
}

/// A shape of up to four dimensions, a flat range of it that may be empty, and some of its dimensions.
struct RandomPart {
  explicit RandomPart(unsigned seed) {
    std::mt19937 random(seed);
    shape.resize(random() % 5);
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      shape[dim] = 1 + (random() % 4);
      if (random() % 2 == 0)
        dims.push_back(dim);
    }
    first = random() % elementsIn(shape);
    count = random() % (elementsIn(shape) - first + 1);
  }

  /// Small integers of both signs, whose sums are exact in any order.
  static at::Tensor valuesIn(const Shape &shape) {
    return at::arange(elementsIn(shape), Dtype::Float).mul(7).remainder(23).sub(15).view(shape);
  }

  Shape shape;
  Shape dims;
  int64_t first;
  int64_t count;
};

constexpr unsigned kSeeds = 500;

TEST(Parts, ExpandsABroadcastTensor) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const auto [shape, dims, first, count] = RandomPart(seed);
    Shape stored = shape;
    for (const int64_t dim : dims)
      stored[dim] = 1;
    const at::Tensor tensor = RandomPart::valuesIn(stored).expand(shape);
    const at::Tensor part = at::full({count}, NAN, Dtype::Float);
    expandPart(part, tensor, first);
    ASSERT_TRUE(at::equal(part, tensor.flatten().narrow(0, first, count))) << "seed " << seed;
  }
}

TEST(Parts, ReducesAsIfTheRestWereNeutral) {
  for (unsigned seed = 0; seed < 2 * kSeeds; ++seed) {
    const auto [shape, dims, first, count] = RandomPart(seed / 2);
    const bool takesMaximum = seed % 2 == 0;
    const at::Tensor part = RandomPart::valuesIn({count});
    at::Tensor expected = at::full(shape, takesMaximum ? -HUGE_VAL : 0, Dtype::Double);
    expected.view(-1).narrow(0, first, count).copy_(part);
    if (!dims.empty())
      expected = takesMaximum ? expected.amax(dims) : expected.sum(dims);
    const at::Tensor result = at::full({expected.numel()}, NAN, Dtype::Double);
    reducePart(result, part, first, shape, dims, takesMaximum);
    ASSERT_TRUE(at::equal(result, expected.flatten())) << "seed " << seed;
  }
}

TEST(Parts, AMaximumKeepsNan) {
  const at::Tensor part = RandomPart::valuesIn({5});
  part[0].fill_(NAN);
  const at::Tensor result = at::full({1}, 0, Dtype::Double);
  reducePart(result, part, 1, {3, 3}, {0, 1}, /*takesMaximum=*/true);
  EXPECT_TRUE(std::isnan(result.item<double>()));
}

TEST(Parts, RefusesARangeOutsideTheTensor) {
  EXPECT_THAT([] { expandPart(RandomPart::valuesIn({3}), RandomPart::valuesIn({2, 2}), 2); },
              failsWith<c10::Error>("from 2 to 5"));
}

} // namespace
} // namespace fsdpc
