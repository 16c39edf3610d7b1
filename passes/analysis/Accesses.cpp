#include "passes/analysis/Accesses.h"

#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {

IntegerSum IntegerSum::plus(const IntegerSum &other, int64_t factor) const {
  IntegerSum sum{linear + (other.linear * factor), terms};
  for (const auto &term : other.terms) {
    auto *same = llvm::find_if(sum.terms, [&](const auto &each) { return each.first == term.first; });
    (same == sum.terms.end() ? sum.terms.emplace_back(term.first, 0) : *same).second += term.second * factor;
  }
  llvm::erase_if(sum.terms, [](const auto &term) { return term.second == 0; });
  return sum;
}

bool Accesses::isNeverNegative(const Linear &function) const {
  Polynomial minimum = function.offset;
  for (auto [step, size] : llvm::zip(function.steps, loops)) {
    if (step.isNonNegative(bounds))
      continue;
    if (!(step * -1).isNonNegative(bounds))
      return false;
    minimum = minimum + (step * (size - 1));
  }
  return minimum.isNonNegative(bounds);
}

bool Accesses::isInside(const Linear &index, const Polynomial &size) const {
  return index.isNonNegative(bounds) && isNeverNegative(Linear{size - 1, {}} + (index * -1));
}

Access Accesses::at(Value tensor, ArrayRef<Linear> indices) const {
  const Strided seen(tensor);
  Access access{seen.base, {seen.offset, {}}};
  for (auto [index, stride] : llvm::zip(llvm::reverse(indices), llvm::reverse(seen.strides)))
    access.place = access.place + (index * stride);
  const std::optional<Source> source = findSource(access);
  if (!source)
    return access;
  Operation *call = source->call;
  if (auto copy = dyn_cast<compute::CopyOp>(call); copy && dtypeOf(copy.getInput()) == dtypeOf(tensor))
    return at(copy.getInput(), source->indices);
  if (auto index = dyn_cast<compute::IndexOp>(call))
    return followIndex(index, source->indices).value_or(access);
  if (auto cat = dyn_cast<compute::CatOp>(call))
    return followCat(cat, source->indices).value_or(access);
  return access;
}

std::optional<Access> Accesses::followIndex(compute::IndexOp call, ArrayRef<Linear> indices) const {
  const Sizes sizes = sizesOf(call.getInput());
  if (call.skipsDims() || call.getIndices().size() != sizes.size())
    return std::nullopt;
  Indices found;
  for (auto [tensor, size] : llvm::zip_equal(call.getIndices(), sizes)) {
    const std::optional<Linear> index = dtypeOf(tensor).isInteger(64) ? evaluate(at(tensor, indices)) : std::nullopt;
    if (!index || !isInside(*index, size))
      return std::nullopt;
    found.push_back(*index);
  }
  return at(call.getInput(), found);
}

std::optional<Access> Accesses::followCat(compute::CatOp call, Indices indices) const {
  const std::optional<size_t> dim = call.getDim();
  for (const Value part : call.getParts()) {
    const Sizes sizes = sizesOf(part);
    if (!dim || sizes.size() != indices.size() || dtypeOf(part) != dtypeOf(call.getResult(0)))
      break;
    if (isInside(indices[*dim], sizes[*dim]))
      return at(part, indices);
    indices[*dim].offset = indices[*dim].offset - sizes[*dim];
  }
  return std::nullopt;
}

std::optional<Source> Accesses::findSource(const Access &access) const {
  auto call = access.base.getDefiningOp<compute::CallOp>();
  const Strided whole(access.base);
  const auto order = findDenseOrder(whole);
  if (!call || !isPlain(call) || call.getNumResults() != 1 || !order)
    return std::nullopt;
  const auto found =
      locate(access.place, loops, llvm::map_to_vector<4>(*order, [&](size_t dim) { return whole.sizes[dim]; }), bounds);
  if (!found)
    return std::nullopt;
  Source source{call, Indices(whole.sizes.size())};
  for (auto [dim, index] : llvm::zip_equal(*order, *found))
    source.indices[dim] = index;
  return source;
}

std::optional<Linear> Accesses::evaluate(const Access &access) const {
  const std::optional<Source> source = findSource(access);
  return source ? masks.readAt(access.base, source->indices, loops) : std::nullopt;
}

IntegerSum Accesses::expand(const Access &access) const {
  if (std::optional<Linear> value = evaluate(access))
    return {std::move(*value), {}};
  if (const std::optional<Source> source = findSource(access)) {
    const compute::Kind kind = compute::kindOf(source->call);
    if (kind == compute::Kind::Add || kind == compute::Kind::Subtract)
      if (auto sum =
              combine(cast<compute::BinaryOp>(*source->call), source->indices, kind == compute::Kind::Add ? 1 : -1))
        return std::move(*sum);
  }
  return {{}, {{access, 1}}};
}

std::optional<IntegerSum> Accesses::combine(compute::BinaryOp call, ArrayRef<Linear> indices, int64_t factor) const {
  const auto isInt64 = [](Value tensor) { return tensor && dtypeOf(tensor).isSignlessInteger(64); };
  const std::optional<Polynomial> number = polynomialOf(call.getRhsNumber());
  if (compute::hasUnnamedArguments(call) || !isInt64(call.getLhs()) || (!number && !isInt64(call.getRhs())))
    return std::nullopt;
  return expand(at(call.getLhs(), indices))
      .plus(number ? IntegerSum{{*number, {}}, {}} : expand(at(call.getRhs(), indices)), factor);
}

} // namespace fsdpc
