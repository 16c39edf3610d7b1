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

void fsdpc_write_buffer(fsdpc_context *context, int64_t buffer, const void *value) {
  executor(context).writeBuffer(buffer, value);
}

void fsdpc_call(fsdpc_context *context, int64_t site, void *const *tensors) { executor(context).call(site, tensors); }

int64_t fsdpc_all_gather(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *segments,
                         void *const *wholes) {
  return executor(context).allGather(static_cast<fsdpc_stream>(stream), listOf(segments, count), wholes);
}

int64_t fsdpc_reduce_scatter(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *segments,
                             void *const *wholes) {
  return executor(context).reduceScatter(static_cast<fsdpc_stream>(stream), listOf(segments, count), wholes);
}

int64_t fsdpc_all_reduce(fsdpc_context *context, int64_t stream, int64_t count, double *values, double *sums) {
  return executor(context).allReduce(static_cast<fsdpc_stream>(stream), listOf(values, count), sums);
}

void fsdpc_wait(fsdpc_context *context, int64_t ticket) { executor(context).wait(ticket); }

void fsdpc_tally(fsdpc_context *context, int64_t tally, const double *sum, const double *count) {
  executor(context).tally(tally, sum, count);
}

void fsdpc_totals(fsdpc_context *context, double *totals) { executor(context).totals(totals); }

void fsdpc_optimizer_step(fsdpc_context *context, int64_t count, const int64_t *segments, const double *divisor,
                          double *squares) {
  executor(context).optimizerStep(listOf(segments, count), divisor, squares);
}

void fsdpc_report(fsdpc_context *context, int64_t report, const double *value) {
  executor(context).report(report, value);
}

void fsdpc_emit(fsdpc_context *context, int64_t parameter, void *value) { executor(context).emit(parameter, value); }
