#include "runtime/support/Dtype.h"

namespace fsdpc {
namespace {

using schema::DtypeInfo;

constexpr bool isNamed(Dtype dtype, std::string_view name) {
  return schema::findDtype(&DtypeInfo::name, name)->dtype == dtype;
}

// The schema cannot see PyTorch's header, so it has the numbers of these.
static_assert(isNamed(Dtype::Float, "float32") && isNamed(Dtype::Double, "float64") &&
              isNamed(Dtype::Half, "float16") && isNamed(Dtype::BFloat16, "bfloat16") && isNamed(Dtype::Bool, "bool") &&
              isNamed(Dtype::Byte, "uint8") && isNamed(Dtype::UInt16, "uint16") && isNamed(Dtype::UInt32, "uint32") &&
              isNamed(Dtype::Char, "int8") && isNamed(Dtype::Short, "int16") && isNamed(Dtype::Int, "int32") &&
              isNamed(Dtype::Long, "int64") && isNamed(Dtype::ComplexFloat, "complex64") &&
              isNamed(Dtype::ComplexDouble, "complex128"));

std::string_view findName(Dtype dtype, std::string_view DtypeInfo::*column) {
  const DtypeInfo *found = schema::findDtype(&DtypeInfo::dtype, dtype);
  return found != nullptr ? found->*column : c10::toString(dtype);
}

std::optional<Dtype> findNamed(std::string_view name, std::string_view DtypeInfo::*column) {
  const DtypeInfo *found = schema::findDtype(column, name);
  return found != nullptr ? std::optional(found->dtype) : std::nullopt;
}

} // namespace

std::string_view nameOf(Dtype dtype) { return findName(dtype, &DtypeInfo::name); }
std::optional<Dtype> dtypeNamed(std::string_view name) { return findNamed(name, &DtypeInfo::name); }
std::string_view safetensorsNameOf(Dtype dtype) { return findName(dtype, &DtypeInfo::safetensors); }
std::optional<Dtype> dtypeInSafetensors(std::string_view name) { return findNamed(name, &DtypeInfo::safetensors); }

} // namespace fsdpc
