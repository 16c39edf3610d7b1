#include "runtime/support/Error.h"

#include <c10/util/Exception.h>

namespace fsdpc {

std::string messageOf(const std::exception &error) {
  const auto *aten = dynamic_cast<const c10::Error *>(&error);
  return aten != nullptr ? aten->what_without_backtrace() : error.what();
}

} // namespace fsdpc
