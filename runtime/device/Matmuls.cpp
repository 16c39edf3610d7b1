#include "runtime/device/Matmuls.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/_assert_async.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

namespace fsdpc {
namespace {

/// The result, holding the first argument, which it may be already.
const at::Tensor &startedSum(const KernelCall &call) {
  if (call.results[0].const_data_ptr() != call.arguments[0].toTensor().const_data_ptr())
    call.results[0].copy_(call.arguments[0].toTensor());
  return call.results[0];
}

bool addRows(const KernelCall &call) {
  const at::Tensor &table = startedSum(call);
  const at::Tensor indices = call.arguments[2].toTensor().reshape({-1});
  const at::Tensor rows = call.arguments[1].toTensor().reshape({indices.numel(), table.size(1)});
  const int64_t padding = call.arguments[3].toInt();
  table.index_add_(0, indices, padding < 0 ? rows : rows.masked_fill(indices.eq(padding).unsqueeze(1), 0));
  return true;
}

/// The classes as runs of (first, count). cuBLAS has its fast kernels only for sizes that are multiples of 8, so a GPU
/// takes the few classes beyond such a size apart. They come first, so that the long sum over the rest is rounded once.
c10::SmallVector<std::pair<int64_t, int64_t>, 2> runsOfClasses(const at::Tensor &weights) {
  constexpr int64_t kAlignedClasses = 8;
  const int64_t classes = weights.size(1);
  const int64_t odd = classes % kAlignedClasses;
  if (weights.is_cpu() || odd == 0 || odd == classes)
    return {{0, classes}};
  return {{classes - odd, odd}, {0, classes - odd}};
}

bool linearCrossEntropy(const Multiply &multiply, const RowLoss &rowLoss, const KernelCall &call) {
  const at::Tensor &input = call.arguments[0].toTensor();
  const at::Tensor &weights = call.arguments[1].toTensor();
  const at::Tensor scratch = call.results[1].narrow(1, 0, weights.size(1));
  const at::Tensor &losses = call.results[2];
  const auto runs = runsOfClasses(weights);
  std::array<at::Tensor, 3> gradients;
  for (size_t which = 0, next = 3; which < gradients.size(); ++which)
    if (call.arguments[5].toList().get(which).toBool())
      gradients[which] = call.results[next++];
  const auto &[ofInput, ofWeights, ofBias] = gradients;

  if (ofBias.defined())
    ofBias.zero_();
  if (ofWeights.defined() && input.size(0) == 0)
    ofWeights.zero_();
  for (int64_t first = 0; first < input.size(0); first += scratch.size(0)) {
    const int64_t count = std::min(scratch.size(0), input.size(0) - first);
    const at::Tensor rows = input.narrow(0, first, count);
    const at::Tensor logits = scratch.narrow(0, 0, count);
    if (!call.arguments[2].isNone())
      logits.copy_(call.arguments[2].toTensor());
    for (const auto &[start, width] : runs)
      multiply(logits.narrow(1, start, width), rows, weights.narrow(1, start, width),
               /*adds=*/!call.arguments[2].isNone());
    rowLoss(logits, call.arguments[3].toTensor().narrow(0, first, count), call.arguments[4].toInt(),
            /*wantsGradient=*/call.results.size() > 3, losses.narrow(0, first, count));
    for (const auto &[start, width] : runs) {
      const at::Tensor ofLogits = logits.narrow(1, start, width);
      if (ofInput.defined())
        multiply(ofInput.narrow(0, first, count), ofLogits, weights.narrow(1, start, width).t(),
                 /*adds=*/start != runs[0].first);
      if (ofWeights.defined())
        multiply(ofWeights.narrow(0, start, width), ofLogits.t(), rows, /*adds=*/first > 0);
    }
    if (ofBias.defined())
      ofBias.add_(logits.sum(0, /*keepdim=*/false, at::kFloat));
  }
  const at::Tensor loss = losses.sum();
  at::_assert_async(loss.ne(-std::numeric_limits<double>::infinity()), "a label is outside the loss's classes");
  call.results[0].copy_(loss);
  return true;
}

} // namespace

void multiplyWithAten(const at::Tensor &out, const at::Tensor &a, const at::Tensor &b, bool adds) {
  at::Tensor target = out;
  if (out.scalar_type() == a.scalar_type())
    adds ? out.addmm_(a, b) : at::mm_out(target, a, b);
  else if (out.is_cpu())
    adds ? out.add_(at::mm(a, b)) : out.copy_(at::mm(a, b));
  else
    adds ? at::addmm_out(target, out, a, b, out.scalar_type()) : at::mm_out(target, a, b, out.scalar_type());
}

Kernel findMatmulKernel(std::string_view op, const Multiply &multiply, const RowLoss &rowLoss) {
  if (op == "fsdpc.product" || op == "fsdpc.add_product")
    return [multiply, adds = op == "fsdpc.add_product"](const KernelCall &call) {
      const auto factors = call.arguments.last(2);
      multiply(adds ? startedSum(call) : call.results[0], factors[0].toTensor(), factors[1].toTensor(), adds);
      return true;
    };
  if (op == "fsdpc.linear_cross_entropy")
    return std::bind_front(linearCrossEntropy, multiply, rowLoss);
  return op == "fsdpc.add_rows" ? Kernel(addRows) : Kernel();
}

} // namespace fsdpc
