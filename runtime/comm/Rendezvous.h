#pragma once

#include "runtime/comm/Communicator.h"
#include "runtime/comm/Job.h"

namespace fsdpc {

/// A job whose ranks have found each other.
struct Rendezvous {
  /// For host memory: shared memory within a host, and TCP between hosts.
  std::shared_ptr<Communicator> communicator;
  int rankOnHost = 0;
  int ranksOnHost = 1;
  std::chrono::duration<double> timeout;
};

/// What the processes that can share memory have in common, and no others.
std::string hostIdentity();

/// Returns once all ranks have joined.
Rendezvous meet(const Job &job, const std::string &host = hostIdentity());

} // namespace fsdpc
