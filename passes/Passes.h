#pragma once

#include "dialects/compute/Operators.h"
#include "dialects/fsdp/Fsdp.h"
#include "mlir/Pass/Pass.h"
#include "planner/Placement.h"
#include "llvm/Support/Error.h"

namespace fsdpc {

using planner::kAlignmentBytes;

/// Large enough that a collective's fixed cost is lost in its transfer.
inline constexpr int64_t kDefaultBucketBytes = int64_t{16} << 20;

/// Of the module. Without them, the target is the CPU.
inline constexpr llvm::StringLiteral kTargetAttribute = "fsdp.target";
inline constexpr llvm::StringLiteral kCudaArchAttribute = "fsdp.cuda_arch";

inline bool targetsCuda(mlir::ModuleOp program) {
  auto target = program->getAttrOfType<mlir::StringAttr>(kTargetAttribute);
  return target && target == "cuda";
}

/// Marks the nested module that holds the generated kernels.
inline constexpr llvm::StringLiteral kKernelsAttribute = "fsdp.kernels";
/// Of a kernel: the sizes of its loops. Those that are dynamic are its first arguments.
inline constexpr llvm::StringLiteral kLoopsAttribute = "fsdp.loops";
/// Of a kernel for CUDA: its `Tiling`, and which of the call's numbers each dynamic size and stride is.
inline constexpr llvm::StringLiteral kTilingAttribute = "fsdp.tiling";
inline constexpr llvm::StringLiteral kNumbersAttribute = "fsdp.numbers";
/// Of such a kernel's input: the bytes to which its rows are aligned, where that is less than the widest access.
inline constexpr llvm::StringLiteral kAlignmentAttribute = "fsdp.alignment";
/// Calls a kernel, with (name, rows, columns, numbers..., tensors...), or for CUDA (name, blocks, threads, ...).
using compute::kKernelCallee;

/// Marks a call with which backward repeats one of forward.
inline constexpr llvm::StringLiteral kRepeatAttribute = "fsdp.repeat";
/// Capture marks with it the call that yields the gradient from which backward starts.
inline constexpr llvm::StringLiteral kSeedAttribute = "fsdp.seed";
/// Of a random call that is split over ranks: a size that is added to its key, so that each draws numbers of its own.
inline constexpr llvm::StringLiteral kRandomOffsetAttribute = "fsdp.random_offset";
/// Marks a parameter that has optimizer state from another program, whether or not this one trains it.
inline constexpr llvm::StringLiteral kHasStateAttribute = "fsdp.has_state";

/// Marks a function whose arguments may lie at any element, and so cannot be operands of a GPU's kernels.
inline constexpr llvm::StringLiteral kUnalignedAttribute = "fsdp.unaligned";

/// Marks the weight of a linear layer that is neither the output head nor tied to an embedding.
inline constexpr llvm::StringLiteral kLinearAttribute = "fsdp.linear";
/// Marks a parameter whose weights and gradient a script wants in the host's memory.
inline constexpr llvm::StringLiteral kOffloadedAttribute = "fsdp.offloaded";
/// Of a module that may offload: the folder that stands for the disk, or "".
inline constexpr llvm::StringLiteral kOffloadFolderAttribute = "fsdp.offload_folder";
/// The text of all kernels for CUDA.
inline constexpr llvm::StringLiteral kPtxSymbol = "fsdpc_ptx";

/// Null if the program has no kernels.
inline mlir::ModuleOp findKernels(mlir::ModuleOp program) {
  for (auto nested : program.getOps<mlir::ModuleOp>())
    if (nested->hasAttr(kKernelsAttribute))
      return nested;
  return nullptr;
}

inline mlir::ModuleOp findOrAddKernels(mlir::ModuleOp program) {
  if (const mlir::ModuleOp kernels = findKernels(program))
    return kernels;
  auto builder = mlir::OpBuilder::atBlockEnd(program.getBody());
  auto kernels = mlir::ModuleOp::create(builder, builder.getUnknownLoc());
  kernels->setAttr(kKernelsAttribute, builder.getUnitAttr());
  return kernels;
}

/// Whether a program for CUDA needs its update's kernels for the CPU too.
inline bool updatesOnHost(mlir::ModuleOp program) {
  return targetsCuda(program) &&
         llvm::any_of(program.getOps<fsdp::SegmentOp>(), [](fsdp::SegmentOp each) { return each.getUpdatesOnHost(); });
}

/// Of the errors with which the planner refuses a request, and which are about no place in the model.
inline mlir::Location refusalLocation(mlir::MLIRContext *context) {
  return mlir::NameLoc::get(mlir::StringAttr::get(context, "planner"));
}

/// Emits the error there, if it is one.
inline mlir::LogicalResult reportRefusal(mlir::MLIRContext &context, llvm::Error error) {
  if (error)
    return mlir::emitError(refusalLocation(&context), llvm::toString(std::move(error)));
  return mlir::success();
}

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
