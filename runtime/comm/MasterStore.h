#pragma once

#include "runtime/comm/Job.h"

namespace fsdpc {

/// The store on the job's master, which `torchrun` and `init_process_group` use too. It is LibTorch's, so
/// runtime/libtorch defines this.
std::shared_ptr<RendezvousStore> openMasterStore(const Job &job);

} // namespace fsdpc
