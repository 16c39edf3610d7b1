#pragma once

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

namespace fsdpc {

enum class OutputKind : uint8_t {
  /// A training executable, with the runtime's `main`.
  Executable,
  /// A shared library, which `Trainer` loads.
  Library,
  /// The object file alone.
  Object,
};

/// Makes `output` from the bytes of an object file. It is replaced whole, or not at all.
llvm::Error link(llvm::StringRef object, OutputKind kind, bool usesCuda, llvm::StringRef runtimeFolder,
                 llvm::StringRef output);

} // namespace fsdpc
