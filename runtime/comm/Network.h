#pragma once

#include "runtime/comm/Job.h"

#include <span>

namespace fsdpc {

/// Messages between the ranks of several hosts. Threads may use it at once, each on a channel of its own.
class Network {
public:
  static constexpr size_t kChannels = 3;

  virtual ~Network() = default;

  struct Message {
    int peer = 0;
    /// Not empty, and of the same size on both sides.
    std::span<const std::byte> bytes;
  };
  struct Fault {
    int peer = 0;
    bool isTimeout = false;
  };

  /// Returns once all have been sent and received. Two ranks' messages on a channel are matched in order.
  /// After a fault the network is closed, and every call returns that fault.
  virtual std::optional<Fault> transfer(uint64_t channel, std::span<const Message> sends,
                                        std::span<const Message> receives) = 0;
};

/// Connects to all other ranks, which reach this one at `address`.
std::unique_ptr<Network> connectOverTcp(const Job &job, RendezvousStore &store, const std::string &address);

} // namespace fsdpc
