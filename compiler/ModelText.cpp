#include "compiler/ModelText.h"

using namespace llvm;

namespace fsdpc {

Error checkModelText(StringRef text, StringRef name) {
  constexpr int kMaxNesting = 256;
  if (text.contains('\0') || text.starts_with("ML\xEFR"))
    return createStringError(name + " is not text; pass the model.mlir that fsdpc.export wrote");
  int depth = 0;
  bool isInString = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"')
      isInString = !isInString;
    else if (isInString)
      at += text[at] == '\\' ? 1 : 0;
    else if (text.substr(at, 2) == "//")
      at = std::min(text.find_first_of("\r\n", at), text.size());
    else if (text.substr(at, 2) == "->")
      ++at;
    else if (StringRef(")]}>").contains(text[at]))
      depth = std::max(depth - 1, 0);
    else if (StringRef("([{<").contains(text[at]) && ++depth > kMaxNesting)
      return createStringError(name + " nests deeper than the limit of " + Twine(kMaxNesting) + " levels");
  }
  return Error::success();
}

} // namespace fsdpc
