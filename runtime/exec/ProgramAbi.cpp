// The functions that compiled code calls. A context is an `Executor`.

#include "runtime/exec/Executor.h"

namespace {

fsdpc::Executor &executor(fsdpc_context *context) { return *reinterpret_cast<fsdpc::Executor *>(context); }

template <typename Element> std::span<Element> listOf(Element *first, int64_t count) {
  return {first, static_cast<size_t>(count)};
}

fsdpc_stream streamOf(int64_t stream) { return static_cast<fsdpc_stream>(stream); }

constexpr int64_t kNumbersPerPair = 4;

std::vector<fsdpc::Move> bucketOf(int64_t count, const int64_t *entries, void *const *tensors) {
  const auto tensorAt = [&](int64_t index) -> fsdpc::FlatTensor {
    return {listOf(static_cast<std::byte *>(tensors[index]), entries[(2 * index) + 1]),
            static_cast<fsdpc::Dtype>(entries[2 * index])};
  };
  std::vector<fsdpc::Move> bucket;
  bucket.reserve(count);
  for (int64_t pair = 0; pair < count; ++pair)
    bucket.push_back({tensorAt(2 * pair), tensorAt((2 * pair) + 1)});
  return bucket;
}

} // namespace

void *fsdpc_read_batch(fsdpc_context *context, int64_t input) { return executor(context).readBatch(input); }

void *fsdpc_read_buffer(fsdpc_context *context, int64_t buffer) { return executor(context).readBuffer(buffer); }

void *fsdpc_resident(fsdpc_context *context, int64_t segment, int64_t slot) {
  return executor(context).resident(segment, slot);
}

void *fsdpc_read_shard(fsdpc_context *context, int64_t segment, int64_t slot) {
  return executor(context).readShard(segment, slot);
}

void *fsdpc_read_part(fsdpc_context *context, int64_t parameter, int64_t slot) {
  return executor(context).readPart(parameter, slot).data();
}

int64_t fsdpc_part_bytes(fsdpc_context *context, int64_t parameter, int64_t slot) {
  return std::ssize(executor(context).readPart(parameter, slot));
}

void *fsdpc_arena_in(fsdpc_context *context, int64_t space) {
  return executor(context).arenaIn(static_cast<fsdpc::Space>(space));
}

const double *fsdpc_guard(fsdpc_context *context) { return executor(context).optimizer().guard(); }

const double *fsdpc_numbers(fsdpc_context *context, int64_t application) {
  return executor(context).optimizer().numbers(application);
}

int64_t fsdpc_applies(fsdpc_context *context, int64_t application, int64_t rank) {
  return executor(context).applies(application, rank) ? 1 : 0;
}

const int64_t *fsdpc_bind_part(fsdpc_context *context, const int64_t *split) {
  return executor(context).bindPart({split[0], split[1], split[2], split[3], split[4], split[5]});
}

void fsdpc_write_buffer(fsdpc_context *context, int64_t buffer, const void *value) {
  executor(context).writeBuffer(buffer, value);
}

void *fsdpc_read_counts(fsdpc_context *context) { return executor(context).readCounts(); }

void fsdpc_write_counts(fsdpc_context *context, const double *counts) { executor(context).writeCounts(counts); }

void fsdpc_call(fsdpc_context *context, int64_t site, void *const *tensors) { executor(context).call(site, tensors); }

int64_t fsdpc_index_in_group(fsdpc_context *context, int64_t axes) {
  return executor(context).groupOver(axes).indexOf(executor(context).rank());
}

int64_t fsdpc_all_gather(fsdpc_context *context, int64_t stream, int64_t axes, int64_t count, const int64_t *entries,
                         void *const *tensors) {
  return executor(context).allGather(streamOf(stream), executor(context).groupOver(axes),
                                     bucketOf(count, entries, tensors));
}

int64_t fsdpc_reduce_scatter(fsdpc_context *context, int64_t stream, int64_t axes, int64_t adds, int64_t count,
                             const int64_t *entries, void *const *tensors) {
  return executor(context).reduceScatter(streamOf(stream), executor(context).groupOver(axes),
                                         bucketOf(count, entries, tensors), adds != 0);
}

int64_t fsdpc_reduce_and_update(fsdpc_context *context, int64_t stream, int64_t axes, int64_t count,
                                const int64_t *entries, void *const *tensors) {
  return executor(context).reduceAndUpdate(streamOf(stream), executor(context).groupOver(axes),
                                           bucketOf(count, entries, tensors),
                                           listOf(entries + (kNumbersPerPair * count), count));
}

int64_t fsdpc_all_reduce_in_place(fsdpc_context *context, int64_t stream, int64_t axes, int64_t count,
                                  const int64_t *entries, void *const *tensors) {
  return executor(context).allReduceInPlace(streamOf(stream), executor(context).groupOver(axes),
                                            bucketOf(count, entries, tensors));
}

int64_t fsdpc_copy(fsdpc_context *context, int64_t stream, const char *label, int64_t adds, int64_t count,
                   const int64_t *entries, void *const *tensors) {
  return executor(context).copy(streamOf(stream), label, bucketOf(count, entries, tensors), adds != 0);
}

int64_t fsdpc_all_reduce(fsdpc_context *context, int64_t stream, int64_t axes, int64_t takes_maximum, int64_t count,
                         double *values, double *results) {
  const auto reduction = takes_maximum != 0 ? fsdpc::Reduction::Maximum : fsdpc::Reduction::Sum;
  return executor(context).allReduce(streamOf(stream), executor(context).groupOver(axes), reduction,
                                     listOf(values, count), results);
}

int64_t fsdpc_exchange(fsdpc_context *context, int64_t stream, int64_t kind, int64_t root, int64_t dtype, int64_t bytes,
                       void *value, void *staging, void *result) {
  return executor(context).exchange(streamOf(stream), listOf(static_cast<std::byte *>(value), bytes),
                                    {static_cast<fsdpc_exchange_kind>(kind), static_cast<int>(root),
                                     static_cast<fsdpc::Dtype>(dtype), listOf(static_cast<std::byte *>(staging), bytes),
                                     static_cast<std::byte *>(result)});
}

int64_t fsdpc_shuffle(fsdpc_context *context, int64_t stream, int64_t axes, const int64_t *entries, void *source,
                      void *target) {
  const fsdpc::Shuffle shuffle{.elementBytes = entries[0],
                               .wholeShape = {entries + 7, entries + 7 + entries[6]},
                               .joined = {entries[1], entries[2] != 0},
                               .split = {entries[3], entries[4] != 0},
                               .source = static_cast<std::byte *>(source),
                               .target = static_cast<std::byte *>(target)};
  return executor(context).shuffle(streamOf(stream), executor(context).groupOver(axes), shuffle, entries[5] != 0);
}

int64_t fsdpc_dispatch(fsdpc_context *context, int64_t stream, const int64_t *entries, const void *ends, void *source,
                       void *target) {
  const fsdpc::Dispatch dispatch{.goesBack = entries[0] != 0,
                                 .experts = entries[2],
                                 .rowBytes = entries[3],
                                 .maxRows = entries[4],
                                 .source = static_cast<std::byte *>(source),
                                 .target = static_cast<std::byte *>(target)};
  return executor(context).dispatch(streamOf(stream), entries[1], static_cast<const int32_t *>(ends), dispatch);
}

int64_t fsdpc_state_gather(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                           void *const *wholes) {
  return executor(context).stateGather(streamOf(stream), listOf(entries, count), wholes);
}

int64_t fsdpc_gather(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                     void *const *tensors) {
  return executor(context).gather(streamOf(stream), listOf(entries, fsdpc::Executor::kNumbersPerDealtTensor * count),
                                  tensors);
}

int64_t fsdpc_scatter(fsdpc_context *context, int64_t stream, int64_t count, const int64_t *entries,
                      void *const *tensors) {
  return executor(context).scatter(streamOf(stream), listOf(entries, fsdpc::Executor::kNumbersPerDealtTensor * count),
                                   tensors);
}

void fsdpc_wait(fsdpc_context *context, int64_t ticket) { executor(context).wait(ticket); }

void fsdpc_discard(fsdpc_context *context, void *first, int64_t bytes) {
  executor(context).discard(listOf(static_cast<std::byte *>(first), bytes));
}

void fsdpc_zero_if_idle(fsdpc_context *context, void *first, int64_t bytes) {
  executor(context).zeroIfIdle(listOf(static_cast<std::byte *>(first), bytes));
}

void fsdpc_accumulate(fsdpc_context *context, int64_t accumulator, const double *sum, const double *count) {
  executor(context).accumulate(accumulator, sum, count);
}

void fsdpc_applied_squares(fsdpc_context *context, double *squares) { executor(context).appliedSquares(squares); }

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

void fsdpc_allow_updates(fsdpc_context *context, int64_t accumulator) { executor(context).allowUpdates(accumulator); }
