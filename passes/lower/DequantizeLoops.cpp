// The kernel that turns a quantised weight into its values, for the CPU and for a GPU.

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "passes/kernels/Dequantize.h"
#include "passes/lower/CpuNarrowFloats.h"
#include "passes/lower/GpuElements.h"
#include "passes/lower/KernelLoops.h"

using namespace mlir;

namespace fsdpc {
namespace {

class Dequantizer : public GpuElements {
public:
  Dequantizer(func::FuncOp kernel, bool isGpu)
      : GpuElements(kernel, 64), isGpu(isGpu),
        layout(kernel->getAttrOfType<StringAttr>(kDequantizesAttribute).getValue(),
               kernel->getAttrOfType<DenseI64ArrayAttr>(kWeightShapeAttribute).asArrayRef()),
        lanes(dequantizedLanes(layout, isGpu)), dtype(getElementTypeOrSelf(kernel.getArgument(1))) {}

  /// Each thread computes one vector.
  void buildForGpu() {
    auto function = beginFunction({pointer, pointer});
    markAsKernel(function, kDequantizeThreads);
    source = function.getArgument(0);
    target = function.getArgument(1);
    const auto widened = [&](Value index) -> Value { return arith::ExtUIOp::create(*this, getI64Type(), index); };
    const Value thread =
        add(multiply(widened(NVVM::BlockIdXOp::create(*this, getI32Type())), integer(kDequantizeThreads)),
            widened(NVVM::ThreadIdXOp::create(*this, getI32Type())));
    const Value first = multiply(thread, integer(lanes));
    when(arith::CmpIOp::create(*this, arith::CmpIPredicate::ult, first, integer(layout.blocks * layout.blockElements)),
         [&] { storeVector(first, scaleOf(divide(first, integer(layout.blockElements)))); });
    LLVM::ReturnOp::create(*this, ValueRange());
  }

  /// Each thread computes its share of the blocks.
  void buildForCpu() {
    auto function = beginFunction({pointer, pointer, getI64Type(), getI64Type()});
    function.setVisibility_(LLVM::Visibility::Hidden);
    source = LLVM::LoadOp::create(*this, pointer, function.getArgument(0));
    target = LLVM::LoadOp::create(*this, pointer, advance(function.getArgument(0), getI64Type(), integer(1)));
    if (layout.isFourBit)
      codeValues =
          read(VectorType::get({schema::QuantizedLayout::kCodeValues}, getF32Type()), layout.codeValues, integer(0));
    const auto startOf = [&](Value part) {
      return divide(multiply(integer(layout.blocks), part), function.getArgument(3));
    };
    const Value part = function.getArgument(2);
    loop(startOf(part), startOf(add(part, integer(1))), integer(1), nullptr, [&](Value block, Value /*none*/) {
      const Value scale = scaleOf(block);
      const Value first = multiply(block, integer(layout.blockElements));
      return loop(integer(0), integer(layout.blockElements), integer(lanes), nullptr, [&](Value column, Value) {
        storeVector(add(first, column), scale);
        return Value();
      });
    });
    LLVM::ReturnOp::create(*this, ValueRange());
  }

private:
  /// Loads a scalar or a vector that starts at element `index` of the array at `offsetBytes`.
  Value read(Type type, int64_t offsetBytes, Value index) {
    const Type element = getElementTypeOrSelf(type);
    auto vector = dyn_cast<VectorType>(type);
    const auto alignment = static_cast<unsigned>(bytesOf(element) * (vector && isGpu ? vector.getNumElements() : 1));
    return LLVM::LoadOp::create(*this, type,
                                advance(advance(source, getI8Type(), integer(offsetBytes)), element, index), alignment);
  }

  Value asIndex(Value code) { return arith::ExtUIOp::create(*this, getI64Type(), code); }

  Value scaleOf(Value block) {
    if (!layout.hasGroups)
      return read(getF32Type(), layout.scales, block);
    const Value relative = read(getF32Type(), layout.scaleValues, asIndex(read(getI8Type(), layout.scales, block)));
    const Value ofGroup =
        read(getF32Type(), layout.groupScales, divide(block, integer(schema::QuantizedLayout::kGroupBlocks)));
    return arith::AddFOp::create(*this, arith::MulFOp::create(*this, relative, ofGroup),
                                 read(getF32Type(), layout.meanScale, integer(0)));
  }

  /// What the codes of four bits stand for. On the CPU, LLVM makes one permutation of the lookups in a register.
  Value lookUp(Value first) {
    auto pairs = VectorType::get({lanes / 2}, getI32Type());
    const Value bytes =
        arith::ExtUIOp::create(*this, pairs, read(pairs.clone(getI8Type()), 0, divide(first, integer(2))));
    const auto constant = [&](int32_t value) -> Value {
      return arith::ConstantOp::create(*this, DenseElementsAttr::get(pairs, value));
    };
    const Value codes = vector::InterleaveOp::create(*this, arith::ShRUIOp::create(*this, bytes, constant(4)),
                                                     arith::AndIOp::create(*this, bytes, constant(15)));
    const auto values = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) -> Value {
      const Value code = vector::ExtractOp::create(*this, codes, lane);
      return isGpu ? read(getF32Type(), layout.codeValues, asIndex(code))
                   : LLVM::ExtractElementOp::create(*this, codeValues, code);
    });
    return vector::FromElementsOp::create(*this, VectorType::get({lanes}, getF32Type()), values);
  }

  void storeVector(Value first, Value scale) {
    auto reals = VectorType::get({lanes}, getF32Type());
    const auto times = [&](Value vector, Value factor) -> Value {
      return arith::MulFOp::create(*this, vector, vector::BroadcastOp::create(*this, reals, factor));
    };
    Value values;
    if (layout.isFourBit)
      values = times(lookUp(first), scale);
    else
      values = times(times(arith::SIToFPOp::create(*this, reals, read(reals.clone(getI8Type()), 0, first)), scale),
                     arith::ConstantOp::create(*this, getF32FloatAttr(schema::QuantizedLayout::kInt8Step)));
    if (!dtype.isF32())
      values = isGpu ? arith::TruncFOp::create(*this, reals.clone(dtype), values) : emitNarrowing(*this, values, dtype);
    const auto alignment =
        static_cast<unsigned>(isGpu ? std::min<int64_t>(16, lanes * bytesOf(dtype)) : bytesOf(dtype));
    LLVM::StoreOp::create(*this, values, advance(target, dtype, first), alignment);
  }

  bool isGpu;
  schema::QuantizedLayout layout;
  int64_t lanes;
  Type dtype;
  Value source;
  Value target;
  Value codeValues;
};

} // namespace

LogicalResult buildDequantization(Operation *kernel, bool isGpu) {
  Dequantizer dequantizer(cast<func::FuncOp>(kernel), isGpu);
  isGpu ? dequantizer.buildForGpu() : dequantizer.buildForCpu();
  return success();
}

} // namespace fsdpc
