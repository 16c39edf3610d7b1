// Compiled without LibTorch's include folder, which holds the headers of another oneDNN.

#include "runtime/cpu/kernels/Gemm.h"
#include "runtime/support/Error.h"

#include <oneapi/dnnl/dnnl.h>
#include <oneapi/dnnl/dnnl_debug.h>

namespace fsdpc::cpu {

void oneDnnGemm(float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  const dnnl_status_t status =
      dnnl_sgemm(a.isTransposed ? 'T' : 'N', b.isTransposed ? 'T' : 'N', c.rows, c.columns, a.columns, alpha, a.data,
                 a.leading, b.data, b.leading, beta, c.data, c.leading);
  if (status != dnnl_success)
    throw Error("oneDNN's matrix product failed: ", dnnl_status2str(status));
}

} // namespace fsdpc::cpu
