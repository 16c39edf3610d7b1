#include "passes/analysis/Masks.h"

#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {
namespace {

Linear counterOf(ArrayRef<Polynomial> loops, size_t loop) {
  return loops[loop] == 1 ? Linear() : Linear::counter(loop);
}

Linear truth(bool holds) { return {holds ? 0 : -1, {}}; }

/// Where a row's index is at least the column's.
Linear lowerTriangle(ArrayRef<Polynomial> loops) {
  return counterOf(loops, loops.size() - 2) + (counterOf(loops, loops.size() - 1) * -1);
}

} // namespace

bool Masks::isCausal(Value mask) { return read(mask, sizesOf(mask)) == lowerTriangle(sizesOf(mask)); }

bool Masks::hidesNothing(Value mask) {
  const std::optional<Linear> value = read(mask, sizesOf(mask));
  return value && value->isNonNegative(bounds);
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
  const StringRef name = call.getCallee().split('.').second.split('.').first;
  const Sizes loops = sizesOf(call.getResult(0));
  const bool isBoolean = dtypeOf(call.getResult(0)).isInteger(1);
  if (call.getCallee() == "aten.arange" && !isBoolean && loops.size() == 1)
    return counterOf(loops, 0);
  if (isBoolean && (name == "ones" || name == "new_ones" || name == "ones_like"))
    return truth(true);
  if (name == "cat" || name == "index")
    return name == "cat" ? evaluateCat(call) : evaluateIndex(call);
  const Value input = tensorOf(call, 0);
  if (!input || sizesOf(input).size() > loops.size())
    return std::nullopt;
  const bool takesBoolean = dtypeOf(input).isInteger(1);
  if ((name == "clone" || name == "_to_copy") && isBoolean == takesBoolean)
    return read(input, loops);
  if (name == "tril" && isBoolean && loops.size() >= 2 && read(input, loops) == truth(true) &&
      (!argumentOf(call, 1) || integerOf(argumentOf(call, 1)) == 0))
    return lowerTriangle(loops);
  if (name == "cumsum" && takesBoolean && !isBoolean && read(input, loops) == truth(false))
    return Linear();
  return call.getArguments().size() == 2 ? evaluatePair(call, name) : std::nullopt;
}

std::optional<Linear> Masks::evaluatePair(compute::CallOp call, StringRef name) {
  const Sizes loops = sizesOf(call.getResult(0));
  const Value other = tensorOf(call, 1);
  const std::optional<Linear> left = read(tensorOf(call, 0), loops);
  std::optional<Linear> right;
  if (other && dtypeOf(other) == dtypeOf(tensorOf(call, 0)) && sizesOf(other).size() <= loops.size())
    right = read(other, loops);
  else if (const std::optional<int64_t> number = integerOf(argumentOf(call, 1)))
    right = Linear{*number, {}};
  if (!left || !right)
    return std::nullopt;
  if (dtypeOf(tensorOf(call, 0)).isInteger(1)) {
    if (!other || (name != "bitwise_and" && name != "logical_and"))
      return std::nullopt;
    return left->isNonNegative(bounds) ? right : right->isNonNegative(bounds) ? left : std::nullopt;
  }
  const Linear difference = *left + (*right * -1);
  if (name == "add" || name == "sub")
    return name == "add" ? *left + *right : difference;
  if (name == "ge" || name == "gt" || name == "le" || name == "lt")
    return (difference * (name[0] == 'g' ? 1 : -1)) + truth(name[1] == 'e');
  if ((name == "eq" || name == "ne") && difference.steps.empty() && difference.offset.asConstant())
    return truth((difference.offset == 0) == (name == "eq"));
  return std::nullopt;
}

// It is linear only if one function fits all of its parts.
std::optional<Linear> Masks::evaluateCat(compute::CallOp call) {
  const size_t rank = sizesOf(call.getResult(0)).size();
  const std::optional<size_t> dim = argumentOf(call, 1) ? dimOf(argumentOf(call, 1), rank) : 0;
  SmallVector<std::tuple<Linear, Polynomial, Polynomial>, 2> parts;
  Polynomial start;
  for (const Value part : call.getInputs()) {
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

std::optional<Linear> Masks::evaluateIndex(compute::CallOp call) {
  auto list = dyn_cast_if_present<ArrayAttr>(argumentOf(call, 1));
  const Sizes loops = sizesOf(call.getResult(0));
  if (!tensorOf(call, 0) || !list || list.size() + 1 != call.getInputs().size())
    return std::nullopt;
  SmallVector<Linear, 4> indices;
  for (const Value tensor : call.getInputs().drop_front()) {
    const bool fits = dtypeOf(tensor).isInteger(64) && sizesOf(tensor).size() <= loops.size();
    const std::optional<Linear> index = fits ? read(tensor, loops) : std::nullopt;
    if (!index || !index->isNonNegative(bounds))
      return std::nullopt;
    indices.push_back(*index);
  }
  return readAt(tensorOf(call, 0), indices, loops);
}

} // namespace fsdpc
