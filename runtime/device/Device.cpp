#include "runtime/device/Device.h"

#include "runtime/support/Dtype.h"
#include "runtime/support/Error.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

namespace fsdpc {

std::unique_ptr<Memory> Device::allocate(int64_t bytes) {
  std::unique_ptr<Memory> memory = reserve(bytes);
  memory->commit(0, bytes);
  return memory;
}

at::Tensor Device::temporary(Stream & /*stream*/, int64_t bytes) {
  return at::empty({bytes}, at::TensorOptions(at::kByte).device(torchDevice()));
}

at::Tensor Device::wrap(const void *data, c10::IntArrayRef shape, c10::ScalarType dtype) const {
  // Without the target, ATen would ask the driver about the address, which for no elements may be any.
  return at::for_blob(const_cast<void *>(data), shape)
      .options(at::TensorOptions(dtype).device(torchDevice()))
      .target_device(torchDevice())
      .make_tensor();
}

at::Tensor Device::wrap(std::span<const std::byte> bytes, c10::ScalarType dtype) const {
  return wrap(bytes.data(), {std::ssize(bytes) / bytesOf(dtype)}, dtype);
}

void Device::write(std::span<std::byte> target, const std::function<void(std::byte *)> &fill) {
  if (isHost()) {
    fill(target.data());
    return;
  }
  std::vector<std::byte> staged(target.size());
  fill(staged.data());
  upload(computeStream(), target.data(), staged);
}

std::string Device::read(std::span<const std::byte> source) {
  std::string bytes(source.size(), '\0');
  download(computeStream(), reinterpret_cast<std::byte *>(bytes.data()), source);
  computeStream().drain();
  return bytes;
}

std::unique_ptr<Recording> Device::record(const std::function<void()> & /*queue*/, int64_t /*seededCalls*/) {
  throw Error(name(), " cannot record work");
}

} // namespace fsdpc
