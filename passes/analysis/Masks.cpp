#include "passes/analysis/Masks.h"

#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {
namespace {

Linear counterOf(ArrayRef<Polynomial> loops, size_t loop) {
  return loops[loop] == 1 ? Linear() : Linear::counter(loop);
}

Linear truth(bool holds) { return {holds ? 0 : -1, {}}; }

std::optional<Linear> evaluateArange(compute::CallOp call, const Linear &counter) {
  const StringRef callee = call.getCallee();
  const std::optional<Polynomial> start = callee == "aten.arange" ? Polynomial(0) : polynomialOf(argumentOf(call, 0));
  const std::optional<Polynomial> step =
      callee == "aten.arange.start_step" && argumentOf(call, 2) ? polynomialOf(argumentOf(call, 2)) : Polynomial(1);
  const bool isKnown = callee == "aten.arange" || callee == "aten.arange.start" || callee == "aten.arange.start_step";
  return isKnown && start && step ? std::optional(Linear{*start, {}} + (counter * *step)) : std::nullopt;
}

} // namespace

std::optional<Polynomial> polynomialOf(Attribute argument) {
  if (auto size = dyn_cast_if_present<compute::SizeAttr>(argument))
    return Polynomial(size.getExpr());
  return integerOf(argument);
}

std::optional<Linear> Masks::read(Value tensor, ArrayRef<Polynomial> loops) {
  const size_t rank = compute::typeOf(tensor).getSizes().size();
  SmallVector<Linear, 4> indices;
  for (size_t loop = loops.size() - rank; loop < loops.size(); ++loop)
    indices.push_back(counterOf(loops, loop));
  return readAt(tensor, indices, loops);
}

std::optional<Linear> Masks::readAt(Value tensor, ArrayRef<Linear> indices, ArrayRef<Polynomial> loops) {
  const Strided seen(tensor);
  auto call = seen.base.getDefiningOp<compute::CallOp>();
  const bool isExact = dtypeOf(tensor).isSignlessInteger(1) || dtypeOf(tensor).isSignlessInteger(64);
  if (!call || !isExact || call.getNumResults() != 1 || indices.size() != seen.sizes.size())
    return std::nullopt;
  if (!known.contains(call)) {
    std::optional<Linear> evaluated = evaluate(call);
    known[call] = std::move(evaluated);
  }
  const std::optional<Linear> value = known[call];
  const Strided whole(seen.base);
  const auto order = findDenseOrder(whole);
  if (!value || value->steps.empty() || !order)
    return order ? value : std::nullopt;

  Linear place{seen.offset, {}};
  for (auto [index, stride] : llvm::zip_equal(indices, seen.strides))
    place = place + (index * stride);
  const auto found =
      locate(place, loops, llvm::map_to_vector<4>(*order, [&](size_t dim) { return whole.sizes[dim]; }), bounds);
  if (!found)
    return std::nullopt;
  Linear result{value->offset, {}};
  for (auto [dim, index] : llvm::zip_equal(*order, *found))
    result = result + (index * value->stepOf(dim));
  return result;
}

std::optional<Linear> Masks::evaluate(compute::CallOp call) {
  const Sizes loops = sizesOf(call.getResult(0));
  const bool isBoolean = dtypeOf(call.getResult(0)).isInteger(1);
  const auto readInput = [&](Value input) {
    return sizesOf(input).size() <= loops.size() ? read(input, loops) : std::nullopt;
  };
  if (compute::kindOf(call) == compute::Kind::Arange && !isBoolean && loops.size() == 1)
    return evaluateArange(call, counterOf(loops, 0));
  if (isa<compute::OnesOp>(*call) && isBoolean)
    return truth(true);
  if (auto cat = dyn_cast<compute::CatOp>(*call))
    return evaluateCat(cat);
  if (auto index = dyn_cast<compute::IndexOp>(*call))
    return evaluateIndex(index);
  if (auto copy = dyn_cast<compute::CopyOp>(*call); copy && dtypeOf(copy.getInput()).isInteger(1) == isBoolean)
    return readInput(copy.getInput());
  if (auto sum = dyn_cast<compute::CumsumOp>(*call);
      sum && dtypeOf(sum.getInput()).isInteger(1) && !isBoolean && readInput(sum.getInput()) == truth(false))
    return Linear();
  auto binary = dyn_cast<compute::BinaryOp>(*call);
  return binary && !compute::hasUnnamedArguments(binary) ? evaluateBinary(binary) : std::nullopt;
}

std::optional<Linear> Masks::evaluateBinary(compute::BinaryOp call) {
  using compute::Kind;
  const Sizes loops = sizesOf(call.getResult(0));
  const Value lhs = call.getLhs();
  const Value rhs = call.getRhs();
  if (!lhs || sizesOf(lhs).size() > loops.size())
    return std::nullopt;
  const std::optional<Linear> left = read(lhs, loops);
  std::optional<Linear> right;
  if (rhs && dtypeOf(rhs) == dtypeOf(lhs) && sizesOf(rhs).size() <= loops.size())
    right = read(rhs, loops);
  else if (const std::optional<Polynomial> number = polynomialOf(call.getRhsNumber()))
    right = Linear{*number, {}};
  if (!left || !right)
    return std::nullopt;
  if (dtypeOf(lhs).isInteger(1)) {
    if (!rhs || call.getKind() != Kind::And)
      return std::nullopt;
    return left->isNonNegative(bounds) ? right : right->isNonNegative(bounds) ? left : std::nullopt;
  }
  Linear difference = *left + (*right * -1);
  switch (const Kind kind = call.getKind()) {
  case Kind::Add:
    return *left + *right;
  case Kind::Subtract:
    return difference;
  case Kind::Greater:
  case Kind::GreaterOrEqual:
    return difference + truth(kind == Kind::GreaterOrEqual);
  case Kind::Less:
  case Kind::LessOrEqual:
    return (difference * -1) + truth(kind == Kind::LessOrEqual);
  case Kind::Equal:
  case Kind::NotEqual:
    if (difference.steps.empty() && difference.offset.asConstant())
      return truth((difference.offset == 0) == (kind == Kind::Equal));
    return std::nullopt;
  default:
    return std::nullopt;
  }
}

// A concatenation is linear only if one function fits all of its parts.
std::optional<Linear> Masks::evaluateCat(compute::CatOp call) {
  const size_t rank = sizesOf(call.getResult(0)).size();
  const std::optional<size_t> dim = call.getDim();
  SmallVector<std::tuple<Linear, Polynomial, Polynomial>, 2> parts;
  Polynomial start;
  for (const Value part : call.getParts()) {
    const Sizes sizes = sizesOf(part);
    const std::optional<Linear> value = read(part, sizes);
    if (!dim || !value || sizes.size() != rank || dtypeOf(part) != dtypeOf(call.getResult(0)))
      return std::nullopt;
    parts.emplace_back(*value, start, sizes[*dim]);
    start = start + sizes[*dim];
  }
  const auto *wide = llvm::find_if(parts, [](const auto &part) { return std::get<2>(part) != 1; });
  if (wide == parts.end())
    return std::nullopt;
  const Polynomial step = std::get<0>(*wide).stepOf(*dim);
  Linear whole = std::get<0>(*wide) + Linear{std::get<1>(*wide) * step * -1, {}};
  for (const auto &[value, first, size] : parts)
    if (value + (Linear::counter(*dim) * (size == 1 ? step : 0)) != whole + Linear{first * step, {}})
      return std::nullopt;
  return whole;
}

std::optional<Linear> Masks::evaluateIndex(compute::IndexOp call) {
  if (call.skipsDims())
    return std::nullopt;
  const Sizes loops = sizesOf(call.getResult(0));
  SmallVector<Linear, 4> indices;
  for (const Value tensor : call.getIndices()) {
    const bool fits = dtypeOf(tensor).isInteger(64) && sizesOf(tensor).size() <= loops.size();
    const std::optional<Linear> index = fits ? read(tensor, loops) : std::nullopt;
    if (!index || !index->isNonNegative(bounds))
      return std::nullopt;
    indices.push_back(*index);
  }
  return readAt(call.getInput(), indices, loops);
}

} // namespace fsdpc
