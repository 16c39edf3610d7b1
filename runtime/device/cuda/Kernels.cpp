#include "runtime/device/cuda/Kernels.h"

#include "runtime/device/cuda/KernelBlocks.h"
#include "runtime/device/cuda/UpdateLaunches.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAStream.h>

#include <bit>

/// Defined by KernelImage.cpp.
extern "C" const char fsdpc_kernel_image[];

namespace fsdpc::cuda {

Kernels::Kernels() : library_(fsdpc_kernel_image, "fsdpc's kernels for this GPU") {}

void Kernels::copy(Stream &stream, const at::Tensor &target, const at::Tensor &source) const {
  if (target.scalar_type() != at::kBFloat16 || source.scalar_type() != at::kFloat)
    return stream.run([&] { target.copy_(source); });
  const int64_t count = source.numel();
  if (count > 0)
    round_({static_cast<unsigned>((count + kRoundedPerBlock - 1) / kRoundedPerBlock), kBlockThreads},
           static_cast<CUstream>(stream.handle()), target.data_ptr(), source.const_data_ptr(), count);
}

void Kernels::update(std::span<const UpdateRange> ranges, const double *scale, const double *skip,
                     double *squares) const {
  const std::vector<UpdateLaunch> launches = launchesFor(ranges);
  int64_t blocks = 0;
  for (const UpdateLaunch &launch : launches)
    blocks += launch.blocks;
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const at::Tensor scratch = at::empty({blocks}, at::TensorOptions(at::kDouble).device(stream.device()));
  auto *partials = static_cast<double *>(scratch.data_ptr());
  for (double *next = partials; const UpdateLaunch &launch : launches) {
    const LoadedKernel &squaresOnly = launch.gradientBytes == sizeof(double) ? squaresOfDouble_ : squaresOfFloat_;
    const LoadedKernel &kernel =
        launch.kernel != nullptr ? std::any_cast<const LoadedKernel &>(launch.kernel->function) : squaresOnly;
    kernel({static_cast<unsigned>(launch.blocks), FSDPC_UPDATE_THREADS}, stream, launch.table, scale, skip,
           std::exchange(next, next + launch.blocks));
  }
  if (squares != nullptr)
    sum_({1, kBlockThreads}, stream, partials, blocks, squares);
}

bool Kernels::sumColumns(const KernelCall &call) const {
  // Only ATen divides a column among blocks, which a taller matrix needs.
  constexpr int64_t kMaxRows = 1 << 13;
  const at::Tensor &matrix = call.arguments[0].toTensor();
  const at::Tensor &sums = call.results[0];
  const auto isDenseFloat = [](const at::Tensor &each) {
    return each.scalar_type() == at::kFloat && each.is_contiguous();
  };
  if (!isDenseFloat(matrix) || !isDenseFloat(sums) || matrix.dim() != 2 || matrix.size(0) > kMaxRows ||
      matrix.size(1) > INT32_MAX / 2 || call.arguments[1].isNone() ||
      call.arguments[1].toIntVector() != std::vector<int64_t>{0})
    return false;
  sumColumns_({static_cast<unsigned>((matrix.size(1) + kSummedColumns - 1) / kSummedColumns), kMaxBlockThreads},
              c10::cuda::getCurrentCUDAStream(), sums.data_ptr(), matrix.const_data_ptr(),
              static_cast<int>(matrix.size(0)), static_cast<int>(matrix.size(1)));
  return true;
}

void Kernels::rowLoss(const at::Tensor &logits, const at::Tensor &labels, int64_t ignored, bool wantsGradient,
                      const at::Tensor &losses) const {
  // A thread should have this many vectors of a row, so that the reductions between threads cost little.
  constexpr uint64_t kVectorsPerThread = 4;
  const bool isFloat = logits.scalar_type() == at::kFloat;
  const int64_t classes = logits.size(1);
  TORCH_CHECK(isFloat || logits.scalar_type() == at::kBFloat16, "the loss takes float32 or bfloat16");
  TORCH_CHECK((logits.stride(1) == 1 || classes == 1) && classes <= INT32_MAX / 2 && losses.is_contiguous(),
              "the loss needs contiguous rows of fewer than 2^30 logits");
  if (logits.size(0) == 0)
    return;
  const uint64_t threads = std::bit_ceil(classes * logits.element_size() / kVectorBytes / kVectorsPerThread);
  const LaunchGrid grid = {static_cast<unsigned>(logits.size(0)),
                           static_cast<unsigned>(std::clamp<uint64_t>(threads, kWarpThreads, kMaxBlockThreads))};
  (isFloat ? lossOfFloat_ : lossOfBFloat16_)(grid, c10::cuda::getCurrentCUDAStream(),
                                             LossRows{.logits = logits.data_ptr(),
                                                      .rowStride = logits.stride(0),
                                                      .labels = labels.const_data_ptr<int64_t>(),
                                                      .labelStride = labels.stride(0),
                                                      .ignoredLabel = ignored,
                                                      .losses = losses.data_ptr<double>(),
                                                      .classes = static_cast<int>(classes),
                                                      .wantsGradient = wantsGradient});
}

} // namespace fsdpc::cuda
