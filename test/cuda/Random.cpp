#include "test/cuda/Random.h"

#include "runtime/support/Hash.h"
#include "test/cuda/Rules.h"
#include "test/cuda/Scheduler.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

namespace fsdpc::standin {

at::PhiloxCudaState drawFrom(const std::optional<at::Generator> &generator) {
  constexpr uint64_t kIncrement = 4;
  auto *chosen =
      at::get_generator_or_default<at::CUDAGeneratorImpl>(generator, at::cuda::detail::getDefaultCUDAGenerator());
  const std::scoped_lock lock(chosen->mutex_);
  return chosen->philox_cuda_state(kIncrement);
}

SeedAndOffset unpack(const at::PhiloxCudaState &state) {
  if (!state.captured_)
    return {state.seed_.val, state.offset_.val};
  touch(state.seed_.ptr, sizeof(int64_t), /*writes=*/false);
  touch(state.offset_.ptr, sizeof(int64_t), /*writes=*/false);
  require(*state.offset_.ptr == 0, "graph-seed", "a graph is replayed with a generator that has not been seeded anew");
  return {static_cast<uint64_t>(*state.seed_.ptr), state.offset_intragraph_};
}

at::Generator cpuGeneratorAt(SeedAndOffset state) { return at::detail::createCPUGenerator(mix({state[0], state[1]})); }

} // namespace fsdpc::standin
