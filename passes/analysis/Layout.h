#pragma once

#include "dialects/fsdp/Fsdp.h"

namespace fsdpc {

/// Where each parameter is stored.
class Layout {
public:
  struct Place {
    fsdp::SegmentOp segment;
    int64_t offsetElements = 0;
    int64_t slabElements = 0;
  };

  explicit Layout(mlir::ModuleOp module);

  /// `segment` is null for a parameter that no segment holds.
  Place lookup(mlir::StringAttr parameter) const { return places.lookup(parameter); }
  Place lookup(mlir::FlatSymbolRefAttr parameter) const { return lookup(parameter.getAttr()); }

  /// Null until the segments are padded.
  fsdp::MeshOp getMesh() const { return mesh; }

  /// Checks that there is a mesh, and that each parameter is in exactly one segment, padded for it.
  mlir::LogicalResult verifyComplete() const;

  /// Shard `i` holds the elements from `i * size - offset` on, up to `size` of them.
  struct Split {
    int64_t elements = 0;
    int64_t size = 0;
    int64_t offset = 0;
    /// For a tensor in slabs, as in `schema::Split`.
    int64_t slabElements = 0;
    int64_t slabStride = 1;
    int64_t slabs = 1;

    int64_t maxPart() const { return std::min(elements, size); }
    Split inBlocksOf(int64_t block) const {
      return {elements / block, size / block, offset / block, slabElements / block, slabStride, slabs};
    }
    /// As ops list it, with so many elements for each of its own. `inFull` adds the numbers of slabs even if it has
    /// none.
    llvm::SmallVector<int64_t> listed(int64_t times = 1, bool inFull = false) const;
  };
  /// These need a mesh. The first is that of a parameter with so many elements.
  Split splitOf(mlir::FlatSymbolRefAttr parameter, int64_t elements) const;
  Split splitEvenly(int64_t elements) const;
  /// The elements of the blocks that a parameter asks for, if no shard cuts one; or 1.
  int64_t blockElementsOf(fsdp::ParameterOp parameter) const;

  /// How a parameter's state lies on the ranks: like its elements, like its blocks, evenly, or whole on each.
  enum class Share : uint8_t { Elements, Blocks, Even, Whole };
  Share shareOf(fsdp::StateOp state, fsdp::ParameterOp parameter) const;
  /// The `split` that the state's declaration is to have, which may be null.
  mlir::DenseI64ArrayAttr splitOf(fsdp::StateOp state, fsdp::ParameterOp parameter) const;
  /// Up to this size, every rank holds and computes the whole of a tensor that belongs to the parameter.
  static int64_t maxReplicatedElements(fsdp::ParameterOp parameter);

private:
  mlir::ModuleOp module;
  fsdp::MeshOp mesh;
  llvm::DenseMap<mlir::StringAttr, Place> places;
};

} // namespace fsdpc
