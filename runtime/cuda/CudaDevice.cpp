#include "runtime/cuda/CudaDevice.h"

#include "runtime/cuda/Attention.h"
#include "runtime/cuda/Check.h"
#include "runtime/cuda/CudaGraph.h"
#include "runtime/cuda/CudaMemory.h"
#include "runtime/cuda/Kernels.h"
#include "runtime/device/Copies.h"
#include "runtime/device/Generated.h"
#include "runtime/device/Products.h"

#include <ATen/core/ivalue.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

namespace fsdpc::cuda {
namespace {

cudaStream_t handleOf(Stream &stream) { return static_cast<cudaStream_t>(stream.handle()); }

bool launchGenerated(cudaKernel_t kernel, const KernelCall &call, cudaStream_t stream) {
  constexpr int64_t kPerBlock = int64_t{FSDPC_BLOCK_THREADS} * FSDPC_THREAD_ELEMENTS;
  GeneratedCall work(call);
  c10::SmallVector<void *, 48> arguments;
  for (int64_t &number : work.numbers)
    arguments.push_back(&number);
  for (void *&tensor : work.tensors)
    arguments.push_back(static_cast<void *>(&tensor));
  const int64_t blocks = work.reduces ? work.rows : (work.elements + kPerBlock - 1) / kPerBlock;
  check(cudaLaunchKernel(static_cast<const void *>(kernel), dim3(std::clamp<int64_t>(blocks, 1, INT32_MAX)),
                         dim3(FSDPC_BLOCK_THREADS), arguments.data(), 0, stream),
        "launch a kernel");
  return true;
}

class CudaDevice final : public Device {
public:
  // Collectives get the higher priority, so that they need not wait for a large kernel to have started all its blocks.
  explicit CudaDevice(c10::DeviceIndex index)
      : index_(index), compute_(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, index), epoch_),
        gather_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, index), epoch_),
        reduce_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, index), epoch_),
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
    if (target.scalar_type() == at::kBFloat16 && source.scalar_type() == at::kFloat)
      check(launchRound(target.data_ptr<c10::BFloat16>(), source.const_data_ptr<float>(), source.numel(),
                        handleOf(stream)),
            "launch a kernel");
    else
      stream.run([&] { target.copy_(source); });
  }

  void addOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) override {
    stream.run([&] { target.add_(source); });
  }

  Kernel findKernel(std::string_view op) override {
    const auto seeded = [this](Kernel kernel) -> Kernel {
      return [this, kernel = std::move(kernel)](const KernelCall &call) {
        constexpr size_t kDropoutArgument = 4;
        if (call.arguments[kDropoutArgument].toDouble() == 0)
          return kernel(call);
        runSeeded(call.randomKey, [&] { kernel(call); });
        return true;
      };
    };
    if (op == "fsdpc.flash_attention")
      return seeded(flashAttention);
    if (op == "fsdpc.flash_attention_backward")
      return flashAttentionBackward;
    if (op == "fsdpc.efficient_attention")
      return seeded([this](const KernelCall &call) { return efficientAttention(capturing_ != nullptr, call); });
    if (op == "fsdpc.efficient_attention_backward")
      return [this](const KernelCall &call) { return efficientAttentionBackward(capturing_ != nullptr, call); };
    const Kernel made = findProductKernel(op, multiplyWithAten, rowLossWithAten);
    return made ? made : findCopyKernel(op);
  }

  std::map<std::string, Kernel> load(const GeneratedCode &code) override {
    if (code.names.empty())
      return {};
    cudaLibrary_t loaded = nullptr;
    check(cudaLibraryLoadData(&loaded, code.code, nullptr, nullptr, 0, nullptr, nullptr, 0),
          "load the generated kernels");
    const std::shared_ptr<CUlib_st> library(loaded, cudaLibraryUnload);
    std::map<std::string, Kernel> kernels;
    for (const std::string &name : code.names) {
      cudaKernel_t kernel = nullptr;
      cudaFuncAttributes attributes = {};
      check(cudaLibraryGetKernel(&kernel, loaded, name.c_str()), "find a generated kernel");
      // This loads it now, and not at its first launch.
      check(cudaFuncGetAttributes(&attributes, kernel), "compile a generated kernel");
      kernels[name] = [this, library, kernel](const KernelCall &call) {
        return launchGenerated(kernel, call, handleOf(compute_));
      };
    }
    return kernels;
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
    launchOver(ranges, scale, /*changes=*/true, squares);
  }

  void sumSquares(std::span<const UpdateRange> ranges, GradientScale scale, double *squares) override {
    launchOver(ranges, scale, /*changes=*/false, squares);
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
  void launchOver(std::span<const UpdateRange> ranges, GradientScale scale, bool changes, double *squares) {
    const std::vector<RangeTable> tables = tablesFor(ranges);
    int64_t blocks = 0;
    for (const RangeTable &table : tables)
      blocks += table.blocks();
    // Both are of the stream whose work this is.
    const at::Tensor room = at::empty({blocks}, at::TensorOptions(at::kDouble).device(torchDevice()));
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(index_);
    auto *partials = static_cast<double *>(room.data_ptr());
    for (double *next = partials; const RangeTable &table : tables)
      check(launchUpdate(table, scale, changes, std::exchange(next, next + table.blocks()), stream), "launch a kernel");
    if (squares != nullptr)
      check(launchSum(partials, blocks, squares, stream), "launch a kernel");
  }

  c10::DeviceIndex index_;
  cudaDeviceProp properties_ = {};
  uint64_t epoch_ = 0;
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
  check(loadKernels(), "load fsdpc's kernels for this GPU");
  return std::make_unique<CudaDevice>(index);
}

} // namespace fsdpc::cuda
