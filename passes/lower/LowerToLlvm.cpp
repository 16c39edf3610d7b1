#include "fsdpc/program_abi.h"
#include "passes/Passes.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Liveness.h"
#include "passes/lower/LlvmBuilder.h"
#include "passes/lower/Manifest.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace fsdpc {

#define GEN_PASS_DEF_LOWERTOLLVM
#include "passes/Passes.h.inc"

namespace {

static_assert(static_cast<int>(fsdp::Stream::Compute) == FSDPC_STREAM_COMPUTE &&
              static_cast<int>(fsdp::Stream::Gather) == FSDPC_STREAM_GATHER &&
              static_cast<int>(fsdp::Stream::Reduce) == FSDPC_STREAM_REDUCE);

static_assert(static_cast<int>(fsdp::State::ExpAvg) == FSDPC_STATE_EXP_AVG &&
              static_cast<int>(fsdp::State::ExpAvgSq) == FSDPC_STATE_EXP_AVG_SQ &&
              static_cast<int>(fsdp::State::MomentumBuffer) == FSDPC_STATE_MOMENTUM_BUFFER &&
              static_cast<int>(fsdp::State::Master) == FSDPC_STATE_MASTER);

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
      longestList = std::max(longestList, size_t{op.getNumOperands()} + op.getNumResults());
      if (auto segments = op.getAttrOfType<ArrayAttr>("segments"))
        longestList = std::max(longestList, 2 * segments.size());
      if (auto parameters = op.getAttrOfType<ArrayAttr>("parameters"))
        longestList = std::max(longestList, 2 * parameters.size());
    }
    const Value length = builder.integer(static_cast<int64_t>(longestList));
    addressList = LLVM::AllocaOp::create(builder, builder.pointerType(), builder.pointerType(), length, 8);
    numberList = LLVM::AllocaOp::create(builder, builder.pointerType(), builder.getI64Type(), length, 8);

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
              fsdp::WaitOp, fsdp::TallyOp, fsdp::TotalsOp, fsdp::OptimizerStepOp, fsdp::ReportOp, fsdp::EmitOp,
              fsdp::AllGatherResidentOp, fsdp::StateGatherOp, fsdp::ReadStateOp, fsdp::ResidentOp,
              fsdp::GradientSquaresOp, fsdp::OrthogonalStepOp, fsdp::ReshardOp, fsdp::TableOp, fsdp::AllowUpdatesOp,
              fsdp::ReadCountsOp, fsdp::WriteCountsOp>([&](auto known) {
          lower(known);
          return success();
        })
        // The memory plan and the manifest already hold all that these say.
        .Case<fsdp::GradientOp, fsdp::BackwardOp>([](auto) { return success(); })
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

  Value storeNumbers(ArrayRef<int64_t> numbers) {
    for (auto [index, number] : llvm::enumerate(numbers))
      LLVM::StoreOp::create(builder, builder.integer(number), builder.entry(numberList, static_cast<int64_t>(index)));
    return numberList;
  }

  Value storeSegments(ArrayRef<Attribute> segments) {
    return storeNumbers(llvm::map_to_vector(
        segments, [&](Attribute name) { return manifest.numberOf(cast<FlatSymbolRefAttr>(name)); }));
  }

  SmallVector<Address> plannedOutputs(Operation *gather) {
    return llvm::map_to_vector(llvm::seq(countSlots(gather)), [&](unsigned slot) { return planned(gather, slot); });
  }

  SmallVector<Address> addressesOf(ValueRange tensors) {
    return llvm::map_to_vector(tensors, [&](Value tensor) { return addresses.lookup(tensor); });
  }

  Value numberOf(FlatSymbolRefAttr symbol) { return builder.integer(manifest.numberOf(symbol)); }
  Value countOf(size_t count) { return builder.integer(static_cast<int64_t>(count)); }

  void alias(Value view, Value source, AffineExpr offsetElements) {
    const Address start = addresses.lookup(source);
    addresses[view] = {start.base, start.offsetBytes + offsetElements * compute::typeOf(view).getElementBytes()};
  }

  void fetch(Value tensor, StringRef getter, ValueRange numbers) {
    SmallVector<Value> arguments = {context};
    llvm::append_range(arguments, numbers);
    addresses[tensor] = {builder.callRuntime(getter, arguments, builder.pointerType()),
                         builder.getAffineConstantExpr(0)};
  }

  void start(fsdp::Collective op, StringRef callee, ArrayRef<Value> rest) {
    SmallVector<Value> arguments = {context, builder.integer(static_cast<int64_t>(op.getStream()))};
    llvm::append_range(arguments, rest);
    tickets[op] = builder.callRuntime(callee, arguments, builder.getI64Type());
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

  void lower(fsdp::ReadCountsOp op) { fetch(op, "fsdpc_read_counts", {}); }
  void lower(fsdp::WriteCountsOp op) { builder.callRuntime("fsdpc_write_counts", {context, pointerTo(op.getValue())}); }

  void lower(fsdp::GradientBufferOp op) { addresses[op] = planned(op, 0); }

  void lower(fsdp::ResidentOp op) {
    fetch(op, "fsdpc_resident", {numberOf(op.getSegmentAttr()), builder.integer(op.getType().getElementBytes())});
  }

  void lower(fsdp::TableOp op) { fetch(op, "fsdpc_table", builder.integer(static_cast<int64_t>(op.getNumber()))); }

  void lower(fsdp::AllowUpdatesOp /*op*/) {
    builder.callRuntime("fsdpc_allow_updates", {context, builder.integer(lossTally)});
  }

  void lower(fsdp::ReadStateOp op) {
    fetch(op, "fsdpc_read_state",
          {numberOf(op.getParameterAttr()), builder.integer(static_cast<int64_t>(op.getState()))});
  }

  void lower(fsdp::AllGatherOp op) {
    SmallVector<int64_t> pairs;
    for (auto [name, type] : llvm::zip_equal(op.getSegments(), op.getType().getTypes()))
      pairs.append(
          {manifest.numberOf(cast<FlatSymbolRefAttr>(name)), cast<compute::TensorType>(type).getElementBytes()});
    start(op, op.getOnce() ? "fsdpc_all_gather_once" : "fsdpc_all_gather",
          {countOf(op.getSegments().size()), storeNumbers(pairs), storeAddresses(plannedOutputs(op))});
  }

  void lower(fsdp::ReduceScatterOp op) {
    SmallVector<Address> wholes = addressesOf(op.getBuffers());
    wholes.append(plannedOutputs(op));
    start(op, op.getOnce() ? "fsdpc_reduce_scatter_once" : "fsdpc_reduce_scatter",
          {builder.integer(op.getAcrossReplicas() ? 1 : 0), countOf(op.getSegments().size()),
           storeSegments(op.getSegments().getValue()), storeAddresses(wholes)});
  }

  void lower(fsdp::AllGatherResidentOp op) {
    start(op, "fsdpc_all_gather_resident",
          {countOf(op.getSegments().size()), storeSegments(op.getSegments().getValue())});
  }

  void lower(fsdp::StateGatherOp op) {
    SmallVector<int64_t> pairs;
    for (auto [name, state] : llvm::zip_equal(op.getParameters(), op.getStates().getAsValueRange<fsdp::StateAttr>()))
      pairs.append({manifest.numberOf(cast<FlatSymbolRefAttr>(name)), static_cast<int64_t>(state)});
    start(op, "fsdpc_state_gather",
          {countOf(op.getParameters().size()), storeNumbers(pairs), storeAddresses(plannedOutputs(op))});
  }

  void lower(fsdp::OrthogonalStepOp op) {
    SmallVector<int64_t> pairs;
    for (auto [name, rank] : llvm::zip_equal(op.getParameters(), op.getRanks()))
      pairs.append({manifest.numberOf(cast<FlatSymbolRefAttr>(name)), rank});
    start(op, "fsdpc_orthogonal_step",
          {countOf(op.getRanks().size()), storeNumbers(pairs), materialize(planned(op, 0))});
  }

  void lower(fsdp::AllReduceOp op) {
    const Value count =
        builder.evaluate(llvm::product_of(op.getValue().getType().getSizes(), builder.getAffineConstantExpr(1)), sizes);
    start(op, "fsdpc_all_reduce",
          {builder.integer(op.getInReplica() ? 1 : 0), count, pointerTo(op.getValue()), materialize(planned(op, 0))});
  }

  void lower(fsdp::WaitOp op) {
    Operation *collective = op.getPending().getDefiningOp();
    builder.callRuntime("fsdpc_wait", {context, tickets.lookup(collective)});
    for (const OpResult result : op.getResults())
      addresses[result] = planned(collective, result.getResultNumber());
  }

  void lower(fsdp::ReshardOp op) {
    if (fsdp::getGatherOf(op.getGathered()).getOnce())
      return;
    const compute::TensorType type = op.getGathered().getType();
    builder.callRuntime("fsdpc_reshard", {context, pointerTo(op.getGathered()),
                                          builder.integer(type.getNumElements() * type.getElementBytes())});
  }

  void lower(fsdp::TallyOp op) {
    const int64_t number = manifest.addTally();
    lossTally = op.getName() == "loss" ? number : lossTally;
    builder.callRuntime("fsdpc_tally",
                        {context, builder.integer(number), pointerTo(op.getSum()), pointerTo(op.getCount())});
  }

  void lower(fsdp::TotalsOp op) {
    addresses[op] = planned(op, 0);
    builder.callRuntime("fsdpc_totals", {context, pointerTo(op)});
  }

  template <typename OpT> void readGradients(OpT op, StringRef callee, ArrayRef<Value> guard) {
    addresses[op] = planned(op, 0);
    const ArrayRef<Attribute> segments = op.getSegmentsAttr() ? op.getSegmentsAttr().getValue() : ArrayRef<Attribute>();
    SmallVector<Value> arguments = {context, countOf(segments.size()), storeSegments(segments),
                                    pointerTo(op.getCount())};
    llvm::append_range(arguments, guard);
    arguments.push_back(pointerTo(op));
    builder.callRuntime(callee, arguments);
  }

  void lower(fsdp::GradientSquaresOp op) { readGradients(op, "fsdpc_gradient_squares", {}); }

  void lower(fsdp::OptimizerStepOp op) {
    readGradients(op, "fsdpc_optimizer_step",
                  {op.getGuard() ? pointerTo(op.getGuard()) : LLVM::ZeroOp::create(builder, builder.pointerType())});
  }

  void lower(fsdp::ReportOp op) {
    builder.callRuntime("fsdpc_report",
                        {context, builder.integer(manifest.addReport(op.getName())), pointerTo(op.getValue())});
  }

  void lower(fsdp::EmitOp op) {
    const std::optional<fsdp::State> state = op.getState();
    const Value kind = builder.integer(state ? static_cast<int64_t>(*state) : int64_t{FSDPC_STATE_WEIGHTS});
    builder.callRuntime("fsdpc_emit", {context, numberOf(op.getParameterAttr()), kind, pointerTo(op.getValue())});
  }

  LlvmBuilder &builder;
  Manifest &manifest;
  const Layout &layout;
  Value context;
  Value arena;
  Value sizes;
  Value addressList;
  Value numberList;
  int64_t lossTally = 0;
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

std::string symbolFor(unsigned number) {
  return "fsdpc_compiled_program" + (number == 0 ? "" : "." + std::to_string(number));
}

/// The kernels are compiled apart, so these are only declared: a function for each, or one text of PTX for all.
LLVM::GlobalOp declareKernels(LlvmBuilder &builder, const Manifest &manifest, bool isCuda) {
  if (manifest.getKernels().empty())
    return nullptr;
  if (isCuda)
    return builder.declareGlobal(kPtxSymbol, builder.getI8Type());
  const auto functions = llvm::map_to_vector(
      manifest.getKernels(), [&](StringRef name) { return builder.declareFunction(name, {}, nullptr); });
  const Type type = LLVM::LLVMArrayType::get(builder.pointerType(), functions.size());
  auto table = builder.beginGlobal("kernels", type, LLVM::Linkage::Private);
  builder.returnAggregate(type, llvm::map_to_vector(functions, [&](LLVM::LLVMFuncOp each) -> Value {
                            return LLVM::AddressOfOp::create(builder, each).getResult();
                          }));
  return table;
}

/// Defines the `fsdpc_program` through which the runtime finds everything else.
void buildDescriptor(LlvmBuilder &builder, Manifest &manifest, ArrayRef<LLVM::LLVMFuncOp> functions, unsigned number,
                     bool hasNext, bool isCuda) {
  auto evaluateSizes = buildEvaluateSizes(builder, manifest.getSizes());
  const Type pointer = builder.pointerType();
  const auto addressOf = [&](auto symbol) -> Value { return LLVM::AddressOfOp::create(builder, symbol); };

  const Type tableType = LLVM::LLVMArrayType::get(pointer, functions.size());
  auto table = builder.beginGlobal("functions", tableType, LLVM::Linkage::Private);
  builder.returnAggregate(tableType, llvm::map_to_vector(functions, addressOf));

  const Type programType = LLVM::LLVMStructType::getLiteral(
      builder.getContext(), {builder.getI64Type(), pointer, pointer, pointer, pointer, pointer, pointer});
  const LLVM::GlobalOp next = hasNext ? builder.declareGlobal(symbolFor(number + 1), programType) : nullptr;
  const LLVM::GlobalOp kernels = declareKernels(builder, manifest, isCuda);
  const auto addressOrNull = [&](LLVM::GlobalOp global) {
    return global ? addressOf(global) : LLVM::ZeroOp::create(builder, pointer);
  };
  builder.beginGlobal(symbolFor(number), programType, LLVM::Linkage::External);
  builder.returnAggregate(programType,
                          {builder.integer(FSDPC_ABI_VERSION), builder.constantBytes("manifest", manifest.finish()),
                           builder.constantBytes("constants", manifest.getConstants()), addressOf(evaluateSizes),
                           addressOf(table), addressOrNull(next), addressOrNull(kernels)});
}

LogicalResult lowerProgram(ModuleOp module, int64_t firstStep, unsigned number, bool hasNext, StringRef cpuArch) {
  const Layout layout(module);
  if (failed(layout.verifyComplete()))
    return failure();

  OwningOpRef<ModuleOp> lowered = ModuleOp::create(module.getLoc());
  LlvmBuilder builder(*lowered);
  Manifest manifest(module, firstStep, cpuArch);
  SmallVector<LLVM::LLVMFuncOp> functions;
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    const std::optional<LLVM::LLVMFuncOp> result = FunctionLowering(builder, manifest, layout).run(function);
    if (!result)
      return failure();
    functions.push_back(*result);
  }
  builder.setLoc(module.getLoc());
  buildDescriptor(builder, manifest, functions, number, hasNext, targetsCuda(module));
  if (const ModuleOp kernels = findKernels(module))
    kernels->moveBefore(lowered->getBody(), lowered->getBody()->end());
  module.getBodyRegion().takeBody(lowered->getBodyRegion());
  return success();
}

struct LowerToLlvmPass : impl::LowerToLlvmBase<LowerToLlvmPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(lowerProgram(getOperation(), firstStep, number, hasNext, cpuArch)))
      signalPassFailure();
  }
};

} // namespace
} // namespace fsdpc
