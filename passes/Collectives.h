#pragma once

// Builders of collectives in their serial form: each followed at once by its wait.

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

inline fsdp::WaitOp createGather(mlir::OpBuilder &builder, mlir::Location loc, llvm::ArrayRef<mlir::Attribute> segments,
                                 llvm::ArrayRef<mlir::Type> types) {
  auto gather = fsdp::AllGatherOp::create(builder, loc, builder.getType<fsdp::PendingType>(types),
                                          builder.getArrayAttr(segments), fsdp::Stream::Compute, nullptr);
  return fsdp::WaitOp::create(builder, loc, gather.getPending());
}

inline void createReduceScatter(mlir::OpBuilder &builder, mlir::Location loc, llvm::ArrayRef<mlir::Attribute> segments,
                                mlir::ValueRange buffers) {
  auto reduce = fsdp::ReduceScatterOp::create(builder, loc, fsdp::PendingType::get(builder.getContext(), {}), buffers,
                                              builder.getArrayAttr(segments), fsdp::Stream::Compute);
  fsdp::WaitOp::create(builder, loc, reduce.getPending());
}

/// For the collectives that work on the stored segments.
template <typename OpT> void createInPlace(mlir::OpBuilder &builder, mlir::Location loc, mlir::ArrayAttr segments) {
  auto collective =
      OpT::create(builder, loc, fsdp::PendingType::get(builder.getContext(), {}), segments, fsdp::Stream::Compute);
  fsdp::WaitOp::create(builder, loc, collective.getPending());
}

inline fsdp::WaitOp createStateGather(mlir::OpBuilder &builder, mlir::Location loc,
                                      llvm::ArrayRef<mlir::Attribute> parameters,
                                      llvm::ArrayRef<mlir::Attribute> states, llvm::ArrayRef<mlir::Type> types) {
  auto gather = fsdp::StateGatherOp::create(builder, loc, builder.getType<fsdp::PendingType>(types),
                                            builder.getArrayAttr(parameters), builder.getArrayAttr(states),
                                            fsdp::Stream::Compute, nullptr);
  return fsdp::WaitOp::create(builder, loc, gather.getPending());
}

} // namespace fsdpc
