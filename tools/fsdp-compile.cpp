#include "compiler/Compile.h"
#include "compiler/Overwrites.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/WithColor.h"

#include <filesystem>

namespace cl = llvm::cl;

namespace {

/// `lib/fsdpc` beside the folder that holds this program or, in a build folder, `lib`.
std::string findRuntimeFolder(const char *argv0) {
  static int anchor = 0;
  const std::string self = llvm::sys::fs::getMainExecutable(argv0, &anchor);
  const std::string lib = (llvm::sys::path::parent_path(llvm::sys::path::parent_path(self)) + "/lib").str();
  return llvm::sys::fs::is_directory(lib + "/fsdpc") ? lib + "/fsdpc" : lib;
}

/// The library folders of NVIDIA's packages beside the PyTorch that the runtime links to. Their libraries load each
/// other by name.
std::vector<std::string> findNvidiaFolders(const std::string &runtimeFolder) {
  std::vector<std::string> folders;
  std::error_code absent;
  const std::filesystem::path packages = std::filesystem::canonical(runtimeFolder + "/torch/../../nvidia", absent);
  for (const auto &package : std::filesystem::directory_iterator(packages, absent))
    if (std::filesystem::is_directory(package.path() / "lib", absent))
      folders.push_back(package.path() / "lib");
  std::ranges::sort(folders);
  return folders;
}

} // namespace

int main(int argc, char **argv) {
  const llvm::InitLLVM init(argc, argv);
  cl::OptionCategory category("Options");
  const cl::cat shown(category);
  const cl::opt<std::string> input(cl::Positional, cl::Required, cl::desc("<model.mlir>"), shown);
  const cl::opt<std::string> output("o", cl::init("train"), cl::desc("What to write (default: train)"),
                                    cl::value_desc("file"), shown);
  const cl::opt<bool> overwrites("overwrite", cl::desc("Let an output replace a file of another kind"), shown);
  const cl::opt<std::string> cpuArch("cpu-arch", cl::init("native"), cl::value_desc("x86-64|x86-64-v3|x86-64-v4"),
                                     cl::desc("The oldest processor to run on (default: one like this)"), shown);
  // A wheel has a runtime for each release of PyTorch. Its Python side passes these, for the one that it finds.
  const cl::opt<std::string> runtimeFolder("runtime-folder", cl::Hidden, shown);
  const cl::list<std::string> libraryFolders("library-folder", cl::Hidden, shown);
  const cl::opt<std::string> runtimeLack("no-runtime", cl::Hidden, shown);
  // Both kinds of rule go into one list, because their order matters.
  fsdpc::CompileRequest request;
  const auto addRule = [&](const std::string &kind) {
    return cl::cb<void, const std::string &>(
        [&request, kind](const std::string &rule) { request.freezeRules.push_back(kind + rule); });
  };
  const cl::list<std::string> freeze("freeze", cl::value_desc("PATTERN[@STEP]"), addRule("freeze:"), shown,
                                     cl::desc("Stop training the parameters that a glob matches, from that step on"));
  const cl::list<std::string> unfreeze("unfreeze", cl::value_desc("PATTERN[@STEP]"), addRule("unfreeze:"), shown,
                                       cl::desc("Train the parameters that a glob matches, from that step on"));
  const cl::opt<fsdpc::OutputKind> kind(
      "emit", cl::init(fsdpc::OutputKind::Executable), cl::desc("The kind of output"), shown,
      cl::values(clEnumValN(fsdpc::OutputKind::Executable, "executable", "A training executable (default)"),
                 clEnumValN(fsdpc::OutputKind::Library, "library", "A shared library for the runtime to load"),
                 clEnumValN(fsdpc::OutputKind::Object, "object", "An object file"),
                 clEnumValN(fsdpc::OutputKind::Ptx, "ptx", "The generated kernels for CUDA, as text")));

  cl::OptionCategory planning("Planning");
  const cl::cat planned(planning);
  const fsdpc::PipelineFlags pipeline(category, planning);
  const cl::opt<bool> planOnly("plan-only", cl::desc("Print the plan, and emit no code"), planned);
  // A trainer chooses its mesh once, for all its programs.
  const cl::opt<bool> printsMeshes("print-meshes", cl::Hidden, planned);
  const cl::opt<std::string> alternatives("alternatives", cl::Hidden, planned);
  const cl::opt<std::string> json("json", cl::value_desc("FILE"), cl::desc("Write the plan as JSON; - prints it"),
                                  planned);
  const cl::opt<std::string> page("report", cl::value_desc("FILE"), cl::desc("Write the plan as an HTML page"),
                                  planned);
  const cl::opt<std::string> trace("trace", cl::value_desc("FILE"), planned,
                                   cl::desc("Show a measured trace beside the prediction"));
  cl::HideUnrelatedOptions({&category, &planning});
  cl::SetVersionPrinter([](llvm::raw_ostream &out) { out << "fsdp-compile " FSDPC_VERSION "\n"; });
  cl::ParseCommandLineOptions(
      argc, argv,
      "Compiles an exported model into a training executable.\n\n"
      "  fsdp-compile model.mlir --world-size 2 -o train\n"
      "  fsdp-compile model.mlir --world-size 64 --machine h100 --memory-budget 70GiB --plan-only\n");

  request.input = input;
  request.output = output;
  request.kind = kind;
  request.runtime = {runtimeFolder, {libraryFolders.begin(), libraryFolders.end()}, runtimeLack};
  if (runtimeFolder.empty()) {
    request.runtime.folder = findRuntimeFolder(argv[0]);
    request.runtime.libraryFolders = findNvidiaFolders(request.runtime.folder);
  }
  request.cpuArch = cpuArch;
  request.pipeline = pipeline.read();
  request.report = {planOnly, json, page, trace};
  request.isPlanOnly = planOnly;
  request.printsMeshes = printsMeshes;
  request.alternatives = alternatives;
  llvm::Error error = overwrites ? llvm::Error::success() : fsdpc::refuseOtherFiles(request);
  if (!error)
    error = fsdpc::compile(request);
  if (error) {
    llvm::WithColor::error(llvm::errs(), "fsdp-compile") << llvm::toString(std::move(error)) << '\n';
    return 1;
  }
  return 0;
}
