#include "passes/partition/Emitter.h"

using namespace mlir;

namespace fsdpc::partition {
namespace {

Sizes rowMajorStrides(ArrayRef<Polynomial> sizes) {
  return llvm::map_to_vector<4>(llvm::seq(sizes.size()),
                                [&](size_t dim) { return productOf(sizes.drop_front(dim + 1)); });
}

bool liesRowMajor(ArrayRef<Polynomial> sizes, ArrayRef<Polynomial> strides) {
  return llvm::all_of(llvm::zip_equal(sizes, strides, rowMajorStrides(sizes)), [](const auto &each) {
    return std::get<0>(each) == 1 || std::get<1>(each) == std::get<2>(each);
  });
}

} // namespace

compute::TensorType Emitter::tensorType(Type dtype, ArrayRef<Polynomial> sizes, ArrayRef<Polynomial> strides) {
  const auto convert = [&](ArrayRef<Polynomial> list) {
    return llvm::map_to_vector(list, [&](const Polynomial &each) { return each.toExpr(getContext()); });
  };
  if (strides.empty() || liesRowMajor(sizes, strides))
    return compute::TensorType::get(getContext(), dtype, convert(sizes), {});
  // Kernels check the strides of dimensions of size 1 too, so those get the strides of a dense tensor.
  Sizes given(strides);
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    if (sizes[dim] == 1)
      given[dim] = productOf(sizes.drop_front(dim + 1));
  return compute::TensorType::get(getContext(), dtype, convert(sizes), convert(given));
}

Attribute Emitter::size(const Polynomial &value) {
  if (const std::optional<int64_t> constant = value.asConstant())
    return getI64IntegerAttr(*constant);
  return getAttr<compute::SizeAttr>(value.toExpr(getContext()));
}

Attribute Emitter::sizes(ArrayRef<Polynomial> values) {
  return getArrayAttr(llvm::map_to_vector(values, [&](const Polynomial &each) { return size(each); }));
}

Value Emitter::call(StringRef callee, ArrayRef<CallArgument> arguments, Type dtype, ArrayRef<Polynomial> shape) {
  return createCall(*this, getLoc(), callee, arguments, tensorType(dtype, shape)).getResult(0);
}

Value Emitter::map(StringRef callee, ArrayRef<CallArgument> arguments, Type dtype) {
  const Value first = std::get<Value>(arguments[0]);
  return call(callee, arguments, dtype ? dtype : dtypeOf(first), sizesOf(first));
}

Value Emitter::cast(Value tensor, Type type) {
  return dtypeOf(tensor) == type ? tensor : map("aten._to_copy", {tensor, dtype(type)}, type);
}

Value Emitter::sum(Value tensor, size_t dim, bool keepsDim) {
  Sizes shape = sizesOf(tensor);
  shape[dim] = 1;
  if (!keepsDim)
    shape.erase(shape.begin() + dim);
  SmallVector<CallArgument> arguments = {tensor, sizes({static_cast<int64_t>(dim)}), getBoolAttr(keepsDim)};
  // ATen would sum all integers as int64.
  if (isa<IntegerType>(dtypeOf(tensor)))
    arguments.push_back(dtype(dtypeOf(tensor)));
  return call("aten.sum.dim_IntList", arguments, dtypeOf(tensor), shape);
}

Value Emitter::cat(ArrayRef<Value> parts, size_t dim) {
  if (parts.size() == 1)
    return parts[0];
  Sizes shape = sizesOf(parts[0]);
  for (const Value part : parts.drop_front())
    shape[dim] = shape[dim] + sizesOf(part)[dim];
  const SmallVector<Attribute> places(parts.size(), getAttr<compute::OperandAttr>());
  return compute::CallOp::create(*this, tensorType(dtypeOf(parts[0]), shape), "aten.cat",
                                 getArrayAttr({getArrayAttr(places), size(static_cast<int64_t>(dim))}), parts)
      .getResult(0);
}

Value Emitter::view(Value storage, const Strided &seen) {
  const Strided own(storage);
  const Polynomial offset = own.offset + seen.offset;
  const compute::TensorType type = tensorType(dtypeOf(storage), seen.sizes, seen.strides);
  if (offset == 0 && own.base.getType() == type)
    return own.base;
  return compute::ViewOp::create(*this, type, own.base,
                                 offset == 0 ? nullptr : getAttr<compute::SizeAttr>(offset.toExpr(getContext())))
      .getResult();
}

Value Emitter::reshape(Value storage, ArrayRef<Polynomial> shape) {
  Strided seen(storage);
  seen.offset = 0;
  seen.sizes.assign(shape.begin(), shape.end());
  seen.strides = rowMajorStrides(shape);
  return view(storage, seen);
}

Value Emitter::narrow(Value tensor, size_t dim, const Polynomial &first, const Polynomial &count) {
  Strided seen(tensor);
  seen.offset = seen.offset + (first * seen.strides[dim]);
  seen.sizes[dim] = count;
  return view(seen.base, seen);
}

Value Emitter::permute(Value tensor, ArrayRef<size_t> order) {
  const Strided before(tensor);
  Strided after = before;
  for (auto [dim, from] : llvm::enumerate(order)) {
    after.sizes[dim] = before.sizes[from];
    after.strides[dim] = before.strides[from];
  }
  return view(after.base, after);
}

Value Emitter::dense(Value tensor) { return compute::typeOf(tensor).isRowMajor() ? tensor : clone(tensor); }

} // namespace fsdpc::partition
