#include "passes/analysis/MaskFactors.h"

#include "passes/analysis/Calls.h"

using namespace mlir;

namespace fsdpc {
namespace {

using compute::Kind;

constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();

bool isBoolean(Value tensor) { return tensor && dtypeOf(tensor).isInteger(1); }
bool follows(const Access &access, ScoreLoop loop) { return access.place.stepOf(loop) != 0; }
Linear constant(const Polynomial &value) { return {value, {}}; }

/// What all elements of a tensor are, if that is 0, 1 or minus infinity, which no conversion of floats changes.
std::optional<double> findFilling(Value tensor) {
  const Value base = Strided(tensor).base;
  std::optional<double> value;
  if (auto fill = base.getDefiningOp<compute::FillOp>())
    value = fill.getFilling();
  else if (auto copy = base.getDefiningOp<compute::CopyOp>())
    value = findFilling(copy.getInput());
  const bool isExact = value == 0 || value == 1 || (value == kHiddenScore && isa<FloatType>(dtypeOf(tensor)));
  return isExact ? value : std::nullopt;
}

/// The access that reads for each query what `access` reads for the key of the same number.
Access forQueries(Access access) {
  const Polynomial step = access.place.stepOf(KeyLoop);
  access.place = access.place + ((Linear::counter(QueryLoop) + (Linear::counter(KeyLoop) * -1)) * step);
  return access;
}

/// Each `add` function notes the factors of one condition, and returns false if the condition has none.
class FactorFinder {
public:
  FactorFinder(Value mask, Masks &masks, const compute::Bounds &bounds)
      : mask(mask), masks(masks), bounds(bounds), loops(sizesOf(mask)), accesses(masks, bounds, loops) {}

  std::optional<MaskFactors> run() {
    const Access all = accesses.at(mask, {accesses.counter(SampleLoop), accesses.counter(HeadLoop),
                                          accesses.counter(QueryLoop), accesses.counter(KeyLoop)});
    if (!(isBoolean(mask) ? addNonZero(all, false) : addBias(all)))
      return std::nullopt;
    // The groups are all known by now.
    const bool fits = llvm::all_of(overPositions, [&](const IntegerSum &each) { return addOverPositions(each); });
    return fits ? std::optional(factors) : std::nullopt;
  }

private:
  /// The element is not 0, or if `isNegated` it is.
  bool addNonZero(const Access &access, bool isNegated) {
    if (const std::optional<double> filling = findFilling(access.base); filling && (*filling == 0) == isNegated)
      return true;
    if (const std::optional<Linear> value = isBoolean(access.base) ? accesses.evaluate(access) : std::nullopt)
      if (addNonNegative(isNegated ? constant(-1) + (*value * -1) : *value))
        return true;
    if (!follows(access, QueryLoop)) {
      factors.keyFlags.push_back({access, isNegated});
      return true;
    }
    if (!follows(access, KeyLoop)) {
      factors.queryFlags.push_back({access, isNegated});
      return !follows(access, HeadLoop);
    }
    const std::optional<Source> source = accesses.findSource(access);
    return source && addNonZeroResult(source->call, source->indices, isNegated);
  }

  bool addNonZeroResult(Operation *call, ArrayRef<Linear> indices, bool isNegated) {
    const auto addOperand = [&](Value operand, bool negates) {
      return addNonZero(accesses.at(operand, indices), negates != isNegated);
    };
    const bool givesBoolean = isBoolean(call->getResult(0));
    if (auto copy = dyn_cast<compute::CopyOp>(call))
      return (givesBoolean || isBoolean(copy.getInput())) && addOperand(copy.getInput(), false);
    if (auto negation = dyn_cast<compute::NotOp>(call))
      return givesBoolean && addOperand(negation.getInput(), true);
    if (auto triangle = dyn_cast<compute::TriangleOp>(call))
      return (isNegated ? findFilling(triangle.getInput()) == 1 : addOperand(triangle.getInput(), false)) &&
             addTriangle(triangle, indices, isNegated);
    auto binary = dyn_cast<compute::BinaryOp>(call);
    if (!binary || !givesBoolean || !binary.getLhs() || compute::hasUnnamedArguments(binary))
      return false;
    const Kind kind = binary.getKind();
    if (kind == (isNegated ? Kind::Or : Kind::And))
      return binary.getRhs() && addOperand(binary.getLhs(), false) && addOperand(binary.getRhs(), false);
    if ((kind == Kind::Equal || kind == Kind::NotEqual) && realOf(binary.getRhsNumber()) == 0)
      return addOperand(binary.getLhs(), kind == Kind::Equal);
    if (kind == (isNegated ? Kind::NotEqual : Kind::Equal))
      return addEquality(binary, indices);
    return addComparison(binary, indices, isNegated);
  }

  /// The element, which must be either 0 or minus infinity, is 0.
  bool addBias(const Access &access) {
    if (findFilling(access.base) == 0)
      return true;
    const std::optional<Source> source = accesses.findSource(access);
    if (!source || !isa<FloatType>(dtypeOf(access.base)))
      return false;
    Operation *call = source->call;
    const auto at = [&](Value operand) { return accesses.at(operand, source->indices); };
    if (auto copy = dyn_cast<compute::CopyOp>(call))
      return addBias(at(copy.getInput()));
    if (auto sum = dyn_cast<compute::BinaryOp>(call))
      return sum.addsTensors() && addBias(at(sum.getLhs())) && addBias(at(sum.getRhs()));
    if (auto triangle = dyn_cast<compute::TriangleOp>(call))
      return findFilling(triangle.getInput()) == kHiddenScore && addTriangle(triangle, source->indices, true);
    if (auto fill = dyn_cast<compute::MaskedFillOp>(call))
      return fill.getFilling() == kHiddenScore && addNonZero(at(fill.getMask()), true) && addBias(at(fill.getInput()));
    auto choice = dyn_cast<compute::WhereOp>(call);
    if (!choice)
      return false;
    const bool hidesIfTrue = findFilling(choice.getIfTrue()) == kHiddenScore;
    return (hidesIfTrue || findFilling(choice.getIfFalse()) == kHiddenScore) &&
           addNonZero(at(choice.getChooser()), hidesIfTrue) &&
           addBias(at(hidesIfTrue ? choice.getIfFalse() : choice.getIfTrue()));
  }

  /// The indices lie in the triangle that the call keeps, or if `isNegated` outside it.
  bool addTriangle(compute::TriangleOp call, ArrayRef<Linear> indices, bool isNegated) {
    const std::optional<Polynomial> diagonal = call.getDiagonal() ? polynomialOf(call.getDiagonal()) : Polynomial(0);
    if (!diagonal || indices.size() < 2)
      return false;
    const Linear belowDiagonal = indices[indices.size() - 2] + constant(*diagonal) + (indices.back() * -1);
    const Linear inside = belowDiagonal * (call.isLower() ? 1 : -1);
    return addNonNegative(isNegated ? constant(-1) + (inside * -1) : inside);
  }

  bool addEquality(compute::BinaryOp call, ArrayRef<Linear> indices) {
    const auto isGroup = [](Value side) {
      return side && (dtypeOf(side).isSignlessInteger() || dtypeOf(side).isUnsignedInteger(8));
    };
    // A tensor without dimensions is converted to the other side's dtype, but such a call follows only one token.
    if (!isGroup(call.getLhs()) || !isGroup(call.getRhs()))
      return false;
    MaskFactors::Groups groups{accesses.at(call.getLhs(), indices), accesses.at(call.getRhs(), indices)};
    if (follows(groups.ofQuery, KeyLoop))
      std::swap(groups.ofQuery, groups.ofKey);
    factors.groups.push_back(groups);
    return !follows(groups.ofQuery, KeyLoop) && !follows(groups.ofKey, QueryLoop) &&
           !follows(groups.ofQuery, HeadLoop) && !follows(groups.ofKey, HeadLoop);
  }

  bool addComparison(compute::BinaryOp call, ArrayRef<Linear> indices, bool isNegated) {
    const Kind kind = call.getKind();
    const bool isGreater = kind == Kind::Greater || kind == Kind::GreaterOrEqual;
    const std::optional<IntegerSum> difference = accesses.combine(call, indices, -1);
    if (!difference || (!isGreater && kind != Kind::Less && kind != Kind::LessOrEqual))
      return false;
    const bool isStrict = (kind == Kind::Greater || kind == Kind::Less) != isNegated;
    return addNonNegative(
        IntegerSum{constant(isStrict ? -1 : 0), {}}.plus(*difference, isGreater != isNegated ? 1 : -1));
  }

  bool addNonNegative(const IntegerSum &sum) {
    if (sum.terms.empty())
      return addNonNegative(sum.linear);
    // `limit - abs(x) >= 0` holds where `limit - x >= 0` and `limit + x >= 0` do.
    const std::optional<Source> source = accesses.findSource(sum.terms[0].first);
    auto absolute = source ? dyn_cast<compute::AbsOp>(*source->call) : nullptr;
    if (source && absolute && sum.terms.size() == 1 && sum.terms[0].second == -1) {
      const IntegerSum limit{sum.linear, {}};
      const IntegerSum inner = accesses.expand(accesses.at(absolute.getInput(), source->indices));
      return addNonNegative(limit.plus(inner, 1)) && addNonNegative(limit.plus(inner, -1));
    }
    overPositions.push_back(sum);
    return true;
  }

  bool addNonNegative(const Linear &function) {
    if (accesses.isNeverNegative(function))
      return true;
    const Linear distance = Linear::counter(KeyLoop) + (Linear::counter(QueryLoop) * -1);
    if (function == constant(function.offset) + distance)
      return narrow(factors.before, function.offset, loops[QueryLoop]);
    return function == constant(function.offset) + (distance * -1) &&
           narrow(factors.after, function.offset, loops[KeyLoop]);
  }

  /// Limits a side of the window to `width`, unless that covers all of the tokens even in the largest batch.
  bool narrow(std::optional<Polynomial> &side, const Polynomial &width, const Polynomial &tokens) {
    const auto spare = bounds.getInterval((width - tokens + 1).toExpr(mask.getContext()));
    if ((spare && spare->low >= 0) || (side && (width - *side).isNonNegative(bounds)))
      return true;
    if (side && !(*side - width).isNonNegative(bounds))
      return false;
    side = width;
    return true;
  }

  /// `sum` is at least 0, where its unknowns must be the query's position less the key's. If positions count up
  /// by one within each group, that is the distance between the two tokens wherever their groups are equal.
  bool addOverPositions(IntegerSum sum) {
    if (sum.terms.size() != 2 || loops[QueryLoop] != loops[KeyLoop])
      return false;
    if (follows(sum.terms[0].first, KeyLoop))
      std::swap(sum.terms[0], sum.terms[1]);
    const auto &[ofQuery, factor] = sum.terms[0];
    const auto &[ofKey, keyFactor] = sum.terms[1];
    if (follows(ofKey, QueryLoop) || forQueries(ofKey) != ofQuery || keyFactor != -factor)
      return false;
    const Access &positions = ofQuery;
    return llvm::any_of(factors.groups, [&](const auto &groups) { return countsUpWithin(positions, groups); }) &&
           addNonNegative(sum.linear + ((Linear::counter(QueryLoop) + (Linear::counter(KeyLoop) * -1)) * factor));
  }

  /// Whether the groups are the running count of the tokens whose position is not 1 more than the one before.
  bool countsUpWithin(const Access &positions, const MaskFactors::Groups &groups) {
    const std::optional<Source> count = accesses.findSource(groups.ofQuery);
    auto cumsum = count ? dyn_cast<compute::CumsumOp>(*count->call) : nullptr;
    if (!count || !cumsum || forQueries(groups.ofKey) != groups.ofQuery || !isBoolean(cumsum.getInput()) ||
        !dtypeOf(cumsum.getResult(0)).isInteger(64))
      return false;
    // In these loops, the query is any token that has a next one.
    const Accesses pairs(masks, bounds, {loops[SampleLoop], loops[HeadLoop], loops[QueryLoop] - 1, 1});
    Indices next = count->indices;
    for (auto [dim, index] : llvm::enumerate(next)) {
      const int64_t step = dim == cumsum.getDim() ? 1 : 0;
      if (index.stepOf(QueryLoop) != step)
        return false;
      index.offset = index.offset + step;
    }
    const std::optional<Source> start = pairs.findSource(pairs.at(cumsum.getInput(), next));
    if (!start || compute::kindOf(start->call) != Kind::NotEqual)
      return false;
    const std::optional<IntegerSum> jump = pairs.combine(cast<compute::BinaryOp>(*start->call), start->indices, -1);
    if (!jump)
      return false;
    const Access ofNext{positions.base, positions.place + constant(positions.place.stepOf(QueryLoop))};
    const IntegerSum rest = jump->plus({constant(-1), {{ofNext, 1}, {positions, -1}}}, -1);
    return rest.terms.empty() && rest.linear == Linear();
  }

  Value mask;
  Masks &masks;
  const compute::Bounds &bounds;
  Sizes loops;
  Accesses accesses;
  MaskFactors factors;
  /// Sums that must be at least 0, and have unknown terms.
  SmallVector<IntegerSum, 2> overPositions;
};

} // namespace

std::optional<MaskFactors> findMaskFactors(Value mask, Masks &masks, const compute::Bounds &bounds) {
  return FactorFinder(mask, masks, bounds).run();
}

} // namespace fsdpc
