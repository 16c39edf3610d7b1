#include "runtime/device/cpu/CpuDevice.h"

#include "runtime/device/Copies.h"
#include "runtime/device/Generated.h"
#include "runtime/device/Matmuls.h"
#include "runtime/device/cpu/HostMemory.h"
#include "runtime/device/cpu/kernels/Kernels.h"
#include "runtime/support/Error.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <c10/util/ScopeExit.h>

namespace fsdpc {
namespace {

/// Without instructions for bfloat16, ATen's matmuls are many times slower than in float32. Only ATen uses AMX.
bool leavesBFloat16ToAten(cpu::Gemm gemm) {
  return (gemm.takesBFloat16 ? __builtin_cpu_supports("amx-bf16") : __builtin_cpu_supports("avx512bf16")) != 0;
}

const char *findLackFor(std::string_view arch) {
  if (arch == "x86-64-v4" && __builtin_cpu_supports("x86-64-v4") == 0)
    return "AVX-512";
  return arch == "x86-64-v3" && __builtin_cpu_supports("x86-64-v3") == 0 ? "AVX2" : nullptr;
}

bool runGenerated(fsdpc_kernel *kernel, const KernelCall &call) {
  const GeneratedCall work(call);
  const auto [rows, columns] = work.extent;
  const int64_t parts = std::clamp<int64_t>(rows * columns / at::internal::GRAIN_SIZE, 1, at::get_num_threads());
  at::parallel_for(0, rows > 0 ? parts : 0, 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part)
      kernel(work.tensors.data(), work.numbers.data(), part, parts);
  });
  return true;
}

cpu::Gemm gemmNamed(std::string_view name) {
  if (name != "auto" && name != "onednn" && name != "aten")
    throw Error("the GEMM library must be 'auto', 'onednn' or 'aten', not '", name, "'");
  if (name == "onednn" && cpu::kOneDnnGemm.multiply == nullptr)
    throw Error("this runtime was built without oneDNN");
  if (name == "auto")
    return cpu::kOwnGemm;
  return name == "aten" ? cpu::kAtenGemm : cpu::kOneDnnGemm;
}

/// In pieces that ATen does not split, or a stream's thread would start a team of its own.
template <typename Apply>
void runInPieces(Stream &stream, const at::Tensor &target, const at::Tensor &source, Apply apply) {
  stream.run([=] {
    for (int64_t first = 0; first < source.numel(); first += at::internal::GRAIN_SIZE)
      apply(target.slice(0, first, first + at::internal::GRAIN_SIZE),
            source.slice(0, first, first + at::internal::GRAIN_SIZE));
  });
}

} // namespace

void checkProcessor(std::string_view cpuArch) {
  if (const char *lack = findLackFor(cpuArch))
    throw Error("the program was compiled for ", cpuArch, ", but this processor has no ", lack,
                "; compile it here, or with a lower --cpu-arch");
}

CpuDevice::CpuDevice(std::string_view gemm) : gemm_(gemmNamed(gemm)) {}

Stream &CpuDevice::stream(fsdpc_stream kind) {
  if (kind == FSDPC_STREAM_COMPUTE)
    return compute_;
  return kind == FSDPC_STREAM_GATHER ? gather_ : reduce_;
}

void CpuDevice::runProgram(const std::function<void()> &program) {
  const Pool::Scope pooled(pool_);
  program();
}

int64_t CpuDevice::capacityBytes() const { return machineBytes(); }

int64_t CpuDevice::peakBytes() const { return peakResidentBytes(); }

std::unique_ptr<Memory> CpuDevice::reserve(int64_t bytes) { return std::make_unique<HostMemory>(bytes); }

void CpuDevice::upload(Stream &stream, std::byte *target, std::span<const std::byte> source) {
  stream.run([target, copy = std::vector(source.begin(), source.end())] { std::ranges::copy(copy, target); });
}

void CpuDevice::download(Stream &stream, std::byte *target, std::span<const std::byte> source) {
  stream.run([target, source] { std::ranges::copy(source, target); });
}

void CpuDevice::copyBytes(Stream &stream, std::byte *target, std::span<const std::byte> source) {
  stream.run([target, source] { std::ranges::copy(source, target); });
}

void CpuDevice::copyOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) {
  runInPieces(stream, target, source, [](const at::Tensor &to, const at::Tensor &from) { to.copy_(from); });
}

void CpuDevice::addOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) {
  runInPieces(stream, target, source, [](const at::Tensor &to, const at::Tensor &from) { to.add_(from); });
}

Kernel CpuDevice::findKernel(std::string_view op) {
  const auto anyFloat = [](Kernel kernel) -> Kernel { return std::bind_front(cpu::inFloat, std::move(kernel)); };
  const auto matmulKernel = [&](auto kernel) -> Kernel {
    return [gemm = gemm_, kernel](const KernelCall &call) {
      return (call.results[0].scalar_type() != at::kBFloat16 || !leavesBFloat16ToAten(gemm)) && kernel(gemm, call);
    };
  };
  const std::pair<std::string_view, Kernel> kernels[] = {
      {"aten.mm", matmulKernel(cpu::matmul)},
      {"aten.bmm", matmulKernel(cpu::matmul)},
      {"aten.addmm", matmulKernel(cpu::addMatmul)},
      {"aten.baddbmm", matmulKernel(cpu::addMatmul)},
      {"aten._grouped_mm", matmulKernel(cpu::groupedMatmul)},
      {"fsdpc.attention", cpu::attention},
      {"fsdpc.attention_backward", cpu::attentionBackward},
      {"aten.native_dropout", anyFloat(cpu::dropout)},
      {"aten.native_dropout_backward", anyFloat(cpu::dropoutBackward)},
      {"aten.embedding_dense_backward", anyFloat(cpu::embeddingBackward)},
  };
  for (const auto &[name, kernel] : kernels)
    if (name == op)
      return kernel;
  const auto multiply = [gemm = gemm_](const at::Tensor &out, const at::Tensor &a, const at::Tensor &b, bool adds) {
    if (a.scalar_type() == at::kBFloat16 && leavesBFloat16ToAten(gemm))
      multiplyWithAten(out, a, b, adds);
    else
      cpu::multiplyInFloat(gemm, out, a, b, adds);
  };
  const Kernel made = findMatmulKernel(op, multiply, cpu::rowLoss);
  return made ? made : findCopyKernel(op);
}

LoadedCode CpuDevice::load(const GeneratedCode &code) {
  checkProcessor(code.cpuArch);
  LoadedCode loaded;
  for (size_t number = 0; number < code.names.size(); ++number) {
    const std::string &name = code.names[number];
    void *function = static_cast<void *const *>(code.code)[number];
    if (name.starts_with(FSDPC_UPDATE_PREFIX))
      loaded.updates[name] = {reinterpret_cast<fsdpc_update_kernel *>(function)};
    else
      loaded.calls[name] = std::bind_front(runGenerated, reinterpret_cast<fsdpc_kernel *>(function));
  }
  return loaded;
}

void CpuDevice::runSeeded(uint64_t randomKey, const std::function<void()> &call) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor saved = generator.get_state();
  const auto restore = c10::make_scope_exit([&] { generator.set_state(saved); });
  generator.set_current_seed(seedOf(randomKey));
  call();
}

void CpuDevice::update(std::span<const UpdateRange> ranges, const double *scale, const double *skip, double *squares,
                       bool adds) {
  const double before = adds ? *squares : 0;
  const double sum = skip != nullptr && *skip != 0 ? before : cpu::update(ranges, *scale, before);
  if (squares != nullptr)
    *squares = sum;
}

} // namespace fsdpc
