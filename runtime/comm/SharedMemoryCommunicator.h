#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/comm/Job.h"

#include <memory>

namespace fsdpc {

/// The communicator for ranks on one host. It returns once all ranks have joined.
std::unique_ptr<Communicator> joinSharedMemory(const Job &job);

} // namespace fsdpc
