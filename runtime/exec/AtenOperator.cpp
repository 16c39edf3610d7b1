#include "runtime/exec/AtenOperator.h"

#include "runtime/support/Error.h"

#include <ATen/core/Tensor.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <algorithm>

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
      return;
    }
  }
}

bool AtenOperator::runsOn(c10::DeviceType device) const {
  return functional_.hasComputedKernelForDispatchKey(
      c10::computeDispatchKey(c10::kFloat, c10::kStrided, c10::Device(device)));
}

void AtenOperator::call(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results) {
  // Only pointwise kernels are sure to respect the strides of a result.
  const bool fits =
      results.size() == schema().returns().size() &&
      (isPointwise_ || std::ranges::all_of(results, [](const at::Tensor &result) { return result.is_contiguous(); }));
  if (out_ && fits && tryOutOverload(*out_, arguments, results))
    return;
  callAndCopy(arguments, results);
  // The call is good, so it was the overload that failed.
  if (fits)
    out_.reset();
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

void AtenOperator::callAndCopy(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results) {
  size_t used = 0;
  const auto copyToNextResult = [&](const at::Tensor &tensor) {
    if (used == results.size())
      throw Error("it yields more than the ", results.size(), " results that were traced");
    const at::Tensor &result = results[used++];
    // CUDA's kernels leave some results empty that only the CPU's backward reads.
    if (!result.is_cpu() && tensor.numel() == 0)
      return result;
    if (tensor.sizes() != result.sizes() && result.numel() != 0)
      throw Error("it yields the shape ", formatShape(tensor.sizes()), " where ", formatShape(result.sizes()),
                  " was traced");
    return result.numel() != 0 ? result.copy_(tensor) : result;
  };

  stack_.assign(arguments.begin(), arguments.end());
  for (size_t index = 0; index < stack_.size(); ++index)
    if (isWritten(schema().arguments()[index]))
      replaceTensors(stack_[index], copyToNextResult);
  functional_.callBoxed(stack_);
  // Some kernels return a result that the mask did not ask for, because it came for free.
  const std::optional<int> mask = schema().argumentIndexWithName("output_mask");
  for (size_t index = 0; index < stack_.size(); ++index)
    if (!isWritten(schema().returns()[index]) && (!mask || arguments[*mask].toBoolList().get(index)))
      replaceTensors(stack_[index], copyToNextResult);
  stack_.clear();
  if (used != results.size())
    throw Error("it yields ", used, " results where ", results.size(), " were traced");
}

} // namespace fsdpc
