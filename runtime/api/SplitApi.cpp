// fsdpc/trainer.h: a separate forward, backward and update.

#include "runtime/api/Handle.h"

using namespace fsdpc;

namespace {

const Forward *unwrap(const fsdpc_forward *forward) { return reinterpret_cast<const Forward *>(forward); }

} // namespace

fsdpc_status fsdpc_trainer_forward(fsdpc_trainer *trainer, const fsdpc_tensors *batch, fsdpc_forward **forward) {
  *forward = nullptr;
  return queued(trainer, [&] {
    const Batch own = batch != nullptr ? toBatch(*batch) : Batch();
    *forward = reinterpret_cast<fsdpc_forward *>(trainer->split().forward(batch != nullptr ? &own : nullptr).release());
  });
}

void fsdpc_forward_results(const fsdpc_forward *forward, fsdpc_tensor_fn *receive) {
  for (const BatchTensor &result : unwrap(forward)->results) {
    const fsdpc_tensor tensor = {result.key.c_str(), result.dtype.c_str(), std::ssize(result.shape),
                                 result.shape.data(), result.data};
    receive(&tensor);
  }
}

void fsdpc_forward_destroy(fsdpc_forward *forward) { delete unwrap(forward); }

fsdpc_status fsdpc_trainer_backward(fsdpc_trainer *trainer, const fsdpc_forward *forward, const double *gradient) {
  return queued(trainer, [&] { trainer->split().backward(unwrap(forward), gradient); });
}

fsdpc_status fsdpc_trainer_gradient_part(fsdpc_trainer *trainer, int64_t parameter, fsdpc_part *part) {
  return settled(trainer, [&] {
    const Part owned = trainer->split().gradientOf(checkedParameter(trainer->state(), parameter));
    *part = {owned.bytes.data(), owned.firstElement, owned.elements, trainer->state().updates[parameter]};
  });
}

void fsdpc_trainer_clear_gradients(fsdpc_trainer *trainer) { trainer->split().clearGradients(); }

fsdpc_status fsdpc_trainer_update(fsdpc_trainer *trainer, const char *settings, fsdpc_report_fn *report) {
  return queued(trainer, [&] {
    StepSettings parsed;
    if (const std::string error = errorOf([&] { parsed = parseSettings(settings); }); !error.empty())
      trainer->agreeOn({.call = "update", .error = error}, [] {});
    trainer->split().update(parsed);
    sendReports(report, *trainer);
  });
}
