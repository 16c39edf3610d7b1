#pragma once

#include "runtime/device/Device.h"
#include "runtime/device/cuda/CudaStream.h"

#include <ATen/core/Generator.h>
#include <ATen/cuda/CUDAGraph.h>

namespace fsdpc::cuda {

/// A captured function. It goes through ATen's graph class, which gives operators' temporaries a pool
/// that stays put, and has random operators read their seeds from device memory.
class CudaGraph final : public Recording {
public:
  /// A trial is not instantiated, and so cannot be replayed.
  CudaGraph(Device &device, int64_t seededCalls, bool isTrial);

  /// On the compute stream, which must be current. `pool` is another graph's, or zeros. If this throws, CUDA and ATen
  /// are left as they were.
  void capture(const std::function<void()> &queue, at::cuda::MempoolId_t pool, CaptureState &state);
  /// During the capture: a generator for one call, which each replay seeds for this key.
  const at::Generator &generatorFor(uint64_t randomKey);
  at::cuda::MempoolId_t pool() { return graph_->pool(); }

  void replay() override;

  /// Lives as long as the graph.
  const std::shared_ptr<void> life = std::make_shared<char>();

private:
  void abandon();

  Device &device_;
  std::vector<at::Generator> generators_;
  std::vector<uint64_t> keys_;
  std::function<void(Stream &)> afterReplay_;
  std::unique_ptr<at::cuda::CUDAGraph> graph_;
};

} // namespace fsdpc::cuda
