#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

namespace fsdpc {

enum class OutputKind : uint8_t {
  /// A training executable, with the runtime's `main`.
  Executable,
  /// A shared library, which `Trainer` loads.
  Library,
  /// One object file.
  Object,
  /// The text of the kernels for CUDA.
  Ptx,
};

/// Makes `output` from the bytes of object files. It is replaced whole, or not at all.
llvm::Error link(llvm::ArrayRef<std::string> objects, OutputKind kind, bool usesCuda, llvm::StringRef runtimeFolder,
                 llvm::StringRef output);

} // namespace fsdpc
