#pragma once

#include "runtime/exec/Executor.h"
#include "runtime/exec/RankPool.h"

namespace fsdpc {

class Trainer;

/// One rank's part in one run of a module call. `fsdpc_run` describes the fields.
struct Call {
  int64_t program = 0;
  std::vector<int64_t> dims = {};
  bool isIdle = false;
  uint64_t seed = 0;
  std::span<std::byte> saved = {};
};

/// Runs module calls on the caller's tensors. It keeps nothing between a forward and its backward.
class ModuleCalls {
public:
  explicit ModuleCalls(Trainer &trainer) : trainer_(trainer) {}

  /// These involve no other rank. The first returns the program's number.
  int64_t load(const std::shared_ptr<const Program> &program);
  int64_t savedBytes(const Call &call) const;

  /// These are collective. After an `AgreedError` the trainer still works, but backward may have spoilt the gradients.
  void forward(const Call &call, const Batch &inputs, const Batch &outputs);
  void backward(const Call &call, bool adds, const Batch &ofOutputs, const Batch &ofInputs);

private:
  /// Null if there is no such program.
  Executor *find(int64_t program) const;
  /// The program's table of sizes. It throws if the dimensions are out of range.
  std::vector<int64_t> sizesOf(const Call &call) const;
  /// Where each saved tensor starts, and then where the last ends.
  std::vector<int64_t> savedOffsets(const Call &call) const;
  void checkSaved(const Call &call) const;
  /// Returns where the turn's dimensions are saved, if they are.
  std::span<std::byte> appendSaved(const Call &call, int64_t turn, std::vector<void *> &addresses) const;

  /// One rank's call, on which its pool works.
  struct Turn {
    int64_t number;
    /// Null if the pool is idle.
    const RankPool::Work *work;
    /// The caller's tensors if the call is this rank's, and otherwise scratch buffers.
    const std::vector<void *> &results;
  };
  /// Collective. Calls `run` for each turn, even after one has thrown.
  void runTurns(const Call &call, const std::string &name, const std::optional<BoundBatch> &own,
                std::span<const ValueInfo> results, const std::vector<void *> &ownResults,
                const std::function<void(const Turn &)> &run);
  void append(const Call &call, std::span<const ValueInfo> expected, const Batch &tensors,
              std::vector<void *> &addresses) const;

  Trainer &trainer_;
  std::vector<Executor *> programs_;
};

} // namespace fsdpc
