#include "runtime/support/Module.h"

#include "runtime/support/Error.h"

#include <dlfcn.h>

#include <filesystem>

namespace fsdpc {

void *findInModule(const std::string &library, const char *function, const char *lack, bool isIsolated) {
  Dl_info self = {};
  ::dladdr(reinterpret_cast<void *>(&findInModule), &self);
  const std::filesystem::path path = std::filesystem::path(self.dli_fname).replace_filename(library);
  if (!std::filesystem::exists(path))
    throw Error("this runtime was built without ", lack);
  void *handle = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | (isIsolated ? RTLD_DEEPBIND : 0));
  void *found = handle != nullptr ? ::dlsym(handle, function) : nullptr;
  if (found == nullptr)
    throw Error("cannot load ", library, ": ", ::dlerror());
  return found;
}

} // namespace fsdpc
