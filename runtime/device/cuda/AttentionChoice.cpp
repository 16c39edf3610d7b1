#include "runtime/device/cuda/AttentionChoice.h"

#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <c10/core/GradMode.h>
#include <c10/util/env.h>

#include <cmath>

namespace fsdpc::cuda {
namespace {

at::SDPBackend askAten(const AttentionProblem &p) {
  // Some of ATen's conditions are those of backward, and apply only to tensors that need gradients.
  const c10::AutoGradMode training(true);
  const at::Tensor query = p.query.tensor_data().requires_grad_();
  return static_cast<at::SDPBackend>(
      at::_fused_sdp_choice(query, p.key, p.value, p.mask.defined() ? std::optional(p.mask) : std::nullopt, p.dropout,
                            p.isCausal, p.scale, /*enable_gqa=*/p.query.size(1) != p.key.size(1)));
}

/// Our own conditions, on top of ATen's.
bool mayUseCudnn(const AttentionProblem &p) {
  // PyTorch keeps minus infinity away from cuDNN, and a mask of numbers may hold it.
  const bool takesMask = !p.mask.defined() || (p.mask.scalar_type() == at::kBool && !p.isCausal);
  // PyTorch 2.16 has these two conditions and 2.11 has not, though they concern cuDNN itself. It draws dropout in
  // sixteenths, and before 9.26 its gradients can be non-finite at these lengths.
  const bool takesDropout = std::floor(p.dropout * 16) == p.dropout * 16;
  const bool takesKeys = p.isCausal || p.key.size(2) % 128 != 64;
  // With this experimental switch, backward expects another layout of `logsumexp`.
  return takesMask && takesDropout && takesKeys && c10::utils::check_env("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") != true;
}

/// Flash attention takes no mask. It aligns a causal one with the last key, and PyTorch with the first.
bool flashHidesTheSame(const AttentionProblem &p) {
  return !p.mask.defined() && (!p.isCausal || p.query.size(2) == p.key.size(2));
}

/// Whether flash attention can train on these heads on every GPU.
bool flashAlwaysTakes(const AttentionProblem &p) {
  const int64_t width = p.query.size(3);
  const bool takesWidth = width <= 192 || (width > 224 && width <= 256 && p.dropout == 0);
  return p.query.element_size() == 2 && takesWidth && p.value.size(3) == width;
}

AttentionKernel choose(const AttentionProblem &p, bool mayExpandMask) {
  const at::SDPBackend answer = askAten(p);
  if (answer == at::SDPBackend::cudnn_attention && mayExpandMask && mayUseCudnn(p))
    return AttentionKernel::Cudnn;
  if (answer == at::SDPBackend::efficient_attention)
    return AttentionKernel::Efficient;
  // Where PyTorch would store all scores, we still take a fused kernel, since the plan has no memory for them.
  const bool takesHeads = answer == at::SDPBackend::flash_attention || flashAlwaysTakes(p);
  return takesHeads && flashHidesTheSame(p) ? AttentionKernel::Flash : AttentionKernel::Efficient;
}

} // namespace

AttentionKernel AttentionChoice::kernelFor(const AttentionProblem &problem) {
  // cuDNN's bias has a row for each query, where the memory-efficient kernel's is broadcast as the mask is.
  const bool mayExpandMask =
      !problem.mask.defined() || problem.mask.stride(2) != 0 || problem.query.size(2) <= tileQueries_;
  std::vector<int64_t> facts = {static_cast<int64_t>(problem.query.scalar_type()),
                                problem.mask.defined() ? static_cast<int64_t>(problem.mask.scalar_type()) : -1,
                                static_cast<int64_t>(problem.isCausal), static_cast<int64_t>(mayExpandMask)};
  for (const at::Tensor *tensor : {&problem.query, &problem.key, &problem.value})
    facts.insert(facts.end(), tensor->sizes().begin(), tensor->sizes().end());
  std::pair key(std::move(facts), problem.dropout);
  if (const auto found = answers_.find(key); found != answers_.end())
    return found->second;
  return answers_.emplace(std::move(key), choose(problem, mayExpandMask)).first->second;
}

bool AttentionChoice::allowsFlash(const AttentionProblem &problem) {
  const AttentionKernel kernel = kernelFor(problem);
  return kernel == AttentionKernel::Flash || (kernel == AttentionKernel::Cudnn && flashAlwaysTakes(problem));
}

} // namespace fsdpc::cuda
