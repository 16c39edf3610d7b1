#include "runtime/exec/AtenOperator.h"

#include "runtime/device/LentResults.h"
#include "runtime/support/Error.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DefaultDtype.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <algorithm>
#include <array>

namespace fsdpc {
namespace {

bool isWritten(const c10::Argument &argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// An out overload takes these from its result instead.
bool describesResult(const c10::Argument &argument) {
  const std::string &name = argument.name();
  return name == "dtype" || name == "layout" || name == "device" || name == "pin_memory";
}

/// How to fill the arguments of `out` from those of `functional`, if they are the same operator.
std::optional<std::vector<int>> matchArguments(const c10::FunctionSchema &functional, const c10::FunctionSchema &out) {
  const std::vector<c10::Argument> &given = functional.arguments();
  std::vector<int> sources;
  int results = 0;
  for (const c10::Argument &argument : out.arguments()) {
    const auto same = std::ranges::find(given, argument.name(), &c10::Argument::name);
    if (argument.is_out() && argument.type()->kind() == c10::TypeKind::TensorType)
      sources.push_back(-1 - results++);
    else if (same != given.end() && *same->type() == *argument.type())
      sources.push_back(static_cast<int>(same - given.begin()));
    else
      return std::nullopt;
  }
  for (int index = 0; index < std::ssize(given); ++index)
    if (std::ranges::find(sources, index) == sources.end() && !describesResult(given[index]))
      return std::nullopt;
  return results > 0 && results == std::ssize(functional.returns()) ? std::optional(sources) : std::nullopt;
}

/// Keeps from the user the warning that an out overload gives when it resizes its result.
class IgnoreWarnings final : public c10::WarningHandler {
  void process(const c10::Warning & /*warning*/) override {}
};

/// Calls `visit` on a tensor, or on each tensor of a list, and lets it replace them.
template <typename Visit> void replaceTensors(c10::IValue &value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = visit(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<at::Tensor> replaced;
    for (const at::Tensor &tensor : value.toTensorVector())
      replaced.push_back(visit(tensor));
    value = replaced;
  }
}

/// Whether only backward reads this result, and the kernels of the CPU and of CUDA differ in whether they fill it.
/// Each device's backward does without it.
bool isFilledOnOneDeviceOnly(const c10::FunctionSchema &schema, size_t returned) {
  constexpr auto kOperators = std::to_array<std::string_view>(
      {"aten::log_sigmoid_forward", "aten::_embedding_bag", "aten::_embedding_bag_forward_only",
       "aten::native_batch_norm", "aten::_native_batch_norm_legit", "aten::_native_batch_norm_legit_no_training"});
  return returned > 0 && std::ranges::find(kOperators, schema.name()) != kOperators.end();
}

/// Whether the out overload converts to the dtype of the tensor that it is given, where others refuse a wrong one.
bool convertsResults(const c10::OperatorHandle &functional) {
  const std::string &name = functional.schema().name();
  return functional.hasTag(at::Tag::pointwise) || functional.hasTag(at::Tag::reduction) || name == "aten::cat" ||
         name == "aten::cumsum" || name == "aten::cumprod";
}

/// Whether a float result takes the default dtype of the process. The program's is that of the process that traced.
bool yieldsDefaultDtype(std::span<const c10::IValue> arguments) {
  return std::ranges::none_of(arguments, [](c10::IValue argument) {
    bool hasFloats = false;
    replaceTensors(argument, [&](const at::Tensor &tensor) {
      hasFloats |= !at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true) &&
                   !tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return tensor;
    });
    return hasFloats;
  });
}

/// Exports of release 0.1.0 give these operators' results the widest dtype of their arguments, which loses nothing.
bool wasExportedWider(const c10::FunctionSchema &schema) {
  constexpr auto kOperators = std::to_array<std::string_view>(
      {"aten::native_group_norm_backward", "aten::mse_loss_backward", "aten::smooth_l1_loss_backward",
       "aten::huber_loss", "aten::huber_loss_backward", "aten::soft_margin_loss", "aten::soft_margin_loss_backward"});
  return std::ranges::find(kOperators, schema.name()) != kOperators.end();
}

void checkDtype(const c10::FunctionSchema &schema, std::span<const c10::IValue> arguments, c10::ScalarType real,
                c10::ScalarType traced) {
  if (real == traced || (wasExportedWider(schema) && c10::promoteTypes(real, traced) == traced))
    return;
  if (real == c10::get_default_dtype_as_scalartype() && c10::isFloatingType(traced) && yieldsDefaultDtype(arguments))
    return;
  throw Error("it yields the dtype ", c10::getDtypeNames(real).first, " where ", c10::getDtypeNames(traced).first,
              " was traced");
}

/// A tensor on the CPU that holds a single 1, and is promoted as `tensor` is.
at::Tensor oneLike(const at::Tensor &tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
    return tensor;
  return at::Tensor(at::detail::empty_cpu(std::vector<int64_t>(tensor.dim(), 1), tensor.scalar_type())).fill_(1);
}

} // namespace

std::optional<AtenOperator> AtenOperator::find(std::string_view name) {
  const size_t first = name.find('.');
  if (first == std::string_view::npos)
    return std::nullopt;
  const size_t second = std::min(name.find('.', first + 1), name.size());
  const c10::OperatorName qualified(concat(name.substr(0, first), "::", name.substr(first + 1, second - first - 1)),
                                    std::string(name.substr(std::min(second + 1, name.size()))));
  const std::optional<c10::OperatorHandle> handle = c10::Dispatcher::singleton().findSchema(qualified);
  return handle ? std::optional(AtenOperator(*handle)) : std::nullopt;
}

AtenOperator::AtenOperator(const c10::OperatorHandle &functional)
    : functional_(functional), isPointwise_(functional.hasTag(at::Tag::pointwise)) {
  if (std::ranges::any_of(schema().arguments(), isWritten))
    return;
  for (const auto &overload : torch::jit::getAllOperatorsFor(c10::Symbol::fromQualString(schema().name()))) {
    auto handle = c10::Dispatcher::singleton().findSchema(overload->schema().operator_name());
    auto sources = handle ? matchArguments(schema(), handle->schema()) : std::nullopt;
    if (handle && sources) {
      out_ = OutOverload{*handle, std::move(*sources)};
      break;
    }
  }
  // PyTorch's generated overloads call the functional one, and copy. Another library's operator might keep a tensor.
  const std::vector<c10::Argument> &returns = schema().returns();
  allocatesResult_ = (!out_ || out_->handle.hasTag(at::Tag::generated)) && schema().name().starts_with("aten::") &&
                     returns.size() == 1 && returns[0].type()->kind() == c10::TypeKind::TensorType;
}

bool AtenOperator::runsOn(c10::DeviceType device) const {
  return functional_.hasComputedKernelForDispatchKey(
      c10::computeDispatchKey(c10::kFloat, c10::kStrided, c10::Device(device)));
}

void AtenOperator::call(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results) {
  // On the CPU, whose temporaries come from our pool, the copy costs little beside the operator. An operator may resize
  // a tensor of one element, which planned memory cannot follow.
  if (allocatesResult_ && results.size() == 1 && !results[0].is_cpu() && results[0].numel() > 1)
    return callInto(arguments, results[0]);
  // Only pointwise kernels are sure to respect the strides of a result.
  const bool fits =
      results.size() == schema().returns().size() &&
      (isPointwise_ || std::ranges::all_of(results, [](const at::Tensor &result) { return result.is_contiguous(); }));
  if (out_ && fits && !hasCheckedDtypes_) {
    checkDtypesOnOneElement(arguments, results);
    hasCheckedDtypes_ = true;
  }
  if (out_ && fits && tryOutOverload(*out_, arguments, results))
    return;
  callAndCopy(arguments, results);
  // The call is good, so it was the overload that failed.
  if (fits)
    out_.reset();
}

std::vector<at::Tensor> AtenOperator::callAllocating(std::span<const c10::IValue> arguments) {
  std::vector<at::Tensor> results;
  std::vector<c10::IValue> stack(arguments.begin(), arguments.end());
  for (size_t index = 0; index < stack.size(); ++index)
    if (isWritten(schema().arguments()[index]))
      replaceTensors(stack[index], [&](const at::Tensor &tensor) { return results.emplace_back(tensor.clone()); });
  functional_.callBoxed(stack);
  for (size_t index = 0; index < stack.size(); ++index) {
    if (stack[index].isScalar())
      results.push_back(c10::scalar_to_tensor(stack[index].toScalar()));
    else if (!isWritten(schema().returns()[index]))
      replaceTensors(stack[index], [&](const at::Tensor &tensor) { return results.emplace_back(tensor); });
  }
  return results;
}

void AtenOperator::skip(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results) const {
  auto next = results.begin();
  for (size_t index = 0; index < arguments.size(); ++index)
    if (c10::IValue argument = arguments[index]; isWritten(schema().arguments()[index]))
      replaceTensors(argument, [&](const at::Tensor &tensor) { return (next++)->copy_(tensor); });
  for (; next != results.end(); ++next)
    next->zero_();
}

// Dtypes do not depend on sizes, and a full-sized call would need memory that the plan has not set aside.
void AtenOperator::checkDtypesOnOneElement(std::span<const c10::IValue> arguments,
                                           std::span<const at::Tensor> results) const {
  if (!convertsResults(functional_) || functional_.hasTag(at::Tag::nondeterministic_seeded))
    return;
  std::vector<c10::IValue> stack(arguments.begin(), arguments.end());
  try {
    IgnoreWarnings ignore;
    const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
    for (c10::IValue &argument : stack)
      replaceTensors(argument, oneLike);
    functional_.callBoxed(stack);
  } catch (const std::exception &) {
    // The true call reports bad arguments, and may fit into a budget that leaves no temporaries.
    return;
  }
  for (size_t index = 0; index < results.size(); ++index)
    checkDtype(schema(), arguments, stack[index].toTensor().scalar_type(), results[index].scalar_type());
}

// A few overloads use their result as scratch space of another size or layout, which planned memory
// cannot become. So they get stand-ins, and fail or are found out.
bool AtenOperator::tryOutOverload(const OutOverload &overload, std::span<const c10::IValue> arguments,
                                  std::span<const at::Tensor> results) {
  c10::SmallVector<at::Tensor, 4> standIns;
  for (const at::Tensor &result : results)
    standIns.push_back(result.alias());
  stack_.clear();
  for (const int source : overload.sources)
    stack_.push_back(source >= 0 ? arguments[source] : c10::IValue(standIns[-1 - source]));
  try {
    IgnoreWarnings ignore;
    const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
    overload.handle.callBoxed(stack_);
  } catch (const c10::Error &) {
    return false;
  }
  stack_.clear();
  return std::ranges::equal(standIns, results, [](const at::Tensor &standIn, const at::Tensor &result) {
    return standIn.const_data_ptr() == result.const_data_ptr() && standIn.sizes() == result.sizes() &&
           (standIn.strides() == result.strides() || (standIn.is_contiguous() && result.is_contiguous()));
  });
}

void AtenOperator::callInto(std::span<const c10::IValue> arguments, const at::Tensor &result) {
  computeInto({&result, 1}, [&] {
    std::vector<at::Tensor> computed = callAllocating(arguments);
    checkDtype(schema(), arguments, computed.at(0).scalar_type(), result.scalar_type());
    return computed;
  });
}

void AtenOperator::callAndCopy(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results) {
  size_t used = 0;
  bool mayBeUnfilled = false;
  const auto copyToNextResult = [&](const at::Tensor &tensor) {
    if (used == results.size())
      throw Error("it yields more than the ", results.size(), " results that were traced");
    const at::Tensor &result = results[used++];
    if (mayBeUnfilled && !result.is_cpu() && (tensor.numel() == 0 || result.numel() == 0))
      return result;
    if (tensor.sizes() != result.sizes())
      throw Error("it yields the shape ", formatShape(tensor.sizes()), " where ", formatShape(result.sizes()),
                  " was traced");
    if (result.numel() == 0)
      return result;
    checkDtype(schema(), arguments, tensor.scalar_type(), result.scalar_type());
    return result.copy_(tensor);
  };

  stack_.assign(arguments.begin(), arguments.end());
  for (size_t index = 0; index < stack_.size(); ++index)
    if (isWritten(schema().arguments()[index]))
      replaceTensors(stack_[index], copyToNextResult);
  functional_.callBoxed(stack_);
  // Some kernels return a result that the mask did not ask for, because it came for free.
  const std::optional<int> mask = schema().argumentIndexWithName("output_mask");
  for (size_t index = 0; index < stack_.size(); ++index) {
    mayBeUnfilled = isFilledOnOneDeviceOnly(schema(), index);
    if (!isWritten(schema().returns()[index]) && (!mask || arguments[*mask].toBoolList().get(index)))
      replaceTensors(stack_[index], copyToNextResult);
  }
  stack_.clear();
  if (used != results.size())
    throw Error("it yields ", used, " results where ", results.size(), " were traced");
}

} // namespace fsdpc
