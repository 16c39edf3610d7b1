#pragma once

#include "runtime/state/State.h"

namespace fsdpc {

/// Keeps what a program computes from the batch's shape and from buffers alone.
class Tables {
public:
  Tables(const Manifest &manifest, Device &device);

  void *place(int64_t table) const { return storage_[table].data_ptr(); }
  /// Calls `compute` unless these are what it last succeeded with. `buffers` are all of the program's.
  void refresh(std::span<const int64_t> dims, std::span<const at::Tensor> buffers,
               const std::function<void()> &compute);

private:
  const Manifest &manifest_;
  std::vector<at::Tensor> storage_;
  std::optional<std::string> sources_;
};

} // namespace fsdpc
