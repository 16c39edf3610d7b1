#pragma once

#include <nlohmann/json.hpp>

#include <string_view>

namespace fsdpc {

// docs/formats.md states these limits.
inline constexpr int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr int64_t kMaxHeaderValues = 10'000'000;
inline constexpr int64_t kMaxMembers = 1'000'000;
inline constexpr size_t kMaxNesting = 32;
inline constexpr size_t kMaxDimensions = 64;

/// Parses JSON from a user's file. Past a limit it throws, before it has built anything; `what` is the
/// subject of that message. Text that is not valid gives a value that `is_discarded`.
nlohmann::json parseWithinLimits(std::string_view text, const std::string &what, int64_t maxValues);

} // namespace fsdpc
