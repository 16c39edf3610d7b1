#include "runtime/support/Json.h"

#include "runtime/support/Error.h"

namespace fsdpc {

nlohmann::json parseWithinLimits(std::string_view text, const std::string &what, int64_t maxValues) {
  // For each list or object that is open, its members so far.
  std::vector<int64_t> members;
  int64_t values = 0;
  bool isInString = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (isInString) {
      at += letter == '\\' ? 1 : 0;
      isInString = letter != '"';
    } else if (letter == '"') {
      isInString = true;
    } else if (letter == '[' || letter == '{') {
      members.push_back(1);
      ++values;
      if (members.size() > kMaxNesting)
        throw Error(what, " nests deeper than the limit of ", kMaxNesting, " levels");
    } else if ((letter == ']' || letter == '}') && !members.empty()) {
      members.pop_back();
    } else if (letter == ',' && !members.empty()) {
      if (++members.back() > kMaxMembers)
        throw Error(what, " lists more than the limit of ", kMaxMembers, " tensors or other entries");
      if (++values > maxValues)
        throw Error(what, " holds more than the limit of ", maxValues, " values");
    }
  }
  return nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
}

} // namespace fsdpc
