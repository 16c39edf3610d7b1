// fsdpc/trainer.h: state that is offloaded or quantised.

#include "runtime/api/Handle.h"
#include "runtime/state/Quantization.h"

using namespace fsdpc;

namespace {

static_assert(static_cast<int>(Space::Host) == FSDPC_SPACE_HOST && static_cast<int>(Space::Disk) == FSDPC_SPACE_DISK);

std::pair<const ParameterInfo &, const Quantized &> quantizedParameter(const State &state, int64_t number) {
  const ParameterInfo &info = state.parameters()[checkedParameter(state, number)];
  if (!info.quantized)
    throw Error("'", info.name(), "' is not quantised");
  return {info, *info.quantized};
}

} // namespace

void fsdpc_trainer_offload_to(fsdpc_trainer *trainer, const char *folder) { trainer->offloadTo(folder); }

int64_t fsdpc_trainer_space_of(fsdpc_trainer *trainer, const void *address) {
  Space space = Space::Device;
  guarded([&] { space = trainer->state().offload().spaceOf(address); });
  return static_cast<int64_t>(space);
}

fsdpc_status fsdpc_trainer_read(fsdpc_trainer *trainer, const void *stored, void *host, int64_t bytes) {
  return settled(trainer, [&] {
    trainer->state().offload().read({static_cast<const std::byte *>(stored), static_cast<size_t>(bytes)},
                                    static_cast<std::byte *>(host));
  });
}

fsdpc_status fsdpc_trainer_write(fsdpc_trainer *trainer, void *stored, const void *host, int64_t bytes) {
  return settled(trainer, [&] {
    forEachPiece(std::span(static_cast<std::byte *>(stored), bytes), [&](int64_t offset, std::span<std::byte> piece) {
      trainer->state().offload().write(piece, [&](std::byte *target) {
        std::copy_n(static_cast<const std::byte *>(host) + offset, piece.size(), target);
      });
    });
  });
}

fsdpc_status fsdpc_trainer_quantized_bytes(fsdpc_trainer *trainer, int64_t parameter, int64_t *bytes) {
  return guarded([&] {
    const ParameterInfo &info = trainer->state().parameters()[checkedParameter(trainer->state(), parameter)];
    *bytes = info.quantized ? info.bytes() : 0;
  });
}

fsdpc_status fsdpc_trainer_quantize(fsdpc_trainer *trainer, int64_t parameter, const void *values, void *bytes) {
  return guarded([&] {
    const auto [info, form] = quantizedParameter(trainer->state(), parameter);
    const at::Tensor whole = at::from_blob(const_cast<void *>(values), {elementsIn(form.shape)}, form.dtype);
    const auto read = [&](int64_t first, std::span<float> piece) {
      at::from_blob(piece.data(), {std::ssize(piece)}, at::kFloat).copy_(whole.narrow(0, first, std::ssize(piece)));
    };
    std::ranges::copy(quantize(form, info.name(), read), static_cast<std::byte *>(bytes));
  });
}

fsdpc_status fsdpc_trainer_dequantize(fsdpc_trainer *trainer, int64_t parameter, const void *bytes, void *values) {
  return guarded([&] {
    const auto [info, form] = quantizedParameter(trainer->state(), parameter);
    dequantize(form, {static_cast<const std::byte *>(bytes), static_cast<size_t>(info.bytes())}, 0,
               elementsIn(form.shape), static_cast<std::byte *>(values));
  });
}
