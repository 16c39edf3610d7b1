#include "runtime/state/Program.h"

#include "fsdpc/update_abi.h"
#include "runtime/support/Error.h"

#include <dlfcn.h>

#include <algorithm>

namespace fsdpc {

Program::Program(const fsdpc_program &descriptor) : descriptor_(descriptor) {
  if (descriptor.abi_version != FSDPC_ABI_VERSION)
    throw Error("the program was compiled for version ", descriptor.abi_version,
                " of the runtime's interface, but this is version ", FSDPC_ABI_VERSION, "; compile it again");
  manifest_ = parseManifest(descriptor.manifest);
}

std::shared_ptr<const Program> Program::load(const std::string &path) {
  void *handle = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr)
    throw Error("cannot load the compiled program: ", ::dlerror());
  std::shared_ptr<void> library(handle, ::dlclose);
  const auto *descriptor = static_cast<const fsdpc_program *>(::dlsym(handle, "fsdpc_compiled_program"));
  if (descriptor == nullptr)
    throw Error(path, " is not a program that fsdp-compile wrote");
  auto program = std::make_shared<Program>(*descriptor);
  program->library_ = std::move(library);
  return program;
}

const FunctionInfo &Program::signatureOf(std::string_view name) const {
  const auto found = std::ranges::find(manifest_.functions, name, &FunctionInfo::name);
  if (found == manifest_.functions.end())
    throw Error("the program has no function '", name, "'");
  return *found;
}

fsdpc_function &Program::function(std::string_view name) const {
  return *descriptor_.functions[&signatureOf(name) - manifest_.functions.data()];
}

std::map<std::string, void *> Program::hostUpdates() const {
  std::map<std::string, void *> functions;
  for (const auto *next = static_cast<void *const *>(descriptor_.host_updates);
       const std::string &name : manifest_.kernels)
    if (next != nullptr && name.starts_with(FSDPC_UPDATE_PREFIX))
      functions[name] = *next++;
  return functions;
}

std::vector<int64_t> Program::evaluateSizes(std::span<const int64_t> dims, int rank, int64_t firstElement,
                                            int64_t elements) const {
  std::vector<int64_t> allDims(dims.begin(), dims.end());
  for (size_t number = 0; number < allDims.size(); ++number)
    if (const DimInfo &dim = manifest_.dims[number]; dim.rankStride > 0)
      allDims[number] = rank / dim.rankStride % (dim.high + 1);
  allDims.insert(allDims.end(), {firstElement, elements});
  std::vector<int64_t> sizes(manifest_.sizeCount);
  descriptor_.evaluate_sizes(allDims.data(), sizes.data());
  return sizes;
}

std::span<const std::byte> Program::valueOf(const BufferInfo &buffer) const {
  if (!buffer.valueOffset)
    return {};
  return std::as_bytes(std::span(descriptor_.constants + *buffer.valueOffset, buffer.bytes()));
}

} // namespace fsdpc
