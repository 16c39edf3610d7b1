#include "runtime/device/cuda/Attention.h"

#include "runtime/device/LentResults.h"
#include "runtime/device/cuda/AttentionLayout.h"
#include "runtime/device/cuda/FusedAttention.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

namespace fsdpc::cuda {
namespace {

at::Tensor queriesOf(const Tile &tile, const at::Tensor &heads) {
  return heads.narrow(2, tile.firstQuery, tile.queries);
}
at::Tensor keysOf(const Tile &tile, const at::Tensor &heads) { return heads.narrow(2, tile.firstKey, tile.keys); }

/// What forward and backward share. Both come to the same plan and the same kernels.
class Planned {
public:
  /// `tensors` is (query, key, value).
  Planned(AttentionChoice &choice, bool isCapturing, std::span<const c10::IValue> tensors,
          const AttentionOptions &options)
      : choice_(choice), query_(prepareInput(tensors[0].toTensor())), key_(prepareInput(tensors[1].toTensor())),
        value_(prepareInput(tensors[2].toTensor())), plan_(options, query_, key_, choice.tileQueries(), isCapturing,
                                                           [&] { return choice.allowsFlash(problemWith(options)); }) {}

  double dropout() const { return plan_.options().dropout; }
  std::optional<int64_t> causalKeys() const { return plan_.causalKeys(); }
  const std::vector<Tile> &tiles() const { return plan_.tiles(); }

  /// The only call, where there are no tiles.
  FusedAttention whole() const {
    AttentionProblem problem = problemWith(plan_.options());
    if (const std::optional<int64_t> keys = plan_.causalKeys()) {
      problem.key = key_.narrow(2, 0, *keys);
      problem.value = value_.narrow(2, 0, *keys);
      problem.isCausal = true;
      return {problem, AttentionKernel::Flash};
    }
    if (const std::optional<Sequences> &sequences = plan_.sequences())
      return {problem, *sequences, plan_.options()};
    return {problem, choice_.kernelFor(problem)};
  }

  /// Tiles have many shapes, for each of which cuDNN would build a plan.
  FusedAttention of(const Tile &tile) const {
    AttentionProblem problem = problemWith(plan_.optionsFor(tile));
    problem.query = queriesOf(tile, query_);
    problem.key = keysOf(tile, key_);
    problem.value = keysOf(tile, value_);
    return {problem, AttentionKernel::Efficient};
  }

private:
  AttentionProblem problemWith(const AttentionOptions &options) const {
    return {query_, key_, value_, options.mask, options.dropout, options.isCausal, options.scale};
  }

  AttentionChoice &choice_;
  at::Tensor query_;
  at::Tensor key_;
  at::Tensor value_;
  AttentionPlan plan_;
};

/// Turns the two words that forward saved into the seed and offset that the kernel's backward takes.
std::pair<at::Tensor, at::Tensor> randomStateFor(AttentionKernel kernel, double dropout, const at::Tensor &words,
                                                 bool isCapturing, uint64_t seed) {
  if (kernel == AttentionKernel::Flash)
    return {words.view(at::kUInt64), words.view(at::kUInt64)[1]};
  // cuDNN takes every tensor to be aligned to 16 bytes.
  if (kernel == AttentionKernel::Cudnn)
    return {words[0], dropout > 0 ? words[1].clone() : words[0]};
  if (isCapturing)
    return {words[0], words[1]};
  // The call has its forward's key, so the host knows the state without asking the device.
  return {at::scalar_tensor(static_cast<int64_t>(seed), at::kLong), at::scalar_tensor(0, at::kLong)};
}

/// The kernels refuse empty tensors.
bool zeroIfEmpty(std::span<const c10::IValue> tensors, const KernelCall &call) {
  if (std::ranges::none_of(tensors.first(3), [](const c10::IValue &each) { return each.toTensor().numel() == 0; }))
    return false;
  for (const at::Tensor &result : call.results)
    result.zero_();
  return true;
}

void forwardInTiles(const Planned &planned, std::span<const at::Tensor> results) {
  for (const Tile &tile : planned.tiles()) {
    const AttentionOutputs outputs = planned.of(tile).forward();
    queriesOf(tile, results[0]).copy_(shapedAs(results[0], outputs.out));
    queriesOf(tile, results[1]).copy_(outputs.logSumExp);
  }
}

void backwardInTiles(const Planned &planned, const at::Tensor &gradient, const AttentionOutputs &saved,
                     std::span<const at::Tensor> results) {
  // Several tiles may see a key.
  const at::Tensor ofKeys = at::zeros(results[1].sizes(), results[1].options().dtype(at::kFloat));
  const at::Tensor ofValues = at::zeros(results[2].sizes(), ofKeys.options());
  const at::Tensor unused = at::scalar_tensor(0, at::kLong);
  for (const Tile &tile : planned.tiles()) {
    const FusedAttention fused = planned.of(tile);
    // No tile's random state was saved. The generator is where forward's was, so it gives the same ones again.
    AttentionOutputs part = planned.dropout() > 0 ? fused.forward() : AttentionOutputs{{}, {}, unused, unused};
    part.out = prepareOutput(queriesOf(tile, saved.out));
    part.logSumExp = queriesOf(tile, saved.logSumExp).contiguous();
    const auto [query, key, value] = fused.backward(fused.prepareGradient(queriesOf(tile, gradient)), part);
    queriesOf(tile, results[0]).copy_(shapedAs(results[0], query));
    keysOf(tile, ofKeys).add_(shapedAs(ofKeys, key));
    keysOf(tile, ofValues).add_(shapedAs(ofValues, value));
  }
  results[1].copy_(ofKeys);
  results[2].copy_(ofValues);
}

} // namespace

bool attention(AttentionChoice &choice, bool isCapturing, const KernelCall &call) {
  if (zeroIfEmpty(call.arguments, call))
    return true;
  const Planned planned(choice, isCapturing, call.arguments, AttentionOptions(call.arguments.subspan(3)));
  if (!planned.tiles().empty()) {
    forwardInTiles(planned, call.results);
    return true;
  }
  const FusedAttention fused = planned.whole();
  computeInto(call.results.first(2), [&] {
    const AttentionOutputs outputs = fused.forward();
    if (planned.dropout() > 0 && (isCapturing || fused.kernel() != AttentionKernel::Efficient)) {
      call.results[2][0].copy_(outputs.seed);
      call.results[2][1].copy_(outputs.offset);
    }
    return std::vector{shapedAs(call.results[0], outputs.out), outputs.logSumExp};
  });
  return true;
}

bool attentionBackward(AttentionChoice &choice, bool isCapturing, const KernelCall &call) {
  const auto &arguments = call.arguments;
  if (zeroIfEmpty(arguments.subspan(1), call))
    return true;
  const Planned planned(choice, isCapturing, arguments.subspan(1), AttentionOptions(arguments.subspan(7)));
  AttentionOutputs saved{arguments[4].toTensor(), arguments[5].toTensor()};
  if (!planned.tiles().empty()) {
    backwardInTiles(planned, arguments[0].toTensor(), saved, call.results);
    return true;
  }
  const FusedAttention fused = planned.whole();
  const at::Tensor gradient = fused.prepareGradient(arguments[0].toTensor());
  saved.out = prepareOutput(saved.out);
  std::tie(saved.seed, saved.offset) =
      randomStateFor(fused.kernel(), planned.dropout(), arguments[6].toTensor(), isCapturing, call.seed);
  if (const std::optional<int64_t> keys = planned.causalKeys()) {
    const AttentionGradients gradients = fused.backward(gradient, saved);
    call.results[0].copy_(shapedAs(call.results[0], gradients[0]));
    for (const size_t result : {1, 2}) {
      const at::Tensor &all = call.results[result];
      all.narrow(2, 0, *keys).copy_(shapedAs(all, gradients[result]));
      all.narrow(2, *keys, all.size(2) - *keys).zero_();
    }
    return true;
  }
  computeInto(call.results, [&] {
    const auto [query, key, value] = fused.backward(gradient, saved);
    return std::vector{shapedAs(call.results[0], query), shapedAs(call.results[1], key),
                       shapedAs(call.results[2], value)};
  });
  return true;
}

} // namespace fsdpc::cuda
