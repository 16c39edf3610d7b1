#ifndef FSDPC_TRAIN_H
#define FSDPC_TRAIN_H

#include <fsdpc/program_abi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The whole of a training executable. Returns its exit status. */
int fsdpc_train_main(int argc, char **argv, const fsdpc_program *program);

#ifdef __cplusplus
}
#endif

#endif
