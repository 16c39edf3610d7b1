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

TEST_F(AtenOperatorTest, RefusesAResultThatIsEmptyOnOneSideOnly) {
  EXPECT_THAT([&] { call("aten.neg", {x}, {planned({0}, {1})}); }, failsWith("the shape [2, 3] where [0] was traced"));
  EXPECT_THAT([&] { call("aten.neg", {x.narrow(0, 0, 0)}, {planned({2, 3}, {3, 1})}); },
              failsWith("the shape [0, 3] where [2, 3] was traced"));
}

TEST_F(AtenOperatorTest, RefusesAResultOfAnotherDtype) {
  const at::Tensor wide = x.to(at::kDouble);
  const auto isRefused = failsWith("the dtype float64 where float32 was traced");
  EXPECT_THAT([&] { call("aten.mul.Tensor", {wide, x}, {planned({2, 3}, {3, 1})}); }, isRefused);
  EXPECT_THAT([&] { call("aten.sum", {wide, {}}, {planned({}, {})}); }, isRefused);
  EXPECT_THAT([&] { call("aten.cumsum", {wide, 1, {}}, {planned({2, 3}, {3, 1})}); }, isRefused);
  EXPECT_THAT([&] { call("aten.cumsum", {wide, 1, {}}, {planned({2, 3}, {1, 2})}); }, isRefused);
  EXPECT_THAT([&] { call("aten.tril", {wide, 0}, {planned({2, 3}, {3, 1})}); }, isRefused);
  EXPECT_THAT([&] { call("aten.eq.Tensor", {x, x}, {planned({2, 3}, {3, 1})}); }, failsWith("the dtype bool"));
}

TEST_F(AtenOperatorTest, WidensAGradientThatOlderExportsTracedWider) {
  const at::Tensor narrow = x.to(at::kBFloat16);
  call("aten.mse_loss_backward", {x * 0 + 1, narrow, x * 0, at::Reduction::None}, {planned({2, 3}, {1, 2})});
  EXPECT_THAT(memory, testing::ElementsAre(0, 6, 2, 8, 4, 10));
}

TEST_F(AtenOperatorTest, KeepsTheDefaultDtypeOfTheProcessThatTraced) {
  const at::Tensor result = x.to(at::kDouble);
  call("aten.div.Scalar", {x.to(at::kLong), 2}, {result});
  EXPECT_EQ(result.sum().item<double>(), 7.5);
}

} // namespace
} // namespace fsdpc
