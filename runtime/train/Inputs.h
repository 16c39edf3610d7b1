#pragma once

// What a run reads, and whether a resumed run reads the same.

#include "runtime/checkpoint/Index.h"
#include "runtime/checkpoint/Weights.h"
#include "runtime/data/Loader.h"
#include "runtime/train/Options.h"

namespace fsdpc {

/// The names of the program's frozen models.
std::set<std::string> frozenModelsOf(const Manifest &manifest);

/// Where the flags say that the trained model's weights are or, with a name, a frozen model's.
WeightsRequest weightsRequestFor(const Options &options, const std::string &frozenModel);

/// Collective. The digests for a run's checkpoints to hold. `resumed` is the checkpoint that the run starts from, or
/// null. It throws if that one was trained on other data or from other weights, unless a flag allows it.
InputDigests identifyInputs(Trainer &trainer, const Loader &loader, const Options &options,
                            const CheckpointIndex *resumed);

} // namespace fsdpc
