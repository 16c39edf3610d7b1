#pragma once

#include "runtime/comm/Communicator.h"

namespace fsdpc {

/// Sends a collective through `host` if all its process groups lie within hosts, and otherwise through `network`.
/// Each host must have consecutive ranks, and `ranksOnHosts` says how many.
std::unique_ptr<Communicator> combine(std::unique_ptr<Communicator> host, std::unique_ptr<Communicator> network,
                                      const std::vector<int> &ranksOnHosts);

} // namespace fsdpc
