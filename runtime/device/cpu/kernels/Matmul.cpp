#include "runtime/device/cpu/kernels/Kernels.h"

#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>

namespace fsdpc::cpu {
namespace {

/// The last two dimensions of a tensor as GEMM takes them, if it can.
std::optional<Matrix> asMatrix(const at::Tensor &tensor) {
  const int64_t rows = tensor.size(-2);
  const int64_t columns = tensor.size(-1);
  auto *data = static_cast<float *>(tensor.data_ptr());
  // The stride of a dimension of size 1 means nothing.
  if ((columns == 1 || tensor.stride(-1) == 1) && (rows == 1 || tensor.stride(-2) >= columns))
    return Matrix{data, rows, columns, rows == 1 ? columns : tensor.stride(-2), false};
  if ((rows == 1 || tensor.stride(-2) == 1) && (columns == 1 || tensor.stride(-1) >= rows))
    return Matrix{data, rows, columns, columns == 1 ? rows : tensor.stride(-1), true};
  return std::nullopt;
}

/// The matrices along a tensor's first dimension, or its only one.
class Matrices {
public:
  explicit Matrices(const at::Tensor &tensor)
      : tensor_(asMatrix(tensor) ? tensor : tensor.contiguous()), first_(asMatrix(tensor_).value_or(Matrix{})) {}

  Matrix operator[](int64_t index) const {
    Matrix matrix = first_;
    matrix.data += index * tensor_.stride(0);
    return matrix;
  }

private:
  at::Tensor tensor_;
  Matrix first_;
};

bool canMultiply(const at::Tensor &a, const at::Tensor &b, const at::Tensor &out) {
  const auto isFloat = [](const at::Tensor &tensor) {
    return tensor.scalar_type() == at::kFloat && tensor.numel() != 0;
  };
  return isFloat(a) && isFloat(b) && isFloat(out) && out.is_contiguous() && a.dim() == out.dim() &&
         b.dim() == out.dim() && a.size(-1) == b.size(-2) && out.size(-2) == a.size(-2) && out.size(-1) == b.size(-1);
}

void multiply(Gemm gemm, float alpha, const at::Tensor &a, const at::Tensor &b, float beta, const at::Tensor &out) {
  const Matrices left(a);
  const Matrices right(b);
  const Matrices results(out);
  const int64_t count = out.dim() == 3 ? out.size(0) : 1;
  const auto multiplyRange = [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      gemm(alpha, left[index], right[index], beta, results[index]);
  };
  // With fewer matmuls than threads, each matmul takes all the threads instead.
  if (count < at::get_num_threads())
    multiplyRange(0, count);
  else
    at::parallel_for(0, count, 1, multiplyRange);
}

at::Tensor asTensor(Matrix matrix) {
  if (matrix.isTransposed)
    return at::from_blob(matrix.data, {matrix.rows, matrix.columns}, {1, matrix.leading}, at::kFloat);
  return at::from_blob(matrix.data, {matrix.rows, matrix.columns}, {matrix.leading, 1}, at::kFloat);
}

} // namespace

void atenGemm(float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  asTensor(c).addmm_(asTensor(a), asTensor(b), beta, alpha);
}

bool matmul(Gemm gemm, const KernelCall &call) {
  const at::Tensor &a = call.arguments[0].toTensor();
  const at::Tensor &b = call.arguments[1].toTensor();
  if (!canMultiply(a, b, call.results[0]))
    return false;
  multiply(gemm, 1, a, b, 0, call.results[0]);
  return true;
}

void multiplyInFloat(Gemm gemm, const at::Tensor &out, const at::Tensor &a, const at::Tensor &b, bool adds) {
  if (a.numel() == 0 || b.numel() == 0) {
    if (!adds)
      out.zero_();
    return;
  }
  // The widened copies stay in the pool, and those of a vocabulary's projection would be the largest blocks there.
  constexpr int64_t kMaxWidenedElements = 1 << 20;
  const auto isLarge = [](const at::Tensor &matrix) {
    return matrix.scalar_type() != at::kFloat && matrix.numel() > kMaxWidenedElements;
  };
  const auto halves = [](const at::Tensor &matrix, int64_t dim) { return matrix.chunk(2, dim); };
  const int64_t rows = isLarge(out) || isLarge(a) ? out.size(0) : 0;
  const int64_t columns = isLarge(out) || isLarge(b) ? out.size(1) : 0;
  const int64_t terms = !isLarge(out) && (isLarge(a) || isLarge(b)) ? a.size(1) : 0;
  if (rows > 0 && rows >= std::max(columns, terms)) {
    for (const int half : {0, 1})
      multiplyInFloat(gemm, halves(out, 0)[half], halves(a, 0)[half], b, adds);
    return;
  }
  if (columns > 0 && columns >= terms) {
    for (const int half : {0, 1})
      multiplyInFloat(gemm, halves(out, 1)[half], a, halves(b, 1)[half], adds);
    return;
  }
  const at::Tensor wide = out.to(at::kFloat);
  if (terms == 0)
    multiply(gemm, 1, a.to(at::kFloat), b.to(at::kFloat), adds ? 1 : 0, wide);
  for (int half = 0; terms > 0 && half < 2; ++half)
    multiplyInFloat(gemm, wide, halves(a, 1)[half], halves(b, 0)[half], adds || half > 0);
  if (!wide.is_same(out))
    out.copy_(wide);
}

bool addMatmul(Gemm gemm, const KernelCall &call) {
  const at::Tensor &a = call.arguments[1].toTensor();
  const at::Tensor &b = call.arguments[2].toTensor();
  if (!canMultiply(a, b, call.results[0]))
    return false;
  call.results[0].copy_(call.arguments[0].toTensor());
  multiply(gemm, call.arguments[4].toScalar().toFloat(), a, b, call.arguments[3].toScalar().toFloat(), call.results[0]);
  return true;
}

} // namespace fsdpc::cpu
