// The functions that compiled code calls. A context is an `Executor`.

#include "runtime/exec/Executor.h"

namespace {

fsdpc::Executor &executor(fsdpc_context *context) { return *reinterpret_cast<fsdpc::Executor *>(context); }

template <typename Element> std::span<Element> listOf(Element *first, int64_t count) {
  return {first, static_cast<size_t>(count)};
}

} // namespace

void *fsdpc_read_batch(fsdpc_context *context, int64_t input) { return executor(context).readBatch(input); }

void *fsdpc_read_buffer(fsdpc_context *context, int64_t buffer) { return executor(context).readBuffer(buffer); }

void *fsdpc_resident(fsdpc_context *context, int64_t segment, int64_t element_bytes) {
  return executor(context).resident(segment, element_bytes);
}

void *fsdpc_read_part(fsdpc_context *context, int64_t parameter, int64_t slot) {
  return executor(context).readPart(parameter, slot);
}

const double *fsdpc_guard(fsdpc_context *context) { return executor(context).optimizer().guard(); }

const double *fsdpc_numbers(fsdpc_context *context, int64_t application) {
  return executor(context).optimizer().numbers(application);
}

int64_t fsdpc_applies(fsdpc_context *context, int64_t application, int64_t rank) {
  return executor(context).applies(application, rank) ? 1 : 0;
}

const int64_t *fsdpc_bind_part(fsdpc_context *context, int64_t elements, int64_t shard_elements,
                               int64_t offset_elements) {
  return executor(context).bindPart({elements, shard_elements, offset_elements});
}

void fsdpc_write_buffer(fsdpc_context *context, int64_t buffer, const void *value) {
  executor(context).writeBuffer(buffer, value);
}

void *fsdpc_read_counts(fsdpc_context *context) { return executor(context).readCounts(); }

void fsdpc_write_counts(fsdpc_context *context, const double *counts) { executor(context).writeCounts(counts); }

void fsdpc_call(fsdpc_context *context, int64_t site, void *const *tensors) { executor(context).call(site, tensors); }

int64_t fsdpc_all_gather(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                         void *const *wholes) {
  return executor(context).allGather(static_cast<fsdpc_stream>(stream), listOf(entries, 2 * count), wholes);
}

int64_t fsdpc_reduce_scatter(fsdpc_context *context, int64_t stream, int64_t across_replicas, int64_t count,
                             const int64_t *segments, void *const *wholes) {
  return executor(context).reduceScatter(static_cast<fsdpc_stream>(stream), across_replicas != 0,
                                         listOf(segments, count), wholes);
}

int64_t fsdpc_all_gather_once(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                              void *const *wholes) {
  return executor(context).allGatherOnce(static_cast<fsdpc_stream>(stream), listOf(entries, 2 * count), wholes);
}

int64_t fsdpc_reduce_scatter_once(fsdpc_context *context, int64_t stream, int64_t across_replicas, int64_t count,
                                  const int64_t *segments, void *const *wholes) {
  return executor(context).reduceScatterOnce(static_cast<fsdpc_stream>(stream), across_replicas != 0,
                                             listOf(segments, count), wholes);
}

int64_t fsdpc_all_reduce(fsdpc_context *context, int64_t stream, int64_t in_replica, int64_t takes_maximum,
                         int64_t count, double *values, double *results) {
  const auto reduction = takes_maximum != 0 ? fsdpc::Reduction::Maximum : fsdpc::Reduction::Sum;
  return executor(context).allReduce(static_cast<fsdpc_stream>(stream), in_replica != 0, reduction,
                                     listOf(values, count), results);
}

int64_t fsdpc_all_gather_resident(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *segments) {
  return executor(context).allGatherResident(static_cast<fsdpc_stream>(stream), listOf(segments, count));
}

int64_t fsdpc_state_gather(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                           void *const *wholes) {
  return executor(context).stateGather(static_cast<fsdpc_stream>(stream), listOf(entries, count), wholes);
}

int64_t fsdpc_gather(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                     void *const *tensors) {
  return executor(context).gather(static_cast<fsdpc_stream>(stream),
                                  listOf(entries, fsdpc::Executor::kNumbersPerDealtTensor * count), tensors);
}

int64_t fsdpc_scatter(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                      void *const *tensors) {
  return executor(context).scatter(static_cast<fsdpc_stream>(stream),
                                   listOf(entries, fsdpc::Executor::kNumbersPerDealtTensor * count), tensors);
}

void fsdpc_wait(fsdpc_context *context, int64_t ticket) { executor(context).wait(ticket); }

void fsdpc_reshard(fsdpc_context *context, void *whole, int64_t bytes) {
  executor(context).reshard(listOf(static_cast<std::byte *>(whole), bytes));
}

void fsdpc_tally(fsdpc_context *context, int64_t tally, const double *sum, const double *count) {
  executor(context).tally(tally, sum, count);
}

void fsdpc_totals(fsdpc_context *context, double *totals) { executor(context).totals(totals); }

void fsdpc_gradient_squares(fsdpc_context *context, int64_t count, const int64_t *segments, const double *scale,
                            double *squares) {
  executor(context).gradientSquares(listOf(segments, count), scale, squares);
}

void fsdpc_optimizer_step(fsdpc_context *context, int64_t count, const int64_t *segments, const double *scale,
                          const double *skip, double *squares) {
  executor(context).optimizerStep(listOf(segments, count), scale, skip, squares);
}

void fsdpc_report(fsdpc_context *context, int64_t report, const double *value) {
  executor(context).report(report, value);
}

void fsdpc_emit(fsdpc_context *context, int64_t parameter, int64_t slot, void *value) {
  executor(context).emit(parameter, slot, value);
}

void *fsdpc_table(fsdpc_context *context, int64_t table) { return executor(context).table(table); }

void fsdpc_allow_updates(fsdpc_context *context, int64_t tally) { executor(context).allowUpdates(tally); }
