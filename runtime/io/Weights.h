#pragma once

#include "runtime/exec/Trainer.h"

#include <filesystem>

namespace fsdpc {

/// Reads this rank's part of each parameter, and the buffers, from a safetensors file. Every name,
/// dtype and shape is checked first. Any one name of a tied tensor will do.
void loadWeights(State &state, const std::filesystem::path &path, bool allowUnused);

/// Collective. Rank 0 writes the whole model, with each tied tensor under its first name only.
void saveWeights(Trainer &trainer, const std::filesystem::path &path);

} // namespace fsdpc
