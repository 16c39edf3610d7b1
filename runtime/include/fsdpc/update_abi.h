/* How the runtime calls the generated kernel of an elementwise optimizer rule.
 *
 * Such a kernel works in place on a range: the same elements of several tensors, of which the gradient is the first.
 * The tensors do not overlap, and are aligned only to their elements. The kernel multiplies the gradient by a scale,
 * and sums the squares of the scaled gradient. `numbers` are the rule's scalar operands, such as the learning rate.
 */
#ifndef FSDPC_UPDATE_ABI_H
#define FSDPC_UPDATE_ABI_H

#include <stdint.h>

/* The names of update kernels, and of no other generated kernel, start with this. */
#define FSDPC_UPDATE_PREFIX "update_"

enum {
  FSDPC_UPDATE_MAX_TENSORS = 16,
  /* On a GPU: the threads of a block, and the elements that it updates. */
  FSDPC_UPDATE_THREADS = 256,
  FSDPC_UPDATE_BLOCK_ELEMENTS = 16384,
  FSDPC_UPDATE_TABLE_RANGES = 64,
  FSDPC_UPDATE_TABLE_WORDS = 448
};

/* A kernel for the CPU. It returns the sum of squares. */
typedef double fsdpc_update_kernel(void *const *tensors, const double *numbers, double scale, int64_t elements);

/* The ranges of one launch on a GPU, where a kernel's arguments must stay under 4 KiB. They are
 * (fsdpc_update_table, const double *scale, const double *skip, double *partials).
 *
 * Each block writes its sum of squares to its element of `partials`. If `skip` is not null and `*skip` is not 0, that
 * sum is 0 and the block writes nothing else. */
typedef struct fsdpc_update_table {
  /* The first block of each range, in rising order. The unused entries hold INT32_MAX. */
  int32_t first_blocks[FSDPC_UPDATE_TABLE_RANGES];
  /* For one range after the other: its elements, the address of its numbers, and that of each of its tensors. */
  int64_t words[FSDPC_UPDATE_TABLE_WORDS];
} fsdpc_update_table;

enum fsdpc_update_word { FSDPC_UPDATE_WORD_ELEMENTS = 0, FSDPC_UPDATE_WORD_NUMBERS = 1, FSDPC_UPDATE_WORD_TENSORS = 2 };

#endif
