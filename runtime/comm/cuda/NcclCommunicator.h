#pragma once

#include "runtime/comm/cuda/NcclSession.h"

namespace fsdpc::cuda {

/// Collective. The communicator for ranks that each have a GPU. Messages between the hosts go through the rendezvous's.
std::unique_ptr<Communicator> joinNccl(const Rendezvous &rendezvous, Device &device);

} // namespace fsdpc::cuda
