#pragma once

// The operators that the CPU device runs itself: those that ATen runs slowly, or only into a
// temporary. Each is a `Kernel`, and takes the arguments of the operator of that name.

#include "runtime/device/Device.h"
#include "runtime/device/cpu/kernels/Gemm.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace fsdpc::cpu {

/// `mm` and `bmm`.
bool matmul(Gemm gemm, const KernelCall &call);
/// `addmm` and `baddbmm`.
bool addMatmul(Gemm gemm, const KernelCall &call);
/// `_grouped_mm`. Rows after the last group are zeros.
bool groupedMatmul(Gemm gemm, const KernelCall &call);

/// A `Multiply`, in float32 whatever the dtypes.
void multiplyInFloat(Gemm gemm, const at::Tensor &out, const at::Tensor &a, const at::Tensor &b, bool adds);
/// A `RowLoss`. It overwrites the logits in any case.
void rowLoss(const at::Tensor &logits, const at::Tensor &labels, int64_t ignored, bool wantsGradient,
             const at::Tensor &losses);

/// (query, key, value, `AttentionOptions`) -> (out, logsumexp, seed), on tensors of
/// [batch, heads, tokens, width]. Several query heads may share a head of keys and values.
bool attention(const KernelCall &call);
/// (grad, query, key, value, out, logsumexp, seed, `AttentionOptions`) -> three gradients.
bool attentionBackward(const KernelCall &call);

bool dropout(const KernelCall &call);
bool dropoutBackward(const KernelCall &call);

bool embeddingBackward(const KernelCall &call);

/// Runs a kernel for float32 on tensors of 16 bits, through temporaries. Each result is rounded once.
bool inFloat(const Kernel &kernel, const KernelCall &call);

/// Squares are summed by chunk, and the chunks in order, so the number of threads changes nothing.
inline constexpr int64_t kUpdateChunkElements = 1 << 14;
/// Runs the ranges' kernels on all threads, and returns `sum` plus the squares of the scaled gradients.
double update(std::span<const UpdateRange> ranges, double scale, double sum = 0);

} // namespace fsdpc::cpu
