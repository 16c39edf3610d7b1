#include "passes/analysis/Aliases.h"
#include "passes/analysis/Liveness.h"
#include "passes/analysis/Serving.h"
#include "passes/lower/FunctionLowering.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace fsdpc {

FailureOr<LLVM::LLVMFuncOp> FunctionLowering::run(fsdp::FuncOp function) {
  if (!function.getArenaBytes())
    return function.emitOpError("has no arena; run --fsdp-plan-memory first");
  const Type pointer = builder.pointerType();
  auto lowered = builder.beginFunction("function." + function.getName(),
                                       {pointer, pointer, pointer, builder.getI64Type(), pointer});
  context = lowered.getArgument(0);
  arena = lowered.getArgument(1);
  sizes = lowered.getArgument(2);
  mode = lowered.getArgument(3);
  SmallVector<Value> given(function.getBody()->getArguments());
  llvm::append_range(given, llvm::map_range(function.getReturned(), getStorage));
  for (auto [number, tensor] : llvm::enumerate(given))
    addresses[tensor] = {lowered.getArgument(4), builder.getAffineConstantExpr(0), static_cast<int64_t>(number)};
  // A rank without a call has no saved tensors, so the runtime has all ranks run a module call or none.
  if (function.getName() == "micro_batch")
    serving = findServingCalls(function);
  addressList = createList(pointer);
  numberList = createList(builder.getI64Type());

  for (Operation &op : *function.getBody()) {
    builder.setLoc(op.getLoc());
    if (auto step = dyn_cast<fsdp::OptimizerStepOp>(op); step && !step.getScale())
      return op.emitOpError("has no scale; run --fsdp-insert-guarded-update first");
    if (failed(dispatch(&op)))
      return failure();
  }
  LLVM::ReturnOp::create(builder, ValueRange());
  return lowered;
}

LogicalResult FunctionLowering::dispatch(Operation *op) {
  return llvm::TypeSwitch<Operation *, LogicalResult>(op)
      .Case([&](fsdp::Asynchronous asynchronous) { return lowerAsynchronous(asynchronous); })
      .Case<compute::ViewOp, fsdp::ParameterViewOp, compute::CallOp, fsdp::ReadBatchOp, fsdp::ReadBufferOp,
            fsdp::WriteBufferOp, fsdp::ReadCountsOp, fsdp::WriteCountsOp, fsdp::ResidentOp, fsdp::AllowUpdatesOp,
            fsdp::ReadOp, fsdp::ReadGuardOp, fsdp::NumbersOp, fsdp::ScratchOp, fsdp::InvokeOp, fsdp::TallyOp,
            fsdp::TotalsOp, fsdp::GradientSquaresOp, fsdp::OptimizerStepOp, fsdp::AppliedSquaresOp, fsdp::ReportOp,
            fsdp::EmitOp, fsdp::WeightBufferOp, fsdp::GradientBufferOp, fsdp::ShardViewOp, fsdp::ReshardOp,
            fsdp::WaitOp>([&](auto known) {
        lower(known);
        return success();
      })
      // The memory plan and the manifest already hold all that these say.
      .Case<fsdp::GradientOp, fsdp::BackwardOp, fsdp::ReturnOp>([](auto) { return success(); })
      .Default([](Operation *other) { return other->emitOpError("cannot be lowered; is the program sharded?"); });
}

FunctionLowering::Address FunctionLowering::planned(Operation *owner, unsigned slot) {
  return {arena, builder.getAffineConstantExpr(getOffset(owner, slot))};
}

Value FunctionLowering::materialize(Address address) {
  auto constant = dyn_cast<AffineConstantExpr>(address.offsetBytes);
  const Value bytes = constant ? builder.integer(constant.getValue())
                               : builder.loadInteger(sizes, manifest.addSize(address.offsetBytes));
  if (address.entry)
    address.base = LLVM::LoadOp::create(builder, builder.pointerType(), builder.entry(address.base, *address.entry));
  return builder.addBytes(address.base, bytes);
}

SmallVector<FunctionLowering::Address> FunctionLowering::addressesOf(ValueRange tensors) {
  return llvm::map_to_vector(tensors, [&](Value tensor) { return addresses.lookup(tensor); });
}

FunctionLowering::List FunctionLowering::createList(Type element) {
  const Value length = builder.integer(1);
  return {LLVM::AllocaOp::create(builder, builder.pointerType(), element, length, 8).getResult(),
          length.getDefiningOp<LLVM::ConstantOp>()};
}

Value FunctionLowering::entryOf(List &list, size_t index) {
  const auto number = static_cast<int64_t>(index);
  if (number >= cast<IntegerAttr>(list.length.getValue()).getInt())
    list.length.setValueAttr(builder.getI64IntegerAttr(number + 1));
  return builder.entry(list.array, number);
}

Value FunctionLowering::storeAddresses(ArrayRef<Address> list) {
  for (auto [index, address] : llvm::enumerate(list))
    LLVM::StoreOp::create(builder, materialize(address), entryOf(addressList, index));
  return addressList.array;
}

Value FunctionLowering::storeNumbers(ArrayRef<int64_t> numbers) {
  for (auto [index, number] : llvm::enumerate(numbers))
    LLVM::StoreOp::create(builder, builder.integer(number), entryOf(numberList, index));
  return numberList.array;
}

Value FunctionLowering::storeSymbols(ArrayRef<Attribute> symbols) {
  return storeNumbers(
      llvm::map_to_vector(symbols, [&](Attribute name) { return manifest.numberOf(cast<FlatSymbolRefAttr>(name)); }));
}

SmallVector<int64_t> FunctionLowering::splitInFull(int64_t elements, ArrayRef<int64_t> split) {
  const schema::Split full = Manifest::splitOf(elements, split);
  return {full.elements, full.shardElements, full.offsetElements, full.slabElements, full.slabStride, full.slabs};
}

void FunctionLowering::alias(Value view, Value source, AffineExpr offsetElements) {
  const Address start = addresses.lookup(source);
  addresses[view] = {start.base, start.offsetBytes + offsetElements * compute::typeOf(view).getElementBytes(),
                     start.entry};
}

void FunctionLowering::fetch(Value tensor, StringRef getter, ValueRange numbers) {
  SmallVector<Value> arguments = {context};
  llvm::append_range(arguments, numbers);
  addresses[tensor] = {builder.callRuntime(getter, arguments, builder.pointerType()), builder.getAffineConstantExpr(0)};
}

void FunctionLowering::skipIfZero(Value value, Block *end, ValueRange endArguments) {
  const Value isZero =
      LLVM::ICmpOp::create(builder, LLVM::ICmpPredicate::eq, value, LLVM::ZeroOp::create(builder, value.getType()));
  Block *from = builder.getInsertionBlock();
  Block *next = builder.createBlock(end);
  builder.setInsertionPointToEnd(from);
  LLVM::CondBrOp::create(builder, isZero, end, endArguments, next, ValueRange());
  builder.setInsertionPointToEnd(next);
}

Value FunctionLowering::isIn(fsdp::Modes modes) {
  if (modes == fsdp::Modes::None)
    return builder.integer(0);
  manifest.addModeSet(modes);
  return LLVM::AndOp::create(builder, mode, builder.integer(static_cast<int64_t>(modes)));
}

Value FunctionLowering::onlyIn(fsdp::Modes modes, Value otherwise, function_ref<Value()> build) {
  if (modes == fsdp::kAllModes)
    return build();
  Block *end = builder.getInsertionBlock()->splitBlock(builder.getInsertionBlock()->end());
  const Value result = otherwise ? end->addArgument(otherwise.getType(), builder.getLoc()) : Value();
  skipIfZero(isIn(modes), end, result ? ValueRange(otherwise) : ValueRange());
  const Value built = build();
  LLVM::BrOp::create(builder, result ? ValueRange(built) : ValueRange(), end);
  builder.setInsertionPointToEnd(end);
  return result;
}

void FunctionLowering::lower(compute::ViewOp op) { alias(op, op.getSource(), op.getOffsetElements()); }

void FunctionLowering::lower(fsdp::ParameterViewOp op) {
  alias(op, op.getSource(), builder.getAffineConstantExpr(layout.lookup(op.getParameterAttr()).offsetElements));
}

void FunctionLowering::lower(compute::CallOp op) {
  SmallVector<Address> tensors = addressesOf(op.getInputs());
  for (const OpResult result : op.getResults()) {
    const Value destination = op.getDestination(result.getResultNumber());
    const Address own = destination ? addresses.lookup(destination) : planned(op, result.getResultNumber());
    // A result of the function has its address already.
    tensors.push_back(addresses.try_emplace(result, own).first->second);
  }
  builder.callRuntime("fsdpc_call",
                      {context, builder.integer(manifest.addSite(op, serving.contains(op))), storeAddresses(tensors)});
}

void FunctionLowering::lower(fsdp::ReadBatchOp op) {
  fetch(op, "fsdpc_read_batch", builder.integer(manifest.numberOfInput(op.getKeyAttr())));
}
void FunctionLowering::lower(fsdp::ReadBufferOp op) { fetch(op, "fsdpc_read_buffer", numberOf(op.getBufferAttr())); }

void FunctionLowering::lower(fsdp::WriteBufferOp op) {
  builder.callRuntime("fsdpc_write_buffer", {context, numberOf(op.getBufferAttr()), pointerTo(op.getValue())});
}

void FunctionLowering::lower(fsdp::ReadCountsOp op) { fetch(op, "fsdpc_read_counts", {}); }
void FunctionLowering::lower(fsdp::WriteCountsOp op) {
  builder.callRuntime("fsdpc_write_counts", {context, pointerTo(op.getValue())});
}

void FunctionLowering::lower(fsdp::ResidentOp op) {
  fetch(op, "fsdpc_resident", {numberOf(op.getSegmentAttr()), builder.integer(Manifest::numberOf(op.getSlot()))});
}

void FunctionLowering::lower(fsdp::AllowUpdatesOp /*op*/) {
  onlyIn(fsdp::Modes::Early, nullptr,
         [&] { return builder.callRuntime("fsdpc_allow_updates", {context, builder.integer(lossAccumulator)}); });
}

void FunctionLowering::lower(fsdp::ReadOp op) {
  if (manifest.isSegment(op.getTensorAttr())) {
    fetch(op, "fsdpc_read_shard", {numberOf(op.getTensorAttr()), builder.integer(Manifest::numberOf(op.getSlot()))});
    return;
  }
  const auto [parameter, slot] = manifest.locate(op.getTensorAttr(), op.getSlot());
  fetch(op, "fsdpc_read_part", {builder.integer(parameter), builder.integer(slot)});
}

void FunctionLowering::lower(fsdp::ReadGuardOp op) { fetch(op, "fsdpc_guard", {}); }
void FunctionLowering::lower(fsdp::NumbersOp op) {
  fetch(op, "fsdpc_numbers", builder.integer(op.getApplicationAttr().getInt()));
}
void FunctionLowering::lower(fsdp::ScratchOp op) {
  addresses[op] = planned(op, 0);
  if (op.getSpace() != fsdp::Space::Device)
    addresses[op].base = builder.callRuntime(
        "fsdpc_arena_in", {context, builder.integer(static_cast<int64_t>(op.getSpace()))}, builder.pointerType());
}

void FunctionLowering::lower(fsdp::InvokeOp op) {
  Block *end = builder.getInsertionBlock()->splitBlock(builder.getInsertionBlock()->end());
  if (const IntegerAttr application = op.getApplicationAttr()) {
    const Value rank = builder.integer(op.getRankAttr() ? op.getRankAttr().getInt() : -1);
    skipIfZero(builder.callRuntime("fsdpc_applies", {context, builder.integer(application.getInt()), rank},
                                   builder.getI64Type()),
               end);
  }
  Value table = sizes;
  if (const DenseI64ArrayAttr part = op.getPartAttr()) {
    table = builder.callRuntime("fsdpc_bind_part",
                                {context, storeNumbers(splitInFull(part[0], part.asArrayRef().drop_front()))},
                                builder.pointerType());
    skipIfZero(table, end);
  }
  const Value frame = builder.addBytes(arena, builder.integer(static_cast<int64_t>(op.getArenaOffset().value_or(0))));
  LLVM::CallOp::create(builder, earlier.lookup(op.getCallee()),
                       ValueRange{context, frame, table, mode, storeAddresses(addressesOf(op.getTensors()))});
  LLVM::BrOp::create(builder, end);
  builder.setInsertionPointToEnd(end);
}

void FunctionLowering::lower(fsdp::TallyOp op) {
  const int64_t number = manifest.addAccumulator();
  lossAccumulator = op.getName() == "loss" ? number : lossAccumulator;
  builder.callRuntime("fsdpc_accumulate",
                      {context, builder.integer(number), pointerTo(op.getSum()), pointerTo(op.getCount())});
}

void FunctionLowering::lower(fsdp::TotalsOp op) {
  addresses[op] = planned(op, 0);
  builder.callRuntime("fsdpc_totals", {context, pointerTo(op)});
}

template <typename OpT> void FunctionLowering::readGradients(OpT op, StringRef callee, ArrayRef<Value> skip) {
  addresses[op] = planned(op, 0);
  const ArrayRef<Attribute> segments = op.getSegmentsAttr() ? op.getSegmentsAttr().getValue() : ArrayRef<Attribute>();
  SmallVector<Value> arguments = {context, countOf(segments.size()), storeSymbols(segments), pointerTo(op.getScale())};
  llvm::append_range(arguments, skip);
  arguments.push_back(pointerTo(op));
  builder.callRuntime(callee, arguments);
}

void FunctionLowering::lower(fsdp::GradientSquaresOp op) { readGradients(op, "fsdpc_gradient_squares", {}); }

void FunctionLowering::lower(fsdp::OptimizerStepOp op) {
  readGradients(op, "fsdpc_optimizer_step",
                {op.getSkip() ? pointerTo(op.getSkip()) : LLVM::ZeroOp::create(builder, builder.pointerType())});
}

void FunctionLowering::lower(fsdp::AppliedSquaresOp op) {
  addresses[op] = planned(op, 0);
  builder.callRuntime("fsdpc_applied_squares", {context, pointerTo(op)});
}

void FunctionLowering::lower(fsdp::ReportOp op) {
  builder.callRuntime("fsdpc_report",
                      {context, builder.integer(manifest.addReport(op.getName())), pointerTo(op.getValue())});
}

void FunctionLowering::lower(fsdp::EmitOp op) {
  const auto [parameter, slot] = manifest.locate(op.getTensorAttr(), fsdp::Slot::Weights);
  builder.callRuntime("fsdpc_emit",
                      {context, builder.integer(parameter), builder.integer(slot), pointerTo(op.getValue())});
}

} // namespace fsdpc
