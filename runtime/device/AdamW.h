#pragma once

// AdamW's arithmetic, free of any device so that every device can share it.

#include <cmath>
#include <cstdint>

namespace fsdpc {

/// What one step does to each element of one parameter.
struct AdamWCoefficients {
  float decay = 1;
  float oneMinusBeta1 = 0;
  float beta2 = 0;
  float oneMinusBeta2 = 0;
  float stepSize = 0;
  float inverseCorrection2 = 0;
  float eps = 0;

  /// `step` counts from 1.
  static AdamWCoefficients at(int64_t step, double lr, double beta1, double beta2, double eps, double weightDecay) {
    const auto steps = static_cast<double>(step);
    return {.decay = static_cast<float>(1 - (lr * weightDecay)),
            .oneMinusBeta1 = static_cast<float>(1 - beta1),
            .beta2 = static_cast<float>(beta2),
            .oneMinusBeta2 = static_cast<float>(1 - beta2),
            .stepSize = static_cast<float>(lr / (1 - std::pow(beta1, steps))),
            .inverseCorrection2 = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, steps))),
            .eps = static_cast<float>(eps)};
  }

  void apply(float gradient, float &weight, float &average, float &averageSquare) const {
    average += oneMinusBeta1 * (gradient - average);
    averageSquare = (beta2 * averageSquare) + (oneMinusBeta2 * gradient * gradient);
    weight = (weight * decay) - (stepSize * average / ((std::sqrt(averageSquare) * inverseCorrection2) + eps));
  }
};

/// This rank's part of one parameter that has a gradient.
struct AdamWRange {
  float *weights = nullptr;
  const float *gradients = nullptr;
  float *averages = nullptr;
  float *averageSquares = nullptr;
  int64_t elements = 0;
  AdamWCoefficients coefficients;
};

} // namespace fsdpc
