// The passes of this phase. passes/Passes.td includes this file.

def LowerKernels : Fsdp_Pass<"lower-kernels"> {
  let summary = "Lowers generated kernels to `vector` loops, or to NVVM";
  let description = [{
    A CPU kernel takes its share of the rows through all of its `linalg` ops, one
    row at a time. Transcendental functions become polynomials. On a GPU, threads
    take vectors as the kernel's `fsdp.tiling` says, and `exp`, `tanh` and `rsqrt`
    use the special function units. An update's kernel is one loop over a flat range
    of a shard, so that the runtime can call it for any chunk.
  }];
  let dependentDialects = [
    "::mlir::LLVM::LLVMDialect", "::mlir::NVVM::NVVMDialect", "::mlir::arith::ArithDialect",
    "::mlir::cf::ControlFlowDialect", "::mlir::math::MathDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect"];
  let options = [Option<"toLlvm", "to-llvm", "bool", "true", "Go on to the LLVM dialect">];
}

def LowerToLlvm : Fsdp_Pass<"lower-to-llvm"> {
  let summary = "Lowers a planned program to calls into the runtime's C interface";
  let description = [{
    Views become address arithmetic, modes branches, and the declarations a JSON manifest.
    The result defines `fsdpc_compiled_program`, as `fsdpc/program_abi.h` describes.
    An executable may hold a chain of programs, in which each points to the next,
    and all but the first have their number in their symbol's name.
  }];
  let dependentDialects = ["::mlir::LLVM::LLVMDialect"];
  let options = [
    Option<"firstStep", "first-step", "int64_t", "1", "The step from which this program runs">,
    Option<"number", "number", "unsigned", "0", "This program's place in the chain">,
    Option<"hasNext", "has-next", "bool", "false", "Whether another program follows">,
    Option<"cpuArch", "cpu-arch", "std::string", "", "The instructions that the kernels will be compiled to">
  ];
}
