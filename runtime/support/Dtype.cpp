#include "runtime/support/Dtype.h"

#include "runtime/support/Error.h"

#include <algorithm>
#include <array>

namespace fsdpc {
namespace {

struct Names {
  Dtype dtype;
  std::string_view torch;
  std::string_view safetensors;
};

constexpr std::array<Names, 14> kNames = {{
    {Dtype::Float, "float32", "F32"},
    {Dtype::Double, "float64", "F64"},
    {Dtype::Half, "float16", "F16"},
    {Dtype::BFloat16, "bfloat16", "BF16"},
    {Dtype::Bool, "bool", "BOOL"},
    {Dtype::Byte, "uint8", "U8"},
    {Dtype::UInt16, "uint16", "U16"},
    {Dtype::UInt32, "uint32", "U32"},
    {Dtype::Char, "int8", "I8"},
    {Dtype::Short, "int16", "I16"},
    {Dtype::Int, "int32", "I32"},
    {Dtype::Long, "int64", "I64"},
    {Dtype::ComplexFloat, "complex64", "C64"},
    {Dtype::ComplexDouble, "complex128", "C128"},
}};

std::string_view findName(Dtype dtype, std::string_view Names::*field) {
  const auto *found = std::ranges::find(kNames, dtype, &Names::dtype);
  return found != kNames.end() ? found->*field : c10::toString(dtype);
}

std::optional<Dtype> findDtype(std::string_view name, std::string_view Names::*field) {
  const auto *found = std::ranges::find(kNames, name, field);
  return found != kNames.end() ? std::optional(found->dtype) : std::nullopt;
}

} // namespace

std::string_view nameOf(Dtype dtype) { return findName(dtype, &Names::torch); }
std::optional<Dtype> dtypeNamed(std::string_view name) { return findDtype(name, &Names::torch); }
std::string_view safetensorsNameOf(Dtype dtype) { return findName(dtype, &Names::safetensors); }
std::optional<Dtype> dtypeInSafetensors(std::string_view name) { return findDtype(name, &Names::safetensors); }

int64_t bytesOf(Dtype dtype, int64_t elements) {
#define FSDPC_SIZE_CASE(Type, Name)                                                                                    \
  case Dtype::Name:                                                                                                    \
    return elements * static_cast<int64_t>(sizeof(Type));
  switch (dtype) {
    AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS(FSDPC_SIZE_CASE) // NOLINT(bugprone-branch-clone)
  default:
    throw Error("the dtype ", nameOf(dtype), " has no size");
  }
#undef FSDPC_SIZE_CASE
}

} // namespace fsdpc
