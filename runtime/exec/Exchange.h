#pragma once

#include "runtime/comm/Communicator.h"

#include <fsdpc/program_abi.h>

namespace fsdpc {

/// A collective that a model asks for, among all ranks. Both buffers lie in registered memory.
struct Exchange {
  fsdpc_exchange_kind kind;
  /// The rank that a broadcast comes from.
  int root;
  Dtype dtype;
  std::span<std::byte> staging;
  std::byte *result;

  /// Where this rank's operand must be before `issue`.
  std::span<std::byte> sent() const {
    return kind == FSDPC_EXCHANGE_ALL_REDUCE ? std::span(result, staging.size()) : staging;
  }
  void issue(Communicator &communicator, Stream &stream) const;
};

} // namespace fsdpc
