/* Drives compiled programs from another language. The Python package is built on this.
 *
 * A function marked "collective" must be called by all ranks.
 */
#ifndef FSDPC_TRAINER_H
#define FSDPC_TRAINER_H

#include <fsdpc/program_abi.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fsdpc_trainer fsdpc_trainer;

typedef enum fsdpc_status {
  FSDPC_OK = 0,
  /* On this rank only. */
  FSDPC_ERROR = 1,
  /* On all ranks. Nothing changed, and the trainer still works. */
  FSDPC_AGREED_ERROR = 2,
  /* The job cannot go on. */
  FSDPC_COMMUNICATION_ERROR = 3
} fsdpc_status;

/* The message of this thread's last error. */
const char *fsdpc_last_error(void);

typedef struct fsdpc_job {
  /* With a size of 0, the launcher's variables give the rank, size and name; or there is one rank. */
  int64_t rank;
  int64_t size;
  const char *name;
  double timeout_seconds;
} fsdpc_job;

/* Collective. `gemm` is "onednn" or "aten". */
fsdpc_status fsdpc_trainer_create(const fsdpc_job *job, uint64_t seed, const char *gemm, fsdpc_trainer **trainer);
void fsdpc_trainer_destroy(fsdpc_trainer *trainer);
int64_t fsdpc_trainer_rank(fsdpc_trainer *trainer);
int64_t fsdpc_trainer_size(fsdpc_trainer *trainer);
/* This rank's share of the host's cores. */
int64_t fsdpc_trainer_threads(fsdpc_trainer *trainer);

/* Collective. Fails on all ranks if any has a non-empty `error`, or is in another `call`, or has another
 * value for the fact that `fact` describes. */
fsdpc_status fsdpc_trainer_agree(fsdpc_trainer *trainer, const char *call, const char *error, const char *fact,
                                 const char *value);

/* Runs, from now on, the library that `fsdp-compile --emit=library` wrote. */
fsdpc_status fsdpc_trainer_use(fsdpc_trainer *trainer, const char *path);

/* A row-major tensor in host memory. `dtype` is PyTorch's name, such as "float32". */
typedef struct fsdpc_tensor {
  const char *name;
  const char *dtype;
  int64_t rank;
  const int64_t *shape;
  void *data;
} fsdpc_tensor;

typedef struct fsdpc_tensors {
  int64_t count;
  const fsdpc_tensor *items;
} fsdpc_tensors;

/* Collective. Overwrites each tensor with rank 0's. Only those that differ are sent. It fails unless all
 * ranks use the same program. */
fsdpc_status fsdpc_trainer_follow_rank_zero(fsdpc_trainer *trainer, const fsdpc_tensors *tensors);

/* What this rank holds of a flattened parameter. The memory is the training storage itself, and
 * stays where it is for the trainer's life. */
typedef struct fsdpc_part {
  void *data;
  int64_t first_element;
  int64_t elements;
  /* How often the parameter has been updated. With 0, it has no optimizer state to look at. */
  int64_t steps;
} fsdpc_part;

/* Parameters are numbered in the model's order, and `state` is an `fsdpc_state`. */
fsdpc_status fsdpc_trainer_part(fsdpc_trainer *trainer, int64_t parameter, int64_t state, fsdpc_part *part);
/* Makes room for a parameter's optimizer state or, with 0 steps, clears it. */
fsdpc_status fsdpc_trainer_set_steps(fsdpc_trainer *trainer, int64_t parameter, int64_t steps);
/* Makes the caller's memory the storage of these buffers. It must outlive its use by the trainer. */
fsdpc_status fsdpc_trainer_share_buffers(fsdpc_trainer *trainer, const fsdpc_tensors *buffers);
/* Collective. Fills the given parameters and buffers, which may be none, with their whole values. */
fsdpc_status fsdpc_trainer_get_weights(fsdpc_trainer *trainer, const fsdpc_tensors *weights);

/* Collective. The same for the optimizer state of the given parameters. */
fsdpc_status fsdpc_trainer_get_optimizer_state(fsdpc_trainer *trainer, const fsdpc_tensors *exp_avg,
                                               const fsdpc_tensors *exp_avg_sq);

typedef struct fsdpc_group {
  double lr;
  double beta1;
  double beta2;
  double eps;
  double weight_decay;
} fsdpc_group;

typedef void fsdpc_report_fn(const char *name, double value);

/* Collective. Runs the micro-batches and one update, then calls `report` for "loss", "count",
 * "grad_norm" and each "metrics/NAME". A non-empty `refusal` fails the step on all ranks. */
fsdpc_status fsdpc_trainer_step(fsdpc_trainer *trainer, int64_t batch_count, const fsdpc_tensors *batches,
                                int64_t group_count, const fsdpc_group *groups, const char *refusal,
                                fsdpc_report_fn *report);

/* Calls `report` for "step", and for how often "all_gather", "reduce_scatter" and "all_reduce" have been issued. */
fsdpc_status fsdpc_trainer_counters(fsdpc_trainer *trainer, fsdpc_report_fn *report);

/* Collective. `groups` is JSON: for each optimizer group, the fields of `fsdpc_group` and the names
 * of its "params". `blobs` are uint8 tensors of this rank's, to be handed back by a load. A `keep` of
 * 0 deletes no older checkpoint. Without `wait`, it returns once it has a copy of the state. */
fsdpc_status fsdpc_trainer_save(fsdpc_trainer *trainer, const char *run_folder, const char *groups,
                                const fsdpc_tensors *blobs, int64_t keep, int64_t wait);
/* Collective. Waits for a save in the background, and reports its failure. */
fsdpc_status fsdpc_trainer_finish_save(fsdpc_trainer *trainer);

typedef void fsdpc_blob_fn(const char *name, const void *data, int64_t bytes);

/* Collective. Finds and verifies the checkpoint of a step or, with -1, the newest whole one, and changes
 * nothing. It calls `receive` with a "warning" for each that it passes over. If it finds one, it calls it
 * with "step" as text, "groups" as above, and "blob/NAME" for each blob. */
fsdpc_status fsdpc_trainer_find_checkpoint(fsdpc_trainer *trainer, const char *run_folder, int64_t step,
                                           const char *groups, fsdpc_blob_fn *receive);
/* Collective. Loads the checkpoint that was last found. */
fsdpc_status fsdpc_trainer_restore(fsdpc_trainer *trainer);

#ifdef __cplusplus
}
#endif

#endif
