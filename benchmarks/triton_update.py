"""AdamW in Triton, as the peer of the generated update: with ATen's exact root and quotient, and a sum of squares."""
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl


@triton.jit
def adamw(
    gradients, weights, first, second, rounded, numbers, partials, count, ROUNDS: tl.constexpr, BLOCK: tl.constexpr
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = index < count
    scale, decay, rate = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    beta1, beta2, correction, eps = (
        tl.load(numbers + 3),
        tl.load(numbers + 4),
        tl.load(numbers + 5),
        tl.load(numbers + 6),
    )
    g = tl.load(gradients + index, exists, 0) * scale
    m = tl.load(first + index, exists) * beta1 + g * (1 - beta1)
    v = tl.load(second + index, exists) * beta2 + g * g * (1 - beta2)
    w = tl.load(weights + index, exists) * decay - rate * tl.div_rn(m, tl.sqrt_rn(v) * correction + eps)
    tl.store(first + index, m, exists)
    tl.store(second + index, v, exists)
    tl.store(weights + index, w, exists)
    if ROUNDS:
        tl.store(rounded + index, w.to(tl.bfloat16), exists)
    tl.store(partials + tl.program_id(0), tl.sum(g * g))
