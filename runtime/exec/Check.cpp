#include "runtime/exec/Check.h"

#include "runtime/support/Error.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace fsdpc {
namespace {

std::string textOf(const c10::IValue &part) {
  if (part.isString())
    return part.toStringRef();
  return concat(part.isTensor() ? part.toTensor().item() : part.toScalar());
}

} // namespace

bool check(const KernelCall &call) {
  if (call.arguments[0].toTensor().item<bool>())
    return true;
  std::string message;
  for (const c10::IValue &part : call.arguments[1].toListRef())
    message += textOf(part);
  throw Error(message);
}

} // namespace fsdpc
