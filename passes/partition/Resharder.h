#pragma once

#include "passes/partition/Emitter.h"
#include "passes/partition/Parts.h"

namespace fsdpc::partition {

/// Rewrites a function for one rank of an axis. It writes a new body after the old one, knows what the rank has of each
/// of the old tensors, and inserts the collectives that turn that into what an op needs.
class Resharder {
public:
  Resharder(fsdp::FuncOp function, Parts &parts, const mlir::SymbolTable &symbols);

  /// Calls `visit` for each old op that is more than a view, and then erases the old body.
  mlir::LogicalResult rewrite(llvm::function_ref<mlir::LogicalResult(mlir::Operation *)> visit);
  Emitter &emitter() { return build; }
  Parts &parts() { return axis; }

  /// Notes the new tensor that stands for the storage of an old result.
  void hold(mlir::Value old, mlir::Value own, const Sharding &sharding = {});
  bool holds(mlir::Value old) const { return held.contains(Strided(old).base); }
  const Sharding &shardingOf(mlir::Value old) const { return held.at(Strided(old).base).sharding; }

  /// These give an old tensor in each of the shardings.
  mlir::Value whole(mlir::Value old);
  mlir::Value partial(mlir::Value old);
  mlir::Value split(mlir::Value old, const DimCut &wanted);
  /// This gives what is at hand, for an op that reads only the dtype.
  mlir::Value any(mlir::Value old) const { return held.at(Strided(old).base).own; }

  /// Copies an op with whole operands and results. A parameter in slabs over the axis is read as its slab.
  void copy(mlir::Operation *op);
  /// Copies a call with these inputs and result types.
  compute::CallOp copy(compute::CallOp call, mlir::ValueRange inputs, mlir::TypeRange results);
  /// A gradient becomes the rank's slab if the parameter has those, and otherwise a term of the sum over the ranks.
  void copyGradient(fsdp::GradientOp gradient);
  bool isInSlabs(mlir::FlatSymbolRefAttr parameter) const;
  /// The type of an old result on a rank that has its part of a dimension, with the cut of its storage.
  std::pair<compute::TensorType, Sharding> shrink(mlir::Value result, const DimCut &split);

  /// `fsdpc.shuffle` of a row-major tensor. The cuts give the extent of each dimension, and whether it is folded.
  mlir::Value shuffle(mlir::Value tensor, const DimCut &joined, const std::optional<DimCut> &scattered,
                      bool isOwnData = false);
  /// Each rank's tensor, along a new first dimension.
  mlir::Value stack(mlir::Value tensor, bool isOwnData = false);

private:
  struct Held {
    mlir::Value own;
    Sharding sharding;
    /// Whether backward makes it again, and does not keep it from forward.
    bool isTransient = false;
  };
  /// The storage of an old result in a sharding.
  mlir::Value reshard(mlir::Value base, const Sharding &wanted);
  Held convert(mlir::Value base, const Held &from, const Sharding &wanted);

  // These take and give flat storage. `elements` is the size of the whole.
  mlir::Value gather(mlir::Value own, const Polynomial &elements, const Cut &cut);
  mlir::Value scatter(mlir::Value term, const Polynomial &elements, const Cut &cut);
  /// The result is null if the cuts overlap, and do not both divide a few sections evenly.
  mlir::Value transpose(mlir::Value own, const Polynomial &elements, const Cut &from, const Cut &to);
  mlir::Value regroup(mlir::Value own, const Polynomial &elements, const Cut &from, const Cut &to);
  mlir::Value slice(mlir::Value storage, const Polynomial &elements, const Cut &cut);
  mlir::Value onFirstRank(mlir::Value storage, const Polynomial &elements);
  mlir::Value amongZeros(mlir::Value own, const Polynomial &elements, const Cut &cut);
  /// Whether a collective can send so many separate ranges to each rank, without packing them first.
  bool areFew(const Polynomial &ranges) const;

  fsdp::FuncOp function;
  Parts &axis;
  const mlir::SymbolTable &symbols;
  Emitter build;
  llvm::DenseMap<mlir::Value, Held> held;
  /// The other shardings that have been made of each.
  llvm::DenseMap<mlir::Value, llvm::SmallVector<Held, 0>> copies;
};

} // namespace fsdpc::partition
