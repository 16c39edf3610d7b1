#pragma once

#include <string_view>
#include <tuple>

/// Lists a struct's fields. schema/Json.h writes and reads them under these names.
#define FSDPC_FIELDS(...)                                                                                              \
  static constexpr std::string_view kFieldNames = #__VA_ARGS__;                                                        \
  auto fields() { return std::tie(__VA_ARGS__); }                                                                      \
  auto fields() const { return std::tie(__VA_ARGS__); }
