// The fused loss and the sums of matmuls, on the CPU's own matmul and on ATen's, which CUDA uses.

#include "runtime/device/Matmuls.h"
#include "runtime/device/cpu/kernels/Kernels.h"

#include <ATen/Context.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <ATen/ops/full.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <gmock/gmock.h>

namespace fsdpc {
namespace {

using Arguments = std::vector<c10::IValue>;
using Results = std::vector<at::Tensor>;

class Matmuls : public testing::TestWithParam<bool> {
protected:
  void SetUp() override { at::manual_seed(0); }
  static Kernel kernel(std::string_view op) {
    return GetParam() ? findMatmulKernel(op, multiplyWithAten, cpu::rowLoss)
                      : findMatmulKernel(op, std::bind_front(cpu::multiplyInFloat, cpu::kOwnGemm), cpu::rowLoss);
  }
  static at::Tensor unwritten(at::IntArrayRef shape) { return at::full(shape, NAN); }
};
INSTANTIATE_TEST_SUITE_P(, Matmuls, testing::Bool(), [](const auto &info) { return info.param ? "Aten" : "Cpu"; });

TEST_P(Matmuls, TheChunkedLossAndItsGradientsMatchAutograd) {
  const at::Tensor input = at::randn({11, 5}).requires_grad_();
  const at::Tensor weights = at::randn({37, 5}).requires_grad_();
  const at::Tensor bias = at::randn({37}).requires_grad_();
  const at::Tensor labels = at::randint(37, {11}, at::kLong);
  labels[4].fill_(-100);
  const at::Tensor loss = at::cross_entropy_loss(bias.addmm(input, weights.t()), labels, {}, at::Reduction::Sum);
  loss.backward();

  const Results results = {unwritten({}),
                           unwritten({4, GetParam() ? 64 : 37}),
                           unwritten({11}).to(at::kDouble),
                           unwritten({11, 5}),
                           unwritten({37, 5}),
                           unwritten({37})};
  const Arguments arguments = {
      input.detach(), weights.detach().t(), bias.detach(), labels, -100, c10::List<bool>({true, true, true})};
  ASSERT_TRUE(kernel("fsdpc.linear_cross_entropy")({arguments, results}));
  for (const auto &[number, expected] :
       {std::pair(0, loss.detach()), {3, input.grad()}, {4, weights.grad()}, {5, bias.grad()}})
    EXPECT_TRUE(results[number].allclose(expected, 1e-5, 1e-6)) << "result " << number;

  labels[7].fill_(37);
  EXPECT_THROW(kernel("fsdpc.linear_cross_entropy")({arguments, results}), c10::Error);
  // A GPU's row loss cannot throw, and marks the row instead.
  const RowLoss marks = [](const at::Tensor &, const at::Tensor &ofRows, int64_t, bool, const at::Tensor &losses) {
    losses.fill_(1).masked_fill_(ofRows.eq(37), -INFINITY);
  };
  EXPECT_THAT([&] { findMatmulKernel("fsdpc.linear_cross_entropy", multiplyWithAten, marks)({arguments, results}); },
              testing::ThrowsMessage<c10::Error>(testing::HasSubstr("a label is outside the loss's classes")));
}

TEST_P(Matmuls, AMatmulAddsToACopyOrInPlace) {
  const at::Tensor addend = at::randn({3, 7});
  const at::Tensor a = at::randn({3, 5});
  const at::Tensor b = at::randn({7, 5}).t();
  const at::Tensor expected = addend.addmm(a, b);
  for (const at::Tensor &result : {unwritten({3, 7}), addend}) {
    ASSERT_TRUE(kernel("fsdpc.add_product")({Arguments{addend, a, b}, Results{result}}));
    EXPECT_TRUE(result.allclose(expected, 1e-5, 1e-6));
  }
}

TEST_P(Matmuls, AMatmulOfBFloat16LandsInFloat) {
  const at::Tensor a = at::randn({3, 5}).to(at::kBFloat16);
  const at::Tensor b = at::randn({5, 7}).to(at::kBFloat16);
  const at::Tensor result = unwritten({3, 7});
  ASSERT_TRUE(kernel("fsdpc.product")({Arguments{a, b}, Results{result}}));
  EXPECT_TRUE(result.allclose(a.to(at::kFloat).mm(b.to(at::kFloat)), 1.0 / 256, 1e-6));
}

TEST(WidenedMatmuls, LargeMatricesAreTakenInPartsAndRoundedOnce) {
  for (const auto [rows, terms, columns] :
       {std::array{1201, 3, 1999}, {2, 700001, 3}, {3, 1001, 2201}, {2201, 1001, 3}}) {
    const at::Tensor a = at::randint(-2, 3, {rows, terms}).to(at::kBFloat16);
    const at::Tensor b = at::randint(-2, 3, {columns, terms}).to(at::kBFloat16).t();
    for (const at::ScalarType dtype : {at::kBFloat16, at::kFloat}) {
      const at::Tensor out = at::ones({rows, columns}, dtype);
      cpu::multiplyInFloat(cpu::kAtenGemm, out, a, b, /*adds=*/true);
      EXPECT_TRUE(out.equal(a.to(at::kFloat).mm(b.to(at::kFloat)).add(1).to(dtype))) << rows << " x " << columns;
    }
  }
}

TEST_P(Matmuls, RowsAddUpExceptForThePadding) {
  const at::Tensor table = at::randn({4, 3});
  const at::Tensor rows = at::randn({2, 9, 3});
  const at::Tensor indices = at::randint(4, {2, 9}, at::kLong);
  const at::Tensor expected = table.add(at::embedding_dense_backward(rows, indices, 4, 2, false));
  ASSERT_TRUE(kernel("fsdpc.add_rows")({Arguments{table, rows, indices, 2}, Results{table}}));
  EXPECT_TRUE(table.allclose(expected, 1e-5, 1e-6));
}

} // namespace
} // namespace fsdpc
