#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// Where each parameter is stored.
class Layout {
public:
  struct Place {
    fsdp::SegmentOp segment;
    int64_t offsetElements = 0;
  };

  explicit Layout(mlir::ModuleOp module);

  /// `segment` is null for a parameter that no segment holds.
  Place lookup(mlir::StringAttr parameter) const { return places.lookup(parameter); }
  Place lookup(mlir::FlatSymbolRefAttr parameter) const { return lookup(parameter.getAttr()); }

  /// Null until the segments are padded.
  fsdp::MeshOp getMesh() const { return fsdp::findDeclaration<fsdp::MeshOp>(module); }

  /// Checks that there is a mesh, and that each parameter is in exactly one segment, padded for it.
  mlir::LogicalResult verifyComplete() const;

private:
  mlir::ModuleOp module;
  llvm::DenseMap<mlir::StringAttr, Place> places;
};

} // namespace fsdpc
