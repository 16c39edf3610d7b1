#include "planner/Sizes.h"

#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Regex.h"

#include <cmath>

using namespace llvm;

namespace fsdpc::planner {

Expected<int64_t> parseBytes(StringRef text, StringRef what) {
  constexpr double kMaxBytes = 1e18;
  SmallVector<StringRef> parts;
  double number = 0;
  if (!Regex(R"(^([0-9]+\.?[0-9]*|\.[0-9]+) *(([kmgt])(ib?|b)?|b)?$)", Regex::IgnoreCase).match(text.trim(), &parts) ||
      parts[1].getAsDouble(number))
    return createStringError(what + " '" + text + "' is not a size such as 6GiB, 6 GB, 512m or a number of bytes");
  const size_t power = parts[3].empty() ? 0 : StringRef("kmgt").find_insensitive(parts[3]) + 1;
  for (size_t step = 0; step < power; ++step)
    number *= parts[4].equals_insensitive("b") ? 1000 : 1024;
  if (number > kMaxBytes)
    return createStringError(what + " '" + text + "' is too large");
  return std::llround(number);
}

std::string formatBytes(int64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024)
    return std::to_string(bytes) + " B";
  size_t unit = 0;
  double number = static_cast<double>(bytes) / 1024;
  for (; number >= 1024 && unit + 1 < kUnits.size(); ++unit)
    number /= 1024;
  if (unit < 2)
    return formatv("{0:f1} {1}", std::ceil(number * 10) / 10, kUnits[unit]);
  return formatv("{0:f2} {1}", std::ceil(number * 100) / 100, kUnits[unit]);
}

} // namespace fsdpc::planner
