// Compiled without LibTorch's include folder, which holds the headers of another oneDNN.

#include "runtime/device/cpu/kernels/Gemm.h"
#include "runtime/support/Error.h"
#include "runtime/support/Module.h"

#include <oneapi/dnnl/dnnl.h>

namespace fsdpc::cpu {
namespace {

/// LibTorch contains another oneDNN and exports some of its internals. Linked normally, one copy
/// would run the other's initialisation and be left without kernels. So ours is loaded apart,
/// bound to its own symbols.
decltype(&dnnl_sgemm) loadSgemm() {
  return reinterpret_cast<decltype(&dnnl_sgemm)>(
      findInModule("libfsdpc_onednn.so", "dnnl_sgemm", "oneDNN", /*isIsolated=*/true));
}

} // namespace

void multiplyWithOneDnn(const Product &product) {
  static const auto sgemm = loadSgemm();
  const auto &[a, b, out, addend, alpha, beta] = product;
  const dnnl_status_t status =
      sgemm(a.isTransposed ? 'T' : 'N', b.isTransposed ? 'T' : 'N', out.count, out.length, product.depth(), alpha,
            a.runs.floats(), a.runs.leading, b.runs.floats(), b.runs.leading, beta, out.floats(), out.leading);
  if (status != dnnl_success)
    throw Error("oneDNN's matmul failed with status ", status);
}

} // namespace fsdpc::cpu
