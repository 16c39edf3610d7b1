#pragma once

#include "dialects/fsdp/Fsdp.h"
#include "mlir/Pass/Pass.h"

namespace fsdpc {

/// Of parameters in a segment, of shards, and of buffers in the arena: a cache line, which is also
/// the widest vector.
inline constexpr int64_t kAlignmentBytes = 64;

/// Large enough that a collective's fixed cost is lost in its transfer.
inline constexpr int64_t kDefaultBucketBytes = int64_t{16} << 20;

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "passes/Passes.h.inc"

} // namespace fsdpc
