#include "passes/kernels/Library.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

namespace fsdpc {

StringAttr addKernel(OwningOpRef<func::FuncOp> kernel, const Twine &prefix, SymbolTable &kernels) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  kernel->print(stream, OpPrintingFlags().assumeVerified().useLocalScope().enableDebugInfo(false));
  const StringAttr name = StringAttr::get(
      kernel->getContext(), prefix + llvm::utohexstr(llvm::xxh3_64bits(text), /*LowerCase=*/true, /*Width=*/16));
  kernel->setSymNameAttr(name);
  if (kernels.lookup(name) == nullptr)
    kernels.insert(kernel.release());
  return name;
}

} // namespace fsdpc
