#pragma once

#include "passes/partition/Tokens.h"

namespace fsdpc::partition {

/// Finds tensor parallelism's pairs of matmuls, by the graph alone.
///
/// It splits the columns of a matmul with a weight, and follows that split through every call that touches an
/// activation which has it, in forward and in backward. That ends at the matmuls which sum over those columns. If any
/// call on the way needs them whole, as a norm or a softmax does, it tries another cut, and at last leaves the matmul
/// alone.
Choices findRegions(fsdp::FuncOp function, const FunctionLoops &loops, const Tokens &tokens,
                    const compute::Bounds &bounds, int64_t ranks);

} // namespace fsdpc::partition
