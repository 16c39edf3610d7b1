#pragma once

#include "runtime/state/State.h"

#include <ATen/ops/where.h>

namespace fsdpc {

/// The buffers that programs write, as they were when it was made.
class BufferBackup {
public:
  explicit BufferBackup(const State &state) {
    for (const auto &[info, tensor] : state.buffers())
      if (info.written)
        copies_.emplace_back(tensor, tensor.clone());
  }

  void restore() const {
    for (const auto &[tensor, copy] : copies_)
      tensor.copy_(copy);
  }

  /// The flag is in device memory, so that the host need not wait for it.
  void restoreIf(const at::Tensor &flag) const {
    for (const auto &[tensor, copy] : copies_)
      tensor.copy_(at::where(flag.ne(0), copy, tensor));
  }

private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
};

} // namespace fsdpc
