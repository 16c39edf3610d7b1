#pragma once

#include "runtime/comm/Communicator.h"

#include <fsdpc/error_codes.h>

namespace fsdpc {

/// Something that must be the same on all ranks.
struct Fact {
  std::string description;
  std::string value;
  /// Shown after the value, and not compared.
  std::string context = {};
  /// For the error, if the ranks have this fact with different values.
  fsdpc_error_code code = FSDPC_CODE_DISAGREEMENT;
};

/// What a rank is about to do. Ranks compare these on the host before they start any collective.
struct Intent {
  /// Such as "step".
  std::string call;
  /// Why this rank cannot go ahead, if it cannot.
  std::string error = {};
  std::vector<Fact> facts = {};
  int64_t count = 0;
  /// Stands for all that makes this rank's work what it is, if that could be replayed; otherwise 0.
  uint64_t pattern = 0;
  /// Finer facts, too many to send each time. They are compared only to explain why `facts` differ.
  std::function<std::vector<Fact>()> details = {};
  /// That of `error`.
  fsdpc_error_code code = FSDPC_CODE_NONE;
  /// Whether the ranks compute on what each other sends. One's error may then follow from another's, so all are named.
  bool isJointWork = false;
};

struct Agreed {
  /// The largest.
  int64_t count = 0;
  /// Stands for all ranks' patterns. It is 0 unless each has one, and the same count.
  uint64_t pattern = 0;
};

/// Throws an `AgreedError` on all ranks if any has an error or differs.
Agreed agree(Communicator &communicator, const Intent &intent);

/// Collective. The bytes that rank 0 passes.
std::string fromRankZero(Communicator &communicator, std::span<const std::byte> bytes);

/// The message of what `work` throws, or "". Its code goes to `code`, unless that is null.
std::string errorOf(const std::function<void()> &work, fsdpc_error_code *code = nullptr);

/// Runs `work`, which must issue no collective. If it throws on any rank, all ranks throw.
void runTogether(Communicator &communicator, const std::string &call, const std::function<void()> &work);

} // namespace fsdpc
