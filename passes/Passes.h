#pragma once

#include "dialects/fsdp/Fsdp.h"
#include "mlir/Pass/Pass.h"
#include "llvm/Support/Error.h"

namespace fsdpc {

/// Of parameters in a segment, of shards, and of buffers in the arena: a cache line, which is also
/// the widest vector.
inline constexpr int64_t kAlignmentBytes = 64;

/// Large enough that a collective's fixed cost is lost in its transfer.
inline constexpr int64_t kDefaultBucketBytes = int64_t{16} << 20;

/// Of the module. Without them, the target is the CPU.
inline constexpr llvm::StringLiteral kTargetAttribute = "fsdp.target";
inline constexpr llvm::StringLiteral kCudaArchAttribute = "fsdp.cuda_arch";

/// One rule of a freeze schedule, as `--fsdp-freeze` takes them.
struct FreezeRule {
  bool freezes = true;
  std::string pattern;
  int64_t step = 1;

  static llvm::Expected<FreezeRule> parse(llvm::StringRef text);
};

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

} // namespace fsdpc
