#include "runtime/exec/Batch.h"

#include "runtime/device/Device.h"
#include "runtime/support/Error.h"

#include <algorithm>

namespace fsdpc {
namespace {

/// `setBy` holds, for each dimension, the key that first gave its size.
void bindShape(const Manifest &manifest, const InputInfo &input, const Shape &shape, std::vector<int64_t> &dims,
               std::vector<std::string> &setBy) {
  const auto subject = [&] { return concat("'", input.key, "' has the shape ", formatShape(shape), ", but "); };
  const auto refuse = [&](const auto &...reason) { throw Error(subject(), reason...); };
  if (shape.size() != input.sizes.size())
    refuse("the program takes ", input.sizes.size(), " dimensions");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Size size = input.sizes[axis];
    if (size.isConstant()) {
      if (shape[axis] != size.encoded)
        refuse("dimension ", axis, " must be ", size.encoded, ", as in the example batch (max_shapes lets it vary)");
      continue;
    }
    const DimInfo &dim = manifest.dims[size.entry()];
    if (shape[axis] < dim.low || shape[axis] > dim.high)
      refuse("dimension ", axis, " must be from ", dim.low, " to ", dim.high,
             shape[axis] < dim.low && !dim.reason.empty() ? ": " + dim.reason : "");
    if (shape[axis] % dim.step != 0)
      refuse("dimension ", axis, " must be a multiple of ", dim.step, ", since the model groups it so");
    if (!setBy[size.entry()].empty() && dims[size.entry()] != shape[axis])
      throw Error(FSDPC_CODE_TIED_DIMENSIONS, subject(), "dimension ", axis, " must be ", dims[size.entry()],
                  ", as in '", setBy[size.entry()], "', with which it varies");
    dims[size.entry()] = shape[axis];
    setBy[size.entry()] = input.key;
  }
}

template <typename Index> void checkIndices(const InputInfo &input, const BatchTensor &tensor, const void *data) {
  const std::span values(static_cast<const Index *>(data), elementsIn(tensor.shape));
  const auto bad = std::ranges::find_if(values, [&](Index value) { return !isValidIndex(input, value); });
  if (bad == values.end())
    return;
  Shape position(tensor.shape.size());
  int64_t rest = bad - values.begin();
  for (size_t axis = position.size(); axis-- > 0; rest /= tensor.shape[axis])
    position[axis] = rest % tensor.shape[axis];
  throw Error("'", input.key, "' holds ", *bad, " at ", formatShape(position), ", outside the model's vocabulary of ",
              input.indexLimit.value_or(0));
}

} // namespace

BoundBatch bindBatch(const Manifest &manifest, const Batch &batch, Device &device) {
  for (const BatchTensor &tensor : batch)
    if (std::ranges::find(manifest.inputs, tensor.key, &InputInfo::key) == manifest.inputs.end())
      throw Error("the batch has the key '", tensor.key, "', which the example batch did not have");

  BoundBatch bound;
  for (const DimInfo &dim : manifest.dims)
    bound.dims.push_back(dim.high);
  std::vector<std::string> setBy(manifest.dims.size());
  for (const InputInfo &input : manifest.inputs) {
    const auto tensor = std::ranges::find(batch, input.key, &BatchTensor::key);
    if (tensor == batch.end())
      throw Error("the batch lacks the key '", input.key, "'");
    if (tensor->dtype != nameOf(input.dtype))
      throw Error("'", input.key, "' is ", tensor->dtype, ", but the program takes ", nameOf(input.dtype));
    bindShape(manifest, input, tensor->shape, bound.dims, setBy);
    const std::span bytes(static_cast<std::byte *>(tensor->data), bytesOf(input.dtype, elementsIn(tensor->shape)));
    bound.inputs.push_back(bytes);
    if (!input.indexLimit)
      continue;
    const std::string copy = device.holds(bytes.data()) ? device.read(bytes) : "";
    const void *data = copy.empty() ? tensor->data : copy.data();
    if (input.dtype == Dtype::Long)
      checkIndices<int64_t>(input, *tensor, data);
    else
      checkIndices<int32_t>(input, *tensor, data);
  }
  return bound;
}

} // namespace fsdpc
