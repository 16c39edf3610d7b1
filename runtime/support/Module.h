#pragma once

#include <string>

namespace fsdpc {

/// A function of one of the libraries that lie beside the runtime's own. `lack` says what the
/// runtime was built without, should the library not be there.
///
/// An isolated library's symbols, and those of the libraries that it needs, come before the process's.
void *findInModule(const std::string &library, const char *function, const char *lack, bool isIsolated = false);

} // namespace fsdpc
