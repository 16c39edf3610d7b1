#include "runtime/cpu/CpuDevice.h"

#include "runtime/cpu/CpuStreams.h"
#include "runtime/cpu/HostMemory.h"
#include "runtime/cpu/Pool.h"
#include "runtime/cpu/kernels/Kernels.h"
#include "runtime/support/Error.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

namespace fsdpc {
namespace {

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

  Kernel findKernel(std::string_view op) override {
    const auto withGemm = [&](auto kernel) -> Kernel { return std::bind_front(kernel, gemm_); };
    const std::pair<std::string_view, Kernel> kernels[] = {
        {"aten.mm", withGemm(cpu::matmul)},
        {"aten.bmm", withGemm(cpu::matmul)},
        {"aten.addmm", withGemm(cpu::addMatmul)},
        {"aten.baddbmm", withGemm(cpu::addMatmul)},
        {"fsdpc.attention", withGemm(cpu::attention)},
        {"fsdpc.attention_backward", withGemm(cpu::attentionBackward)},
        {"aten.native_dropout", cpu::dropout},
        {"aten.native_dropout_backward", cpu::dropoutBackward},
        {"aten.embedding_dense_backward", cpu::embeddingBackward},
        {"aten.clone", cpu::copy},
        {"aten._to_copy", cpu::copy},
        {"aten.slice_backward", cpu::sliceBackward},
    };
    for (const auto &[name, kernel] : kernels)
      if (name == op)
        return kernel;
    return {};
  }

  void adamW(std::span<const AdamWRange> ranges, const double *divisor, double *squares) override {
    *squares = cpu::adamW(ranges, *divisor);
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
