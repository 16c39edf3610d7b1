#include "fsdpc/program_abi.h"
#include "passes/Passes.h"
#include "passes/analysis/Layout.h"
#include "passes/analysis/Liveness.h"
#include "passes/lower/LlvmBuilder.h"
#include "passes/lower/LowerRules.h"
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
  FunctionLowering(LlvmBuilder &builder, Manifest &manifest, const Layout &layout,
                   const llvm::StringMap<LLVM::LLVMFuncOp> &earlier)
      : builder(builder), manifest(manifest), layout(layout), earlier(earlier) {}

  FailureOr<LLVM::LLVMFuncOp> run(fsdp::FuncOp function) {
    if (!function.getArenaBytes())
      return function.emitOpError("has no arena; run --fsdp-plan-memory first");
    auto lowered = builder.beginFunction("function." + function.getName(), 3 + function.getBody()->getNumArguments());
    context = lowered.getArgument(0);
    arena = lowered.getArgument(1);
    sizes = lowered.getArgument(2);
    for (const BlockArgument tensor : function.getBody()->getArguments())
      addresses[tensor] = {lowered.getArgument(3 + tensor.getArgNumber()), builder.getAffineConstantExpr(0)};

    size_t longestList = 1;
    for (Operation &op : *function.getBody()) {
      longestList = std::max(longestList, size_t{op.getNumOperands()} + op.getNumResults());
      if (auto segments = op.getAttrOfType<ArrayAttr>("segments"))
        longestList = std::max(longestList, 2 * segments.size());
      if (isa<fsdp::GatherOp, fsdp::ScatterOp>(op))
        longestList = std::max(longestList, 3 * size_t{op.getNumOperands()});
      if (auto step = dyn_cast<fsdp::OptimizerStepOp>(op); step && !step.getScale())
        return op.emitOpError("has no scale; run --fsdp-insert-guarded-update first");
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
              fsdp::AllGatherResidentOp, fsdp::StateGatherOp, fsdp::ReadOp, fsdp::ReadGuardOp, fsdp::NumbersOp,
              fsdp::ScratchOp, fsdp::InvokeOp, fsdp::ResidentOp, fsdp::GradientSquaresOp, fsdp::GatherOp,
              fsdp::ScatterOp, fsdp::ReshardOp, fsdp::TableOp, fsdp::AllowUpdatesOp, fsdp::ReadCountsOp,
              fsdp::WriteCountsOp>([&](auto known) {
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

  Value storeSymbols(ArrayRef<Attribute> symbols) {
    return storeNumbers(
        llvm::map_to_vector(symbols, [&](Attribute name) { return manifest.numberOf(cast<FlatSymbolRefAttr>(name)); }));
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

  void lower(fsdp::ReadOp op) {
    const auto [parameter, slot] = manifest.locate(op.getTensorAttr(), op.getSlot());
    fetch(op, "fsdpc_read_part", {builder.integer(parameter), builder.integer(slot)});
  }

  void lower(fsdp::ReadGuardOp op) { fetch(op, "fsdpc_guard", {}); }
  void lower(fsdp::NumbersOp op) { fetch(op, "fsdpc_numbers", builder.integer(op.getApplicationAttr().getInt())); }
  void lower(fsdp::ScratchOp op) { addresses[op] = planned(op, 0); }

  /// Goes on in a new block if `value` is not 0, and at `end` otherwise.
  void skipIfZero(Value value, Block *end) {
    const Value isZero =
        LLVM::ICmpOp::create(builder, LLVM::ICmpPredicate::eq, value, LLVM::ZeroOp::create(builder, value.getType()));
    Block *from = builder.getInsertionBlock();
    Block *next = builder.createBlock(end);
    builder.setInsertionPointToEnd(from);
    LLVM::CondBrOp::create(builder, isZero, end, next);
    builder.setInsertionPointToEnd(next);
  }

  void lower(fsdp::InvokeOp op) {
    Block *end = builder.getInsertionBlock()->splitBlock(builder.getInsertionBlock()->end());
    if (const IntegerAttr application = op.getApplicationAttr()) {
      const Value rank = builder.integer(op.getRankAttr() ? op.getRankAttr().getInt() : -1);
      skipIfZero(builder.callRuntime("fsdpc_applies", {context, builder.integer(application.getInt()), rank},
                                     builder.getI64Type()),
                 end);
    }
    Value table = sizes;
    if (const DenseI64ArrayAttr part = op.getPartAttr()) {
      table = builder.callRuntime(
          "fsdpc_bind_part", {context, builder.integer(part[0]), builder.integer(part[1]), builder.integer(part[2])},
          builder.pointerType());
      skipIfZero(table, end);
    }
    SmallVector<Value> arguments = {
        context, builder.addBytes(arena, builder.integer(static_cast<int64_t>(op.getArenaOffset().value_or(0)))),
        table};
    for (const Value tensor : op.getTensors())
      arguments.push_back(pointerTo(tensor));
    LLVM::CallOp::create(builder, earlier.lookup(op.getCallee()), arguments);
    LLVM::BrOp::create(builder, end);
    builder.setInsertionPointToEnd(end);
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
           storeSymbols(op.getSegments().getValue()), storeAddresses(wholes)});
  }

  void lower(fsdp::AllGatherResidentOp op) {
    start(op, "fsdpc_all_gather_resident",
          {countOf(op.getSegments().size()), storeSymbols(op.getSegments().getValue())});
  }

  void lower(fsdp::StateGatherOp op) {
    start(
        op, "fsdpc_state_gather",
        {countOf(op.getStates().size()), storeSymbols(op.getStates().getValue()), storeAddresses(plannedOutputs(op))});
  }

  template <typename OpT> void transfer(OpT op, StringRef callee) {
    SmallVector<int64_t> entries;
    SmallVector<Address> tensors;
    for (auto [index, part, whole] : llvm::enumerate(op.getParts(), op.getWholes())) {
      entries.append({op.getApplications()[index], op.getRanks()[index], compute::typeOf(whole).getElementBytes(),
                      compute::typeOf(whole).getNumElements(), op.getSplits()[2 * index],
                      op.getSplits()[(2 * index) + 1]});
      tensors.append(addressesOf({part, whole}));
    }
    start(op, callee, {countOf(op.getParts().size()), storeNumbers(entries), storeAddresses(tensors)});
  }

  void lower(fsdp::GatherOp op) { transfer(op, "fsdpc_gather"); }
  void lower(fsdp::ScatterOp op) { transfer(op, "fsdpc_scatter"); }

  void lower(fsdp::AllReduceOp op) {
    const Value count =
        builder.evaluate(llvm::product_of(op.getValue().getType().getSizes(), builder.getAffineConstantExpr(1)), sizes);
    start(op, "fsdpc_all_reduce",
          {builder.integer(op.getInReplica() ? 1 : 0), builder.integer(op.getMaximum() ? 1 : 0), count,
           pointerTo(op.getValue()), materialize(planned(op, 0))});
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

  template <typename OpT> void readGradients(OpT op, StringRef callee, ArrayRef<Value> skip) {
    addresses[op] = planned(op, 0);
    const ArrayRef<Attribute> segments = op.getSegmentsAttr() ? op.getSegmentsAttr().getValue() : ArrayRef<Attribute>();
    SmallVector<Value> arguments = {context, countOf(segments.size()), storeSymbols(segments),
                                    pointerTo(op.getScale())};
    llvm::append_range(arguments, skip);
    arguments.push_back(pointerTo(op));
    builder.callRuntime(callee, arguments);
  }

  void lower(fsdp::GradientSquaresOp op) { readGradients(op, "fsdpc_gradient_squares", {}); }

  void lower(fsdp::OptimizerStepOp op) {
    readGradients(op, "fsdpc_optimizer_step",
                  {op.getSkip() ? pointerTo(op.getSkip()) : LLVM::ZeroOp::create(builder, builder.pointerType())});
  }

  void lower(fsdp::ReportOp op) {
    builder.callRuntime("fsdpc_report",
                        {context, builder.integer(manifest.addReport(op.getName())), pointerTo(op.getValue())});
  }

  void lower(fsdp::EmitOp op) {
    const auto [parameter, slot] = manifest.locate(op.getTensorAttr(), fsdp::Slot::Weights);
    builder.callRuntime("fsdpc_emit",
                        {context, builder.integer(parameter), builder.integer(slot), pointerTo(op.getValue())});
  }

  LlvmBuilder &builder;
  Manifest &manifest;
  const Layout &layout;
  const llvm::StringMap<LLVM::LLVMFuncOp> &earlier;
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

/// Null if there are no functions.
LLVM::GlobalOp buildTable(LlvmBuilder &builder, StringRef name, ArrayRef<LLVM::LLVMFuncOp> functions) {
  if (functions.empty())
    return nullptr;
  const Type type = LLVM::LLVMArrayType::get(builder.pointerType(), functions.size());
  auto table = builder.beginGlobal(name, type, LLVM::Linkage::Private);
  builder.returnAggregate(type, llvm::map_to_vector(functions, [&](LLVM::LLVMFuncOp each) -> Value {
                            return LLVM::AddressOfOp::create(builder, each).getResult();
                          }));
  return table;
}

/// The kernels are compiled apart, so these are only declared: a function for each, or one text of PTX for all.
LLVM::GlobalOp declareKernels(LlvmBuilder &builder, const Manifest &manifest, bool isCuda) {
  if (manifest.getKernels().empty())
    return nullptr;
  if (isCuda)
    return builder.declareGlobal(kPtxSymbol, builder.getI8Type());
  const auto functions = llvm::map_to_vector(
      manifest.getKernels(), [&](StringRef name) { return builder.declareFunction(name, {}, nullptr); });
  return buildTable(builder, "kernels", functions);
}

/// Defines the `fsdpc_program` through which the runtime finds everything else.
void buildDescriptor(LlvmBuilder &builder, Manifest &manifest, ArrayRef<LLVM::LLVMFuncOp> functions,
                     ArrayRef<LLVM::LLVMFuncOp> rules, unsigned number, bool hasNext, bool isCuda) {
  auto evaluateSizes = buildEvaluateSizes(builder, manifest.getSizes());
  const Type pointer = builder.pointerType();
  const auto addressOf = [&](auto symbol) -> Value { return LLVM::AddressOfOp::create(builder, symbol); };

  const LLVM::GlobalOp functionTable = buildTable(builder, "functions", functions);
  const LLVM::GlobalOp ruleTable = buildTable(builder, "rules", rules);

  const Type programType = LLVM::LLVMStructType::getLiteral(
      builder.getContext(), {builder.getI64Type(), pointer, pointer, pointer, pointer, pointer, pointer, pointer});
  const LLVM::GlobalOp next = hasNext ? builder.declareGlobal(symbolFor(number + 1), programType) : nullptr;
  const LLVM::GlobalOp kernels = declareKernels(builder, manifest, isCuda);
  const auto addressOrNull = [&](LLVM::GlobalOp global) {
    return global ? addressOf(global) : LLVM::ZeroOp::create(builder, pointer);
  };
  builder.beginGlobal(symbolFor(number), programType, LLVM::Linkage::External);
  builder.returnAggregate(programType,
                          {builder.integer(FSDPC_ABI_VERSION), builder.constantBytes("manifest", manifest.finish()),
                           builder.constantBytes("constants", manifest.getConstants()), addressOf(evaluateSizes),
                           addressOrNull(functionTable), addressOrNull(next), addressOrNull(kernels),
                           addressOrNull(ruleTable)});
}

LogicalResult lowerProgram(ModuleOp module, int64_t firstStep, unsigned number, bool hasNext, StringRef cpuArch) {
  const Layout layout(module);
  if (failed(layout.verifyComplete()))
    return failure();

  OwningOpRef<ModuleOp> lowered = ModuleOp::create(module.getLoc());
  LlvmBuilder builder(*lowered);
  Manifest manifest(module, firstStep, cpuArch);
  llvm::StringMap<LLVM::LLVMFuncOp> byName;
  SmallVector<LLVM::LLVMFuncOp> functions;
  for (auto function : module.getOps<fsdp::FuncOp>()) {
    const std::optional<LLVM::LLVMFuncOp> result = FunctionLowering(builder, manifest, layout, byName).run(function);
    if (!result)
      return failure();
    byName[function.getName()] = *result;
    if (function.getBody()->getNumArguments() == 0)
      functions.push_back(*result);
  }
  SmallVector<LLVM::LLVMFuncOp> rules;
  for (auto rule : module.getOps<fsdp::RuleOp>()) {
    const std::optional<LLVM::LLVMFuncOp> result = lowerRule(builder, manifest, rule);
    if (!result)
      return failure();
    rules.push_back(*result);
  }
  builder.setLoc(module.getLoc());
  buildDescriptor(builder, manifest, functions, rules, number, hasNext, targetsCuda(module));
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
