#pragma once

#include "compiler/Link.h"
#include "compiler/Pipeline.h"

namespace fsdpc {

/// Compiles the exported model at `input` into `output`. Diagnostics about the model go to stderr.
llvm::Error compile(llvm::StringRef input, const PipelineOptions &options, OutputKind kind,
                    llvm::StringRef runtimeFolder, llvm::StringRef output);

} // namespace fsdpc
