#pragma once

#include "planner/Summary.h"

namespace fsdpc::planner {

inline constexpr int64_t kPlanVersion = 1;

/// The plan as JSON, which docs/formats.md describes.
llvm::json::Object describe(const Summary &summary);

/// Reads rank 0's step of median length from a profile's trace, for the key "measured" of a description.
llvm::Expected<llvm::json::Object> readTrace(llvm::StringRef path);

/// The report as one HTML page that needs no other file.
std::string formatPage(const llvm::json::Value &description);

} // namespace fsdpc::planner
