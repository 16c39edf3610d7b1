#pragma once

// Builders of what several passes insert. A collective comes in its serial form, followed at once by its wait.

#include "dialects/compute/NamedCalls.h"
#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

using compute::createCast;

inline fsdp::WaitOp createGather(mlir::OpBuilder &builder, mlir::Location loc, llvm::ArrayRef<mlir::Attribute> segments,
                                 llvm::ArrayRef<mlir::Type> types) {
  auto gather = fsdp::AllGatherOp::create(builder, loc, builder.getType<fsdp::PendingType>(types),
                                          builder.getArrayAttr(segments), fsdp::Stream::Compute, nullptr, false);
  return fsdp::WaitOp::create(builder, loc, gather.getPending());
}

inline void createReduceScatter(mlir::OpBuilder &builder, mlir::Location loc, llvm::ArrayRef<mlir::Attribute> segments,
                                mlir::ValueRange buffers, bool acrossReplicas) {
  auto reduce = fsdp::ReduceScatterOp::create(builder, loc, fsdp::PendingType::get(builder.getContext(), {}), buffers,
                                              builder.getArrayAttr(segments), fsdp::Stream::Compute, false,
                                              acrossReplicas, nullptr);
  fsdp::WaitOp::create(builder, loc, reduce.getPending());
}

inline fsdp::WaitOp createStateGather(mlir::OpBuilder &builder, mlir::Location loc,
                                      llvm::ArrayRef<mlir::Attribute> states, llvm::ArrayRef<mlir::Type> types) {
  auto gather = fsdp::StateGatherOp::create(builder, loc, builder.getType<fsdp::PendingType>(types),
                                            builder.getArrayAttr(states), fsdp::Stream::Compute, nullptr);
  return fsdp::WaitOp::create(builder, loc, gather.getPending());
}

} // namespace fsdpc
