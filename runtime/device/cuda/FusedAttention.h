#pragma once

// One call of one of ATen's fused attention kernels.

#include "runtime/device/cuda/AttentionChoice.h"
#include "runtime/device/cuda/AttentionPlan.h"

namespace fsdpc::cuda {

/// What forward gives, and backward takes.
struct AttentionOutputs {
  at::Tensor out;
  /// [batch, heads, queries].
  at::Tensor logSumExp;
  /// The random state. The memory-efficient kernel has it on the host, except during a capture.
  at::Tensor seed = {};
  at::Tensor offset = {};
};

/// The gradients of the queries, the keys and the values.
using AttentionGradients = std::array<at::Tensor, 3>;

/// A problem in the form that its kernel takes. Results may have padded widths and repeated heads; see `shapedAs`.
class FusedAttention {
public:
  FusedAttention(AttentionProblem problem, AttentionKernel kernel);
  /// Flash attention over the plan's sequences, with its window.
  FusedAttention(AttentionProblem problem, Sequences sequences, const AttentionOptions &options);

  AttentionKernel kernel() const { return kernel_; }
  AttentionOutputs forward() const;
  /// The output's gradient as `backward` takes it.
  at::Tensor prepareGradient(const at::Tensor &gradient) const;
  /// `saved.out` is from `prepareOutput`.
  AttentionGradients backward(const at::Tensor &gradient, const AttentionOutputs &saved) const;

private:
  void makeCudnnBias();
  void makeEfficientBias();
  AttentionOutputs forwardOverSequences() const;
  AttentionGradients backwardOverSequences(const at::Tensor &gradient, const AttentionOutputs &saved) const;

  AttentionProblem p_;
  AttentionKernel kernel_;
  /// What is added to the scores.
  at::Tensor bias_;
  /// For cuDNN with a mask, the queries whose output must be 0. Its finite bias would let them see every key.
  at::Tensor seesNoKey_;
  /// Only variable-length flash attention has these. Without it, the starts are undefined.
  Sequences sequences_;
  std::optional<int64_t> before_;
  std::optional<int64_t> after_;
};

} // namespace fsdpc::cuda
