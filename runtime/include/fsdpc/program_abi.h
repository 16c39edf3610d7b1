/* What a compiled program provides, and the runtime functions that its code calls.
 *
 * No function here throws or returns an error. A failure is kept in the context: later compute is
 * skipped, collectives go on so that the other ranks do not wait for ever, and the runtime
 * reports it once the program's function has returned.
 */
#ifndef FSDPC_PROGRAM_ABI_H
#define FSDPC_PROGRAM_ABI_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Rises when a program built for an older runtime could no longer run. */
#define FSDPC_ABI_VERSION 8

typedef struct fsdpc_context fsdpc_context;

enum fsdpc_stream { FSDPC_STREAM_COMPUTE = 0, FSDPC_STREAM_GATHER = 1, FSDPC_STREAM_REDUCE = 2 };

/* What a rank keeps for a parameter. A slot from 0 up is a number of the manifest's "states". */
enum fsdpc_slot { FSDPC_SLOT_WEIGHTS = -1, FSDPC_SLOT_GRADIENT = -2, FSDPC_SLOT_ROUNDED = -3 };

/* The place of a micro-batch in its step. A step of one micro-batch is EARLY if its reductions apply the update, and
 * otherwise ONLY. "backward" gets LAST where it adds to earlier gradients, and any other function ONLY.
 * Each mode is a bit, so that a number is a set. */
enum fsdpc_mode {
  FSDPC_MODE_EARLY = 1,
  FSDPC_MODE_ONLY = 2,
  FSDPC_MODE_FIRST = 4,
  FSDPC_MODE_MIDDLE = 8,
  FSDPC_MODE_LAST = 16
};

/* The collectives that a model may ask for. */
enum fsdpc_exchange_kind {
  FSDPC_EXCHANGE_ALL_GATHER = 0,
  FSDPC_EXCHANGE_ALL_TO_ALL = 1,
  FSDPC_EXCHANGE_BROADCAST = 2,
  FSDPC_EXCHANGE_ALL_REDUCE = 3,
  FSDPC_EXCHANGE_MAXIMUM = 4,
  FSDPC_EXCHANGE_REDUCE_SCATTER = 5
};

/* What `fsdpc_wait` gets in a mode that leaves out all that it would wait for. */
#define FSDPC_NO_TICKET (-1)

/* `sizes` is the table that `evaluate_sizes` filled for the current batch, and `mode` is one `fsdpc_mode`. `tensors`
 * holds the addresses of the arguments, and then those of the results, as the manifest's "functions" describe them. */
typedef void fsdpc_function(fsdpc_context *context, char *arena, const int64_t *sizes, int64_t mode,
                            void *const *tensors);

/* A generated kernel for the CPU. It does one of `parts` equal shares of its work.
 *
 * One for CUDA takes the numbers and then the tensors as its arguments, in the grid that its call names. It relies on
 * every address that the runtime gives the program being a multiple of 16. */
typedef void fsdpc_kernel(void *const *tensors, const int64_t *numbers, int64_t part, int64_t parts);

/* The host's arithmetic of an update rule, for one application. The manifest says what the numbers mean. */
typedef void fsdpc_rule(const double *inputs, double *outputs);

/* Each program exports one of these, named `fsdpc_compiled_program`. */
typedef struct fsdpc_program {
  int64_t abi_version;
  /* JSON: the declarations, the storage layout and the operator of each call site. */
  const char *manifest;
  /* The values of buffers, at the offsets that the manifest gives. */
  const char *constants;
  /* Computes every size that is not constant. `dims` holds the dimensions, and then the first element and the
   * number of elements of the bound part, or two zeros. It first writes the dimensions that follow from others. */
  void (*evaluate_sizes)(int64_t *dims, int64_t *sizes);
  /* In the order of the manifest's "functions". */
  fsdpc_function *const *functions;
  /* The program that takes over at a later step of a freeze schedule, or the one that evaluates; or null. */
  const struct fsdpc_program *next;
  /* For the CPU, a pointer to each of the manifest's "kernels"; for CUDA, their PTX. Null if there are none. */
  const void *kernels;
  /* In the order of the manifest's "rules". Null if there are none. */
  fsdpc_rule *const *rules;
  /* For CUDA, if the host updates any segment: a pointer to the CPU's form of each update among the manifest's
   * "kernels". Otherwise null. */
  const void *host_updates;
} fsdpc_program;

/* Inputs, buffers, parameters, segments, states, applications, accumulators and reports are numbered as in the
 * manifest. */
void *fsdpc_read_batch(fsdpc_context *context, int64_t input);
void *fsdpc_read_buffer(fsdpc_context *context, int64_t buffer);
/* These three give what is in an `fsdpc_slot`: all of a segment, this rank's shard of it, and its part of a parameter.
 */
void *fsdpc_resident(fsdpc_context *context, int64_t segment, int64_t slot);
void *fsdpc_read_shard(fsdpc_context *context, int64_t segment, int64_t slot);
void *fsdpc_read_part(fsdpc_context *context, int64_t parameter, int64_t slot);
/* The size of that part. */
int64_t fsdpc_part_bytes(fsdpc_context *context, int64_t parameter, int64_t slot);
/* The arena in the host's memory, for a `space` of 1, or that on the disk, for 2. Only copies may take its addresses.
 */
void *fsdpc_arena_in(fsdpc_context *context, int64_t space);
void fsdpc_write_buffer(fsdpc_context *context, int64_t buffer, const void *value);
void *fsdpc_read_counts(fsdpc_context *context);
void fsdpc_write_counts(fsdpc_context *context, const double *counts);

/* Two float64 in device memory: the maximum norm of the gradient or 0, and 1 if a step that is not finite is skipped.
 */
const double *fsdpc_guard(fsdpc_context *context);
/* The outputs of an application's rule in this step, in device memory. */
const double *fsdpc_numbers(fsdpc_context *context, int64_t application);
/* Whether an application applies in this step, and `rank` is negative or this one. */
int64_t fsdpc_applies(fsdpc_context *context, int64_t application, int64_t rank);
/* Returns null if this rank's part of a split is empty. Otherwise it returns the table of sizes for that part, which
 * calls use until the next binding or the function's end. A split is six numbers, in the order of the manifest's. */
const int64_t *fsdpc_bind_part(fsdpc_context *context, const int64_t *split);

/* `tensors` holds the addresses of the inputs, then those of the results. A call that binds dimensions rewrites the
 * function's table of sizes. */
void fsdpc_call(fsdpc_context *context, int64_t site, void *const *tensors);

/* This rank's index in its process group, which spans a set of `axes`. From the lowest, their bits stand for
 * replica, shard, expert, context and tensor. */
int64_t fsdpc_index_in_group(fsdpc_context *context, int64_t axes);

/* A collective or a copy starts on its stream behind the compute so far, and returns the ticket that `fsdpc_wait`
 * takes.
 *
 * A bucket is `count` pairs of a source and a target. For each of those tensors in turn, `entries` holds its dtype, as
 * PyTorch numbers them, and its bytes, and `tensors` holds its address. Unless `adds` is 0, targets are added to. */
int64_t fsdpc_all_gather(fsdpc_context *context, int64_t stream, int64_t axes, int64_t count, const int64_t *entries,
                         void *const *tensors);
int64_t fsdpc_reduce_scatter(fsdpc_context *context, int64_t stream, int64_t axes, int64_t adds, int64_t count,
                             const int64_t *entries, void *const *tensors);
/* A reduce-scatter that applies the update in place of writing its targets, which are gradient shards. After the
 * bucket's own numbers, `entries` holds the segment of each. It must follow `fsdpc_allow_updates`. */
int64_t fsdpc_reduce_and_update(fsdpc_context *context, int64_t stream, int64_t axes, int64_t count,
                                const int64_t *entries, void *const *tensors);
/* Each source is its own target. */
int64_t fsdpc_all_reduce_in_place(fsdpc_context *context, int64_t stream, int64_t axes, int64_t count,
                                  const int64_t *entries, void *const *tensors);
/* `label` names the copy in a profile. */
int64_t fsdpc_copy(fsdpc_context *context, int64_t stream, const char *label, int64_t adds, int64_t count,
                   const int64_t *entries, void *const *tensors);
int64_t fsdpc_all_reduce(fsdpc_context *context, int64_t stream, int64_t axes, int64_t takes_maximum, int64_t count,
                         double *values, double *results);
/* One `fsdpc_exchange_kind` among all ranks. `staging` has room for the `bytes` of `value`. */
int64_t fsdpc_exchange(fsdpc_context *context, int64_t stream, int64_t kind, int64_t root, int64_t dtype, int64_t bytes,
                       void *value, void *staging, void *result);
/* Joins one dimension of a row-major tensor from the parts of the ranks along an axis, and splits another over them.
 * `entries` holds the bytes of an element; the joined dimension and whether its parts are folded; the same of the split
 * one, which may be -1; whether a rank without a micro-batch sends zeros; and the number and the whole sizes of the
 * dimensions. If both dimensions are 0, it regroups, and the sizes are those of the source and then of the target. */
int64_t fsdpc_shuffle(fsdpc_context *context, int64_t stream, int64_t axes, const int64_t *entries, void *source,
                      void *target);
/* Sends rows to the ranks of their experts, or back. `ends` has an int32 for each rank of the axis and each expert.
 * `entries` holds whether the rows go back, the number of the route, the experts, a row's bytes and a rank's maximum
 * rows. The host reads each route's `ends` once in a function. */
int64_t fsdpc_dispatch(fsdpc_context *context, int64_t stream, const int64_t *entries, const void *ends, void *source,
                       void *target);
/* `entries` holds the number of a state for each of the `count` tensors. */
int64_t fsdpc_state_gather(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                           void *const *wholes);
/* Each of the `count` entries is nine numbers: an application, a rank, the bytes of an element, and a split.
 * `tensors` holds two addresses for each, of the part and of the whole. Entries whose
 * application does not apply are left out.
 *
 * A gather brings the parts of that rank's replica to `whole` on that rank. A scatter hands out `whole` from that rank
 * to `part` on all ranks. */
int64_t fsdpc_gather(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                     void *const *tensors);
int64_t fsdpc_scatter(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                      void *const *tensors);
void fsdpc_wait(fsdpc_context *context, int64_t ticket);
/* Says that nothing relies on what these bytes hold. */
void fsdpc_discard(fsdpc_context *context, void *first, int64_t bytes);
/* A rank without a micro-batch computes nothing, so it fills its gradient buffers with zeros. */
void fsdpc_zero_if_idle(fsdpc_context *context, void *first, int64_t bytes);

void fsdpc_accumulate(fsdpc_context *context, int64_t accumulator, const double *sum, const double *count);
/* Begins the early update. `accumulator` is that of the loss. */
void fsdpc_allow_updates(fsdpc_context *context, int64_t accumulator);
/* Writes the sum of the squares of the gradients that this rank's early update has applied. */
void fsdpc_applied_squares(fsdpc_context *context, double *squares);
void fsdpc_totals(fsdpc_context *context, double *totals);
/* Sums the squares of the scaled gradients of this rank's parts of all trained parameters in the segments. */
void fsdpc_gradient_squares(fsdpc_context *context, int64_t count, const int64_t *segments, const double *scale,
                            double *squares);
/* The same, and runs the kernels of the applications that apply. With a `skip` that is not null and points to anything
 * but 0, they write nothing. */
void fsdpc_optimizer_step(fsdpc_context *context, int64_t count, const int64_t *segments, const double *scale,
                          const double *skip, double *squares);
void fsdpc_report(fsdpc_context *context, int64_t report, const double *value);
void fsdpc_emit(fsdpc_context *context, int64_t parameter, int64_t slot, void *value);

#ifdef __cplusplus
}
#endif

#endif
