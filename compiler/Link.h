#pragma once

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <vector>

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

/// Where an executable finds its libraries.
struct RuntimePlace {
  /// Has the runtime for one release of PyTorch.
  std::string folder;
  /// Have that PyTorch's libraries and CUDA's, unless the runtime finds them by itself.
  std::vector<std::string> libraryFolders;
  /// Why there is no runtime; or "".
  std::string lack;
};

/// Makes `output` from the bytes of object files. It is replaced whole, or not at all.
llvm::Error link(llvm::ArrayRef<std::string> objects, OutputKind kind, bool usesCuda, const RuntimePlace &runtime,
                 llvm::StringRef output);

} // namespace fsdpc
