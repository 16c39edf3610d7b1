#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/support/Dtype.h"

namespace fsdpc::cpu {
namespace {

/// The last two dimensions of a tensor, if its rows or its columns are contiguous.
std::optional<Factor> asFactor(const at::Tensor &tensor) {
  const int64_t rows = tensor.size(-2);
  const int64_t columns = tensor.size(-1);
  auto *data = static_cast<std::byte *>(tensor.data_ptr());
  const bool isBFloat16 = tensor.scalar_type() == at::kBFloat16;
  // The stride of a dimension of size 1 means nothing.
  if ((columns == 1 || tensor.stride(-1) == 1) && (rows == 1 || tensor.stride(-2) >= columns))
    return Factor{{data, rows, columns, rows == 1 ? columns : tensor.stride(-2), isBFloat16}};
  if ((rows == 1 || tensor.stride(-2) == 1) && (columns == 1 || tensor.stride(-1) >= rows))
    return Factor{{data, columns, rows, columns == 1 ? rows : tensor.stride(-1), isBFloat16}, true};
  return std::nullopt;
}

/// The matrices along a tensor's first dimension, or its only one.
class Matrices {
public:
  explicit Matrices(const at::Tensor &tensor)
      : tensor_(asFactor(tensor) ? tensor : tensor.contiguous()), first_(asFactor(tensor_).value_or(Factor{})) {}

  Factor operator[](int64_t index) const {
    Factor matrix = first_;
    matrix.runs.data += tensor_.dim() == 3 ? index * tensor_.stride(0) * tensor_.element_size() : 0;
    return matrix;
  }

private:
  at::Tensor tensor_;
  Factor first_;
};

bool takes(Gemm gemm, const at::Tensor &tensor) {
  return tensor.scalar_type() == at::kFloat || (gemm.takesBFloat16 && tensor.scalar_type() == at::kBFloat16);
}

bool hasRows(const at::Tensor &out) {
  const std::optional<Factor> matrix = asFactor(out);
  return matrix && !matrix->isTransposed;
}

bool canMultiply(Gemm gemm, const at::Tensor &a, const at::Tensor &b, const at::Tensor &out) {
  return takes(gemm, a) && takes(gemm, b) && takes(gemm, out) && a.numel() != 0 && b.numel() != 0 && hasRows(out) &&
         a.size(-1) == b.size(-2);
}

/// The addend is broadcast to the result.
void multiply(Gemm gemm, const at::Tensor &out, float alpha, const at::Tensor &a, const at::Tensor &b, float beta,
              const at::Tensor &addend) {
  const Matrices left(a);
  const Matrices right(b);
  const Matrices results(out);
  const at::Tensor broadcast = addend.expand_as(out);
  const at::Tensor added = beta == 0 || broadcast.stride(-1) == 1 ? broadcast : out.copy_(broadcast);
  std::vector<Product> products;
  for (int64_t index = 0; index < (out.dim() == 3 ? out.size(0) : 1); ++index) {
    auto *first = static_cast<std::byte *>(added.data_ptr()) + (index * added.stride(0) * added.element_size());
    const Runs rows{first, out.size(-2), out.size(-1), added.stride(-2), added.scalar_type() == at::kBFloat16};
    products.push_back({left[index], right[index], results[index].runs, rows, alpha, beta});
  }
  gemm.multiply(products);
}

void multiplyWidened(Gemm gemm, const at::Tensor &out, const at::Tensor &a, const at::Tensor &b, bool adds) {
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
      multiplyWidened(gemm, halves(out, 0)[half], halves(a, 0)[half], b, adds);
    return;
  }
  if (columns > 0 && columns >= terms) {
    for (const int half : {0, 1})
      multiplyWidened(gemm, halves(out, 1)[half], a, halves(b, 1)[half], adds);
    return;
  }
  const at::Tensor wide = out.to(at::kFloat);
  if (terms == 0)
    multiply(gemm, wide, 1, a.to(at::kFloat), b.to(at::kFloat), adds ? 1 : 0, wide);
  for (int half = 0; terms > 0 && half < 2; ++half)
    multiplyWidened(gemm, wide, halves(a, 1)[half], halves(b, 0)[half], adds || half > 0);
  if (!wide.is_same(out))
    out.copy_(wide);
}

/// Runs a kernel on temporaries in float32 if the library does not take the call's dtype.
template <bool (*kKernel)(Gemm, const KernelCall &)> bool inDtypeOf(Gemm gemm, const KernelCall &call) {
  return takes(gemm, call.results[0]) ? kKernel(gemm, call) : inFloat(std::bind_front(kKernel, gemm), call);
}

bool plain(Gemm gemm, const KernelCall &call) {
  const at::Tensor &a = call.arguments[0].toTensor();
  const at::Tensor &b = call.arguments[1].toTensor();
  if (!canMultiply(gemm, a, b, call.results[0]))
    return false;
  multiply(gemm, call.results[0], 1, a, b, 0, call.results[0]);
  return true;
}

bool withAddend(Gemm gemm, const KernelCall &call) {
  const at::Tensor &addend = call.arguments[0].toTensor();
  const at::Tensor &a = call.arguments[1].toTensor();
  const at::Tensor &b = call.arguments[2].toTensor();
  if (!canMultiply(gemm, a, b, call.results[0]) || !takes(gemm, addend))
    return false;
  multiply(gemm, call.results[0], call.arguments[4].toScalar().toFloat(), a, b, call.arguments[3].toScalar().toFloat(),
           addend);
  return true;
}

/// The ends of the groups cut the rows of a matrix by stacked ones, or the terms of two matrices.
bool inGroups(Gemm gemm, const KernelCall &call) {
  const at::Tensor &a = call.arguments[0].toTensor();
  const at::Tensor &b = call.arguments[1].toTensor();
  const at::Tensor &out = call.results[0];
  if (a.dim() != 2 || !call.arguments[2].isTensor() || call.arguments[3].isTensor() || !canMultiply(gemm, a, b, out))
    return false;
  const bool cutsRows = b.dim() == 3;
  const auto ends = call.arguments[2].toTensor().accessor<int32_t, 1>();
  const Matrices left(a);
  const Matrices right(b);
  const Matrices results(out);
  std::vector<Product> products;
  int64_t begin = 0;
  for (int64_t group = 0; group < ends.size(0); begin = ends[group++]) {
    const int64_t size = ends[group] - begin;
    if (size < 0 || ends[group] > a.size(cutsRows ? 0 : 1))
      return false;
    if (size > 0 && cutsRows)
      products.push_back({left[0].part(begin, size, 0, a.size(1)),
                          right[group],
                          results[0].runs.part(begin, size, 0, out.size(1)),
                          {}});
    else if (size > 0)
      products.push_back(
          {left[0].part(0, a.size(0), begin, size), right[0].part(begin, size, 0, b.size(1)), results[group].runs, {}});
    else if (!cutsRows)
      out[group].zero_();
  }
  if (cutsRows)
    out.slice(0, begin).zero_();
  gemm.multiply(products);
  return true;
}

} // namespace

bool matmul(Gemm gemm, const KernelCall &call) { return inDtypeOf<plain>(gemm, call); }

bool addMatmul(Gemm gemm, const KernelCall &call) { return inDtypeOf<withAddend>(gemm, call); }

bool groupedMatmul(Gemm gemm, const KernelCall &call) { return inDtypeOf<inGroups>(gemm, call); }

void multiplyInFloat(Gemm gemm, const at::Tensor &out, const at::Tensor &a, const at::Tensor &b, bool adds) {
  if (canMultiply(gemm, a, b, out))
    multiply(gemm, out, 1, a, b, adds ? 1 : 0, out);
  else if (a.numel() != 0 && b.numel() != 0)
    multiplyWidened(gemm, out, a, b, adds);
  else if (!adds)
    out.zero_();
}

} // namespace fsdpc::cpu
