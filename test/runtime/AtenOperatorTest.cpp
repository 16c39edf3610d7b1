#include "runtime/exec/AtenOperator.h"
#include "test/runtime/Helpers.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/from_blob.h>

namespace fsdpc {
namespace {

/// Like the arena, its memory can neither move nor grow.
class AtenOperatorTest : public testing::Test {
protected:
  at::Tensor planned(at::IntArrayRef sizes, at::IntArrayRef strides) {
    return at::from_blob(memory.data(), sizes, strides, at::kFloat);
  }
  static void call(std::string_view name, const std::vector<c10::IValue> &arguments,
                   const std::vector<at::Tensor> &results) {
    AtenOperator::find(name).value().call(arguments, results);
  }

  std::array<float, 6> memory = {};
  const at::Tensor x = at::arange(6, at::kFloat).view({2, 3});
};

TEST_F(AtenOperatorTest, KnowsOnlyWhatLibTorchHas) {
  EXPECT_FALSE(AtenOperator::find("aten.no_such_operator"));
  EXPECT_FALSE(AtenOperator::find("aten.add.NoSuchOverload"));
  EXPECT_FALSE(AtenOperator::find("add"));
}

TEST_F(AtenOperatorTest, WritesInTheTracedLayout) {
  call("aten.neg", {x}, {planned({2, 3}, {1, 2})});
  EXPECT_THAT(memory, testing::ElementsAre(0, -3, -1, -4, -2, -5));
  call("aten.cumsum", {x, 1, {}}, {planned({2, 3}, {1, 2})});
  EXPECT_THAT(memory, testing::ElementsAre(0, 3, 1, 7, 3, 12));
}

TEST_F(AtenOperatorTest, LeavesTheArgumentOfAnInPlaceOperatorAlone) {
  call("aten.mul_.Scalar", {x, 2}, {planned({2, 3}, {3, 1})});
  EXPECT_THAT(memory, testing::ElementsAre(0, 2, 4, 6, 8, 10));
  EXPECT_EQ(x.sum().item<float>(), 15);
}

TEST_F(AtenOperatorTest, StaysInsideAResultThatAnOverloadWouldUseAsScratch) {
  call("aten.binary_cross_entropy", {x * 0 + 0.5, x * 0, {}, at::Reduction::Sum}, {planned({}, {})});
  EXPECT_THAT(memory, testing::ElementsAre(testing::FloatNear(6 * std::log(2.0F), 1e-5), 0, 0, 0, 0, 0));
}

TEST_F(AtenOperatorTest, RefusesAResultOfAnotherShape) {
  EXPECT_THAT([&] { call("aten.neg", {x}, {planned({3, 2}, {2, 1})}); },
              failsWith("the shape [2, 3] where [3, 2] was traced"));
}

} // namespace
} // namespace fsdpc
