#pragma once

#include "runtime/comm/Rendezvous.h"
#include "runtime/device/Device.h"
#include "runtime/device/cuda/Backlog.h"

#include <nccl.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

namespace fsdpc::cuda {

/// Whether an environment variable is 1.
bool isSwitchedOn(const char *variable);

/// A rank's NCCL communicators, and the watchdog that aborts them. docs/gpu.md lists the rules that it keeps.
class NcclSession {
public:
  /// Collective.
  NcclSession(const Rendezvous &rendezvous, Device &device);
  NcclSession(const NcclSession &) = delete;
  NcclSession &operator=(const NcclSession &) = delete;
  ~NcclSession();

  /// Collective. Splits off a communicator for each process group of this shape.
  void prepare(ProcessGroup group);
  /// Collective. Registers the memory with every communicator, if the user has asked for that and the job is on one
  /// host.
  void registerMemory(std::span<std::byte> memory);
  void unregisterMemory(std::span<std::byte> memory);

  /// Makes NCCL calls, and returns the first result that is an error.
  using Calls = std::function<ncclResult_t(ncclComm_t, cudaStream_t)>;
  /// Queues the calls as one group, behind all earlier groups.
  void launch(Stream &stream, ProcessGroup group, Collective kind, const Calls &calls);
  /// Throws if the communicators have been aborted.
  void check();

  static bool isError(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;
  struct Comm {
    /// NCCL may write it after the call that makes it has returned.
    ncclComm_t handle = nullptr;
    bool isReady = false;
    /// By the memory's start.
    std::map<const std::byte *, void *> registrations;
  };

  /// Waits until the communicator has dealt with the call that gave `result`.
  void finish(Lock &lock, const Comm &comm, ncclResult_t result, const char *activity);
  /// Why `activity` will never end, if it has been going on for so long; or "".
  std::string findStall(Clock::duration waited, const char *activity) const;
  std::string describe(ncclResult_t error, const char *activity) const;
  void throwIfFailed(const Lock &lock) const;
  void abortAll(const Lock &lock, const std::string &reason);
  void watch(const std::stop_token &stop);
  static void end(const Comm &comm);

  std::shared_ptr<Communicator> host_;
  Device &device_;
  std::chrono::duration<double> timeout_;
  bool registers_ = false;

  /// Held for every NCCL call but an abort, after which there is no other.
  std::mutex mutex_;
  /// By their process groups' shape.
  std::map<std::array<int, 4>, Comm> comms_;
  std::string failure_;
  Event lastGroup_;
  Backlog backlog_;
  std::vector<std::jthread> aborters_;
  std::jthread watchdog_;
};

} // namespace fsdpc::cuda
