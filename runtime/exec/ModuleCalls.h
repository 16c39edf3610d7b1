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
///
/// A pool's calls are all alive between forward and backward, which would undo what splitting them saves. So the saved
/// tensors hold one turn, and backward repeats the forward of the others from their inputs.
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
  /// Returns where the dimensions are saved, if they are.
  std::span<std::byte> appendSaved(const Call &call, std::vector<void *> &addresses) const;
  /// In a pool, these follow the saved tensors: the number of the turn that those hold, and the rank's own inputs.
  std::vector<std::span<std::byte>> keptForRepeats(const Call &call) const;
  void noteHeldTurn(const Call &call, int64_t turn) const;

  /// A function's results. Those of another rank's turn go to scratch buffers.
  struct Results {
    std::vector<void *> own = {};
    std::vector<void *> discarded = {};
    std::vector<at::Tensor> scratch = {};
  };
  void addScratch(std::span<const ValueInfo> values, Results &results) const;
  /// Collective. `prepare` runs only on a mesh, and may throw.
  RankPool::Turns takeTurns(const Call &call, const std::string &name, const std::function<void()> &prepare);
  /// Collective. These run one turn, for which at most one rank of the pool brings tensors, and return the error.
  std::string runForward(const Call &call, std::optional<BoundBatch> own, std::vector<void *> addresses);
  std::string runBackward(const Call &call, bool adds, std::optional<BoundBatch> own, std::span<void *const> results);
  void append(const Call &call, std::span<const ValueInfo> expected, const Batch &tensors,
              std::vector<void *> &addresses) const;

  Trainer &trainer_;
  std::vector<Executor *> programs_;
};

} // namespace fsdpc
