#include "runtime/comm/Agreement.h"

#include "runtime/support/Error.h"
#include "runtime/support/Hash.h"

#include <nlohmann/json.hpp>

#include <cstring>
#include <map>
#include <set>

using nlohmann::json;

namespace fsdpc {
// nlohmann::json finds these by their names.
static void to_json(json &entry, const Fact &fact) {
  entry = json::array({fact.description, fact.value, fact.context, fact.code});
}
static void from_json(const json &entry, Fact &fact) { fact = {entry.at(0), entry.at(1), entry.at(2), entry.at(3)}; }

namespace {

std::vector<Intent> exchange(Communicator &communicator, const Intent &intent) {
  // CBOR, because an error may quote a path that is not UTF-8.
  std::string own;
  json::to_cbor(json::array({intent.call, intent.error, intent.facts, intent.code}), own);
  std::vector<Intent> intents;
  for (const std::string &bytes : communicator.exchange(own)) {
    const json fields = json::from_cbor(bytes);
    intents.push_back({.call = fields.at(0), .error = fields.at(1), .facts = fields.at(2), .code = fields.at(3)});
  }
  return intents;
}

/// The first fact in which some rank differs from rank 0, as an error.
std::optional<AgreedError> findDifference(const std::vector<Intent> &intents) {
  const Fact absent{"", "none"};
  for (size_t rank = 1; rank < intents.size(); ++rank) {
    const std::array<const std::vector<Fact> *, 2> sides = {&intents[0].facts, &intents[rank].facts};
    std::map<std::string_view, std::array<const Fact *, 2>> pairs;
    for (const size_t side : {0, 1})
      for (const Fact &fact : *sides[side])
        pairs.try_emplace(fact.description, std::array{&absent, &absent}).first->second[side] = &fact;
    // By position, so that a fact that only one rank has is found before its effects.
    for (size_t position = 0; position < std::max(sides[0]->size(), sides[1]->size()); ++position) {
      for (const std::vector<Fact> *facts : sides) {
        const std::string_view description =
            position < facts->size() ? (*facts)[position].description : std::string_view();
        const auto pair = pairs.find(description);
        if (pair == pairs.end() || pair->second[0]->value == pair->second[1]->value)
          continue;
        const auto [first, other] = pair->second;
        return AgreedError(first->code == other->code ? first->code : FSDPC_CODE_DISAGREEMENT, "the ranks disagree on ",
                           description, ": rank 0 has ", first->value, first->context, ", and rank ", rank, " has ",
                           other->value, other->context);
      }
    }
  }
  return std::nullopt;
}

std::string listOtherErrors(const std::vector<Intent> &intents, std::string_view first) {
  constexpr size_t kMaxErrors = 8;
  std::set<std::string_view> seen = {"", first};
  std::string text;
  for (size_t rank = 0; rank < intents.size() && seen.size() <= kMaxErrors; ++rank)
    if (seen.insert(intents[rank].error).second)
      text += concat("\nrank ", rank, ": ", intents[rank].error);
  return text;
}

void throwAnyDisagreement(Communicator &communicator, const Intent &intent) {
  const std::vector<Intent> intents = exchange(communicator, intent);
  const Intent &first = intents.front();

  for (size_t rank = 1; rank < intents.size(); ++rank)
    if (intents[rank].call != first.call)
      throw AgreedError("rank 0 is in ", first.call, ", but rank ", rank, " is in ", intents[rank].call,
                        "; all ranks must make the same calls in the same order");
  const auto failed = std::ranges::find_if(intents, [](const Intent &each) { return !each.error.empty(); });
  if (failed != intents.end()) {
    const bool isCommon = std::ranges::all_of(intents, [&](const Intent &each) { return each.error == failed->error; });
    throw AgreedError(failed->code, isCommon ? "" : concat("rank ", failed - intents.begin(), ": "), failed->error,
                      intent.isJointWork ? listOtherErrors(intents, failed->error) : "");
  }
  if (const std::optional<AgreedError> difference = findDifference(intents)) {
    const std::optional<AgreedError> finer = findDifference(
        exchange(communicator, {.call = "", .facts = intent.details ? intent.details() : std::vector<Fact>()}));
    throw finer.value_or(*difference);
  }
}

/// All that the ranks need to send while they agree, which is twice in every step.
struct Summary {
  /// Of the call and the facts; or 0, with an error.
  uint64_t digest;
  int64_t count;
  uint64_t pattern;
};

Summary summaryOf(const Intent &intent) {
  const std::hash<std::string> hash;
  uint64_t digest = hash(intent.call);
  for (const Fact &fact : intent.facts)
    digest = mix({digest, hash(fact.description), hash(fact.value)});
  return {intent.error.empty() ? digest | 1 : 0, intent.count, intent.pattern};
}

} // namespace

Agreed agree(Communicator &communicator, const Intent &intent) {
  const Summary own = summaryOf(intent);
  Agreed agreed{own.count, 0};
  bool isUnanimous = own.digest != 0;
  bool hasPattern = true;
  for (const std::string &bytes : communicator.exchange({reinterpret_cast<const char *>(&own), sizeof(own)})) {
    Summary other = {};
    std::memcpy(&other, bytes.data(), std::min(bytes.size(), sizeof(other)));
    isUnanimous &= other.digest == own.digest;
    hasPattern &= other.pattern != 0 && other.count == own.count;
    agreed = {std::max(agreed.count, other.count), mix({agreed.pattern, other.pattern})};
  }
  if (!isUnanimous)
    throwAnyDisagreement(communicator, intent);
  return {agreed.count, hasPattern ? agreed.pattern | 1 : 0};
}

std::string fromRankZero(Communicator &communicator, std::span<const std::byte> bytes) {
  const std::string sent(reinterpret_cast<const char *>(bytes.data()), communicator.rank() == 0 ? bytes.size() : 0);
  return std::move(communicator.exchange(sent).front());
}

std::string errorOf(const std::function<void()> &work, fsdpc_error_code *code) {
  try {
    work();
  } catch (const CommunicationError &) {
    throw;
  } catch (const std::exception &error) {
    if (code != nullptr)
      *code = codeOf(error);
    return messageOf(error);
  }
  return "";
}

void runTogether(Communicator &communicator, const std::string &call, const std::function<void()> &work) {
  Intent intent{.call = call};
  intent.error = errorOf(work, &intent.code);
  agree(communicator, intent);
}

} // namespace fsdpc
