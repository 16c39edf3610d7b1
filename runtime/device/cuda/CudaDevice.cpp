#include "runtime/device/cuda/CudaDevice.h"

#include "runtime/device/cuda/CudaGraph.h"
#include "runtime/device/cuda/CudaMemory.h"
#include "runtime/device/cuda/Driver.h"
#include "runtime/device/cuda/GeneratedKernels.h"
#include "runtime/device/cuda/Operators.h"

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
      : index_(index), compute_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, index), capture_),
        gather_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, index), capture_),
        reduce_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, index), capture_),
        generator_(at::cuda::detail::createCUDAGenerator(index)), name_(describeGpu(index).name) {
    size_t freeBytes = 0;
    check(cudaMemGetInfo(&freeBytes, &capacityBytes_), "describe the GPU");
  }

  c10::Device torchDevice() const override { return {c10::kCUDA, index_}; }
  std::string name() const override { return name_; }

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

  int64_t capacityBytes() const override { return static_cast<int64_t>(capacityBytes_); }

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

  // The runtime's cudaPointerGetAttributes fills a struct that CUDA 13 has made larger.
  bool holds(const void *data) const override {
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    unsigned type = 0;
    void *answer = &type;
    if (data != nullptr)
      checkDriver(DRIVER(cuPointerGetAttributes)(1, &attribute, &answer, reinterpret_cast<CUdeviceptr>(data)),
                  "tell where a tensor is");
    return type == CU_MEMORYTYPE_DEVICE;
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

  void copyBytes(Stream &stream, std::byte *target, std::span<const std::byte> source) override {
    check(cudaMemcpyAsync(target, source.data(), source.size(), cudaMemcpyDefault, handleOf(stream)), "copy a tensor");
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

  LoadedCode load(const GeneratedCode &code) override { return loadGeneratedKernels(code, handleOf(compute_)); }

  // Operators draw from the default generator. Pointing it at another's state is allowed in a capture.
  void runSeeded(uint64_t randomKey, const std::function<void()> &call) override {
    if (capturing_ == nullptr)
      generator_.set_current_seed(seedOf(randomKey));
    const at::Generator saved = defaultGenerator_.graphsafe_get_state();
    defaultGenerator_.graphsafe_set_state(capturing_ != nullptr ? capturing_->generatorFor(randomKey) : generator_);
    const auto restore = c10::make_scope_exit([&] { defaultGenerator_.graphsafe_set_state(saved); });
    call();
  }

  void update(std::span<const UpdateRange> ranges, const double *scale, const double *skip, double *squares,
              bool adds) override {
    if (!adds)
      return kernels_.update(ranges, scale, skip, squares);
    const at::Tensor own = at::empty({}, at::TensorOptions(at::kDouble).device(torchDevice()));
    kernels_.update(ranges, scale, skip, static_cast<double *>(own.data_ptr()));
    wrap(squares, {}, at::kDouble).add_(own);
  }

  bool canRecord() const override { return true; }

  std::unique_ptr<Recording> record(const std::function<void()> &queue, int64_t seededCalls) override {
    return capture(queue, seededCalls, /*isTrial=*/false);
  }

  std::unique_ptr<Recording> tryRecording(const std::function<void()> &queue, int64_t seededCalls) override {
    return capture(queue, seededCalls, /*isTrial=*/true);
  }

private:
  std::unique_ptr<CudaGraph> capture(const std::function<void()> &queue, int64_t seededCalls, bool isTrial) {
    const c10::cuda::CUDAStreamGuard current(compute_.torchStream());
    auto graph = std::make_unique<CudaGraph>(*this, seededCalls, isTrial);
    // No temporary outlives its function, so the graphs can share one pool. The memory that
    // the steps so far have used for theirs is given back for it.
    if (poolsOwner_.expired()) {
      pool_ = {0, 0};
      compute_.drain();
      c10::cuda::CUDACachingAllocator::emptyCache();
    }
    capture_ = {.epoch = capture_.epoch + 1, .isOpen = true, .isTrial = isTrial};
    capturing_ = graph.get();
    const auto end = c10::make_scope_exit([&] {
      capturing_ = nullptr;
      capture_ = {.epoch = capture_.epoch + 1};
    });
    graph->capture(queue, pool_, capture_);
    pool_ = graph->pool();
    poolsOwner_ = graph->life;
    return graph;
  }

  c10::DeviceIndex index_;
  CaptureState capture_;
  Kernels kernels_;
  CudaStream compute_;
  CudaStream gather_;
  CudaStream reduce_;
  MemoryCount count_;
  at::Generator generator_;
  /// ATen makes it at its first use, which a capture forbids.
  at::Generator defaultGenerator_ = at::cuda::detail::getDefaultCUDAGenerator(index_);
  std::string name_;
  size_t capacityBytes_ = 0;
  CudaGraph *capturing_ = nullptr;
  at::cuda::MempoolId_t pool_ = {0, 0};
  std::weak_ptr<void> poolsOwner_;
};

} // namespace

// cudaGetDeviceProperties has another name and another struct in each major version of CUDA.
Gpu describeGpu(int index) {
  const char *const action = "describe a GPU";
  CUdevice device = 0;
  char name[256] = {};
  CUuuid uuid = {};
  int major = 0;
  int minor = 0;
  checkDriver(DRIVER(cuDeviceGet)(&device, index), action);
  checkDriver(DRIVER(cuDeviceGetName)(name, sizeof(name) - 1, device), action);
  checkDriver(DRIVER(cuDeviceGetUuid)(&uuid, device), action);
  checkDriver(DRIVER(cuDeviceGetAttribute)(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device), action);
  checkDriver(DRIVER(cuDeviceGetAttribute)(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device), action);
  return {name, {uuid.bytes, sizeof(uuid.bytes)}, (10 * major) + minor};
}

std::unique_ptr<Device> makeCudaDevice(int index) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const c10::cuda::CUDAGuard current(static_cast<c10::DeviceIndex>(index));
  check(cudaSetDevice(index), "use the GPU");
  return std::make_unique<CudaDevice>(index);
}

} // namespace fsdpc::cuda
