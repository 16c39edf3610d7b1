#pragma once

#include "llvm/Support/Error.h"

namespace fsdpc::planner {

/// Reads a size as people type it. KB, MB, GB and TB are powers of 1000; KiB and so on, and a letter alone, of 1024.
/// `what` names the size in an error.
llvm::Expected<int64_t> parseBytes(llvm::StringRef text, llvm::StringRef what);

/// Gives a text such as "381.3 MiB". The number is rounded up, so that the text will do as a budget.
std::string formatBytes(int64_t bytes);

} // namespace fsdpc::planner
