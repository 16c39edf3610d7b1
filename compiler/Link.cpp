#include "compiler/Link.h"

#include "lld/Common/Driver.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/raw_ostream.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <link.h>

#include <list>

LLD_HAS_DRIVER(elf)

using namespace llvm;

namespace fsdpc {
namespace {

Error writeFile(StringRef path, StringRef bytes) {
  return writeToOutput(path, [&](raw_ostream &stream) {
    stream << bytes;
    return Error::success();
  });
}

/// The file of a library of glibc, as this process has it. A host without a C compiler has no other copy.
std::string pathOfLoaded(const char *soname) {
  link_map *loaded = nullptr;
  void *handle = ::dlopen(soname, RTLD_LAZY);
  return handle != nullptr && ::dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void *>(&loaded)) == 0 ? loaded->l_name
                                                                                                   : soname;
}

/// The linker's arguments that make the objects a library or an executable that uses the runtime.
Expected<SmallVector<std::string>> runtimeArguments(OutputKind kind, bool usesCuda, const RuntimePlace &place) {
  if (!place.lack.empty())
    return createStringError(place.lack);
  const std::string runtime = place.folder + "/libfsdpc_runtime.so";
  const std::string main = place.folder + "/libfsdpc_main.a";
  const std::string cuda = place.folder + "/libfsdpc_cuda.so";
  for (const std::string &library : {runtime, main})
    if (!sys::fs::exists(library))
      return createStringError("the runtime is not built: " + library + " is missing");
  if (usesCuda && !sys::fs::exists(cuda))
    return createStringError("the runtime was built without CUDA: " + cuda + " is missing");

  // The runtime's own libraries are found when it is loaded; reading them now would take seconds.
  SmallVector<std::string> arguments = {runtime, "--allow-shlib-undefined", "--no-undefined", "--eh-frame-hdr"};
  // The program calls nothing in this library, but ATen must have its CUDA half before it is first used.
  if (usesCuda)
    arguments.push_back(cuda);
  arguments.append({pathOfLoaded(LIBM_SO), pathOfLoaded(LIBC_SO)});
  if (kind == OutputKind::Library)
    arguments.push_back("-shared");
  else
    arguments.append({main, "-pie", "--dynamic-linker=/lib64/" LD_SO});
  // An RPATH, unlike a RUNPATH, also serves the runtime's libraries, and comes before another PyTorch on
  // LD_LIBRARY_PATH.
  arguments.push_back("--disable-new-dtags");
  for (const std::string &folder : concat<const std::string>(ArrayRef(place.folder), ArrayRef(place.libraryFolders))) {
    // Python loads a library after the runtime, so it needs no search.
    if (kind == OutputKind::Executable && StringRef(folder).contains(':'))
      return createStringError("an executable cannot load libraries from " + folder + ", whose path has a colon");
    arguments.push_back("--rpath=" + folder);
  }
  return arguments;
}

Error runLinker(ArrayRef<std::string> objectPaths, ArrayRef<std::string> others, const std::string &output) {
  SmallVector<const char *> arguments = {"ld.lld", "--threads=1", "-o", output.c_str()};
  for (const std::string &argument : concat<const std::string>(objectPaths, others))
    arguments.push_back(argument.c_str());
  std::string messages;
  raw_string_ostream stream(messages);
  if (lld::lldMain(arguments, stream, stream, {{lld::Gnu, &lld::elf::link}}).retCode != 0)
    return createStringError("the linker failed: " + StringRef(messages).trim());
  return Error::success();
}

} // namespace

Error link(ArrayRef<std::string> objects, OutputKind kind, bool usesCuda, const RuntimePlace &runtime,
           StringRef output) {
  if (kind == OutputKind::Ptx || (kind == OutputKind::Object && objects.size() == 1))
    return writeFile(output, objects[0]);

  Expected<SmallVector<std::string>> arguments =
      kind == OutputKind::Object ? SmallVector<std::string>{"-r"} : runtimeArguments(kind, usesCuda, runtime);
  if (!arguments)
    return arguments.takeError();
  SmallVector<std::string> objectPaths;
  std::list<FileRemover> removeObjects;
  for (const std::string &object : objects) {
    SmallString<256> path;
    if (const std::error_code error = sys::fs::createTemporaryFile("fsdpc", "o", path))
      return createFileError("a temporary file", error);
    removeObjects.emplace_back(objectPaths.emplace_back(path));
    if (Error error = writeFile(path, object))
      return error;
  }

  SmallString<256> partial(output);
  if (const std::error_code error = sys::fs::make_absolute(partial))
    return createFileError(output, error);
  const std::string target = partial.str().str();
  partial += ("." + Twine(sys::Process::getProcessId()) + ".partial").str();
  const FileRemover removePartial(partial);
  if (Error error = writeFile(partial, ""))
    return createFileError(output, errorToErrorCode(std::move(error)));
  if (Error error = runLinker(objectPaths, *arguments, partial.str().str()))
    return error;
  if (const std::error_code error = sys::fs::rename(partial, target))
    return createFileError(output, error);
  return Error::success();
}

} // namespace fsdpc
