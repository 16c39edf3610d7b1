#include "compiler/Link.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Program.h"
#include "llvm/Support/raw_ostream.h"

using namespace llvm;

namespace fsdpc {
namespace {

Error writeFile(StringRef path, StringRef bytes) {
  return writeToOutput(path, [&](raw_ostream &stream) {
    stream << bytes;
    return Error::success();
  });
}

Error runLinker(StringRef objectPath, OutputKind kind, bool usesCuda, StringRef runtimeFolder, StringRef output) {
  const ErrorOr<std::string> driver = sys::findProgramByName("cc");
  if (!driver)
    return createStringError("linking needs a C compiler named 'cc' on the PATH");
  const std::string runtime = (runtimeFolder + "/libfsdpc_runtime.so").str();
  const std::string main = (runtimeFolder + "/libfsdpc_main.a").str();
  for (const std::string &library : {runtime, main})
    if (!sys::fs::exists(library))
      return createStringError("the runtime is not built: " + library + " is missing");

  // The runtime's own libraries are found when it is loaded; reading them now would take seconds.
  const StringRef kindArgument = kind == OutputKind::Library ? StringRef("-shared") : StringRef(main);
  SmallVector<StringRef> arguments = {*driver,      "-o",          output,     objectPath,
                                      kindArgument, runtime,       "-Xlinker", "-rpath",
                                      "-Xlinker",   runtimeFolder, "-Xlinker", "--allow-shlib-undefined"};
  // The program calls nothing in it, but ATen must have its CUDA half before it is first used.
  const std::string cuda = (runtimeFolder + "/libfsdpc_cuda.so").str();
  if (usesCuda && !sys::fs::exists(cuda))
    return createStringError("the runtime was built without CUDA: " + cuda + " is missing");
  if (usesCuda)
    arguments.append({"-Xlinker", "--no-as-needed", cuda});
  std::string problem;
  if (const int status = sys::ExecuteAndWait(*driver, arguments, std::nullopt, {}, 0, 0, &problem); status != 0)
    return createStringError("the linker failed with status " + Twine(status) + " " + problem);
  return Error::success();
}

} // namespace

Error link(StringRef object, OutputKind kind, bool usesCuda, StringRef runtimeFolder, StringRef output) {
  if (kind == OutputKind::Object)
    return writeFile(output, object);

  SmallString<256> objectPath;
  if (const std::error_code error = sys::fs::createTemporaryFile("fsdpc", "o", objectPath))
    return createFileError("a temporary file", error);
  const FileRemover removeObject(objectPath);
  if (Error error = writeFile(objectPath, object))
    return error;

  SmallString<256> partial(output);
  if (const std::error_code error = sys::fs::make_absolute(partial))
    return createFileError(output, error);
  const std::string target = partial.str().str();
  partial += ("." + Twine(sys::Process::getProcessId()) + ".partial").str();
  const FileRemover removePartial(partial);
  if (Error error = writeFile(partial, ""))
    return createFileError(output, errorToErrorCode(std::move(error)));
  if (Error error = runLinker(objectPath, kind, usesCuda, runtimeFolder, partial))
    return error;
  if (const std::error_code error = sys::fs::rename(partial, target))
    return createFileError(output, error);
  return Error::success();
}

} // namespace fsdpc
