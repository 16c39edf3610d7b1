#pragma once

// A checkpoint's manifest. docs/formats.md describes the format.

#include "runtime/checkpoint/Nonfinite.h"
#include "runtime/state/Settings.h"
#include "runtime/support/Error.h"

#include <filesystem>

namespace fsdpc {

inline constexpr int64_t kCheckpointVersion = 2;
/// Each block of a piece has its own checksum, so a rank verifies little more than it reads.
inline constexpr int64_t kChecksumBlockBytes = int64_t{4} << 20;

/// The files are not what was saved. An older checkpoint may still be whole.
class DamagedCheckpoint : public Error {
public:
  using Error::Error;
};

std::string checksumOf(std::span<const std::byte> bytes);

// The keys of pieces.
inline constexpr std::string_view kStatePrefix = "state/";
inline constexpr std::string_view kBufferPrefix = "buffer/";
inline constexpr std::string_view kBlobPrefix = "blob/";
inline std::string keyOfWeights(const TensorInfo &parameter) { return "weights/" + parameter.name(); }
inline std::string keyOfState(const std::string &key, const TensorInfo &parameter) {
  return concat(kStatePrefix, key, "/", parameter.name());
}

/// Consecutive bytes of one tensor, in one rank's file.
struct SavedPiece {
  int64_t firstByte = 0;
  int64_t bytes = 0;
  int64_t fileOffset = 0;
  std::vector<std::string> checksums;
};

struct SavedFile {
  int64_t bytes = 0;
  int64_t headerBytes = 0;
  std::string headerChecksum;
  std::map<std::string, SavedPiece> pieces;
  /// A manifest may lack it; `CheckpointReader::findNonfinite` then reads the pieces.
  std::optional<Nonfinite> nonfinite = std::nullopt;
};

/// Declared state that was present.
struct SavedState {
  std::string key;
  Dtype dtype = Dtype::Float;
  Shape shape;
  /// Host state is in the manifest itself, and has no pieces.
  std::optional<double> value;
};

struct SavedParameter : TensorInfo {
  int64_t updates = 0;
  std::vector<SavedState> states;
  /// Whether its weights have been left out, because they never changed.
  bool isOmitted = false;

  /// Its weights and its device state, each named by the key of its pieces.
  std::vector<TensorInfo> storedTensors() const;
};

struct SavedBuffer : TensorInfo {
  bool isInStateDict = true;
};

struct SavedGroup {
  GroupSettings settings;
  std::vector<std::string> parameters;
};

/// Where an executable is in its data. It counts samples, so it means the same on any ranks.
struct DataPosition {
  int64_t position = 0;
  int64_t globalBatch = 0;
  /// In the data file.
  int64_t samples = 0;
  bool shuffle = true;
};

/// An executable's: the step from which each program runs, and the parameters that it does not train.
using FreezeSchedule = std::map<int64_t, std::vector<std::string>>;

/// What an executable's flags said about the updates, beside the groups' settings.
struct Recipe {
  LrSchedule schedule;
  Guard guard;
};

/// The training that one trainer or executable did, from its start or from a load up to a step.
struct Attempt {
  std::string id;
  int64_t lastStep = 0;
};

/// The attempts that led to a state, oldest first. The last one names the state itself.
using Lineage = std::vector<Attempt>;

/// Whether a lineage leads through the state that `state` names.
bool passesThrough(const Lineage &lineage, const Attempt &state);

/// An executable's: the digests of its "data", its first "weights" and each "frozen/NAME".
using InputDigests = std::map<std::string, std::string>;

struct CheckpointIndex {
  int64_t step = 0;
  uint64_t seed = 0;
  std::optional<DataPosition> data;
  std::optional<Recipe> recipe;
  FreezeSchedule freezeSchedule;
  std::vector<SavedGroup> groups;
  std::vector<SavedParameter> parameters;
  std::vector<SavedBuffer> buffers;
  std::map<std::string, std::string> attachments;
  /// By rank.
  std::vector<SavedFile> files;
  InputDigests inputs;
  /// Never empty. If the manifest does not record one, it is a single attempt whose id is the manifest's checksum.
  Lineage lineage;
  bool recordsLineage = true;
  /// That of the files. An older manifest is migrated as it is read.
  int64_t version = kCheckpointVersion;

  /// Throws `DamagedCheckpoint`, or a plain `Error` for a version that is too new.
  static CheckpointIndex read(const std::filesystem::path &folder);
  /// What the folder gives as its manifest's checksum, unverified.
  static std::string readChecksum(const std::filesystem::path &folder);
  void write(const std::filesystem::path &folder) const;
};

/// "rank-00003.safetensors"
std::string fileNameOf(size_t rank);

// As JSON, in the form that they have in the manifest.
std::string formatFile(const SavedFile &file);
SavedFile parseFile(const std::string &text);
std::string formatNonfinite(const Nonfinite &nonfinite);
Nonfinite parseNonfinite(const std::string &text);
std::string formatGroups(const std::vector<SavedGroup> &groups);
std::vector<SavedGroup> parseGroups(const std::string &text);

} // namespace fsdpc
