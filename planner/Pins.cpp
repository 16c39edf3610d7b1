#include "planner/Pins.h"

#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/StringExtras.h"

using namespace llvm;

namespace fsdpc::planner {
namespace {

struct Syntax {
  StringLiteral name;
  /// The names of the values in their order, or nothing if the value is a number.
  StringLiteral values;
};
/// The entries are in the order of `Pin::Kind`.
constexpr std::array<Syntax, 11> kSyntax = {{{"recompute", "none|all"},
                                             {"gathered", "pass|backward|step"},
                                             {"reduce", "each|last"},
                                             {"bucket", "new|joined"},
                                             {"prefetch", ""},
                                             {"lag", ""},
                                             {"weights", "device|host|disk"},
                                             {"gradients", "device|host|disk"},
                                             {"optimizer", "device|host|disk"},
                                             {"activations", "device|host|disk"},
                                             {"update", "device|host"}}};

/// Like activation checkpointing, the pin keeps what leaves each module that matches.
bool pinTensors(const GlobPattern &glob, bool recomputes, const Graph &graph, Space &space) {
  const auto matchOf = [&](int call) { return findMatch(glob, graph.calls[call].module); };
  const std::vector<TensorUse> uses = findTensorUses(graph);
  for (const auto [tensor, use] : enumerate(uses)) {
    const std::optional<StringRef> home = matchOf(use.maker);
    if (!home || !use.isWorthRecomputing)
      continue;
    const bool staysInside = all_of(use.forwardReaders, [&](int reader) { return matchOf(reader) == home; });
    space.fix(Plan::slotOf(graph, static_cast<int>(tensor)),
              recomputes && staysInside ? Fate::kRecomputed : Fate::kKept);
  }
  return any_of(seq(static_cast<int>(graph.calls.size())), [&](int call) { return matchOf(call).has_value(); });
}

/// The pin places what is not recomputed. On the device, the search may still choose to recompute it.
bool pinActivations(const GlobPattern &glob, Tier tier, const Graph &graph, Space &space) {
  const auto isMatched = [&](int call) { return findMatch(glob, graph.calls[call].module).has_value(); };
  const std::vector<TensorUse> uses = findTensorUses(graph);
  for (const auto [tensor, use] : enumerate(uses)) {
    const int slot = Plan::slotOf(graph, static_cast<int>(tensor));
    if (!use.isWorthMoving || !isMatched(use.maker) || space.start.values[slot] == Fate::kRecomputed)
      continue;
    if (tier != kDevice) {
      space.fix(slot, Fate::moved(tier, Fate::kReaches - 1));
      continue;
    }
    space.start.values[slot] = Fate::kKept;
    for (Decision &decision : space.decisions)
      std::erase_if(decision.options, [&](uint8_t fate) { return decision.slot == slot && fate > Fate::kRecomputed; });
  }
  return any_of(seq(static_cast<int>(graph.calls.size())), isMatched);
}

void pinSegment(const Pin &pin, const Graph &graph, int segment, Space &space) {
  const auto fix = [&](std::initializer_list<Choice> choices, int value) {
    for (const Choice choice : choices)
      space.fix(Plan::slotOf(segment, choice), static_cast<uint8_t>(value));
  };
  if (pin.kind == Pin::Kind::Gathered)
    fix({kResidency}, pin.value);
  if (pin.kind == Pin::Kind::Reduce)
    fix({kReducesOnce}, pin.value);
  if (pin.kind == Pin::Kind::Reduce && pin.value != 0)
    fix({kGradientIn}, kDevice);
  if (pin.kind == Pin::Kind::Update)
    fix({kUpdatesOnHost}, pin.value);
  if (pin.kind >= Pin::Kind::Weights && pin.kind <= Pin::Kind::Optimizer) {
    const auto store = static_cast<Store>(static_cast<int>(pin.kind) - static_cast<int>(Pin::Kind::Weights));
    if (graph.segments[segment].movable[store].bytes > 0)
      fix({choiceOf(store)}, pin.value);
  }
  if (pin.kind == Pin::Kind::Bucket)
    fix({kJoinsInForward, kJoinsInBackward, kJoinsReduction}, pin.value);
  if (pin.kind == Pin::Kind::Lag)
    fix({kLag}, 2 * pin.value);
  if (pin.kind == Pin::Kind::Prefetch) {
    fix({kLeadInForward, kLeadInBackward}, 2 * pin.value);
    // In another segment's bucket, this segment's gather would start when the other's does.
    fix({kJoinsInForward, kJoinsInBackward}, 0);
  }
}

} // namespace

std::optional<StringRef> findMatch(const GlobPattern &glob, StringRef path) {
  for (size_t end = 0; end <= path.size(); ++end)
    if ((end == 0 || end == path.size() || path[end] == '.' || path[end] == '/') && glob.match(path.take_front(end)))
      return path.take_front(end);
  return std::nullopt;
}

Expected<Pin> Pin::parse(StringRef text) {
  const auto refuse = [&](const Twine &why) { return createStringError("in the pin '" + text + "', " + why); };
  const auto [pattern, setting] = text.rsplit(':');
  const auto [name, value] = setting.split('=');
  const auto *syntax = find_if(kSyntax, [&](const Syntax &each) { return each.name == name; });
  if (syntax == kSyntax.end())
    return refuse("the pattern must be followed by ':CHOICE=VALUE', where the choice is one of " +
                  join(map_range(kSyntax, [](const Syntax &each) { return each.name; }), ", "));
  if (Expected<GlobPattern> glob = GlobPattern::create(pattern); !glob)
    return refuse("the pattern is not valid: " + toString(glob.takeError()));
  Pin pin{pattern.str(), static_cast<Kind>(syntax - kSyntax.begin())};
  if (syntax->values.empty()) {
    if (value.getAsInteger(10, pin.value) || pin.value > kMaxBucketsAhead)
      return refuse(name + " must be a whole number from 0 to " + Twine(kMaxBucketsAhead));
    return pin;
  }
  const auto values = to_vector(split(syntax->values, '|'));
  pin.value = find(values, value) - values.begin();
  if (pin.value == values.size())
    return refuse(name + " must be one of " + join(values, ", "));
  return pin;
}

bool Pin::apply(const Graph &graph, Space &space) const {
  const GlobPattern glob = cantFail(GlobPattern::create(pattern));
  if (kind == Kind::Recompute)
    return pinTensors(glob, value != 0, graph, space);
  if (kind == Kind::Activations)
    return pinActivations(glob, tier(), graph, space);
  const auto isMatched = [&](const Segment::Parameter &parameter) {
    return any_of(parameter.names, [&](StringRef name) { return findMatch(glob, name).has_value(); });
  };
  bool isAny = false;
  for (const auto [number, segment] : enumerate(graph.segments)) {
    if (any_of(segment.parameters, isMatched)) {
      pinSegment(*this, graph, static_cast<int>(number), space);
      isAny = true;
    }
  }
  return isAny;
}

} // namespace fsdpc::planner
