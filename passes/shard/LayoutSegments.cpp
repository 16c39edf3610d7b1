#include "passes/Passes.h"
#include "passes/analysis/Layout.h"
#include "llvm/ADT/MapVector.h"

#include <numeric>

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_LAYOUTSEGMENTS
#include "passes/Passes.h.inc"

namespace {

/// An embedding and a head lie at opposite ends of a model, so a segment of both would be live throughout. A parameter
/// outside the blocks that fills a bucket alone thus makes a block of its module.
StringAttr ownBlockOf(fsdp::ParameterOp parameter) {
  const compute::TensorType type = parameter.getType();
  if (parameter.getBlock() || type.getNumElements() * type.getElementBytes() < kDefaultBucketBytes)
    return parameter.getBlockAttr();
  return StringAttr::get(parameter.getContext(), parameter.getSymName().rsplit('.').first);
}

/// Where blocks are gathered as bf16 or in slabs, the parameters that must stay exact or whole cannot lie in them.
StringAttr blockOf(fsdp::ParameterOp parameter, fsdp::Precision precision, bool hasSlabMatrices) {
  if (hasSlabMatrices && parameter.getType().getSizes().size() < 2)
    return StringAttr::get(parameter.getContext(), "vectors");
  const StringAttr block = ownBlockOf(parameter);
  if (precision != fsdp::Precision::Bf16 || !parameter.getType().getElementType().isF32() ||
      parameter.isRoundedIn(precision))
    return block;
  return StringAttr::get(parameter.getContext(),
                         parameter.getExact() ? (block ? block.getValue() : "root") + ".exact" : Twine("vectors"));
}

std::string nameFor(fsdp::ParameterOp first, StringAttr block) {
  std::string name = (block ? block.getValue() : first.getFrozenModel().value_or("root")).str();
  if (const Type dtype = first.getType().getElementType(); !dtype.isF32())
    name += "." + compute::getDtypeName(dtype).str();
  if (first.getSlabAxis() == fsdp::kExpertAxis)
    name += ".experts";
  return first.getStartsFrozen() ? name + ".frozen" : name;
}

fsdp::SegmentOp pack(OpBuilder &builder, MutableArrayRef<fsdp::ParameterOp> parameters, bool perParam,
                     StringAttr block) {
  const compute::TensorType firstType = parameters.front().getType();
  SmallVector<Attribute> names;
  SmallVector<int64_t> offsets;
  int64_t end = 0;
  for (auto parameter : parameters) {
    names.push_back(FlatSymbolRefAttr::get(parameter));
    const uint64_t granule =
        std::lcm(kAlignmentBytes / firstType.getElementBytes(), parameter.getAligned().value_or(1));
    offsets.push_back(static_cast<int64_t>(llvm::alignTo(end, granule)));
    end = offsets.back() + parameter.getSlabType().getNumElements();
  }
  const std::string name =
      perParam ? (parameters.front().getSymName() + ".rows").str() : nameFor(parameters.front(), block);
  return fsdp::SegmentOp::create(builder, parameters.front().getLoc(), name,
                                 compute::TensorType::get(firstType.getElementType(), {end}),
                                 builder.getArrayAttr(names), offsets, perParam, nullptr, false, fsdp::Space::Device,
                                 fsdp::Space::Device, fsdp::Space::Device, false, parameters.front().getSlabAxisAttr());
}

struct LayoutSegmentsPass : impl::LayoutSegmentsBase<LayoutSegmentsPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    const Layout layout(module);
    const fsdp::Precision precision = fsdp::getDefaultPrecision(module);
    const bool hasSlabMatrices = llvm::any_of(module.getOps<fsdp::ParameterOp>(), [](fsdp::ParameterOp each) {
      return each.getSlabAxis() == fsdp::kTensorAxis;
    });
    using Key = std::tuple<StringAttr, Attribute, Type, int, Attribute>;
    llvm::MapVector<Key, SmallVector<fsdp::ParameterOp>> members;
    for (auto parameter : module.getOps<fsdp::ParameterOp>())
      if (!layout.lookup(parameter.getSymNameAttr()).segment)
        members[{perParam ? parameter.getSymNameAttr() : blockOf(parameter, precision, hasSlabMatrices),
                 parameter.getFrozenModelAttr(), parameter.getType().getElementType(), parameter.getStartsFrozen(),
                 parameter.getSlabAxisAttr()}]
            .push_back(parameter);

    SymbolTable symbols(module);
    OpBuilder detached(&getContext());
    auto firstFunction = fsdp::findDeclaration<fsdp::FuncOp>(module);
    // Inserting renames a segment whose name a parameter has.
    for (auto &[key, parameters] : members)
      symbols.insert(pack(detached, parameters, perParam, std::get<0>(key)),
                     firstFunction ? firstFunction->getIterator() : module.end());
  }
};

} // namespace
} // namespace fsdpc
