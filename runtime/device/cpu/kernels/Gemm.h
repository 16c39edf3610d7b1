#pragma once

#include "runtime/device/cpu/kernels/Product.h"

#include <span>

namespace fsdpc::cpu {

/// A way to compute products on all threads.
struct Gemm {
  void (*multiply)(std::span<const Product> products);
  /// Otherwise every operand must be float32.
  bool takesBFloat16 = false;
};

/// Its results do not depend on the number of threads.
extern const Gemm kOwnGemm;
extern const Gemm kAtenGemm;
/// Its function is null in a build without oneDNN.
extern const Gemm kOneDnnGemm;

/// A library's out = alpha * a * b + beta * out. The caller has copied any addend to `out`.
void multiplyWithOneDnn(const Product &product);

} // namespace fsdpc::cpu
