/* Drives compiled programs from another language. The Python package is built on this.
 *
 * A function marked "collective" must be called by all ranks. On a GPU, each function's work comes
 * after what the caller has queued on PyTorch's current stream, and before what it queues there next.
 */
#ifndef FSDPC_TRAINER_H
#define FSDPC_TRAINER_H

#include <fsdpc/error_codes.h>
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

/* The message and the cause of this thread's last error. */
const char *fsdpc_last_error(void);
fsdpc_error_code fsdpc_last_error_code(void);

/* Keys and values that all ranks can reach. Both functions return a negative number if they fail. */
typedef struct fsdpc_store {
  int64_t (*set)(const char *key, const void *value, int64_t bytes);
  /* Waits for the key, copies at most `capacity` bytes of its value, and returns the value's size. */
  int64_t (*get)(const char *key, void *value, int64_t capacity);
} fsdpc_store;

typedef struct fsdpc_job {
  /* With a size of 0, the launcher's variables give the rank and the size; or there is one rank. */
  int64_t rank;
  int64_t size;
  /* With a size above 1: where the ranks meet. No other trainer may use the same keys. */
  const fsdpc_store *store;
  double timeout_seconds;
} fsdpc_job;

typedef struct fsdpc_device {
  /* "cpu" or "cuda", as the programs were compiled for. */
  const char *target;
  /* Of the GPU; with -1, the rank's place on its host decides. */
  int64_t index;
  /* For the CPU: "auto", "onednn" or "aten". */
  const char *gemm;
  /* Flags, as a training executable has them. */
  int64_t share_gpus;
  int64_t no_cuda_graphs;
  int64_t stress;
} fsdpc_device;

/* Collective. */
fsdpc_status fsdpc_trainer_create(const fsdpc_job *job, const fsdpc_device *device, uint64_t seed,
                                  fsdpc_trainer **trainer);
void fsdpc_trainer_destroy(fsdpc_trainer *trainer);
int64_t fsdpc_trainer_rank(fsdpc_trainer *trainer);
int64_t fsdpc_trainer_size(fsdpc_trainer *trainer);
/* That of this rank's GPU, or -1. */
int64_t fsdpc_trainer_device_index(fsdpc_trainer *trainer);
/* This rank's share of the host's cores. */
int64_t fsdpc_trainer_threads(fsdpc_trainer *trainer);
int64_t fsdpc_trainer_ranks_on_host(fsdpc_trainer *trainer);

typedef struct fsdpc_fact {
  const char *description;
  const char *value;
  /* For the error, if the ranks have different values. 0 stands for FSDPC_CODE_DISAGREEMENT. */
  fsdpc_error_code code;
} fsdpc_fact;

/* Collective. Fails on all ranks if any has a non-empty `error`, or is in another `call`, or has another
 * value for a fact. The message names the first such fact. */
fsdpc_status fsdpc_trainer_agree(fsdpc_trainer *trainer, const char *call, const char *error, int64_t fact_count,
                                 const fsdpc_fact *facts);

/* Collective. Takes this rank's place in a `call` that the others are in, such as "step" or "evaluate", and fails it
 * on all ranks with this non-empty message and this code. */
fsdpc_status fsdpc_trainer_refuse(fsdpc_trainer *trainer, const char *call, const char *message, fsdpc_error_code code);

typedef void fsdpc_blob_fn(const char *name, const void *data, int64_t bytes);

/* Collective. Calls `receive` with each rank's bytes, from rank 0 on. */
fsdpc_status fsdpc_trainer_exchange(fsdpc_trainer *trainer, const void *data, int64_t bytes, fsdpc_blob_fn *receive);

/* Trains from now on or, if it is for that, evaluates with the library that `fsdp-compile --emit=library` wrote. */
fsdpc_status fsdpc_trainer_use(fsdpc_trainer *trainer, const char *path);

/* A row-major tensor, in host memory unless a function says otherwise. `dtype` is PyTorch's name, such as "float32". */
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

/* What this rank holds of a flattened parameter or of its state. The memory is the training storage itself, on
 * the device unless it is offloaded. It stays where it is, unless a later program offloads otherwise. The part of a
 * quantised weight is one of its bytes. */
typedef struct fsdpc_part {
  void *data;
  int64_t first_element;
  int64_t elements;
  /* How often the parameter has been updated. */
  int64_t steps;
} fsdpc_part;

enum fsdpc_space { FSDPC_SPACE_DEVICE = 0, FSDPC_SPACE_HOST = 1, FSDPC_SPACE_DISK = 2 };

/* Replaces the folder that the programs were compiled to offload to. It must come before the first program. */
void fsdpc_trainer_offload_to(fsdpc_trainer *trainer, const char *folder);
/* The `fsdpc_space` of an address in a part. The host can reach what is offloaded, but on the disk only through the
 * page cache. */
int64_t fsdpc_trainer_space_of(fsdpc_trainer *trainer, const void *address);
/* These two copy between the host's memory and a part in any space, past the page cache. */
fsdpc_status fsdpc_trainer_read(fsdpc_trainer *trainer, const void *stored, void *host, int64_t bytes);
fsdpc_status fsdpc_trainer_write(fsdpc_trainer *trainer, void *stored, const void *host, int64_t bytes);

/* The bytes of a whole parameter if it is quantised, and otherwise 0. */
fsdpc_status fsdpc_trainer_quantized_bytes(fsdpc_trainer *trainer, int64_t parameter, int64_t *bytes);
/* These two convert between the values of such a parameter, in its dtype, and its bytes. All are on the host. */
fsdpc_status fsdpc_trainer_quantize(fsdpc_trainer *trainer, int64_t parameter, const void *values, void *bytes);
fsdpc_status fsdpc_trainer_dequantize(fsdpc_trainer *trainer, int64_t parameter, const void *bytes, void *values);

enum fsdpc_state { FSDPC_STATE_WEIGHTS = 0 };

/* Parameters are numbered in the model's order. `state` is FSDPC_STATE_WEIGHTS, or the number of an
 * `fsdpc_state_info` of that parameter which is present and not on the host. */
fsdpc_status fsdpc_trainer_part(fsdpc_trainer *trainer, int64_t parameter, int64_t state, fsdpc_part *part);
/* Says that no weight will be written any more through the parts given so far. Until then, a program that keeps
 * weights rounded to bfloat16 rounds them anew in each step and evaluation. */
fsdpc_status fsdpc_trainer_return_parts(fsdpc_trainer *trainer);
/* Collective. Reads this rank's parts of the trained model or, if `frozen_model` is not empty, of that one, from
 * safetensors: a file, an index or a folder. It calls `receive` with the name of each tensor that is "missing" or
 * "unused" there. */
fsdpc_status fsdpc_trainer_load_weights(fsdpc_trainer *trainer, const char *path, const char *frozen_model,
                                        fsdpc_blob_fn *receive);
/* The same, but the `count` tensors named in `reshaped` are "missing" where the files have them in another shape. */
fsdpc_status fsdpc_trainer_load_fitting_weights(fsdpc_trainer *trainer, const char *path, const char *frozen_model,
                                                int64_t count, const char *const *reshaped, fsdpc_blob_fn *receive);
/* Makes the caller's device memory the storage of these buffers. It must outlive its use by the trainer. */
fsdpc_status fsdpc_trainer_share_buffers(fsdpc_trainer *trainer, const fsdpc_tensors *buffers);
/* Collective. Fills the given parameters and buffers, which may be none, with their whole values. */
fsdpc_status fsdpc_trainer_get_weights(fsdpc_trainer *trainer, const fsdpc_tensors *weights);

/* Something that the optimizer keeps for a parameter, as a program has declared it. */
typedef struct fsdpc_state_info {
  /* From 1. It stays for the trainer's life, and may be another on other ranks. */
  int64_t number;
  int64_t parameter;
  /* The state's key as the name, its dtype and its whole shape, without data. */
  fsdpc_tensor tensor;
  /* Whether it is the one number in `value`, and takes no device memory. */
  int64_t on_host;
  /* Whether the optimizer keeps it as a Python number, and not as a tensor. */
  int64_t is_number;
  /* State is absent, and holds zeros, until a step or a load sets it. */
  int64_t is_present;
  double value;
} fsdpc_state_info;

typedef void fsdpc_state_fn(const fsdpc_state_info *state);

/* Calls `receive` for all state that programs have declared so far. */
fsdpc_status fsdpc_trainer_optimizer_states(fsdpc_trainer *trainer, fsdpc_state_fn *receive);
/* Collective. Makes exactly the `count` listed states present, those on the host with their entry of `values`, and
 * clears all others. The caller then fills the parts of those on the device. */
fsdpc_status fsdpc_trainer_replace_optimizer_state(fsdpc_trainer *trainer, int64_t count, const int64_t *states,
                                                   const double *values);
/* Collective. Fills each of `wholes`, which may be none, with the present device state whose number is at the same
 * place in `states`. The tensors' names are not looked at. */
fsdpc_status fsdpc_trainer_get_optimizer_state(fsdpc_trainer *trainer, const int64_t *states,
                                               const fsdpc_tensors *wholes);
/* Calls `receive` with "groups": JSON of their present settings, with what the optimizer has assigned to any. */
fsdpc_status fsdpc_trainer_settings(fsdpc_trainer *trainer, fsdpc_blob_fn *receive);

typedef void fsdpc_report_fn(const char *name, double value);

/* Collective. Runs the micro-batches and one update, then calls `report` for "loss", "count", "grad_norm",
 * "skipped" and each "metrics/NAME". With a null `report`, it does not wait for the device. A non-empty
 * `refusal` fails the step on all ranks. A batch's tensors may be on the host or on the device.
 *
 * `settings` is JSON: {"groups": [...], "max_grad_norm": 1.0 or null, "skip_nonfinite": false}. A group has an
 * "algorithm" and that one's settings, named as in an exported model's `fsdp.optimizer`. A setting that is left out
 * keeps its present value. Those that are floats there may change from step to step; the others must be as exported.
 * An infinity is written {"real": "inf"} or {"real": "-inf"}. */
fsdpc_status fsdpc_trainer_step(fsdpc_trainer *trainer, int64_t batch_count, const fsdpc_tensors *batches,
                                const char *settings, const char *refusal, fsdpc_report_fn *report);
/* Collective. The same with the program for evaluation, and so without an update, "grad_norm" and "skipped". */
fsdpc_status fsdpc_trainer_evaluate(fsdpc_trainer *trainer, int64_t batch_count, const fsdpc_tensors *batches,
                                    const char *refusal, fsdpc_report_fn *report);

/* A program that was compiled with `--split-backward` has no step. The caller's own loop runs any number of forwards,
 * the backwards of those that it trains on, in any order, and then the update. */
typedef struct fsdpc_forward fsdpc_forward;

/* Collective. Runs forward on this rank's batch, or on none if that is null, and writes the buffers. The handle owns
 * all that backward needs but the weights, so the batch may change at once. */
fsdpc_status fsdpc_trainer_forward(fsdpc_trainer *trainer, const fsdpc_tensors *batch, fsdpc_forward **forward);

typedef void fsdpc_tensor_fn(const fsdpc_tensor *tensor);

/* Calls `receive` for "loss/sum" and "loss/count" of this rank's batch, and for the same of each further sum that the
 * update reports on. Each is a float64 in device memory that the handle owns, and is 0 without a batch. */
void fsdpc_forward_results(const fsdpc_forward *forward, fsdpc_tensor_fn *receive);
/* Frees the saved tensors for later forwards. It involves no other rank, and may come after the trainer's end. */
void fsdpc_forward_destroy(fsdpc_forward *forward);

/* Collective, on the handles of one forward. Adds the gradients of `*gradient` times "loss/sum", summed over the ranks,
 * to the gradient shards. `gradient` may differ between ranks. It is on the host or the device, or null for 1.
 *
 * The handle stays valid. It is refused after an update, and the weights must not have been written in any other way.
 * If an operator fails, the gradients of earlier backwards are cleared. */
fsdpc_status fsdpc_trainer_backward(fsdpc_trainer *trainer, const fsdpc_forward *forward, const double *gradient);
/* What this rank owns of the gradient that the backwards have added up. It has the parameter's dtype, but at least
 * float32, and may be written. It fails if there is no such gradient. */
fsdpc_status fsdpc_trainer_gradient_part(fsdpc_trainer *trainer, int64_t parameter, fsdpc_part *part);
/* Makes the next backward overwrite the gradients, as an update and a step do. All ranks must call it alike. */
void fsdpc_trainer_clear_gradients(fsdpc_trainer *trainer);
/* Collective. Ends a step whose micro-batches are the backwards so far: it divides the gradients by their summed
 * "loss/count" and applies them. `settings` and `report` are those of `fsdpc_trainer_step`. An update that is skipped
 * leaves the buffers as the forwards wrote them. */
fsdpc_status fsdpc_trainer_update(fsdpc_trainer *trainer, const char *settings, fsdpc_report_fn *report);

/* A module call is a program for one forward of a model, or of a part of it, whose caller owns the loss and the
 * optimizer. All tensors are in device memory of the caller's, row-major, and start at multiples of 64 bytes. */
typedef struct fsdpc_run {
  /* From `fsdpc_trainer_load_call`. */
  int64_t program;
  /* The size of each of the program's dimensions. */
  int64_t dim_count;
  const int64_t *dims;
  /* Whether this rank computes nothing, and only takes part in the collectives. It then adds zeros to the gradients. */
  int64_t is_idle;
  /* Of the random operators. Backward needs that of its forward. */
  uint64_t seed;
  /* Where forward leaves what backward needs, apart from the weights. */
  void *saved;
  int64_t saved_bytes;
} fsdpc_run;

/* These two involve no other rank. The first program of any kind lays out the state. */
fsdpc_status fsdpc_trainer_load_call(fsdpc_trainer *trainer, const char *path, int64_t *program);
fsdpc_status fsdpc_trainer_saved_bytes(fsdpc_trainer *trainer, const fsdpc_run *call, int64_t *bytes);
/* Collective. Fills `outputs`, which are in the program's order. */
fsdpc_status fsdpc_trainer_call_forward(fsdpc_trainer *trainer, const fsdpc_run *call, const fsdpc_tensors *inputs,
                                        const fsdpc_tensors *outputs);
/* Collective. Takes the outputs' gradients, and fills the inputs'. The parameters' gradients, summed over the ranks,
 * replace those in the shards or, with `adds`, are added to them. */
fsdpc_status fsdpc_trainer_call_backward(fsdpc_trainer *trainer, const fsdpc_run *call, int64_t adds,
                                         const fsdpc_tensors *of_outputs, const fsdpc_tensors *of_inputs);
/* What this rank owns of a parameter's gradient, whatever that memory holds now. It involves no other rank. */
fsdpc_status fsdpc_trainer_gradient_memory(fsdpc_trainer *trainer, int64_t parameter, fsdpc_part *part);

/* Exchanges the memory of two `c10::StorageImpl`s of one size and device, and so moves every tensor over them. */
fsdpc_status fsdpc_swap_storages(void *one, void *other);

/* A whole parameter or its gradient, for code that the caller runs itself. It needs the layout `per_param`. */
typedef struct fsdpc_whole {
  int64_t parameter;
  /* That of `data`. For a gather, all ranks must name the same. */
  const char *dtype;
  /* In device memory. If it is null, this rank has no use for the weights, or adds zeros to the gradient. */
  void *data;
  /* For a gradient: whether the sum is added to the shard, and does not replace it. */
  int64_t adds;
} fsdpc_whole;

/* Collective. They queue an all-gather into the wholes, and a reduce-scatter out of them, beside the caller's own work.
 * The caller must leave the wholes alone until it has waited for the ticket. */
fsdpc_status fsdpc_trainer_gather(fsdpc_trainer *trainer, int64_t count, const fsdpc_whole *wholes, int64_t *ticket);
fsdpc_status fsdpc_trainer_reduce(fsdpc_trainer *trainer, int64_t count, const fsdpc_whole *wholes, int64_t *ticket);
/* Puts the caller's later work behind a collective. Each ticket is waited for once. */
fsdpc_status fsdpc_trainer_wait(fsdpc_trainer *trainer, int64_t ticket);

/* Calls `receive` for the same numbers of the last step or evaluation, each a float64 in device memory
 * that lasts until the next. It does not wait for the device. */
fsdpc_status fsdpc_trainer_numbers(fsdpc_trainer *trainer, fsdpc_blob_fn *receive);
/* Calls `receive` once for each step that has ended with a loss or a gradient that is not finite. */
fsdpc_status fsdpc_trainer_warnings(fsdpc_trainer *trainer, fsdpc_blob_fn *receive);

/* Calls `report` for "step", "replayed_steps", and for how often "all_gather", "reduce_scatter" and "all_reduce" have
 * been issued. With the axes tensor, context or expert, "shuffle" counts the collectives on activations. */
fsdpc_status fsdpc_trainer_counters(fsdpc_trainer *trainer, fsdpc_report_fn *report);

/* Times each operator and collective of the steps in between. The end is collective: it hands out this rank's "table",
 * as text, and all ranks' "trace", as JSON for Perfetto. With a null `receive`, it involves no other rank. */
fsdpc_status fsdpc_trainer_start_profile(fsdpc_trainer *trainer);
fsdpc_status fsdpc_trainer_end_profile(fsdpc_trainer *trainer, fsdpc_blob_fn *receive);

/* Collective. `groups` is JSON: the list that a step's settings have, with the names of each
 * group's "params". `blobs` are uint8 tensors of this rank's, to be handed back by a load. A `keep` of
 * 0 deletes no older checkpoint, and none deletes the newest finite one. Without `wait`, it returns once it has
 * a copy of the state. */
fsdpc_status fsdpc_trainer_save(fsdpc_trainer *trainer, const char *run_folder, const char *groups,
                                const fsdpc_tensors *blobs, int64_t keep, int64_t wait);
/* From now on, saves leave out the weights that are frozen and that no step has changed; or, with 0, no more. A load
 * leaves those as the trainer has them. */
void fsdpc_trainer_omit_frozen(fsdpc_trainer *trainer, int64_t omits);
/* Collective. Waits for a save in the background, and reports its failure. */
fsdpc_status fsdpc_trainer_finish_save(fsdpc_trainer *trainer);

/* Collective. Finds and verifies the checkpoint of a step or, with -1, the newest that is whole, finite and not
 * superseded, and changes nothing. It calls `receive` with a "warning" for each that it passes over. If it finds
 * one, it calls it with "step" as text, "groups" as above, and "blob/NAME" for each blob. */
fsdpc_status fsdpc_trainer_find_checkpoint(fsdpc_trainer *trainer, const char *run_folder, int64_t step,
                                           const char *groups, fsdpc_blob_fn *receive);
/* Collective. Loads the checkpoint that was last found. By now, programs must have declared all state that it holds. */
fsdpc_status fsdpc_trainer_restore(fsdpc_trainer *trainer);

#ifdef __cplusplus
}
#endif

#endif
