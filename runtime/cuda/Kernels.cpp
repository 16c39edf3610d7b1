#include "runtime/cuda/Kernels.h"

#include "runtime/cuda/UpdateBlocks.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAStream.h>

/// Defined by KernelImage.cpp.
extern "C" const char fsdpc_kernel_image[];

namespace fsdpc::cuda {

Kernels::Kernels() : library_(fsdpc_kernel_image, "fsdpc's kernels for this GPU") {}

void Kernels::copy(Stream &stream, const at::Tensor &target, const at::Tensor &source) const {
  if (target.scalar_type() != at::kBFloat16 || source.scalar_type() != at::kFloat)
    return stream.run([&] { target.copy_(source); });
  constexpr int64_t kPerBlock = kBlockThreads * kRoundedPerThread;
  const int64_t count = source.numel();
  if (count > 0)
    round_({static_cast<unsigned>((count + kPerBlock - 1) / kPerBlock), kBlockThreads},
           static_cast<CUstream>(stream.handle()), target.data_ptr(), source.const_data_ptr(), count);
}

void Kernels::update(std::span<const UpdateRange> ranges, GradientScale scale, bool changes, double *squares) const {
  const std::vector<RangeTable> tables = tablesFor(ranges);
  int64_t blocks = 0;
  for (const RangeTable &table : tables)
    blocks += table.blocks();
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const at::Tensor scratch = at::empty({blocks}, at::TensorOptions(at::kDouble).device(stream.device()));
  auto *partials = static_cast<double *>(scratch.data_ptr());
  for (double *next = partials; const RangeTable &table : tables)
    update_({static_cast<unsigned>(table.blocks()), kBlockThreads}, stream, table, scale, changes,
            std::exchange(next, next + table.blocks()));
  if (squares != nullptr)
    sum_({1, kBlockThreads}, stream, partials, blocks, squares);
}

void Kernels::note(uint64_t *slot, uint8_t activity, CUstream stream) const { note_({}, stream, slot, activity); }

} // namespace fsdpc::cuda
