#include "runtime/exec/CallSite.h"

#include "runtime/exec/Check.h"
#include "runtime/support/Error.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/jit_type.h>
#include <ATen/ops/from_blob.h>

namespace fsdpc {
namespace {

/// Turns the manifest's arguments into what a schema takes.
class ArgumentBuilder {
public:
  ArgumentBuilder(std::span<const at::Tensor> inputs, std::span<const int64_t> sizes, c10::Device device)
      : inputs_(inputs), sizes_(sizes), device_(device) {}

  c10::IValue build(const Argument &argument, const c10::TypePtr &declared) {
    const auto *optional = declared->castRaw<c10::OptionalType>();
    const c10::TypePtr type = optional != nullptr ? optional->getElementType() : declared;
    if (const auto *items = std::get_if<std::vector<Argument>>(&argument.value))
      return buildList(*items, type);

    c10::IValue value = std::visit([&](const auto &held) { return plain(held); }, argument.value);
    const c10::TypeKind kind = type->kind();
    if (kind == c10::TypeKind::DeviceObjType)
      return device_;
    if (kind == c10::TypeKind::TensorType && value.isScalar())
      return at::native::wrapped_scalar_tensor(value.toScalar());
    if (kind == c10::TypeKind::TensorType && value.isNone() && optional == nullptr)
      return at::Tensor();
    if (kind == c10::TypeKind::FloatType && value.isScalar())
      return value.toScalar().toDouble();
    if (kind == c10::TypeKind::BoolType && value.isInt())
      return value.toInt() != 0;
    return value;
  }

private:
  c10::IValue buildList(const std::vector<Argument> &items, const c10::TypePtr &type) {
    const auto *listType = type->castRaw<c10::ListType>();
    const c10::TypePtr element = listType != nullptr ? listType->getElementType() : c10::TypePtr(c10::AnyType::get());
    c10::impl::GenericList list(element);
    for (const Argument &item : items)
      list.push_back(build(item, element));
    return list;
  }

  c10::IValue plain(Argument::Input /*input*/) { return inputs_[nextInput_++]; }
  c10::IValue plain(Size size) const { return size.in(sizes_); }
  static c10::IValue plain(Argument::None /*none*/) { return {}; }
  static c10::IValue plain(const std::vector<Argument> & /*list*/) { return {}; }
  template <typename Value> static c10::IValue plain(const Value &value) { return value; }

  std::span<const at::Tensor> inputs_;
  size_t nextInput_ = 0;
  std::span<const int64_t> sizes_;
  c10::Device device_;
};

bool isEmpty(const at::Tensor &tensor) { return tensor.numel() == 0; }

} // namespace

CallSite::CallSite(const SiteInfo &info, const Manifest &manifest, Device &device,
                   const std::map<std::string, Kernel> &generated)
    : info_(info), manifest_(manifest), device_(device), name_(info.op), kernel_(device.findKernel(info.op)),
      aten_(AtenOperator::find(info.op)), addresses_(info.inputs.size() + info.results.size()) {
  const auto *kernelName = info.op == "fsdpc.kernel" && !info.arguments.empty()
                               ? std::get_if<std::string>(&info.arguments[0].value)
                               : nullptr;
  if (kernelName != nullptr && generated.contains(*kernelName)) {
    kernel_ = generated.at(*kernelName);
    // Its name ends in a digest.
    name_ = kernelName->substr(0, kernelName->rfind('_'));
  }
  if (info.op == kCheckOperator) {
    kernel_ = check;
    aten_.reset();
    return;
  }
  if (!kernel_ && !aten_ && !info.op.starts_with("aten."))
    throw Error(info.origin, ": no library that is loaded defines the operator ", info.op,
                "; an executable takes one with --library");
  if (!kernel_ && !aten_)
    throw Error(info.origin, ": this LibTorch has no operator ", info.op);
  if (const c10::DeviceType type = device.torchDevice().type(); !kernel_ && !aten_->runsOn(type))
    throw Error(info.origin, ": ", info.op, " has no ", c10::DeviceTypeName(type), " kernel");
  if (aten_ && info.arguments.size() > aten_->schema().arguments().size())
    throw Error(info.origin, ": ", info.op, " has ", info.arguments.size(), " arguments, but this LibTorch's is ",
                aten_->schema());
  if (binds() && !aten_)
    throw Error(info.origin, ": ", info.op, " computes no size");
  if (info.results.empty())
    kernel_ = nullptr;
}

CallSite::Operands CallSite::operandsFor(std::span<const int64_t> sizes) const {
  size_t next = 0;
  const auto wrap = [&](const std::vector<size_t> &types) {
    std::vector<at::Tensor> tensors;
    for (const size_t number : types) {
      const TensorType &type = manifest_.types[number];
      tensors.push_back(at::for_blob(addresses_[next++], evaluate(type.sizes, sizes))
                            .strides(evaluate(type.strides, sizes))
                            .options(at::TensorOptions(type.dtype).device(device_.torchDevice()))
                            .target_device(device_.torchDevice())
                            .make_tensor());
    }
    return tensors;
  };
  const std::vector<at::Tensor> inputs = wrap(info_.inputs);
  Operands operands{{}, wrap(info_.results)};
  operands.randomKey = static_cast<uint64_t>(info_.randomKey.value_or(0)) +
                       static_cast<uint64_t>(info_.randomOffset.value_or(Size()).in(sizes));
  operands.hasEmptyInput = std::ranges::any_of(inputs, isEmpty);
  operands.isSkipped = (info_.condition && info_.condition->in(sizes) <= 0) ||
                       (info_.op.starts_with("aten.") && info_.op.ends_with("_backward") && isEmpty(inputs.at(0)));
  std::vector<c10::IValue> &arguments = operands.arguments;

  ArgumentBuilder builder(inputs, sizes, device_.torchDevice());
  if (!aten_) {
    for (const Argument &argument : info_.arguments)
      arguments.push_back(builder.build(argument, c10::AnyType::get()));
    return operands;
  }
  for (const c10::Argument &declared : aten_->schema().arguments()) {
    const std::optional<c10::IValue> &fallback = declared.default_value();
    if (arguments.size() < info_.arguments.size())
      arguments.push_back(builder.build(info_.arguments[arguments.size()], declared.type()));
    else if (fallback)
      arguments.push_back(fallback->isNone() ? builder.build({}, declared.type()) : *fallback);
    else
      throw Error("it lacks the argument '", declared.name(), "'");
  }
  return operands;
}

void CallSite::fail(const std::exception &error) const {
  throw Error(info_.origin, ": ", info_.op == kCheckOperator ? "" : info_.op + " failed: ", messageOf(error));
}

std::shared_ptr<const CallSite::Operands> CallSite::bind(void *const *addresses, std::span<const int64_t> sizes,
                                                         uint64_t sizesVersion) {
  if (sizesVersion_ == sizesVersion && std::equal(addresses_.begin(), addresses_.end(), addresses))
    return operands_;
  std::copy_n(addresses, addresses_.size(), addresses_.begin());
  sizesVersion_.reset();
  try {
    operands_ = std::make_shared<const Operands>(operandsFor(sizes));
  } catch (const std::exception &error) {
    fail(error);
  }
  sizesVersion_ = sizesVersion;
  return operands_;
}

void CallSite::runSeeded(const Operands &operands, const std::function<void()> &call) {
  if (info_.randomKey)
    device_.runSeeded(operands.randomKey, call);
  else
    call();
}

void CallSite::skip(const Operands &operands) const {
  if (aten_ && !operands.results.empty())
    return aten_->skip(operands.arguments, operands.results);
  for (const at::Tensor &result : operands.results)
    result.zero_();
}

void CallSite::run(const Operands &operands) {
  if (!operands.results.empty() && std::ranges::all_of(operands.results, isEmpty))
    return;
  try {
    if (operands.isSkipped)
      return skip(operands);
    const uint64_t key = operands.randomKey;
    const bool isForAten = operands.hasEmptyInput && info_.op.starts_with("aten.");
    if (kernel_ && !isForAten && kernel_({operands.arguments, operands.results, device_.seedOf(key), key}))
      return;
    if (!aten_)
      throw Error("the device has no kernel for these arguments");
    runSeeded(operands, [&] { aten_->call(operands.arguments, operands.results); });
  } catch (const std::exception &error) {
    fail(error);
  }
}

std::vector<at::Tensor> CallSite::runAllocating(const Operands &operands) {
  std::vector<at::Tensor> yielded;
  try {
    if (aten_ && !operands.isSkipped)
      runSeeded(operands, [&] { yielded = aten_->callAllocating(operands.arguments); });
  } catch (const std::exception &error) {
    fail(error);
  }
  return yielded;
}

int64_t CallSite::sizeIn(std::span<const at::Tensor> yielded, int64_t dim) const {
  if (yielded.size() != std::max<size_t>(info_.results.size(), 1))
    throw Error("it yields ", yielded.size(), " results where ", info_.results.size(), " were traced");
  for (size_t result = 0; result < info_.results.size(); ++result) {
    const std::vector<Size> &sizes = manifest_.types[info_.results[result]].sizes;
    if (const auto found = std::ranges::find(sizes, Size::ofEntry(dim)); found != sizes.end())
      return yielded[result].size(found - sizes.begin());
  }
  return yielded[0].item<int64_t>();
}

void CallSite::measure(const Operands &operands, std::span<const at::Tensor> yielded, std::span<int64_t> dims) const {
  try {
    for (const int64_t dim : info_.binds) {
      const DimInfo &bounds = manifest_.dims[dim];
      const int64_t size = operands.isSkipped ? std::clamp<int64_t>(0, bounds.low, bounds.high) : sizeIn(yielded, dim);
      if (size < bounds.low || size > bounds.high)
        throw Error("it computes ", size, ", but the program was planned for ", bounds.low, " to ", bounds.high,
                    bounds.reason.empty() ? "" : ": " + bounds.reason);
      dims[dim] = size;
    }
  } catch (const std::exception &error) {
    fail(error);
  }
}

void CallSite::place(const Operands &operands, std::span<const at::Tensor> yielded) {
  try {
    if (operands.isSkipped)
      return skip(operands);
    for (size_t number = 0; const at::Tensor &result : operands.results) {
      const at::Tensor &real = yielded[number++];
      if (real.sizes() != result.sizes() || real.scalar_type() != result.scalar_type())
        throw Error("it yields ", nameOf(real.scalar_type()), formatShape(real.sizes()), " where ",
                    nameOf(result.scalar_type()), formatShape(result.sizes()), " was traced");
      result.copy_(real);
    }
  } catch (const std::exception &error) {
    fail(error);
  }
}

} // namespace fsdpc
