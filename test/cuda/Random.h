#pragma once

#include <ATen/core/Generator.h>
#include <ATen/cuda/PhiloxCudaState.h>

#include <array>

namespace fsdpc::standin {

using SeedAndOffset = std::array<uint64_t, 2>;

/// Advances a CUDA generator, or the default one, as the launch of a random kernel does.
at::PhiloxCudaState drawFrom(const std::optional<at::Generator> &generator = std::nullopt);
/// For running work. In a graph, the state is in GPU memory.
SeedAndOffset unpack(const at::PhiloxCudaState &state);
at::Generator cpuGeneratorAt(SeedAndOffset state);

} // namespace fsdpc::standin
