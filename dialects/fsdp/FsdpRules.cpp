// Verifiers of declared state, and of the rules that update it.

#include "dialects/fsdp/Fsdp.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <set>

using namespace mlir;

namespace fsdpc::fsdp {
namespace {

/// Checks what a rule's ops refer to, for each of its applications.
class RuleChecker {
public:
  RuleChecker(RuleOp rule, SymbolTableCollection &symbols)
      : rule(rule), module(rule->getParentOfType<ModuleOp>()), symbols(symbols), groups(getGroups(module)) {}

  LogicalResult check() {
    for (const ArrayAttr names : rule.getApplications().getAsRange<ArrayAttr>()) {
      members.clear();
      for (const auto name : names.getAsRange<FlatSymbolRefAttr>()) {
        auto parameter = symbols.lookupSymbolIn<ParameterOp>(module, name);
        if (!parameter || !parameter.getGroup())
          return rule.emitOpError("is for ") << name << ", which is no parameter in an optimizer group";
        members.push_back(parameter);
      }
      for (Operation &op : *rule.getBody())
        if (failed(checkOp(&op)))
          return failure();
    }
    return success();
  }

private:
  LogicalResult checkOp(Operation *op) {
    if (auto get = dyn_cast<GetOp>(op))
      return checkPlace(op, get.getPlace(), get.getType());
    if (auto set = dyn_cast<SetOp>(op))
      return checkPlace(op, set.getPlace(), set.getValue().getType());
    if (isa<MapOp>(op) && members.size() != 1)
      return op->emitOpError("needs a rule of one member");
    if (auto delegate = dyn_cast<DelegateOp>(op);
        delegate && (delegate.getReads().size() != members.size() || delegate.getWrites().size() != members.size()))
      return op->emitOpError("needs lists for each of the ") << members.size() << " members";
    for (const bool isWritten : {false, true}) {
      for (const std::optional<Place> &place : getMovedPlaces(op, isWritten)) {
        if (!place)
          return op->emitOpError("lists a tensor other than \"weights\", \"gradient\", \"rounded\" and \"state/KEY\"");
        if (failed(checkPlace(op, *place, nullptr)))
          return failure();
      }
    }
    return success();
  }

  LogicalResult checkSetting(Operation *op, const Place &place) {
    const uint64_t group = place.group ? *place.group : members[place.member].getGroup().value_or(0);
    if (group >= groups.size() || !isa_and_present<FloatAttr>(groups[group].settings.get(place.key)))
      return op->emitOpError("refers to '") << place.key << "', which is no real number in optimizer group " << group;
    return success();
  }

  /// `type` is null for a tensor of any type.
  LogicalResult checkPlace(Operation *op, const Place &place, Type type) {
    Builder builder(op->getContext());
    if (!place.group && place.member >= members.size())
      return op->emitOpError("refers to member ") << place.member << ", but the rule has " << members.size();
    const auto expect = [&](Type expected) -> LogicalResult {
      if (type ? type == expected : isa<compute::TensorType>(expected))
        return success();
      return op->emitOpError("must have the type ") << expected;
    };
    if (place.slot == Slot::Setting)
      return success(succeeded(checkSetting(op, place)) && succeeded(expect(builder.getF64Type())));
    ParameterOp member = members[place.member];
    const compute::TensorType stored = member.getType();
    if (place.slot == Slot::Rounded)
      return expect(stored.withElementType(builder.getBF16Type()));
    if (place.slot == Slot::Weights || place.slot == Slot::Gradient)
      return expect(place.slot == Slot::Weights && type == stored ? stored : getGradientType(stored));
    auto state = symbols.lookupSymbolIn<StateOp>(module, StateOp::symbolFor(FlatSymbolRefAttr::get(member), place.key));
    if (!state)
      return op->emitOpError("refers to the state '")
             << place.key << "', which '" << member.getSymName() << "' does not declare";
    if (place.slot == Slot::Presence)
      return expect(builder.getI1Type());
    return expect(state.getOnHost() ? Type(builder.getF64Type()) : state.getType());
  }

  RuleOp rule;
  ModuleOp module;
  SymbolTableCollection &symbols;
  SmallVector<Group> groups;
  SmallVector<ParameterOp> members;
};

LogicalResult verifyForm(Operation *op, const Place &place, bool hasKey) {
  if (hasKey != llvm::is_contained({Slot::State, Slot::Presence, Slot::Setting}, place.slot))
    return op->emitOpError("needs a key for state, presence and settings, and for nothing else");
  if (place.group && place.slot != Slot::Setting)
    return op->emitOpError("names a group, which only a setting has");
  return success();
}

LogicalResult verifyInRule(Operation *op) {
  if (auto get = dyn_cast<GetOp>(op))
    return verifyForm(op, get.getPlace(), get.getKey().has_value());
  if (auto set = dyn_cast<SetOp>(op)) {
    if (set.getSlot() == Slot::Gradient || set.getSlot() == Slot::Presence)
      return op->emitOpError("cannot set a gradient or a presence");
    return verifyForm(op, set.getPlace(), set.getKey().has_value());
  }
  if (isa<compute::CallOp, compute::ViewOp>(op)) {
    auto call = dyn_cast<compute::CallOp>(op);
    const auto isStatic = [](Type type) { return cast<compute::TensorType>(type).isStatic(); };
    if (!llvm::all_of(op->getResultTypes(), isStatic) ||
        (call && (call.getRandomKeyAttr() || !call.getDestinations().empty())))
      return op->emitOpError("is in a rule, so it must be static, not random and not in place");
    return success();
  }
  const bool isHost = isa_and_present<arith::ArithDialect, math::MathDialect>(op->getDialect()) &&
                      llvm::all_of(op->getResultTypes(), [](Type type) { return type.isSignlessIntOrFloat(); });
  if (!isHost && !isa<UploadOp, OnlyIfOp, RequireOp, MapOp, DelegateOp, ReadBufferOp>(op))
    return op->emitOpError("cannot stand in a rule");
  return success();
}

} // namespace

std::optional<Place> Place::parse(StringRef name, uint64_t member) {
  const auto [kind, key] = name.split('/');
  const std::optional<Slot> slot = symbolizeSlot(kind);
  if (!slot || slot == Slot::Presence || slot == Slot::Setting || (slot == Slot::State) != name.contains('/'))
    return std::nullopt;
  return Place{*slot, key, member};
}

std::string Place::name() const { return (stringifySlot(slot) + (slot == Slot::State ? "/" : "") + key).str(); }

Place GetOp::getPlace() { return {getSlot(), getKey().value_or(""), getMember(), getGroup()}; }

Place SetOp::getPlace() { return {getSlot(), getKey().value_or(""), getMember(), getGroup()}; }

SmallVector<std::optional<Place>> getMovedPlaces(Operation *op, bool isWritten) {
  SmallVector<std::optional<Place>> places;
  const auto add = [&](ArrayAttr names, uint64_t member) {
    for (const StringRef name : names.getAsValueRange<StringAttr>())
      places.push_back(Place::parse(name, member));
  };
  if (auto map = dyn_cast<MapOp>(op))
    add(isWritten ? map.getWrites() : map.getReads(), 0);
  if (auto delegate = dyn_cast<DelegateOp>(op))
    for (auto [member, names] : llvm::enumerate(isWritten ? delegate.getWrites() : delegate.getReads()))
      add(cast<ArrayAttr>(names), member);
  return places;
}

SmallVector<StringRef> MapOp::getTensors() {
  SmallVector<StringRef> tensors = {stringifySlot(Slot::Gradient)};
  for (const ArrayAttr names : {getReads(), getWrites()})
    for (const StringRef name : names.getAsValueRange<StringAttr>())
      if (!llvm::is_contained(tensors, name))
        tensors.push_back(name);
  return tensors;
}

StringAttr StateOp::symbolFor(FlatSymbolRefAttr parameter, StringRef key) {
  return StringAttr::get(parameter.getContext(), parameter.getValue() + "/" + key);
}

LogicalResult StateOp::verify() {
  if (getSymNameAttr() != symbolFor(getParameterAttr(), getKey()))
    return emitOpError("must be named after its parameter and its key");
  if ((getOnHost() || getNumber()) && (!getType().getSizes().empty() || getSplit()))
    return emitOpError("is one number, so it has no dimensions and no split");
  if (const auto split = getSplit(); split && (!isSplit(*split) || (*split)[0] < 1))
    return emitOpError("needs a split of a size above 0 and an offset of at least 0");
  if (!compute::Bounds().getMaxBytes(getType()))
    return emitOpError("is too large");
  return success();
}

LogicalResult StateOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto parameter = symbols.lookupNearestSymbolFrom<ParameterOp>(*this, getParameterAttr());
  if (!parameter || !parameter.getGroup())
    return emitOpError("is of ") << getParameterAttr() << ", which is no parameter in an optimizer group";
  return success();
}

FlatSymbolRefAttr RuleOp::getMember(size_t application, size_t member) {
  return cast<FlatSymbolRefAttr>(cast<ArrayAttr>(getApplications()[application])[member]);
}

LogicalResult RuleOp::verify() {
  const auto applications = getApplications().getAsRange<ArrayAttr>();
  if (applications.empty() ||
      !llvm::all_equal(llvm::map_range(applications, [](ArrayAttr members) { return members.size(); })))
    return emitOpError("needs applications that all have the same number of members");
  return success();
}

LogicalResult RuleOp::verifyRegions() {
  std::set<Place> written;
  for (Operation &op : *getBody()) {
    if (failed(verifyInRule(&op)))
      return failure();
    if (auto set = dyn_cast<SetOp>(op); set && !written.insert(set.getPlace()).second)
      return set.emitOpError("sets what the rule has set before");
  }
  if (llvm::range_size(getOps<OnlyIfOp>()) > 1 || llvm::count_if(*getBody(), llvm::IsaPred<MapOp, DelegateOp>) > 1)
    return emitOpError("has more than one fsdp.only_if, or more than one fsdp.map or fsdp.delegate");
  return verifyInsideBounds(*getBody(), compute::Bounds());
}

LogicalResult RuleOp::verifySymbolUses(SymbolTableCollection &symbols) { return RuleChecker(*this, symbols).check(); }

LogicalResult UploadOp::verify() {
  const Type dtype = getType().getElementType();
  if (!getType().getSizes().empty() || !(dtype.isF32() || dtype.isF64()))
    return emitOpError("yields f32[] or f64[] only");
  return success();
}

} // namespace fsdpc::fsdp
