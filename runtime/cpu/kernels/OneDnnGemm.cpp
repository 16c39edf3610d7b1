// Compiled without LibTorch's include folder, which holds the headers of another oneDNN.

#include "runtime/cpu/kernels/Gemm.h"
#include "runtime/support/Error.h"

#include <dlfcn.h>
#include <oneapi/dnnl/dnnl.h>

namespace fsdpc::cpu {
namespace {

/// LibTorch contains another oneDNN and exports some of its internals. Linked normally, one copy
/// would run the other's initialisation and be left without kernels. So ours is loaded apart,
/// bound to its own symbols.
decltype(&dnnl_sgemm) loadSgemm() {
  const std::string name = concat("libdnnl.so.", DNNL_VERSION_MAJOR);
  void *library = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  void *function = library != nullptr ? ::dlsym(library, "dnnl_sgemm") : nullptr;
  if (function == nullptr)
    throw Error("cannot load oneDNN: ", ::dlerror());
  return reinterpret_cast<decltype(&dnnl_sgemm)>(function);
}

} // namespace

void oneDnnGemm(float alpha, Matrix a, Matrix b, float beta, Matrix c) {
  static const auto sgemm = loadSgemm();
  const dnnl_status_t status = sgemm(a.isTransposed ? 'T' : 'N', b.isTransposed ? 'T' : 'N', c.rows, c.columns,
                                     a.columns, alpha, a.data, a.leading, b.data, b.leading, beta, c.data, c.leading);
  if (status != dnnl_success)
    throw Error("oneDNN's matrix product failed with status ", status);
}

} // namespace fsdpc::cpu
