#pragma once

#include "runtime/comm/Communicator.h"

#include <map>

namespace fsdpc {

/// What a rank is about to do. Ranks compare these on the host before they start any collective.
struct Intent {
  /// Such as "step".
  std::string call;
  /// Why this rank cannot go ahead, if it cannot.
  std::string error = {};
  /// Description -> value, for what must be the same on all ranks.
  std::map<std::string, std::string> facts = {};
  int64_t count = 0;
};

/// Returns the largest count, or throws an `AgreedError` on all ranks if any has an error or differs.
int64_t agree(Communicator &communicator, const Intent &intent);

/// Collective. The bytes that rank 0 passes.
std::string fromRankZero(Communicator &communicator, std::span<const std::byte> bytes);

/// The message of what `work` throws, or "".
std::string errorOf(const std::function<void()> &work);

/// Runs `work`, which must issue no collective. If it throws on any rank, all ranks throw.
void runTogether(Communicator &communicator, const std::string &call, const std::function<void()> &work);

} // namespace fsdpc
