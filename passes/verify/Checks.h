#pragma once

// The checks of `--fsdp-verify-schedule`. Each assumes that those above it have passed.

#include "passes/analysis/Layout.h"
#include "passes/analysis/Spaces.h"
#include "llvm/ADT/MapVector.h"

namespace fsdpc {

/// Adds a note to an error, and fails.
inline mlir::LogicalResult withNote(mlir::InFlightDiagnostic error, mlir::Operation *related, llvm::StringRef note) {
  error.attachNote(related->getLoc()) << note;
  return error;
}

/// The op that reduces each segment's gradient.
using Reductions = llvm::MapVector<mlir::Attribute, mlir::Operation *>;

// VerifyWaits.cpp
/// Checks that all ranks issue the same collectives, and that each asynchronous op has one wait.
mlir::LogicalResult verifyUniform(fsdp::FuncOp function);
/// Checks that nothing races an op that is in flight, for its memory or for its communicator.
mlir::LogicalResult verifyWaits(fsdp::FuncOp function, const Layout &layout);
mlir::LogicalResult verifyReshards(fsdp::FuncOp function);

// VerifyGradients.cpp
/// Checks that each gradient is computed into its buffer in time, and adds the function's reductions to `reduced`.
mlir::LogicalResult verifyGradients(fsdp::FuncOp function, Reductions &reduced);
/// Checks that resident weights, and their rounded copies, follow each step.
mlir::LogicalResult verifyResidentWeights(fsdp::FuncOp function, fsdp::MeshOp mesh);
mlir::LogicalResult verifyEarlyUpdates(fsdp::FuncOp function, fsdp::MeshOp mesh, bool hasRulesWithoutKernel);
/// A step ends in one function or another, so each that updates must apply every gradient.
mlir::LogicalResult verifyApplied(mlir::ModuleOp module, const Reductions &reduced);

// VerifyModes.cpp
/// Follows weights and gradients through each sequence of modes that a step can have.
mlir::LogicalResult verifyModes(fsdp::FuncOp function, fsdp::MeshOp mesh);

// VerifyMemory.cpp
/// A call may write into another's result, which is then gone.
mlir::LogicalResult verifyOverwrites(fsdp::FuncOp function);
mlir::LogicalResult verifyPlacement(fsdp::FuncOp function);
/// Checks that the arena of each invoked function lies above the caller's buffers. It adds to `arenaBytes`.
mlir::LogicalResult verifyFrames(fsdp::FuncOp function, llvm::StringMap<int64_t> &arenaBytes);

// VerifySpaces.cpp
/// Checks that only copies reach what is off the device, and that they read nothing there that they have not filled.
mlir::LogicalResult verifySpaces(fsdp::FuncOp function, const Spaces &spaces);

// VerifyResults.cpp
/// Checks that functions can write their results in place, and that a separate forward and backward fit each other.
mlir::LogicalResult verifyResults(mlir::ModuleOp module);

// VerifyUpdate.cpp
/// Checks the scale, the clipping and the rules' work of every function that ends a step.
mlir::LogicalResult verifyUpdate(mlir::ModuleOp module, const Layout &layout);

} // namespace fsdpc
