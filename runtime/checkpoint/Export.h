#pragma once

#include "runtime/checkpoint/Reader.h"

namespace fsdpc {

/// Writes a verified checkpoint's `model.safetensors` and attachments into a folder. Without `overwrites`, it first
/// refuses a folder in which that would replace or hide anything but an export of the same run.
void exportModel(const CheckpointReader &checkpoint, const std::filesystem::path &output, bool overwrites);

} // namespace fsdpc
