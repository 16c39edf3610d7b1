#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/state/Store.h"

#include <fsdpc/program_abi.h>

#include <map>
#include <memory>

namespace fsdpc {

class Trainer;

/// A whole parameter or its gradient, in the caller's memory. `fsdpc_whole` describes the fields.
struct Whole {
  size_t parameter = 0;
  Dtype dtype = Dtype::Float;
  std::byte *data = nullptr;
  bool adds = false;
};

/// Gathers weights for code that no program holds, and reduces its gradients.
///
/// Only registered memory can be sent, so the tensors pass through a staging buffer, a bucket at a time.
class EagerCollectives {
public:
  explicit EagerCollectives(Trainer &trainer) : trainer_(trainer) {}

  /// These are collective, and return a ticket.
  int64_t gather(std::span<const Whole> wholes);
  int64_t reduce(std::span<const Whole> wholes);
  void wait(int64_t ticket);

private:
  /// A whole with its padded place in a staging buffer.
  struct Staged {
    Whole whole;
    size_t segment;
    Dtype dtype;
    std::span<std::byte> place;
    /// The part of `place` that is no padding.
    std::span<std::byte> used;
  };
  using Issue = std::function<void(Stream &, std::span<const Staged>)>;

  /// Has `issue` queue each bucket on the stream, behind the compute so far.
  int64_t start(fsdpc_stream kind, std::span<const Whole> wholes, const Issue &issue);

  Trainer &trainer_;
  std::map<fsdpc_stream, std::unique_ptr<Memory>> staging_;
  std::map<int64_t, Event> tickets_;
  int64_t lastTicket_ = 0;
};

} // namespace fsdpc
