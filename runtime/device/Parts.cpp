#include "runtime/device/Parts.h"

#include "runtime/support/Dtype.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/maximum.h>

namespace fsdpc {
namespace {

/// Consecutive elements of a row-major tensor that are also a range in each dimension.
struct Box {
  /// From the start of the flat range.
  int64_t offset;
  int64_t elements;
  c10::DimVector starts;
  c10::DimVector sizes;
};

/// Covers a flat range with at most 2 * rank - 1 boxes, or with one for a rank of 0.
std::vector<Box> boxesOf(c10::IntArrayRef shape, int64_t first, int64_t count) {
  const int64_t total = c10::multiply_integers(shape);
  TORCH_CHECK(first >= 0 && first + count <= total, "the elements from ", first, " to ", first + count,
              " are not all in a tensor of the shape ", shape);
  std::vector<Box> boxes;
  for (int64_t offset = 0; offset < count; offset += boxes.back().elements) {
    Box box{offset, 1, c10::DimVector(shape.size(), 0), c10::DimVector(shape.begin(), shape.end())};
    const int64_t position = first + offset;
    // The box is a single index in each dimension, down to the first in which it can take whole slices.
    int64_t sliceElements = total;
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      sliceElements /= shape[dim];
      box.starts[dim] = position / sliceElements % shape[dim];
      box.sizes[dim] = 1;
      if (position % sliceElements == 0 && sliceElements <= count - offset) {
        box.sizes[dim] = std::min((count - offset) / sliceElements, shape[dim] - box.starts[dim]);
        box.elements = box.sizes[dim] * sliceElements;
        break;
      }
    }
    boxes.push_back(std::move(box));
  }
  return boxes;
}

at::Tensor valuesOf(const Box &box, const at::Tensor &part) {
  return part.narrow(0, box.offset, box.elements).view(box.sizes);
}

/// The dimensions in `except` stay as they are.
at::Tensor narrowedTo(const Box &box, at::Tensor tensor, c10::IntArrayRef except = {}) {
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    if (box.sizes[dim] != tensor.size(dim) && std::ranges::find(except, dim) == except.end())
      tensor = tensor.narrow(dim, box.starts[dim], box.sizes[dim]);
  return tensor;
}

c10::DimVector integersIn(const c10::IValue &list) {
  c10::DimVector integers;
  for (const c10::IValue &item : list.toListRef())
    integers.push_back(item.toInt());
  return integers;
}

} // namespace

void expandPart(const at::Tensor &part, const at::Tensor &tensor, int64_t first) {
  for (const Box &box : boxesOf(tensor.sizes(), first, part.numel()))
    valuesOf(box, part).copy_(narrowedTo(box, tensor));
}

void reducePart(const at::Tensor &result, const at::Tensor &part, int64_t first, c10::IntArrayRef shape,
                c10::IntArrayRef dims, bool takesMaximum) {
  std::vector<int64_t> keptShape = shape.vec();
  for (const int64_t dim : dims) {
    TORCH_CHECK(dim >= 0 && dim < std::ssize(shape), "the shape ", shape, " has no dimension ", dim);
    keptShape[dim] = 1;
  }
  const at::Tensor kept = result.view(keptShape);
  kept.fill_(takesMaximum ? -HUGE_VAL : 0);
  // ATen would sum in float64 through a copy of the whole part. Its float32 sums are those that the optimizer would
  // get.
  const auto sumDtype = isNarrow(part.scalar_type()) ? std::optional(Dtype::Float) : std::nullopt;
  for (const Box &box : boxesOf(shape, first, part.numel())) {
    at::Tensor values = valuesOf(box, part);
    if (!dims.empty())
      values = takesMaximum ? values.amax(dims, /*keepdim=*/true) : values.sum(dims, /*keepdim=*/true, sumDtype);
    at::Tensor target = narrowedTo(box, kept, dims);
    if (takesMaximum)
      at::maximum_out(target, target, values);
    else
      target.add_(values);
  }
}

Kernel findPartKernel(std::string_view op) {
  if (op == "fsdpc.expand_part")
    return [](const KernelCall &call) {
      expandPart(call.results[0], call.arguments[0].toTensor(), call.arguments[1].toInt());
      return true;
    };
  if (op == "fsdpc.reduce_part")
    return [](const KernelCall &call) {
      reducePart(call.results[0], call.arguments[0].toTensor(), call.arguments[1].toInt(),
                 integersIn(call.arguments[2]), integersIn(call.arguments[3]),
                 call.arguments[4].toStringRef() == "amax");
      return true;
    };
  return nullptr;
}

} // namespace fsdpc
