#include "passes/Passes.h"
#include "passes/analysis/Spaces.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_WRITESHARDS
#include "passes/Passes.h.inc"

namespace {

struct WriteShardsPass : impl::WriteShardsBase<WriteShardsPass> {
  void runOnOperation() override {
    const Spaces spaces(getOperation());
    getOperation().walk([&](fsdp::GradientBufferOp buffer) { buffer.setInShard(spaces.mayLieInShard(buffer)); });
  }
};

} // namespace
} // namespace fsdpc
