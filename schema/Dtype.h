#pragma once

// The dtypes that fsdpc knows. The dialect, the runtime, safetensors files and the Python package all follow this
// table.

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

// Only the name of PyTorch's enum is needed here, not LibTorch. runtime/support/Dtype.cpp checks the numbers.
namespace c10 {
enum class ScalarType : int8_t;
}

namespace fsdpc::schema {

using Dtype = c10::ScalarType;

struct DtypeInfo {
  Dtype dtype;
  int64_t bytes;
  /// PyTorch's name.
  std::string_view name;
  std::string_view safetensors;
  /// The element type in the IR. It is empty for dtypes that only data files may have.
  std::string_view mlir;
};

// tools/bindings.py reads these lines.
inline constexpr std::array<DtypeInfo, 14> kDtypes = {{
    {Dtype{6}, 4, "float32", "F32", "f32"},
    {Dtype{7}, 8, "float64", "F64", "f64"},
    {Dtype{5}, 2, "float16", "F16", "f16"},
    {Dtype{15}, 2, "bfloat16", "BF16", "bf16"},
    {Dtype{11}, 1, "bool", "BOOL", "i1"},
    {Dtype{0}, 1, "uint8", "U8", "ui8"},
    {Dtype{27}, 2, "uint16", "U16", ""},
    {Dtype{28}, 4, "uint32", "U32", ""},
    {Dtype{1}, 1, "int8", "I8", "i8"},
    {Dtype{2}, 2, "int16", "I16", "i16"},
    {Dtype{3}, 4, "int32", "I32", "i32"},
    {Dtype{4}, 8, "int64", "I64", "i64"},
    {Dtype{9}, 8, "complex64", "C64", "complex<f32>"},
    {Dtype{10}, 16, "complex128", "C128", "complex<f64>"},
}};

/// The row whose `column` has this value, or null.
template <typename Value>
constexpr const DtypeInfo *findDtype(Value DtypeInfo::*column, const std::type_identity_t<Value> &value) {
  const auto *found = std::ranges::find(kDtypes, value, column);
  return found != kDtypes.end() ? found : nullptr;
}

inline constexpr Dtype kDefaultDtype = findDtype(&DtypeInfo::name, "float32")->dtype;

/// `dtype` must be in the table.
constexpr int64_t bytesOf(Dtype dtype, int64_t elements = 1) {
  return elements * findDtype(&DtypeInfo::dtype, dtype)->bytes;
}

} // namespace fsdpc::schema
