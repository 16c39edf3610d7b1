/* Drives compiled programs from another language. The Python package is built on this.
 *
 * A function marked "collective" must be called by all ranks.
 */
#ifndef FSDPC_TRAINER_H
#define FSDPC_TRAINER_H

#include <stdint.h>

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

/* Collective. Fails on all ranks if any has a non-empty `error`, or is in another `call`. */
fsdpc_status fsdpc_trainer_agree(fsdpc_trainer *trainer, const char *call, const char *error);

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

/* Copies this rank's part of each whole parameter or buffer into the trainer. */
fsdpc_status fsdpc_trainer_set_weights(fsdpc_trainer *trainer, const fsdpc_tensors *weights);
/* Makes the caller's memory the storage of these buffers. It must outlive its use by the trainer. */
fsdpc_status fsdpc_trainer_share_buffers(fsdpc_trainer *trainer, const fsdpc_tensors *buffers);
/* Collective. Fills the given parameters and buffers, which may be none, with their whole values. */
fsdpc_status fsdpc_trainer_get_weights(fsdpc_trainer *trainer, const fsdpc_tensors *weights);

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

#ifdef __cplusplus
}
#endif

#endif
