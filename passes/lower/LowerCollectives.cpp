// Lowers collectives, copies, and the buffers that they fill.

#include "fsdpc/program_abi.h"
#include "passes/analysis/Aliases.h"
#include "passes/analysis/Liveness.h"
#include "passes/lower/FunctionLowering.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace fsdpc {
namespace {

static_assert(static_cast<int>(fsdp::Stream::Compute) == FSDPC_STREAM_COMPUTE &&
              static_cast<int>(fsdp::Stream::Gather) == FSDPC_STREAM_GATHER &&
              static_cast<int>(fsdp::Stream::Reduce) == FSDPC_STREAM_REDUCE);
static_assert(static_cast<int>(fsdp::Modes::Early) == FSDPC_MODE_EARLY &&
              static_cast<int>(fsdp::Modes::Only) == FSDPC_MODE_ONLY &&
              static_cast<int>(fsdp::Modes::First) == FSDPC_MODE_FIRST &&
              static_cast<int>(fsdp::Modes::Middle) == FSDPC_MODE_MIDDLE &&
              static_cast<int>(fsdp::Modes::Last) == FSDPC_MODE_LAST);
static_assert(static_cast<int>(fsdp::ExchangeKind::AllGather) == FSDPC_EXCHANGE_ALL_GATHER &&
              static_cast<int>(fsdp::ExchangeKind::AllToAll) == FSDPC_EXCHANGE_ALL_TO_ALL &&
              static_cast<int>(fsdp::ExchangeKind::Broadcast) == FSDPC_EXCHANGE_BROADCAST &&
              static_cast<int>(fsdp::ExchangeKind::AllReduce) == FSDPC_EXCHANGE_ALL_REDUCE &&
              static_cast<int>(fsdp::ExchangeKind::Maximum) == FSDPC_EXCHANGE_MAXIMUM &&
              static_cast<int>(fsdp::ExchangeKind::ReduceScatter) == FSDPC_EXCHANGE_REDUCE_SCATTER);

/// The runtime's function for an op is named after it.
std::string calleeOf(Operation *op) { return ("fsdpc_" + op->getName().stripDialect()).str(); }

} // namespace

SmallVector<Value> FunctionLowering::groupOver(ArrayAttr axes) {
  const fsdp::ProcessGroup group = *layout.getMesh().getGroup(axes);
  return {builder.integer(group.axes)};
}

Value FunctionLowering::start(fsdp::Asynchronous op, StringRef callee, ArrayRef<Value> rest) {
  SmallVector<Value> arguments = {context, builder.integer(static_cast<int64_t>(op.getStream()))};
  llvm::append_range(arguments, rest);
  return builder.callRuntime(callee, arguments, builder.getI64Type());
}

Value FunctionLowering::findVaryingBytes(Value source, Value target) {
  const compute::TensorType type = compute::typeOf(source);
  for (const Value tensor : {source, target}) {
    if (auto read = tensor.getDefiningOp<fsdp::ReadOp>(); read && !manifest.isSegment(read.getTensorAttr())) {
      const auto [parameter, slot] = manifest.locate(read.getTensorAttr(), read.getSlot());
      return builder.callRuntime("fsdpc_part_bytes", {context, builder.integer(parameter), builder.integer(slot)},
                                 builder.getI64Type());
    }
  }
  if (type.isStatic() && type.isRowMajor())
    return nullptr;
  AffineExpr extent = builder.getAffineConstantExpr(1);
  for (auto [size, stride] : llvm::zip_equal(type.getSizes(), type.getStrides()))
    extent = extent + (size - 1) * stride;
  // The sum is below 0 for some tensors without elements.
  return LLVM::SMaxOp::create(builder, builder.evaluate(extent * type.getElementBytes(), sizes), builder.integer(0));
}

std::string FunctionLowering::labelOf(fsdp::CopyOp op) const {
  for (auto [source, target] : llvm::zip_equal(op.getSources(), op.getTargets())) {
    if (spaces.isOffloaded(source))
      return ("copy from the " + stringifySpace(spaces.of(source))).str();
    if (spaces.isOffloaded(target))
      return ("copy to the " + stringifySpace(spaces.of(target))).str();
  }
  return op.getLabel();
}

SmallVector<Value> FunctionLowering::storeBucket(fsdp::Transfer op, ArrayRef<int64_t> moreEntries) {
  SmallVector<int64_t> entries;
  SmallVector<Address> tensors;
  for (auto [source, target] : llvm::zip_equal(op.getSources(), op.getTargets())) {
    for (const Value tensor : {source, target}) {
      const compute::TensorType type = compute::typeOf(tensor);
      entries.append({static_cast<int64_t>(Manifest::dtypeOf(type.getElementType())), fsdp::countBytes(type)});
      tensors.push_back(addresses.lookup(tensor));
    }
  }
  llvm::append_range(entries, moreEntries);
  const Value numbers = storeNumbers(entries);
  for (auto [pair, source, target] : llvm::enumerate(op.getSources(), op.getTargets()))
    if (const Value bytes = op.getAxes() ? nullptr : findVaryingBytes(source, target))
      for (const size_t tensor : {2 * pair, (2 * pair) + 1})
        LLVM::StoreOp::create(builder, bytes, entryOf(numberList, (2 * tensor) + 1));
  return {countOf(op.getSources().size()), numbers, storeAddresses(tensors)};
}

Value FunctionLowering::startTransfer(fsdp::Transfer op, ArrayRef<Value> options) {
  SmallVector<Value> arguments = op.getAxes() ? groupOver(op.getAxes()) : SmallVector<Value>();
  llvm::append_range(arguments, options);
  arguments.append(storeBucket(op));
  return start(op, calleeOf(op), arguments);
}

Value FunctionLowering::startUpdate(fsdp::ReduceScatterOp op) {
  const auto segments =
      llvm::map_to_vector(op.getTargets(), [&](Value shard) { return manifest.numberOf(findStored(shard)->tensor); });
  SmallVector<Value> arguments = groupOver(op.getAxes());
  arguments.append(storeBucket(op, segments));
  return start(op, "fsdpc_reduce_and_update", arguments);
}

template <typename OpT> Value FunctionLowering::startOwnerCollective(OpT op) {
  SmallVector<int64_t> entries;
  SmallVector<Address> tensors;
  for (auto [index, part, whole] : llvm::enumerate(op.getParts(), op.getWholes())) {
    entries.append({op.getApplications()[index], op.getRanks()[index], compute::typeOf(whole).getElementBytes()});
    entries.append(splitInFull(compute::typeOf(whole).getNumElements(), op.getSplitOf(index)));
    tensors.append(addressesOf({part, whole}));
  }
  return start(op, calleeOf(op), {countOf(op.getParts().size()), storeNumbers(entries), storeAddresses(tensors)});
}

Value FunctionLowering::startAllReduce(fsdp::AllReduceOp op) {
  SmallVector<Value> arguments = groupOver(op.getAxes());
  const AffineExpr count = llvm::product_of(op.getValue().getType().getSizes(), builder.getAffineConstantExpr(1));
  arguments.append({builder.integer(op.getMaximum() ? 1 : 0), builder.evaluate(count, sizes), pointerTo(op.getValue()),
                    materialize(planned(op, 0))});
  return start(op, calleeOf(op), arguments);
}

Value FunctionLowering::startExchange(fsdp::ExchangeOp op) {
  const compute::TensorType own = op.getValue().getType();
  return start(op, calleeOf(op),
               {builder.integer(static_cast<int64_t>(op.getKind())),
                builder.integer(static_cast<int64_t>(op.getRoot().value_or(0))),
                builder.integer(static_cast<int64_t>(Manifest::dtypeOf(own.getElementType()))),
                builder.integer(fsdp::countBytes(own)), pointerTo(op.getValue()), materialize(planned(op, 1)),
                materialize(planned(op, 0))});
}

Value FunctionLowering::startShuffle(fsdp::ShuffleOp op) {
  const SmallVector<AffineExpr> whole = op.getWholeSizes();
  SmallVector<int64_t> entries = {op.getValue().getType().getElementBytes(),
                                  op.getJoinedAttr().getInt(),
                                  op.getFoldsJoined() ? 1 : 0,
                                  op.getSplitAttr() ? op.getSplitAttr().getInt() : -1,
                                  op.getFoldsSplit() ? 1 : 0,
                                  op.getIdleSendsZeros() ? 1 : 0,
                                  std::ssize(whole)};
  const Value numbers = storeNumbers(entries);
  for (auto [dim, size] : llvm::enumerate(whole))
    LLVM::StoreOp::create(builder, builder.evaluate(size, sizes), entryOf(numberList, entries.size() + dim));
  return start(op, calleeOf(op),
               {groupOver(builder.getArrayAttr(op.getAxisAttr()))[0], numbers, pointerTo(op.getValue()),
                materialize(planned(op, 0))});
}

Value FunctionLowering::startDispatch(fsdp::DispatchOp op) {
  const compute::TensorType own = op.getOwnType();
  const int64_t rowBytes = cast<AffineConstantExpr>(own.getSizes()[1]).getValue() * own.getElementBytes();
  const int64_t maxBytes = op->getParentOfType<fsdp::FuncOp>().getBounds().getMaxBytes(own).value_or(0);
  const Value numbers =
      storeNumbers({op.getGoesBack() ? 1 : 0, op.getRouteAttr().getInt(), op.getEnds().getType().getShape()[1],
                    rowBytes, maxBytes / std::max<int64_t>(rowBytes, 1)});
  return start(op, calleeOf(op),
               {numbers, pointerTo(op.getEnds()), pointerTo(op.getValue()), materialize(planned(op, 0))});
}

Value FunctionLowering::startStateGather(fsdp::StateGatherOp op) {
  const auto wholes = llvm::map_to_vector(llvm::seq(countSlots(op)), [&](unsigned slot) { return planned(op, slot); });
  return start(op, calleeOf(op),
               {countOf(op.getStates().size()), storeSymbols(op.getStates().getValue()), storeAddresses(wholes)});
}

LogicalResult FunctionLowering::lowerAsynchronous(fsdp::Asynchronous op) {
  // An op that its modes leave out hands on the ticket of the one before it.
  Value ticket = op.getAfter() ? tickets.lookup(op.getAfter()) : builder.integer(FSDPC_NO_TICKET);
  fsdp::Modes modes = op.getModes();
  if (auto reduce = dyn_cast<fsdp::ReduceScatterOp>(op.getOperation()); reduce && reduce.getUpdating()) {
    ticket = onlyIn(modes & fsdp::Modes::Early, ticket, [&] { return startUpdate(reduce); });
    modes = bitEnumClear(modes, fsdp::Modes::Early);
  }
  bool isKnown = true;
  tickets[op->getResult(0)] = onlyIn(modes, ticket, [&] {
    return llvm::TypeSwitch<Operation *, Value>(op)
        .Case([&](fsdp::ReduceScatterOp each) { return startTransfer(each, {isIn(each.getAddingModes())}); })
        .Case([&](fsdp::CopyOp each) {
          return startTransfer(each, {builder.constantText(labelOf(each)), isIn(each.getAddingModes())});
        })
        .Case([&](fsdp::Transfer each) { return startTransfer(each, {}); })
        .Case([&](fsdp::AllReduceOp each) { return startAllReduce(each); })
        .Case([&](fsdp::ExchangeOp each) { return startExchange(each); })
        .Case([&](fsdp::ShuffleOp each) { return startShuffle(each); })
        .Case([&](fsdp::DispatchOp each) { return startDispatch(each); })
        .Case([&](fsdp::StateGatherOp each) { return startStateGather(each); })
        .Case<fsdp::GatherOp, fsdp::ScatterOp>([&](auto each) { return startOwnerCollective(each); })
        .Default([&](Operation *) {
          isKnown = false;
          return ticket;
        });
  });
  return isKnown ? success() : op.emitOpError("cannot be lowered");
}

void FunctionLowering::lower(fsdp::WaitOp op) {
  builder.callRuntime("fsdpc_wait", {context, tickets.lookup(op.getPending())});
  for (const OpResult result : op.getResults())
    addresses[result] = planned(op.getPending().getDefiningOp(), result.getResultNumber());
}

void FunctionLowering::callOnBytes(StringRef callee, Value tensor) {
  builder.callRuntime(callee, {context, pointerTo(tensor), builder.integer(fsdp::countBytes(tensor.getType()))});
}

void FunctionLowering::lower(fsdp::WeightBufferOp op) {
  addresses[op] = planned(op, 0);
  if (!op.getKept())
    callOnBytes("fsdpc_discard", op);
}

void FunctionLowering::lower(fsdp::GradientBufferOp op) {
  addresses[op] = planned(op, 0);
  if (op.getInShard()) {
    const Value start = onlyIn(fsdp::kStartingModes, pointerTo(op), [&] {
      const Value slot = builder.integer(Manifest::numberOf(fsdp::Slot::Gradient));
      return builder.callRuntime("fsdpc_read_shard", {context, numberOf(op.getSegmentAttr()), slot},
                                 builder.pointerType());
    });
    addresses[op] = {start, builder.getAffineConstantExpr(0)};
  }
  if (!op.getKept())
    callOnBytes("fsdpc_zero_if_idle", op);
}

void FunctionLowering::lower(fsdp::ReshardOp op) {
  if (!op.getGathered().getDefiningOp<fsdp::WeightBufferOp>().getKept())
    callOnBytes("fsdpc_discard", op.getGathered());
}

void FunctionLowering::lower(fsdp::ShardViewOp op) {
  const SmallVector<Value> group = groupOver(op.getAxes());
  const Value index = builder.callRuntime("fsdpc_index_in_group", {context, group[0]}, builder.getI64Type());
  const Value bytes = LLVM::MulOp::create(builder, index, builder.integer(fsdp::countBytes(op.getType())));
  addresses[op] = {builder.addBytes(pointerTo(op.getSource()), bytes), builder.getAffineConstantExpr(0)};
}

} // namespace fsdpc
