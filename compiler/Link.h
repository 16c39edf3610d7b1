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
  /// This folder has the runtime for one release of PyTorch.
  std::string folder;
  /// These folders have that PyTorch's libraries and CUDA's, unless the runtime finds them by itself.
  std::vector<std::string> libraryFolders;
  /// The reason why there is no runtime, or "".
  std::string lack;
};

/// Makes `output` from the bytes of object files. The file is replaced whole, or not at all.
llvm::Error link(llvm::ArrayRef<std::string> objects, OutputKind kind, bool usesCuda, const RuntimePlace &runtime,
                 llvm::StringRef output);

} // namespace fsdpc
