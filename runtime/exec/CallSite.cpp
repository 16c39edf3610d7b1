#include "runtime/exec/CallSite.h"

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
  if (!kernel_ && !aten_)
    throw Error(info.origin, ": this LibTorch has no operator ", info.op);
  if (const c10::DeviceType type = device.torchDevice().type(); !kernel_ && !aten_->runsOn(type))
    throw Error(info.origin, ": ", info.op, " has no ", c10::DeviceTypeName(type), " kernel");
  if (aten_ && info.arguments.size() > aten_->schema().arguments().size())
    throw Error(info.origin, ": ", info.op, " has ", info.arguments.size(), " arguments, but this LibTorch's is ",
                aten_->schema());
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
  throw Error(info_.origin, ": ", info_.op, " failed: ", messageOf(error));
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

void CallSite::run(const Operands &operands) {
  try {
    const auto key = static_cast<uint64_t>(info_.randomKey.value_or(0));
    if (kernel_ && kernel_({operands.arguments, operands.results, device_.seedOf(key), key}))
      return;
    if (!aten_)
      throw Error("the device has no kernel for these arguments");
    const auto callAten = [&] { aten_->call(operands.arguments, operands.results); };
    if (info_.randomKey)
      device_.runSeeded(key, callAten);
    else
      callAten();
  } catch (const std::exception &error) {
    fail(error);
  }
}

} // namespace fsdpc
