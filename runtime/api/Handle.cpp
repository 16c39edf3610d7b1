#include "runtime/api/Handle.h"

namespace fsdpc {
namespace {

thread_local std::string lastError;
thread_local fsdpc_error_code lastCode = FSDPC_CODE_NONE;

} // namespace

fsdpc_status guarded(const std::function<void()> &work) noexcept {
  try {
    work();
    return FSDPC_OK;
  } catch (const std::exception &error) {
    lastError = messageOf(error);
    lastCode = codeOf(error);
    if (dynamic_cast<const CommunicationError *>(&error) != nullptr)
      return FSDPC_COMMUNICATION_ERROR;
    return dynamic_cast<const AgreedError *>(&error) != nullptr ? FSDPC_AGREED_ERROR : FSDPC_ERROR;
  }
}

fsdpc_status queued(fsdpc_trainer *trainer, const std::function<void()> &work) noexcept {
  return guarded([&] { trainer->device().serve(work); });
}

fsdpc_status settled(fsdpc_trainer *trainer, const std::function<void()> &work) noexcept {
  return queued(trainer, [&] {
    trainer->settle();
    work();
  });
}

Batch toBatch(const fsdpc_tensors &tensors) {
  Batch batch;
  for (const fsdpc_tensor &tensor : std::span(tensors.items, tensors.count))
    batch.push_back({tensor.name, tensor.dtype, Shape(tensor.shape, tensor.shape + tensor.rank), tensor.data});
  return batch;
}

size_t checkedParameter(const State &state, int64_t parameter) {
  if (parameter < 0 || parameter >= std::ssize(state.parameters()))
    throw Error("the model has no parameter number ", parameter);
  return parameter;
}

void sendReports(fsdpc_report_fn *report, Trainer &trainer) {
  for (const auto &[name, value] : report != nullptr ? trainer.settle() : Reports())
    report(name.c_str(), value);
}

} // namespace fsdpc

const char *fsdpc_last_error() { return fsdpc::lastError.c_str(); }

fsdpc_error_code fsdpc_last_error_code() { return fsdpc::lastCode; }
