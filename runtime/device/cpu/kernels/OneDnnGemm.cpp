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

void oneDnnGemm(float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  static const auto sgemm = loadSgemm();
  const dnnl_status_t status = sgemm(a.isTransposed ? 'T' : 'N', b.isTransposed ? 'T' : 'N', c.rows, c.columns,
                                     a.columns, alpha, a.data, a.leading, b.data, b.leading, beta, c.data, c.leading);
  if (status != dnnl_success)
    throw Error("oneDNN's matmul failed with status ", status);
}

} // namespace fsdpc::cpu
