#include "runtime/checkpoint/Nonfinite.h"

#include "runtime/checkpoint/Index.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <ranges>

namespace fsdpc {
namespace {

/// Compares the largest magnitude with infinity, by their bits. Those of a NaN are greater.
template <typename Bits> std::strong_ordering compareWithInfinity(std::span<const std::byte> bytes, Bits infinity) {
  Bits largest = 0;
  const size_t count = bytes.size() / sizeof(Bits);
#pragma omp simd reduction(max : largest)
  for (size_t index = 0; index < count; ++index) {
    Bits bits = 0;
    std::memcpy(&bits, bytes.data() + (index * sizeof(Bits)), sizeof(Bits));
    bits &= std::numeric_limits<Bits>::max();
    largest = bits > largest ? bits : largest;
  }
  return largest <=> infinity;
}

std::strong_ordering compareWithInfinity(Dtype dtype, std::span<const std::byte> bytes) {
  switch (dtype) {
  case Dtype::Half:
    return compareWithInfinity<int16_t>(bytes, 0x7C00);
  case Dtype::BFloat16:
    return compareWithInfinity<int16_t>(bytes, 0x7F80);
  case Dtype::Float:
  case Dtype::ComplexFloat:
    return compareWithInfinity<int32_t>(bytes, 0x7F80'0000);
  case Dtype::Double:
  case Dtype::ComplexDouble:
    return compareWithInfinity<int64_t>(bytes, 0x7FF0'0000'0000'0000);
  default:
    return std::strong_ordering::less;
  }
}

} // namespace

void Nonfinite::scan(const std::string &key, Dtype dtype, std::span<const std::byte> bytes) {
  const std::strong_ordering order = compareWithInfinity(dtype, bytes);
  if (std::is_gteq(order))
    keys.insert(key);
  if (std::is_gt(order))
    nanKeys.insert(key);
}

void Nonfinite::add(const Nonfinite &other) {
  keys.insert(other.keys.begin(), other.keys.end());
  nanKeys.insert(other.nanKeys.begin(), other.nanKeys.end());
}

Nonfinite Nonfinite::harmful() const {
  Nonfinite rest = *this;
  std::erase_if(rest.keys,
                [&](const std::string &key) { return key.starts_with(kBufferPrefix) && !nanKeys.contains(key); });
  return rest;
}

bool Nonfinite::isWithin(const Nonfinite &other) const {
  return std::ranges::includes(other.keys, keys) && std::ranges::includes(other.nanKeys, nanKeys);
}

std::string Nonfinite::describe(const Nonfinite &other) const {
  // From the end, because "weights/" sorts last.
  for (const std::string &key : std::views::reverse(nanKeys))
    if (!other.nanKeys.contains(key))
      return concat("NaN in '", printable(key), "'");
  for (const std::string &key : std::views::reverse(keys))
    if (!other.keys.contains(key))
      return concat("an infinity in '", printable(key), "'");
  return "";
}

} // namespace fsdpc
