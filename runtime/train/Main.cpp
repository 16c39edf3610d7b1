// fsdp-compile links this with a compiled program.

#include <fsdpc/train.h>

extern "C" const fsdpc_program fsdpc_compiled_program;

int main(int argc, char **argv) { return fsdpc_train_main(argc, argv, &fsdpc_compiled_program); }
