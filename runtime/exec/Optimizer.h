#pragma once

#include "runtime/exec/Rules.h"

namespace fsdpc {

/// One program's update of this rank's shards, as its rules describe it.
///
/// What it queues depends on a step's settings only through a table in device memory and through
/// `variant`, so a recorded update serves later steps.
class Optimizer {
public:
  /// `kernels` must outlive it.
  Optimizer(const Program &program, State &state, const std::map<std::string, UpdateKernel> &kernels);

  /// For each of the manifest's states, its number among the declared.
  const std::vector<size_t> &states() const { return rules_.states(); }
  /// Whether the update calls operators, which may fail on one rank's data. Kernels cannot.
  bool mayFail() const;
  /// A step that updates early needs none.
  void provideGradients();

  /// These follow which of the parameters that the model may skip this rank's micro-batches have used. `sizes` is the
  /// table that one has left.
  void forgetUses() { uses_.assign(manifest_.parameters.size(), '0'); }
  void noteUses(std::span<const int64_t> sizes);

  /// Collective. Evaluates the rules for the next step, and gives memory to the state that they touch. The changes of
  /// the last step must have been committed. If the model may skip parameters, the micro-batches must have run.
  void prepare(Communicator &communicator, const StepSettings &settings);
  /// Stands for which applications apply.
  uint64_t variant() const { return std::hash<std::vector<bool>>()(rules_.applies()); }
  /// What the step changes on the host, should it not be skipped.
  const StepChanges &changes() const { return rules_.changes(); }
  /// Queues the copy of this step's table.
  void uploadTable();
  /// One for each trained parameter of which this rank has a part.
  const std::vector<UpdateRange> &rangesIn(size_t segment) const { return ranges_[segment]; }

  // What the functions of these names in fsdpc/program_abi.h do. The last two queue work on the compute stream.
  const double *guard() const { return table_.const_data_ptr<double>(); }
  const double *numbers(size_t application) const { return guard() + rules_.applications()[application].firstNumber; }
  bool applies(size_t application) const { return rules_.applies()[application]; }
  void gradientSquares(std::span<const int64_t> segments, const double *scale, double *squares);
  void step(std::span<const int64_t> segments, const double *scale, const double *skip, double *squares);

private:
  /// Without an application, the range only has the gradient.
  UpdateRange rangeOf(size_t parameter, std::optional<size_t> application) const;
  /// Collective. The parameters that no rank has used.
  std::set<size_t> findUnused(Communicator &communicator) const;
  void listRanges();
  std::vector<UpdateRange> rangesIn(std::span<const int64_t> segments, bool applies) const;
  /// Without `applies`, it only sums the squares.
  void run(std::span<const int64_t> segments, bool applies, const double *scale, const double *skip, double *squares);
  /// The same for segments that the host updates, adding to `*squares`.
  void runOnHost(std::span<const int64_t> segments, bool applies, const double *scale, const double *skip,
                 double *squares);

  const Manifest &manifest_;
  State &state_;
  Device &device_;
  const std::map<std::string, UpdateKernel> &kernels_;
  /// The CPU's form of each of `kernels_`, if a GPU's host updates.
  std::map<const UpdateKernel *, UpdateKernel> hostKernels_;
  Rules rules_;
  /// A digit for each parameter.
  std::string uses_;
  /// The rules' numbers.
  at::Tensor table_;
  /// By segment, for the applications that applied when they were listed.
  std::vector<std::vector<UpdateRange>> ranges_;
  /// With the state's arrangement at that time.
  std::optional<std::pair<std::vector<bool>, uint64_t>> listedFor_;
};

/// The least that a rank's device holds while it trains with a program: shards, the state of the rules that always
/// apply, the arena and perhaps gradients.
int64_t plannedBytes(const Manifest &manifest);

} // namespace fsdpc
