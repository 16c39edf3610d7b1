#pragma once

#include "runtime/device/cpu/kernels/Tiles.h"

#include <functional>
#include <optional>

namespace fsdpc::cpu {

/// Computes products on this thread until `next` has no more. It asks for each one while the one before still runs. An
/// element's terms are summed in float32, in an order that depends only on their number.
void blockedGemm(const TileKernels &kernels, const std::function<std::optional<Product>()> &next);

/// For factors that are in the cache and consist of words, as a `Copy` leaves them. Copying them again would cost as
/// much as the matmul. `b` is not transposed, and its rows are read up to whole vectors.
void smallGemm(const TileKernels &kernels, const Product &product);

} // namespace fsdpc::cpu
