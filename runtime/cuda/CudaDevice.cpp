#include "runtime/cuda/CudaDevice.h"

#include "runtime/cuda/Check.h"
#include "runtime/cuda/CudaGraph.h"
#include "runtime/cuda/CudaMemory.h"
#include "runtime/cuda/GeneratedKernels.h"
#include "runtime/cuda/Operators.h"

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

namespace fsdpc::cuda {
namespace {

cudaStream_t handleOf(Stream &stream) { return static_cast<cudaStream_t>(stream.handle()); }

class CudaDevice final : public Device {
public:
  // Collectives get the higher priority, so that they need not wait for a large kernel to have started all its blocks.
  explicit CudaDevice(c10::DeviceIndex index)
      : index_(index), compute_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, index), epoch_, kernels_),
        gather_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, index), epoch_, kernels_),
        reduce_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, index), epoch_, kernels_),
        generator_(at::cuda::detail::createCUDAGenerator(index)) {
    check(cudaGetDeviceProperties(&properties_, index), "describe the GPU");
  }

  c10::Device torchDevice() const override { return {c10::kCUDA, index_}; }
  std::string name() const override { return properties_.name; }

  Stream &stream(fsdpc_stream kind) override {
    if (kind == FSDPC_STREAM_COMPUTE)
      return compute_;
    return kind == FSDPC_STREAM_GATHER ? gather_ : reduce_;
  }

  void serve(const std::function<void()> &request) override {
    const c10::cuda::CUDAStream callers = c10::cuda::getCurrentCUDAStream(index_);
    const c10::cuda::CUDAStreamGuard current(compute_.torchStream());
    order(callers, compute_.torchStream());
    try {
      request();
    } catch (...) {
      // The first error says more than any that follows from it.
      std::ignore = cudaStreamSynchronize(compute_.torchStream());
      throw;
    }
    order(compute_.torchStream(), callers);
  }

  int64_t capacityBytes() const override { return static_cast<int64_t>(properties_.totalGlobalMem); }

  int64_t peakBytes() const override {
    return count_.peakBytes + c10::cuda::CUDACachingAllocator::getDeviceStats(index_).reserved_bytes[0].peak;
  }

  std::unique_ptr<Memory> reserve(int64_t bytes) override {
    return std::make_unique<CudaMemory>(compute_, count_, bytes, /*isWhole=*/false);
  }

  std::unique_ptr<Memory> allocate(int64_t bytes) override {
    return std::make_unique<CudaMemory>(compute_, count_, bytes, /*isWhole=*/true);
  }

  // ATen's allocator hands a freed block out again only to work on the stream that it was allocated for.
  at::Tensor temporary(Stream &stream, int64_t bytes) override {
    at::Tensor tensor;
    stream.run([&] { tensor = Device::temporary(stream, bytes); });
    return tensor;
  }

  bool isHost() const override { return false; }

  bool holds(const void *data) const override {
    cudaPointerAttributes attributes = {};
    if (data != nullptr)
      check(cudaPointerGetAttributes(&attributes, data), "tell where a tensor is");
    return attributes.type == cudaMemoryTypeDevice;
  }

  void upload(Stream &stream, std::byte *target, std::span<const std::byte> source) override {
    if (source.empty())
      return;
    if (holds(source.data())) {
      check(cudaMemcpyAsync(target, source.data(), source.size(), cudaMemcpyDefault, handleOf(stream)),
            "copy a tensor");
      return;
    }
    // ATen's allocator for pinned memory keeps a block until the copy out of it is over.
    const at::Tensor pinned = at::empty({std::ssize(source)}, at::TensorOptions(at::kByte).pinned_memory(true));
    std::memcpy(pinned.data_ptr(), source.data(), source.size());
    stream.run([&] { wrap({target, source.size()}).copy_(pinned, /*non_blocking=*/true); });
  }

  void download(Stream &stream, std::byte *target, std::span<const std::byte> source) override {
    if (!source.empty())
      check(cudaMemcpyAsync(target, source.data(), source.size(), cudaMemcpyDeviceToHost, handleOf(stream)),
            "copy to the host");
  }

  std::shared_ptr<void> pin(std::span<std::byte> pages) override {
    const c10::cuda::CUDAGuard current(index_);
    check(cudaHostRegister(pages.data(), pages.size(), cudaHostRegisterPortable), "pin host memory");
    return {pages.data(), [this](void *start) {
              cudaStreamSynchronize(compute_.torchStream());
              cudaHostUnregister(start);
            }};
  }

  void copyOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) override {
    kernels_.copy(stream, target, source);
  }

  void addOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) override {
    stream.run([&] { target.add_(source); });
  }

  Kernel findKernel(std::string_view op) override {
    return findCudaKernel(op, *this, kernels_, [this] { return capturing_ != nullptr; });
  }

  std::map<std::string, Kernel> load(const GeneratedCode &code) override {
    return loadGeneratedKernels(code, handleOf(compute_));
  }

  // Operators draw from the default generator. Pointing it at another's state is allowed in a capture.
  void runSeeded(uint64_t randomKey, const std::function<void()> &call) override {
    if (capturing_ == nullptr)
      generator_.set_current_seed(seedOf(randomKey));
    at::Generator standard = at::cuda::detail::getDefaultCUDAGenerator(index_);
    const at::Generator saved = standard.graphsafe_get_state();
    standard.graphsafe_set_state(capturing_ != nullptr ? capturing_->generatorFor(randomKey) : generator_);
    const auto restore = c10::make_scope_exit([&] { standard.graphsafe_set_state(saved); });
    call();
  }

  void update(std::span<const UpdateRange> ranges, GradientScale scale, double *squares) override {
    kernels_.update(ranges, scale, /*changes=*/true, squares);
  }

  void sumSquares(std::span<const UpdateRange> ranges, GradientScale scale, double *squares) override {
    kernels_.update(ranges, scale, /*changes=*/false, squares);
  }

  bool canRecord() const override { return true; }

  std::unique_ptr<Recording> record(const std::function<void()> &queue, int64_t seededCalls) override {
    const c10::cuda::CUDAStreamGuard current(compute_.torchStream());
    auto graph = std::make_unique<CudaGraph>(*this, seededCalls);
    // No temporary outlives its function, so the graphs can share one pool. The memory that
    // the steps so far have used for theirs is given back for it.
    if (poolsOwner_.expired()) {
      pool_ = {0, 0};
      compute_.drain();
      c10::cuda::CUDACachingAllocator::emptyCache();
    }
    ++epoch_;
    capturing_ = graph.get();
    const auto end = c10::make_scope_exit([&] {
      capturing_ = nullptr;
      ++epoch_;
    });
    graph->capture(queue, pool_);
    pool_ = graph->pool();
    poolsOwner_ = graph->life;
    return graph;
  }

private:
  c10::DeviceIndex index_;
  cudaDeviceProp properties_ = {};
  uint64_t epoch_ = 0;
  Kernels kernels_;
  CudaStream compute_;
  CudaStream gather_;
  CudaStream reduce_;
  MemoryCount count_;
  at::Generator generator_;
  CudaGraph *capturing_ = nullptr;
  at::cuda::MempoolId_t pool_ = {0, 0};
  std::weak_ptr<void> poolsOwner_;
};

} // namespace

std::unique_ptr<Device> makeCudaDevice(int index) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const c10::cuda::CUDAGuard current(static_cast<c10::DeviceIndex>(index));
  check(cudaSetDevice(index), "use the GPU");
  return std::make_unique<CudaDevice>(index);
}

} // namespace fsdpc::cuda
