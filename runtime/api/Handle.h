#pragma once

// What the functions of fsdpc/trainer.h share.

#include <fsdpc/trainer.h>

#include "runtime/checkpoint/Resume.h"
#include "runtime/checkpoint/Saver.h"
#include "runtime/exec/Trainer.h"

#include <ATen/ops/from_blob.h>

struct fsdpc_trainer : fsdpc::Trainer {
  using Trainer::Trainer;

  int ranksOnHost = 1;
  bool omitsFrozen = false;
  fsdpc::Saver saver;
  std::optional<fsdpc::FoundCheckpoint> found;
};

namespace fsdpc {

/// Turns what `work` throws into a status, and keeps it as this thread's last error.
fsdpc_status guarded(const std::function<void()> &work) noexcept;
/// The same for what may run ahead of the device.
fsdpc_status queued(fsdpc_trainer *trainer, const std::function<void()> &work) noexcept;
/// The same for what reads or changes the state, which the last step must first have left.
fsdpc_status settled(fsdpc_trainer *trainer, const std::function<void()> &work) noexcept;

Batch toBatch(const fsdpc_tensors &tensors);
size_t checkedParameter(const State &state, int64_t parameter);
/// Waits for the last step's numbers, and calls `report` for each. With a null `report`, it does neither.
void sendReports(fsdpc_report_fn *report, Trainer &trainer);

inline void send(fsdpc_blob_fn *receive, const std::string &name, const std::string &bytes) {
  receive(name.c_str(), bytes.data(), std::ssize(bytes));
}

} // namespace fsdpc
