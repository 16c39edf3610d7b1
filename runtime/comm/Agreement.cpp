#include "runtime/comm/Agreement.h"

#include "runtime/support/Error.h"

#include <nlohmann/json.hpp>

using nlohmann::json;

namespace fsdpc {
namespace {

// CBOR, because an error may quote a path that is not UTF-8.
std::string encode(const Intent &intent) {
  std::string bytes;
  json::to_cbor(json::array({intent.call, intent.error, intent.facts, intent.count}), bytes);
  return bytes;
}

Intent decode(const std::string &bytes) {
  const json fields = json::from_cbor(bytes);
  return {fields.at(0), fields.at(1), fields.at(2), fields.at(3)};
}

} // namespace

int64_t agree(Communicator &communicator, const Intent &intent) {
  std::vector<Intent> intents;
  for (const std::string &bytes : communicator.exchange(encode(intent)))
    intents.push_back(decode(bytes));
  const Intent &first = intents.front();

  for (size_t rank = 1; rank < intents.size(); ++rank)
    if (intents[rank].call != first.call)
      throw AgreedError("rank 0 is in ", first.call, ", but rank ", rank, " is in ", intents[rank].call,
                        "; all ranks must make the same calls in the same order");
  const auto failed = std::ranges::find_if(intents, [](const Intent &each) { return !each.error.empty(); });
  if (failed != intents.end()) {
    const bool isCommon = std::ranges::all_of(intents, [&](const Intent &each) { return each.error == failed->error; });
    throw AgreedError(isCommon ? "" : concat("rank ", failed - intents.begin(), ": "), failed->error);
  }
  for (size_t rank = 1; rank < intents.size(); ++rank)
    for (const auto &[description, value] : first.facts)
      if (const std::string &other = intents[rank].facts[description]; other != value)
        throw AgreedError("the ranks disagree on ", description, ": rank 0 has ", value, ", and rank ", rank, " has ",
                          other);
  return std::ranges::max(intents, {}, &Intent::count).count;
}

std::string fromRankZero(Communicator &communicator, std::span<const std::byte> bytes) {
  const std::string sent(reinterpret_cast<const char *>(bytes.data()), communicator.rank() == 0 ? bytes.size() : 0);
  return std::move(communicator.exchange(sent).front());
}

std::string errorOf(const std::function<void()> &work) {
  try {
    work();
  } catch (const CommunicationError &) {
    throw;
  } catch (const std::exception &error) {
    return messageOf(error);
  }
  return "";
}

void runTogether(Communicator &communicator, const std::string &call, const std::function<void()> &work) {
  agree(communicator, {.call = call, .error = errorOf(work)});
}

} // namespace fsdpc
