// fsdpc/trainer.h: module calls, and the collectives for modules that the caller runs itself.

#include "runtime/api/Handle.h"

#include <c10/core/StorageImpl.h>

using namespace fsdpc;

namespace {

Call toCall(const fsdpc_run &call) {
  return {.program = call.program,
          .dims = std::vector(call.dims, call.dims + call.dim_count),
          .isIdle = call.is_idle != 0,
          .seed = call.seed,
          .saved = {static_cast<std::byte *>(call.saved), static_cast<size_t>(call.saved_bytes)}};
}

std::vector<Whole> toWholes(const State &state, int64_t count, const fsdpc_whole *given) {
  std::vector<Whole> wholes;
  for (const fsdpc_whole &whole : std::span(given, count)) {
    const std::optional<Dtype> dtype = dtypeNamed(whole.dtype);
    if (!dtype)
      throw Error("there is no dtype '", whole.dtype, "'");
    wholes.push_back(
        {checkedParameter(state, whole.parameter), *dtype, static_cast<std::byte *>(whole.data), whole.adds != 0});
  }
  return wholes;
}

} // namespace

fsdpc_status fsdpc_trainer_load_call(fsdpc_trainer *trainer, const char *path, int64_t *program) {
  return queued(trainer, [&] { *program = trainer->calls().load(Program::load(path)); });
}

fsdpc_status fsdpc_trainer_saved_bytes(fsdpc_trainer *trainer, const fsdpc_run *call, int64_t *bytes) {
  return guarded([&] { *bytes = trainer->calls().savedBytes(toCall(*call)); });
}

fsdpc_status fsdpc_trainer_call_forward(fsdpc_trainer *trainer, const fsdpc_run *call, const fsdpc_tensors *inputs,
                                        const fsdpc_tensors *outputs) {
  return queued(trainer, [&] { trainer->calls().forward(toCall(*call), toBatch(*inputs), toBatch(*outputs)); });
}

fsdpc_status fsdpc_trainer_call_backward(fsdpc_trainer *trainer, const fsdpc_run *call, int64_t adds,
                                         const fsdpc_tensors *of_outputs, const fsdpc_tensors *of_inputs) {
  return queued(
      trainer, [&] { trainer->calls().backward(toCall(*call), adds != 0, toBatch(*of_outputs), toBatch(*of_inputs)); });
}

fsdpc_status fsdpc_trainer_gradient_memory(fsdpc_trainer *trainer, int64_t parameter, fsdpc_part *part) {
  return queued(trainer, [&] {
    State &state = trainer->state();
    state.provideGradients(state.parameters()[checkedParameter(state, parameter)].segment);
    const Part owned = state.owned(Store::Gradients, parameter);
    *part = {owned.bytes.data(), owned.firstElement, owned.elements, 0};
  });
}

fsdpc_status fsdpc_swap_storages(void *one, void *other) {
  return guarded([&] {
    auto &first = *static_cast<c10::StorageImpl *>(one);
    auto &second = *static_cast<c10::StorageImpl *>(other);
    if (first.nbytes() != second.nbytes() || first.device() != second.device())
      throw Error("only storages of one size and device can be swapped");
    first.set_data_ptr_noswap(second.set_data_ptr(first.set_data_ptr({})));
  });
}

fsdpc_status fsdpc_trainer_gather(fsdpc_trainer *trainer, int64_t count, const fsdpc_whole *wholes, int64_t *ticket) {
  return queued(trainer, [&] { *ticket = trainer->eager().gather(toWholes(trainer->state(), count, wholes)); });
}

fsdpc_status fsdpc_trainer_reduce(fsdpc_trainer *trainer, int64_t count, const fsdpc_whole *wholes, int64_t *ticket) {
  return queued(trainer, [&] { *ticket = trainer->eager().reduce(toWholes(trainer->state(), count, wholes)); });
}

fsdpc_status fsdpc_trainer_wait(fsdpc_trainer *trainer, int64_t ticket) {
  return queued(trainer, [&] { trainer->eager().wait(ticket); });
}
