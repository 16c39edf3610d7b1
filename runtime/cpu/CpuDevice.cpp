#include "runtime/cpu/CpuDevice.h"

#include "runtime/cpu/CpuStreams.h"
#include "runtime/cpu/HostMemory.h"
#include "runtime/cpu/Pool.h"
#include "runtime/cpu/kernels/Kernels.h"
#include "runtime/support/Error.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorIterator.h>
#include <c10/util/ScopeExit.h>

namespace fsdpc {
namespace {

/// With them, ATen's bfloat16 products beat float32 ones. Without, they are many times slower.
bool hasBFloat16Instructions() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

class CpuDevice final : public Device {
public:
  explicit CpuDevice(GemmLibrary library) : gemm_(library == GemmLibrary::OneDnn ? cpu::oneDnnGemm : cpu::atenGemm) {}

  c10::Device torchDevice() const override { return c10::kCPU; }
  std::unique_ptr<Memory> reserve(int64_t bytes) override { return std::make_unique<HostMemory>(bytes); }

  Stream &stream(fsdpc_stream kind) override {
    if (kind == FSDPC_STREAM_COMPUTE)
      return compute_;
    return kind == FSDPC_STREAM_GATHER ? gather_ : reduce_;
  }

  void runProgram(const std::function<void()> &program) override {
    const Pool::Scope pooled(pool_);
    program();
  }

  void runSeeded(uint64_t seed, const std::function<void()> &call) override {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const at::Tensor saved = generator.get_state();
    const auto restore = c10::make_scope_exit([&] { generator.set_state(saved); });
    generator.set_current_seed(seed);
    call();
  }

  void copyOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) override {
    stream.runOnHost([target, source] {
      // In pieces that ATen does not split, or a stream's thread would start a team of its own.
      for (int64_t first = 0; first < source.numel(); first += at::internal::GRAIN_SIZE)
        target.slice(0, first, first + at::internal::GRAIN_SIZE)
            .copy_(source.slice(0, first, first + at::internal::GRAIN_SIZE));
    });
  }

  Kernel findKernel(std::string_view op) override {
    const auto anyFloat = [](Kernel kernel) -> Kernel { return std::bind_front(cpu::inFloat, std::move(kernel)); };
    const auto withGemm = [&](auto kernel) { return anyFloat(std::bind_front(kernel, gemm_)); };
    const auto product = [&](auto kernel) -> Kernel {
      return [ours = withGemm(kernel)](const KernelCall &call) {
        return (call.results[0].scalar_type() != at::kBFloat16 || !hasBFloat16Instructions()) && ours(call);
      };
    };
    const std::pair<std::string_view, Kernel> kernels[] = {
        {"aten.mm", product(cpu::matmul)},
        {"aten.bmm", product(cpu::matmul)},
        {"aten.addmm", product(cpu::addMatmul)},
        {"aten.baddbmm", product(cpu::addMatmul)},
        {"fsdpc.attention", withGemm(cpu::attention)},
        {"fsdpc.attention_backward", withGemm(cpu::attentionBackward)},
        {"aten.native_dropout", anyFloat(cpu::dropout)},
        {"aten.native_dropout_backward", anyFloat(cpu::dropoutBackward)},
        {"aten.embedding_dense_backward", anyFloat(cpu::embeddingBackward)},
        {"aten.clone", cpu::copy},
        {"aten._to_copy", cpu::copy},
        {"aten.slice_backward", cpu::sliceBackward},
    };
    for (const auto &[name, kernel] : kernels)
      if (name == op)
        return kernel;
    return {};
  }

  void update(std::span<const UpdateRange> ranges, GradientScale scale, double *squares) override {
    const double sum = scale.skips() ? 0 : cpu::update(ranges, scale.factor());
    if (squares != nullptr)
      *squares = sum;
  }

  void sumSquares(std::span<const UpdateRange> ranges, GradientScale scale, double *squares) override {
    *squares = cpu::sumSquares(ranges, scale.factor());
  }

private:
  cpu::Gemm gemm_;
  Pool pool_;
  InlineStream compute_;
  ThreadStream gather_{"fsdpc-gather"};
  ThreadStream reduce_{"fsdpc-reduce"};
};

} // namespace

GemmLibrary gemmLibraryNamed(std::string_view name) {
  if (name != "onednn" && name != "aten")
    throw Error("the GEMM library must be 'onednn' or 'aten', not '", name, "'");
  return name == "aten" ? GemmLibrary::Aten : GemmLibrary::OneDnn;
}

std::unique_ptr<Device> makeCpuDevice(GemmLibrary library) { return std::make_unique<CpuDevice>(library); }

} // namespace fsdpc
