#pragma once

#include "runtime/comm/cuda/NcclSession.h"
#include "runtime/device/cuda/CudaDevice.h"
#include "test/cuda/Rules.h"
#include "test/runtime/Ranks.h"

#include <ATen/core/Tensor.h>

namespace fsdpc::standin {

/// A rank with the real CUDA device and some of its memory.
struct OnGpu {
  static constexpr int64_t kFloats = 64;
  static constexpr int64_t kBytes = kFloats * sizeof(float);

  OnGpu(const Job &job, int gpu) : rendezvous(meet(job)), device(cuda::makeCudaDevice(gpu)), rank(job.rank) {
    compute().drain();
  }

  Stream &compute() const { return device->computeStream(); }
  Stream &side() const { return device->stream(FSDPC_STREAM_GATHER); }
  static cudaStream_t handleOf(Stream &stream) { return static_cast<cudaStream_t>(stream.handle()); }
  ProcessGroup all() const { return {0, 1, rendezvous.communicator->size()}; }

  /// The memory has four parts of `kBytes`.
  std::byte *part(int number) const { return memory->bytes().data() + (number * kBytes); }
  at::Tensor floats(int number = 0) const { return device->wrap(part(number), {kFloats}, at::kFloat); }

  cuda::NcclSession &nccl() {
    if (!session)
      session = std::make_unique<cuda::NcclSession>(rendezvous, *device);
    return *session;
  }

  ncclComm_t communicator() {
    ncclComm_t found = nullptr;
    nccl().launch(compute(), all(), Collective::None, [&](ncclComm_t comm, cudaStream_t) {
      found = comm;
      return ncclSuccess;
    });
    return found;
  }

  ncclResult_t callAllReduce(ncclComm_t comm, cudaStream_t on, int number = 0, size_t count = kFloats) const {
    return ncclAllReduce(part(number), part(number), count, ncclFloat32, ncclSum, comm, on);
  }

  void allReduce(Stream &stream, int number = 0, size_t count = kFloats) {
    nccl().launch(stream, all(), Collective::AllReduce,
                  [&](ncclComm_t comm, cudaStream_t on) { return callAllReduce(comm, on, number, count); });
  }

  std::unique_ptr<Recording> recordAllReduce() {
    nccl();
    return device->record([&] { allReduce(compute()); }, 0);
  }

  Rendezvous rendezvous;
  std::unique_ptr<Device> device;
  std::unique_ptr<Memory> memory = device->allocate(4 * kBytes);
  std::unique_ptr<cuda::NcclSession> session;
  int rank;
};

/// Rank N has GPU N + 1, since a thread that forgets its device would land on GPU 0.
inline void onGpus(int size, const std::function<void(OnGpu &)> &test, double timeoutSeconds = 60) {
  const auto asRank = [&](const Job &job) {
    OnGpu self(job, job.rank + 1);
    self.device->serve([&] { test(self); });
  };
  onProcesses(size, asRank, timeoutSeconds);
}

} // namespace fsdpc::standin
