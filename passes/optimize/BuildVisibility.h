#pragma once

#include "passes/analysis/MaskFactors.h"

namespace fsdpc {

/// Builds, in front of `attention`, the arguments that state the factors of its mask. They include its own groups.
compute::Visibility buildVisibility(compute::AttentionOp attention, const MaskFactors &factors);

} // namespace fsdpc
