#pragma once

// The optimizers' arithmetic, free of any device so that every device can share it.

#include <c10/core/ScalarType.h>

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define FSDPC_SHARED __host__ __device__ __forceinline__
#else
#define FSDPC_SHARED [[gnu::always_inline]] inline
#endif

namespace fsdpc {

enum class UpdateRule : uint8_t {
  Adam,
  /// A step against the gradient itself.
  Plain,
  Momentum,
  /// Leaves the step that `Momentum` would take in place of the gradient, and the weights alone.
  Direction,
};

/// What one step does to each element of one parameter.
template <typename Real> struct UpdateCoefficients {
  /// Of the weight: what is left of it, and how much of it joins the gradient.
  Real decay = 1;
  Real l2 = 0;
  Real stepSize = 0;
  /// The first moment, and the second, become keep * itself + take * the gradient or its square.
  Real keepFirst = 0;
  Real takeFirst = 0;
  Real keepSecond = 0;
  Real takeSecond = 0;
  /// Adam's divisor is correction * sqrt(second) + eps.
  Real correction = 0;
  Real eps = 0;
  /// With momentum, the direction is this mix of the gradient and the first moment.
  Real ofGradient = 0;
  Real ofFirst = 0;

  template <typename Other> FSDPC_SHARED UpdateCoefficients<Other> as() const {
    const auto cast = [](Real value) { return static_cast<Other>(value); };
    return {cast(decay),      cast(l2),         cast(stepSize), cast(keepFirst),  cast(takeFirst), cast(keepSecond),
            cast(takeSecond), cast(correction), cast(eps),      cast(ofGradient), cast(ofFirst)};
  }

  FSDPC_SHARED Real withDecay(Real gradient, Real weight) const {
    return l2 != 0 ? gradient + (l2 * weight) : gradient;
  }

  FSDPC_SHARED Real adamDirection(Real gradient, Real &first, Real &second) const {
    first += takeFirst * (gradient - first);
    second = (keepSecond * second) + (takeSecond * gradient * gradient);
    return first / ((std::sqrt(second) * correction) + eps);
  }

  FSDPC_SHARED Real momentumDirection(Real gradient, Real &first) const {
    first = (keepFirst * first) + (takeFirst * gradient);
    return (ofGradient * gradient) + (ofFirst * first);
  }

  FSDPC_SHARED Real moved(Real weight, Real direction) const { return (weight * decay) - (stepSize * direction); }
};

/// All of a parameter's update that changes from step to step. It lies in device memory, where a replayed step finds
/// it.
struct UpdateStep {
  UpdateRule rule = UpdateRule::Plain;
  UpdateCoefficients<double> coefficients = {};
};

/// This rank's part of one parameter that has a gradient. All but the weights are at least float32.
struct UpdateRange {
  const UpdateStep *step = nullptr;
  c10::ScalarType dtype = c10::ScalarType::Float;
  int64_t elements = 0;
  void *weights = nullptr;
  void *gradients = nullptr;
  void *first = nullptr;
  void *second = nullptr;
  /// For weights of 16 bits: the values that they are the rounding of.
  float *master = nullptr;
  /// For float32 weights, or null. An update that writes a weight also writes its rounding here.
  c10::BFloat16 *rounded = nullptr;
};

/// Where a weight is not its master's rounding, because it is new or the user wrote it, the weight
/// counts. So nothing ever has to keep the two in step.
template <typename Narrow> FSDPC_SHARED float unrounded(Narrow weight, float master) {
  return Narrow(master).x == weight.x ? master : static_cast<float>(weight);
}

/// What gradients are multiplied by. The numbers pointed to are in device memory.
struct GradientScale {
  /// The gradients are sums of so many. With 0 they count as 0; without it, as they are.
  const double *count = nullptr;
  /// The sum of the squares of the whole model's divided gradients, for the two fields after it.
  const double *squares = nullptr;
  /// 0 for no clipping.
  double maxNorm = 0;
  /// With it, the step is skipped unless both this and the squares are finite.
  const double *loss = nullptr;
  /// With it, the step is skipped unless it is 0.
  const double *failures = nullptr;

  FSDPC_SHARED bool skips() const {
    return (failures != nullptr && *failures != 0) ||
           (loss != nullptr && !(std::isfinite(*loss) && std::isfinite(*squares)));
  }

  FSDPC_SHARED double factor() const {
    // The addend is that of torch.nn.utils.clip_grad_norm_. A NaN norm spreads, as it does there.
    const double clip = maxNorm != 0 ? maxNorm / (std::sqrt(*squares) + 1e-6) : 1;
    const double divisor = count != nullptr ? *count : 1;
    return (clip > 1 ? 1 : clip) * (divisor != 0 ? 1 / divisor : 0);
  }
};

} // namespace fsdpc
