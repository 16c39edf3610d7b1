#pragma once

// Builders of what several passes insert. A collective comes in its serial form, followed at once by its wait.

#include "dialects/compute/NamedCalls.h"
#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

using compute::createCast;

/// Sums a tensor of f64 over the axes, or takes its maximum.
inline fsdp::WaitOp createAllReduce(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value value,
                                    mlir::ArrayAttr axes, bool takesMaximum = false) {
  auto reduce = fsdp::AllReduceOp::create(builder, loc, builder.getType<fsdp::PendingType>(value.getType()), value,
                                          axes, takesMaximum, fsdp::Stream::Compute, nullptr);
  return fsdp::WaitOp::create(builder, loc, reduce.getPending());
}

inline fsdp::WaitOp createStateGather(mlir::OpBuilder &builder, mlir::Location loc,
                                      llvm::ArrayRef<mlir::Attribute> states, llvm::ArrayRef<mlir::Type> types) {
  auto gather = fsdp::StateGatherOp::create(builder, loc, builder.getType<fsdp::PendingType>(types),
                                            builder.getArrayAttr(states), fsdp::Stream::Compute, nullptr);
  return fsdp::WaitOp::create(builder, loc, gather.getPending());
}

} // namespace fsdpc
