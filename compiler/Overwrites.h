#pragma once

#include "compiler/Compile.h"

namespace fsdpc {

/// Refuses a request whose outputs would replace anything but files of their own kind: code, a plan or a report.
llvm::Error refuseOtherFiles(const CompileRequest &request);

} // namespace fsdpc
