#include "fsdpc/program_abi.h"
#include "passes/Passes.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Liveness.h"
#include "passes/lowering/LlvmBuilder.h"
#include "passes/lowering/Manifest.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_LOWERTOLLVM
#include "passes/Passes.h.inc"

namespace {

static_assert(static_cast<int>(fsdp::Stream::Compute) == FSDPC_STREAM_COMPUTE &&
              static_cast<int>(fsdp::Stream::Gather) == FSDPC_STREAM_GATHER &&
              static_cast<int>(fsdp::Stream::Reduce) == FSDPC_STREAM_REDUCE);

/// Lowers one function. A tensor is only an address here; its shape is in the manifest.
class FunctionLowering {
public:
  FunctionLowering(LlvmBuilder &builder, Manifest &manifest, const Layout &layout)
      : builder(builder), manifest(manifest), layout(layout) {}

  FailureOr<LLVM::LLVMFuncOp> run(fsdp::FuncOp function) {
    if (!function.getArenaBytes())
      return function.emitOpError("has no arena; run --fsdp-plan-memory first");
    auto lowered = builder.beginFunction("function." + function.getName(), 3);
    context = lowered.getArgument(0);
    arena = lowered.getArgument(1);
    sizes = lowered.getArgument(2);

    size_t longestList = 1;
    for (Operation &op : *function.getBody()) {
      auto segments = op.getAttrOfType<ArrayAttr>("segments");
      longestList =
          std::max({longestList, size_t{op.getNumOperands()} + op.getNumResults(), segments ? segments.size() : 0});
    }
    const Value length = builder.integer(static_cast<int64_t>(longestList));
    addressList = LLVM::AllocaOp::create(builder, builder.pointerType(), builder.pointerType(), length, 8);
    segmentList = LLVM::AllocaOp::create(builder, builder.pointerType(), builder.getI64Type(), length, 8);

    for (Operation &op : *function.getBody()) {
      builder.setLoc(op.getLoc());
      if (failed(dispatch(&op)))
        return failure();
    }
    LLVM::ReturnOp::create(builder, ValueRange());
    return lowered;
  }

private:
  /// Kept apart until it is used, so that no register holds an address across calls.
  struct Address {
    Value base;
    AffineExpr offsetBytes;
  };

  LogicalResult dispatch(Operation *op) {
    return llvm::TypeSwitch<Operation *, LogicalResult>(op)
        .Case<compute::CallOp, compute::ViewOp, fsdp::ParameterViewOp, fsdp::ReadBatchOp, fsdp::ReadBufferOp,
              fsdp::WriteBufferOp, fsdp::GradientBufferOp, fsdp::AllGatherOp, fsdp::ReduceScatterOp, fsdp::AllReduceOp,
              fsdp::WaitOp, fsdp::TallyOp, fsdp::TotalsOp, fsdp::OptimizerStepOp, fsdp::ReportOp, fsdp::EmitOp>(
            [&](auto known) {
              lower(known);
              return success();
            })
        // The memory plan and the manifest already hold all that these say.
        .Case<fsdp::ReshardOp, fsdp::GradientOp, fsdp::BackwardOp>([](auto) { return success(); })
        .Default([](Operation *other) { return other->emitOpError("cannot be lowered; is the program sharded?"); });
  }

  Address planned(Operation *owner, unsigned slot) {
    return {arena, builder.getAffineConstantExpr(getOffset(owner, slot))};
  }

  Value materialize(Address address) {
    auto constant = dyn_cast<AffineConstantExpr>(address.offsetBytes);
    const Value bytes = constant ? builder.integer(constant.getValue())
                                 : builder.loadInteger(sizes, manifest.addSize(address.offsetBytes));
    return builder.addBytes(address.base, bytes);
  }

  Value pointerTo(Value tensor) { return materialize(addresses.lookup(tensor)); }

  Value storeAddresses(ArrayRef<Address> list) {
    for (auto [index, address] : llvm::enumerate(list))
      LLVM::StoreOp::create(builder, materialize(address), builder.entry(addressList, static_cast<int64_t>(index)));
    return addressList;
  }

  Value storeSegments(ArrayRef<Attribute> segments) {
    for (auto [index, name] : llvm::enumerate(segments))
      LLVM::StoreOp::create(builder, numberOf(cast<FlatSymbolRefAttr>(name)),
                            builder.entry(segmentList, static_cast<int64_t>(index)));
    return segmentList;
  }

  SmallVector<Address> addressesOf(ValueRange tensors) {
    return llvm::map_to_vector(tensors, [&](Value tensor) { return addresses.lookup(tensor); });
  }

  Value numberOf(FlatSymbolRefAttr symbol) { return builder.integer(manifest.numberOf(symbol)); }
  Value countOf(size_t count) { return builder.integer(static_cast<int64_t>(count)); }
  Value streamOf(fsdp::Collective op) { return builder.integer(static_cast<int64_t>(op.getStream())); }

  void alias(Value view, Value source, AffineExpr offsetElements) {
    const Address start = addresses.lookup(source);
    addresses[view] = {start.base, start.offsetBytes + offsetElements * compute::typeOf(view).getElementBytes()};
  }

  void fetch(Value tensor, StringRef getter, Value number) {
    addresses[tensor] = {builder.callRuntime(getter, {context, number}, builder.pointerType()),
                         builder.getAffineConstantExpr(0)};
  }

  void startBucket(fsdp::Collective op, StringRef callee, ArrayAttr segments, ArrayRef<Address> wholes) {
    tickets[op] = builder.callRuntime(
        callee,
        {context, streamOf(op), countOf(segments.size()), storeSegments(segments.getValue()), storeAddresses(wholes)},
        builder.getI64Type());
  }

  void lower(compute::ViewOp op) { alias(op, op.getSource(), op.getOffsetElements()); }

  void lower(fsdp::ParameterViewOp op) {
    alias(op, op.getSource(), builder.getAffineConstantExpr(layout.lookup(op.getParameterAttr()).offsetElements));
  }

  void lower(compute::CallOp op) {
    SmallVector<Address> tensors = addressesOf(op.getInputs());
    for (const OpResult result : op.getResults()) {
      const Value destination = op.getDestination(result.getResultNumber());
      tensors.push_back(destination ? addresses.lookup(destination) : planned(op, result.getResultNumber()));
      addresses[result] = tensors.back();
    }
    builder.callRuntime("fsdpc_call", {context, builder.integer(manifest.addSite(op)), storeAddresses(tensors)});
  }

  void lower(fsdp::ReadBatchOp op) {
    fetch(op, "fsdpc_read_batch", builder.integer(manifest.numberOfInput(op.getKeyAttr())));
  }
  void lower(fsdp::ReadBufferOp op) { fetch(op, "fsdpc_read_buffer", numberOf(op.getBufferAttr())); }

  void lower(fsdp::WriteBufferOp op) {
    builder.callRuntime("fsdpc_write_buffer", {context, numberOf(op.getBufferAttr()), pointerTo(op.getValue())});
  }

  void lower(fsdp::GradientBufferOp op) { addresses[op] = planned(op, 0); }

  void lower(fsdp::AllGatherOp op) {
    const auto wholes = llvm::map_to_vector(llvm::seq<unsigned>(op.getSegments().size()),
                                            [&](unsigned slot) { return planned(op, slot); });
    startBucket(op, "fsdpc_all_gather", op.getSegments(), wholes);
  }

  void lower(fsdp::ReduceScatterOp op) {
    startBucket(op, "fsdpc_reduce_scatter", op.getSegments(), addressesOf(op.getBuffers()));
  }

  void lower(fsdp::AllReduceOp op) {
    const Value count =
        builder.evaluate(llvm::product_of(op.getValue().getType().getSizes(), builder.getAffineConstantExpr(1)), sizes);
    tickets[op] = builder.callRuntime(
        "fsdpc_all_reduce", {context, streamOf(op), count, pointerTo(op.getValue()), materialize(planned(op, 0))},
        builder.getI64Type());
  }

  void lower(fsdp::WaitOp op) {
    Operation *collective = op.getPending().getDefiningOp();
    builder.callRuntime("fsdpc_wait", {context, tickets.lookup(collective)});
    for (const OpResult result : op.getResults())
      addresses[result] = planned(collective, result.getResultNumber());
  }

  void lower(fsdp::TallyOp op) {
    builder.callRuntime("fsdpc_tally", {context, builder.integer(manifest.addTally()), pointerTo(op.getSum()),
                                        pointerTo(op.getCount())});
  }

  void lower(fsdp::TotalsOp op) {
    addresses[op] = planned(op, 0);
    builder.callRuntime("fsdpc_totals", {context, pointerTo(op)});
  }

  void lower(fsdp::OptimizerStepOp op) {
    addresses[op] = planned(op, 0);
    const ArrayRef<Attribute> segments = op.getSegmentsAttr() ? op.getSegmentsAttr().getValue() : ArrayRef<Attribute>();
    builder.callRuntime("fsdpc_optimizer_step", {context, countOf(segments.size()), storeSegments(segments),
                                                 pointerTo(op.getCount()), pointerTo(op)});
  }

  void lower(fsdp::ReportOp op) {
    builder.callRuntime("fsdpc_report",
                        {context, builder.integer(manifest.addReport(op.getName())), pointerTo(op.getValue())});
  }

  void lower(fsdp::EmitOp op) {
    builder.callRuntime("fsdpc_emit", {context, numberOf(op.getParameterAttr()), pointerTo(op.getValue())});
  }

  LlvmBuilder &builder;
  Manifest &manifest;
  const Layout &layout;
  Value context;
  Value arena;
  Value sizes;
  Value addressList;
  Value segmentList;
  DenseMap<Value, Address> addresses;
  DenseMap<Operation *, Value> tickets;
};

LLVM::LLVMFuncOp buildEvaluateSizes(LlvmBuilder &builder, ArrayRef<AffineExpr> sizes) {
  auto function = builder.beginFunction("evaluate_sizes", 2);
  for (auto [index, size] : llvm::enumerate(sizes))
    LLVM::StoreOp::create(builder, builder.evaluate(size, function.getArgument(0)),
                          builder.entry(function.getArgument(1), static_cast<int64_t>(index)));
  LLVM::ReturnOp::create(builder, ValueRange());
  return function;
}

/// Defines the `fsdpc_program` through which the runtime finds everything else.
void buildDescriptor(LlvmBuilder &builder, Manifest &manifest, ArrayRef<LLVM::LLVMFuncOp> functions) {
  auto evaluateSizes = buildEvaluateSizes(builder, manifest.getSizes());
  const Type pointer = builder.pointerType();
  const auto addressOf = [&](auto symbol) -> Value { return LLVM::AddressOfOp::create(builder, symbol); };

  const Type tableType = LLVM::LLVMArrayType::get(pointer, functions.size());
  auto table = builder.beginGlobal("functions", tableType, LLVM::Linkage::Private);
  builder.returnAggregate(tableType, llvm::map_to_vector(functions, addressOf));

  const Type programType = LLVM::LLVMStructType::getLiteral(builder.getContext(),
                                                            {builder.getI64Type(), pointer, pointer, pointer, pointer});
  builder.beginGlobal("fsdpc_compiled_program", programType, LLVM::Linkage::External);
  builder.returnAggregate(programType,
                          {builder.integer(FSDPC_ABI_VERSION), builder.constantBytes("manifest", manifest.finish()),
                           builder.constantBytes("constants", manifest.getConstants()), addressOf(evaluateSizes),
                           addressOf(table)});
}

LogicalResult lowerProgram(ModuleOp module) {
  const Layout layout(module);
  if (failed(layout.verifyComplete()))
    return failure();
  if (!fsdp::findDeclaration<fsdp::MeshOp>(module))
    return emitError(module.getLoc(), "the program has no mesh; run --fsdp-pad-segments first");

  OwningOpRef<ModuleOp> lowered = ModuleOp::create(module.getLoc());
  LlvmBuilder builder(*lowered);
  Manifest manifest(module);
  SmallVector<LLVM::LLVMFuncOp> functions;
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    const std::optional<LLVM::LLVMFuncOp> result = FunctionLowering(builder, manifest, layout).run(function);
    if (!result)
      return failure();
    functions.push_back(*result);
  }
  builder.setLoc(module.getLoc());
  buildDescriptor(builder, manifest, functions);
  module.getBodyRegion().takeBody(lowered->getBodyRegion());
  return success();
}

struct LowerToLlvmPass : impl::LowerToLlvmBase<LowerToLlvmPass> {
  void runOnOperation() override {
    if (failed(lowerProgram(getOperation())))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
