#pragma once

// Builders of what several passes insert. A collective comes in its serial form, followed at once by its wait.

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

inline compute::CallOp createCast(mlir::OpBuilder &builder, mlir::Location loc, mlir::Value tensor,
                                  compute::TensorType type) {
  auto cast = compute::CallOp::create(builder, loc, "aten._to_copy", tensor, type);
  cast.setArgumentsAttr(builder.getArrayAttr({cast.getArguments()[0], mlir::TypeAttr::get(type.getElementType())}));
  return cast;
}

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
