#pragma once

#include <ATen/core/Tensor.h>

#include <map>

namespace fsdpc::cuda {

enum class AttentionKernel : uint8_t { Cudnn, Flash, Efficient };

/// What forward and backward share. The tensors are [batch, heads, tokens, width], and `mask` may be undefined.
struct AttentionProblem {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;
  double dropout = 0;
  bool isCausal = false;
  double scale = 1;
};

/// Asks ATen which kernel `scaled_dot_product_attention` would train with on the current GPU.
class AttentionChoice {
public:
  /// No mask is built for more than `tileQueries` queries at once, unless the program holds a dense one itself.
  explicit AttentionChoice(int64_t tileQueries = 512) : tileQueries_(tileQueries) {}

  int64_t tileQueries() const { return tileQueries_; }
  /// The first answer for a problem's shapes and options is kept. So backward gets its forward's kernel, and with it
  /// the same dropout mask, even if PyTorch's switches change in between.
  AttentionKernel kernelFor(const AttentionProblem &problem);
  /// Whether flash attention may run a problem that has no mask, even if another kernel would come first.
  bool allowsFlash(const AttentionProblem &problem);

private:
  int64_t tileQueries_;
  std::map<std::pair<std::vector<int64_t>, double>, AttentionKernel> answers_;
};

} // namespace fsdpc::cuda
