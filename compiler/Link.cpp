#include "compiler/Link.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/raw_ostream.h"

#include <list>

using namespace llvm;

namespace fsdpc {
namespace {

Error writeFile(StringRef path, StringRef bytes) {
  return writeToOutput(path, [&](raw_ostream &stream) {
    stream << bytes;
    return Error::success();
  });
}

Error runLinker(ArrayRef<std::string> objectPaths, OutputKind kind, bool usesCuda, StringRef runtimeFolder,
                StringRef output) {
  const ErrorOr<std::string> driver = sys::findProgramByName("cc");
  if (!driver)
    return createStringError("linking needs a C compiler named 'cc' on the PATH");
  const std::string runtime = (runtimeFolder + "/libfsdpc_runtime.so").str();
  const std::string main = (runtimeFolder + "/libfsdpc_main.a").str();
  const std::string cuda = (runtimeFolder + "/libfsdpc_cuda.so").str();
  SmallVector<StringRef> arguments = {*driver, "-o", output};
  append_range(arguments, objectPaths);
  if (kind == OutputKind::Object) {
    arguments.append({"-r", "-nostdlib"});
  } else {
    for (const std::string &library : {runtime, main})
      if (!sys::fs::exists(library))
        return createStringError("the runtime is not built: " + library + " is missing");
    if (usesCuda && !sys::fs::exists(cuda))
      return createStringError("the runtime was built without CUDA: " + cuda + " is missing");
    // The runtime's own libraries are found when it is loaded; reading them now would take seconds.
    arguments.append({kind == OutputKind::Library ? StringRef("-shared") : StringRef(main), runtime, "-lm", "-Xlinker",
                      "-rpath", "-Xlinker", runtimeFolder, "-Xlinker", "--allow-shlib-undefined"});
    // The program calls nothing in it, but ATen must have its CUDA half before it is first used.
    if (usesCuda)
      arguments.append({"-Xlinker", "--no-as-needed", cuda});
  }
  std::string problem;
  if (const int status = sys::ExecuteAndWait(*driver, arguments, std::nullopt, {}, 0, 0, &problem); status != 0)
    return createStringError("the linker failed with status " + Twine(status) + " " + problem);
  return Error::success();
}

} // namespace

Error link(ArrayRef<std::string> objects, OutputKind kind, bool usesCuda, StringRef runtimeFolder, StringRef output) {
  if (kind == OutputKind::Ptx || (kind == OutputKind::Object && objects.size() == 1))
    return writeFile(output, objects[0]);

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
  if (Error error = runLinker(objectPaths, kind, usesCuda, runtimeFolder, partial))
    return error;
  if (const std::error_code error = sys::fs::rename(partial, target))
    return createFileError(output, error);
  return Error::success();
}

} // namespace fsdpc
