#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace fsdpc {

/// Calls any operator of the dispatcher by its schema, and has its results land in given tensors.
class AtenOperator {
public:
  /// `name` is such as "aten.sum.dim_IntList". Empty if LibTorch has no such operator.
  static std::optional<AtenOperator> find(std::string_view name);

  const c10::FunctionSchema &schema() const { return functional_.schema(); }

  /// Whether it has a kernel for the device, its own or one made of other operators.
  bool runsOn(c10::DeviceType device) const;

  /// `results` holds first the new contents of each argument that the operator writes, which is
  /// itself left alone, and then the operator's own results. Throws if one has another shape or dtype.
  void call(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results);
  /// The same for a call whose results' shapes depend on its data. It allocates them, and leaves the copy to the
  /// caller. A number that the operator returns comes as a tensor.
  std::vector<at::Tensor> callAllocating(std::span<const c10::IValue> arguments);
  /// In place of a call: the arguments that it would write keep their contents, and its own results are zeros.
  void skip(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results) const;

private:
  /// The overload that writes into given tensors.
  struct OutOverload {
    c10::OperatorHandle handle;
    /// For each of its arguments, the number of an argument; or -1 - n for result n.
    std::vector<int> sources;
  };

  explicit AtenOperator(const c10::OperatorHandle &functional);
  void checkDtypesOnOneElement(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results) const;
  bool tryOutOverload(const OutOverload &overload, std::span<const c10::IValue> arguments,
                      std::span<const at::Tensor> results);
  void callInto(std::span<const c10::IValue> arguments, const at::Tensor &result);
  void callAndCopy(std::span<const c10::IValue> arguments, std::span<const at::Tensor> results);

  c10::OperatorHandle functional_;
  std::optional<OutOverload> out_;
  bool isPointwise_;
  /// Whether it has one result, which no overload computes where it is told to.
  bool allocatesResult_ = false;
  bool hasCheckedDtypes_ = false;
  std::vector<c10::IValue> stack_;
};

} // namespace fsdpc
