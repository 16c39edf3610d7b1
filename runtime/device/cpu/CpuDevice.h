#pragma once

#include "runtime/device/Device.h"
#include "runtime/device/cpu/CpuStreams.h"
#include "runtime/device/cpu/Pool.h"
#include "runtime/device/cpu/kernels/Gemm.h"

namespace fsdpc {

/// Throws if this processor lacks the level of x86-64 that generated kernels were compiled for.
void checkProcessor(std::string_view cpuArch);

class CpuDevice : public Device {
public:
  /// `gemm` is "onednn"; "aten", for the library that PyTorch was built with; or "auto", for our own matmuls.
  explicit CpuDevice(std::string_view gemm = "auto");

  c10::Device torchDevice() const override { return c10::kCPU; }
  std::string name() const override { return "the CPU"; }
  Stream &stream(fsdpc_stream kind) override;
  void runProgram(const std::function<void()> &program) override;

  void limitWorkspace(int64_t bytes) override { pool_.setLimit(bytes); }
  int64_t capacityBytes() const override;
  int64_t peakBytes() const override;
  std::unique_ptr<Memory> reserve(int64_t bytes) override;

  bool isHost() const override { return true; }
  void upload(Stream &stream, std::byte *target, std::span<const std::byte> source) override;
  void download(Stream &stream, std::byte *target, std::span<const std::byte> source) override;

  void copyBytes(Stream &stream, std::byte *target, std::span<const std::byte> source) override;
  void copyOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) override;
  void addOn(Stream &stream, const at::Tensor &target, const at::Tensor &source) override;
  Kernel findKernel(std::string_view op) override;
  LoadedCode load(const GeneratedCode &code) override;
  void runSeeded(uint64_t randomKey, const std::function<void()> &call) override;
  void update(std::span<const UpdateRange> ranges, const double *scale, const double *skip, double *squares,
              bool adds) override;

private:
  cpu::Gemm gemm_;
  Pool pool_;
  InlineStream compute_;
  ThreadStream gather_{"fsdpc-gather"};
  ThreadStream reduce_{"fsdpc-reduce"};
};

} // namespace fsdpc
