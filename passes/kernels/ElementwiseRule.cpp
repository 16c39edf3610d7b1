#include "passes/kernels/ElementwiseRule.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "passes/Passes.h"
#include "passes/analysis/Calls.h"
#include "passes/analysis/Indexing.h"
#include "passes/kernels/Elementwise.h"
#include "passes/kernels/Library.h"
#include "llvm/ADT/StringExtras.h"

#include <fsdpc/update_abi.h>

using namespace mlir;

namespace fsdpc {
namespace {

/// A fill takes only the shape of its input.
ValueRange inputsReadBy(Operation *op) {
  auto call = dyn_cast<compute::CallOp>(op);
  return isa<compute::ViewOp>(op) || (call && !isFill(call)) ? ValueRange(op->getOperands()) : ValueRange();
}

fsdp::BufferOp findConstant(fsdp::ReadBufferOp read, const SymbolTable &program) {
  auto buffer = program.lookup<fsdp::BufferOp>(read.getBuffer());
  return buffer && buffer.getConstant() && buffer.getType().getNumElements() == 1 ? buffer : nullptr;
}

class RuleMatcher {
public:
  RuleMatcher(const SymbolTable &program, compute::TensorType weights) : program(program), weights(weights) {}

  std::optional<ElementwiseRule> match(fsdp::RuleOp op) {
    findLiveOps(op);
    const Type gradient = fsdp::getGradientType(weights).getElementType();
    rule.tensors.push_back({fsdp::Place{fsdp::Slot::Gradient}.name(), gradient, true});
    const auto addSet = [&](fsdp::SetOp set) {
      return isFlatOrUniform(set.getValue()) && addTensor(set.getPlace(), set.getValue(), /*isRead=*/false);
    };
    if (rule.sets.empty() || !(gradient.isF32() || gradient.isF64()) ||
        !llvm::all_of(rule.ops, [&](Operation *each) { return addOp(each); }) || !llvm::all_of(rule.sets, addSet) ||
        rule.tensors.size() > FSDPC_UPDATE_MAX_TENSORS)
      return std::nullopt;
    return std::move(rule);
  }

private:
  void findLiveOps(fsdp::RuleOp op) {
    DenseSet<Value> live;
    for (auto set : op.getOps<fsdp::SetOp>()) {
      if (isa<compute::TensorType>(set.getValue().getType())) {
        rule.sets.push_back(set);
        live.insert(set.getValue());
      }
    }
    for (Operation &each : llvm::reverse(*op.getBody())) {
      if (llvm::any_of(each.getResults(), [&](Value result) { return live.contains(result); })) {
        rule.ops.push_back(&each);
        live.insert_range(inputsReadBy(&each));
      }
    }
    std::ranges::reverse(rule.ops);
  }

  /// Whether the tensor has an element for each of the parameter's, in the order of its storage.
  bool isFlat(Value tensor) const {
    const Strided seen(tensor);
    const auto order = findDenseOrder(seen);
    return compute::typeOf(tensor).getNumElements() == weights.getNumElements() &&
           (weights.getNumElements() == 0 || (seen.offset == 0 && order && llvm::is_sorted(*order)));
  }

  bool isFlatOrUniform(Value tensor) const { return uniform.contains(tensor) || isFlat(tensor); }

  bool addTensor(const fsdp::Place &place, Value tensor, bool isRead) {
    const std::string name = place.name();
    if (llvm::none_of(rule.tensors, [&](const ElementwiseRule::Tensor &each) { return each.name == name; }))
      rule.tensors.push_back({name, dtypeOf(tensor), isRead});
    // Until complete-rules has run, a rule sees weights of 16 bits in another dtype than they are stored in.
    return isFlat(tensor) && (place.slot != fsdp::Slot::Weights || dtypeOf(tensor) == weights.getElementType());
  }

  bool addOp(Operation *op) {
    const Value result = op->getResult(0);
    if (op->getNumResults() != 1 || !isKernelDtype(dtypeOf(result)))
      return false;
    if (auto get = dyn_cast<fsdp::GetOp>(op))
      return addTensor(get.getPlace(), result, /*isRead=*/true);
    const ValueRange inputs = inputsReadBy(op);
    if (llvm::all_of(inputs, [&](Value input) { return uniform.contains(input); }))
      uniform.insert(result);
    if (auto upload = dyn_cast<fsdp::UploadOp>(op)) {
      rule.numbers.insert(upload.getNumber());
      return true;
    }
    if (auto read = dyn_cast<fsdp::ReadBufferOp>(op))
      return findConstant(read, program) != nullptr;
    // What a view shows is judged where a call or a set uses it.
    if (auto view = dyn_cast<compute::ViewOp>(op))
      return dtypeOf(view.getSource()) == dtypeOf(result);
    auto call = dyn_cast<compute::CallOp>(op);
    return call && isElementwise(call) && isFlatOrUniform(result) &&
           llvm::all_of(inputs, [&](Value input) { return isFlatOrUniform(input); });
  }

  const SymbolTable &program;
  compute::TensorType weights;
  ElementwiseRule rule;
  /// The tensors, of any shape, whose elements are all the same.
  DenseSet<Value> uniform;
};

Value emitStoredConstant(ImplicitLocOpBuilder &builder, fsdp::BufferOp buffer) {
  const Type dtype = buffer.getType().getElementType();
  uint64_t bits = 0;
  const std::string bytes = llvm::fromHex(buffer.getValue()->drop_front(2));
  for (const char byte : llvm::reverse(bytes))
    bits = (bits << 8) | static_cast<uint8_t>(byte);
  if (auto real = dyn_cast<FloatType>(dtype))
    return emitConstant(builder, APFloat(real.getFloatSemantics(), APInt(real.getWidth(), bits)).convertToDouble(),
                        dtype);
  return arith::ConstantOp::create(builder, builder.getIntegerAttr(kernelTypeOf(dtype), static_cast<int64_t>(bits)));
}

class UpdateWriter {
public:
  UpdateWriter(const ElementwiseRule &rule, const SymbolTable &program)
      : rule(rule), program(program), builder(UnknownLoc::get(rule.ops[0]->getContext()), rule.ops[0]->getContext()) {}

  OwningOpRef<func::FuncOp> write(bool isGpu) {
    const Type gradient = rule.tensors[0].dtype;
    SmallVector<Type> types(1 + rule.numbers.size(), builder.getF64Type());
    for (const ElementwiseRule::Tensor &tensor : rule.tensors)
      types.push_back(MemRefType::get({ShapedType::kDynamic}, kernelTypeOf(tensor.dtype)));
    OwningOpRef<func::FuncOp> kernel =
        func::FuncOp::create(builder.getLoc(), kUnnamedKernel, builder.getFunctionType(types, gradient));
    (*kernel)->setAttr(kUpdateAttribute, builder.getUnitAttr());
    (*kernel)->setAttr(kLoopsAttribute, builder.getDenseI64ArrayAttr({ShapedType::kDynamic}));
    builder.setInsertionPointToStart(kernel->addEntryBlock());
    scale = kernel->getArgument(0);
    for (auto [number, argument] : llvm::zip(rule.numbers, kernel->getArguments().drop_front()))
      elements[number] = argument;

    const Value squares = memref::AllocaOp::create(builder, MemRefType::get({}, gradient));
    linalg::FillOp::create(builder, emitConstant(builder, 0, gradient), squares);
    linalg::GenericOp loop = writeLoop(kernel->getArguments().take_back(rule.tensors.size()), squares);
    func::ReturnOp::create(builder, ValueRange(memref::LoadOp::create(builder, squares, ValueRange()).getResult()));
    hoistUniformOps(loop);
    if (isGpu)
      invertUniformDivisors(loop);
    return kernel;
  }

private:
  size_t indexOf(const fsdp::Place &place) const {
    const std::string name = place.name();
    return llvm::find_if(rule.tensors, [&](const ElementwiseRule::Tensor &each) { return each.name == name; }) -
           rule.tensors.begin();
  }

  linalg::GenericOp writeLoop(ValueRange memrefs, Value squares) {
    // The tensors that are read come first.
    const ValueRange inputs =
        memrefs.take_front(llvm::count_if(rule.tensors, std::mem_fn(&ElementwiseRule::Tensor::isRead)));
    auto outputs = llvm::map_to_vector(rule.sets, [&](fsdp::SetOp set) { return memrefs[indexOf(set.getPlace())]; });
    SmallVector<AffineMap> maps(inputs.size() + outputs.size(), builder.getDimIdentityMap());
    outputs.push_back(squares);
    maps.push_back(AffineMap::get(1, 0, builder.getContext()));
    return linalg::GenericOp::create(builder, inputs, outputs, maps, {utils::IteratorType::reduction},
                                     [&](OpBuilder &inside, Location /*loc*/, ValueRange arguments) {
                                       const OpBuilder::InsertionGuard guard(builder);
                                       builder.setInsertionPointToEnd(inside.getInsertionBlock());
                                       writeElement(arguments);
                                     });
  }

  void writeElement(SmallVector<Value> old) {
    old[0] = arith::MulFOp::create(builder, old[0], emitConversion(builder, scale, old[0].getType()));
    for (Operation *op : rule.ops)
      elements[op->getResult(0)] = emit(op, old);
    auto results = llvm::map_to_vector(rule.sets, [&](fsdp::SetOp set) { return elements.at(set.getValue()); });
    results.push_back(arith::AddFOp::create(builder, old.back(), arith::MulFOp::create(builder, old[0], old[0])));
    linalg::YieldOp::create(builder, results);
  }

  Value emit(Operation *op, ArrayRef<Value> old) {
    if (auto get = dyn_cast<fsdp::GetOp>(op))
      return old[indexOf(get.getPlace())];
    if (auto upload = dyn_cast<fsdp::UploadOp>(op))
      return emitConversion(builder, elements.at(upload.getNumber()), dtypeOf(upload));
    if (auto read = dyn_cast<fsdp::ReadBufferOp>(op))
      return emitStoredConstant(builder, findConstant(read, program));
    const auto inputs = llvm::map_to_vector(inputsReadBy(op), [&](Value input) { return elements.at(input); });
    return isa<compute::ViewOp>(op) ? inputs[0] : emitElementwise(builder, cast<compute::CallOp>(op), inputs);
  }

  static bool isOutside(linalg::GenericOp loop, Value value) { return value.getParentBlock() != loop.getBody(); }

  static void hoistUniformOps(linalg::GenericOp loop) {
    for (Operation &op : llvm::make_early_inc_range(loop.getBody()->without_terminator()))
      if (llvm::all_of(op.getOperands(), [&](Value operand) { return isOutside(loop, operand); }))
        op.moveBefore(loop);
  }

  /// On a GPU, ATen too divides by a number by multiplying with its reciprocal.
  void invertUniformDivisors(linalg::GenericOp loop) {
    for (auto quotient : llvm::make_early_inc_range(loop.getBody()->getOps<arith::DivFOp>())) {
      if (!isOutside(loop, quotient.getRhs()))
        continue;
      builder.setInsertionPoint(loop);
      const Value inverse =
          arith::DivFOp::create(builder, emitConstant(builder, 1, quotient.getType()), quotient.getRhs());
      builder.setInsertionPoint(quotient);
      quotient.replaceAllUsesWith(arith::MulFOp::create(builder, quotient.getLhs(), inverse).getResult());
      quotient.erase();
    }
  }

  const ElementwiseRule &rule;
  const SymbolTable &program;
  ImplicitLocOpBuilder builder;
  Value scale;
  /// By the rule's tensors and numbers.
  DenseMap<Value, Value> elements;
};

} // namespace

std::optional<ElementwiseRule> ElementwiseRule::of(fsdp::RuleOp rule, const SymbolTable &program) {
  if (cast<ArrayAttr>(rule.getApplications()[0]).size() != 1)
    return std::nullopt;
  const auto types = llvm::map_to_vector(llvm::seq(rule.getApplications().size()), [&](size_t application) {
    return program.lookup<fsdp::ParameterOp>(rule.getMember(application, 0).getAttr()).getType();
  });
  return llvm::all_equal(types) ? RuleMatcher(program, types[0]).match(rule) : std::nullopt;
}

StringAttr ElementwiseRule::writeKernel(const SymbolTable &program, bool isGpu, SymbolTable &kernels) const {
  return addKernel(UpdateWriter(*this, program).write(isGpu), FSDPC_UPDATE_PREFIX, kernels);
}

} // namespace fsdpc
