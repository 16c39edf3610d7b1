#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/comm/Network.h"

namespace fsdpc {

/// The communicator for host memory on several hosts.
std::unique_ptr<Communicator> communicateOver(std::unique_ptr<Network> network, const Job &job);

} // namespace fsdpc
