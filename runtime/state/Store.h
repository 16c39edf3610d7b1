#pragma once

#include "runtime/support/Dtype.h"

#include <fsdpc/program_abi.h>

#include <array>
#include <cstdint>
#include <set>
#include <string_view>

namespace fsdpc {

/// The kinds of value that a rank keeps for each element of its shards.
enum class Store : uint8_t {
  Weights = FSDPC_STATE_WEIGHTS,
  Averages = FSDPC_STATE_EXP_AVG,
  AverageSquares = FSDPC_STATE_EXP_AVG_SQ,
  Momentum = FSDPC_STATE_MOMENTUM_BUFFER,
  Master = FSDPC_STATE_MASTER,
  Gradients,
  /// The weights in bfloat16, for the segments that have such a copy.
  Rounded,
};
inline constexpr std::array kStores = {Store::Weights, Store::Averages,  Store::AverageSquares, Store::Momentum,
                                       Store::Master,  Store::Gradients, Store::Rounded};
inline constexpr std::array kOptimizerStores = {Store::Averages, Store::AverageSquares, Store::Momentum, Store::Master};

/// As checkpoints and state dicts name it.
constexpr std::string_view nameOf(Store store) {
  constexpr std::array<std::string_view, kStores.size()> kNames = {
      "weights", "exp_avg", "exp_avg_sq", "momentum_buffer", "master", "gradients", "rounded"};
  return kNames.at(static_cast<size_t>(store));
}

inline Dtype dtypeIn(Store store, Dtype weights) {
  if (store == Store::Rounded)
    return Dtype::BFloat16;
  return store == Store::Weights ? weights : gradientDtypeOf(weights);
}

/// Where the optimizer stands with one parameter.
struct OptimizerRecord {
  /// How often it has been updated.
  int64_t steps = 0;
  /// Those of `kOptimizerStores` that hold values for it. The others hold zeros.
  std::set<Store> stores = {};

  /// With the weights first: all that a checkpoint holds of the parameter.
  std::set<Store> withWeights() const {
    std::set<Store> all = stores;
    all.insert(Store::Weights);
    return all;
  }
};

} // namespace fsdpc
