#pragma once

#include "llvm/Support/Error.h"

#include <string>

namespace fsdpc {

/// The axes that a user chooses. The remaining ranks are data-parallel.
struct MeshShape {
  int64_t expert = 1;
  int64_t context = 1;
  int64_t tensor = 1;

  /// `text` is empty, or such as "tensor=2,context=4".
  static llvm::Expected<MeshShape> parse(llvm::StringRef text);
  /// The result is empty if all ranks are data-parallel.
  std::string format() const;
  int64_t ranks() const { return expert * context * tensor; }
};

} // namespace fsdpc
