// fsdp-compile links this with a compiled program.

#include <fsdpc/train.h>

extern "C" const fsdpc_program fsdpc_compiled_program;

int main(int argc, char **argv) { return fsdpc_train_main(argc, argv, &fsdpc_compiled_program); }

// The entry point. glibc's own is in crt1.o, which a host without a C compiler lacks. It passes what the x86-64 ABI
// leaves in %rdx and on the stack to __libc_start_main(main, argc, argv, init, fini, rtld_fini, stack_end).
// An executable has no initialisers. The symbol is weak, so that `cc` can link this file too.
asm(R"(
  .pushsection .text
  .weak _start
  .type _start, @function
_start:
  .cfi_startproc
  .cfi_undefined %rip
  movq %rdx, %r9
  movq %rsp, %rax
  andq $-16, %rsp
  subq $16, %rsp
  movq %rax, (%rsp)
  movq main@GOTPCREL(%rip), %rdi
  movl (%rax), %esi
  leaq 8(%rax), %rdx
  movl $0, %ecx
  movl $0, %r8d
  movl $0, %ebp
  call __libc_start_main@PLT
  ud2
  .cfi_endproc
  .popsection
)");
