#pragma once

#include "runtime/checkpoint/Digest.h"
#include "runtime/exec/Trainer.h"

#include <filesystem>
#include <set>

namespace fsdpc {

struct WeightsRequest {
  /// Later ones replace what earlier ones hold.
  std::vector<std::filesystem::path> paths;
  /// Whose tensors to read: a frozen model's or, if empty, the trained one's.
  std::string frozenModel = {};
  bool allowsMissing = false;
  bool allowsUnused = false;
  /// Whether the files are the trained model's too, and so must hold the frozen one under its name, as an export does.
  bool needsModelName = false;
  /// Tensors that count as missing, and not as an error, where the files have them in another shape.
  std::set<std::string> reshaped = {};
};

struct WeightsOutcome {
  /// The model's tensors that the files lack, and the reverse.
  std::vector<std::string> missing;
  std::vector<std::string> unused;
  /// Of the start of each tensor, which is the same for ranks that read the same weights.
  size_t digest = 0;
};

/// Reads this rank's part of each parameter, and the buffers. Every name, dtype and shape is checked
/// first. Any one name of a tied tensor will do, floats are converted, and the names may all lack or
/// all have a prefix, as between a Hugging Face model and its base. No other rank is involved.
WeightsOutcome loadWeights(Trainer &trainer, const WeightsRequest &request);

/// A term of the digest of the tensors that `loadWeights` would read, whichever files hold them, if there are any.
std::optional<uint64_t> weightsDigestTerm(Trainer &trainer, const WeightsRequest &request, DigestShare share);

/// The tensors of a file that `saveWeights` writes.
std::vector<TensorInfo> savedTensorsOf(const State &state);

/// Collective. Rank 0 writes the whole model, with each tied tensor under its first name only.
void saveWeights(Trainer &trainer, const std::filesystem::path &path);

} // namespace fsdpc
