#include "runtime/exec/Tables.h"

namespace fsdpc {

Tables::Tables(const Manifest &manifest, Device &device) : manifest_(manifest) {
  for (const int64_t bytes : manifest.tableBytes)
    storage_.push_back(device.temporary(device.computeStream(), bytes));
}

void Tables::refresh(std::span<const int64_t> dims, std::span<const at::Tensor> buffers,
                     const std::function<void()> &compute) {
  if (storage_.empty())
    return;
  std::string sources(reinterpret_cast<const char *>(dims.data()), dims.size_bytes());
  // Only a program for the CPU computes tables from buffers that can change.
  for (const size_t number : manifest_.tableBuffers)
    if (!manifest_.buffers[number].constant)
      sources.append(static_cast<const char *>(buffers[number].const_data_ptr()), buffers[number].nbytes());
  if (sources_ == sources)
    return;
  sources_.reset();
  compute();
  sources_ = std::move(sources);
}

} // namespace fsdpc
