"""SwiGLU, RMSNorm and rotary embeddings in Triton, as the peers of the generated kernels.

Each computes what the kernel beside it does. Row lengths are constants, and rows are neither masked nor read twice
where the sizes allow it. With `T` as bf16, a kernel rounds about where Hugging Face's code does. With float32, it
rounds only its results.
"""
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl


@triton.jit
def swiglu_forward(gate, up, out, count, BLOCK: tl.constexpr, T: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < count
    g = tl.load(gate + i, inside).to(tl.float32)
    tl.store(out + i, (g * tl.sigmoid(g)).to(T) * tl.load(up + i, inside).to(T), inside)


@triton.jit
def swiglu_backward(d_out, gate, up, d_gate, d_up, count, BLOCK: tl.constexpr, T: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < count
    d = tl.load(d_out + i, inside).to(T)
    g = tl.load(gate + i, inside).to(tl.float32)
    d_silu = (d * tl.load(up + i, inside).to(T)).to(tl.float32)
    sigmoid = tl.sigmoid(g)
    silu = g * sigmoid
    tl.store(d_up + i, d * silu.to(T), inside)
    tl.store(d_gate + i, d_silu * (silu * (1 - sigmoid) + sigmoid), inside)


@triton.jit
def norm_forward(residual, branch, weight, total, scales, out, WIDTH: tl.constexpr, T: tl.constexpr):
    """Adds a branch to the residual stream, and normalises the sum."""
    row, column = tl.program_id(0), tl.arange(0, WIDTH)
    i = row * WIDTH + column
    x = tl.load(residual + i).to(T) + tl.load(branch + i).to(T)
    w = tl.load(weight + column).to(T)
    tl.store(total + i, x)
    x = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + 1e-6)
    tl.store(scales + row, scale)
    tl.store(out + i, (x * scale).to(T) * w)


@triton.jit
def norm_backward(
    d_gate, d_up, total, scales, d_residual, weight, d_total, d_weights, rows, WIDTH: tl.constexpr, T: tl.constexpr
):
    """Sums the gradients of two projections. Each program leaves its rows' part of the weight's gradient."""
    column = tl.arange(0, WIDTH)
    w = tl.load(weight + column).to(T)
    d_weight = tl.zeros([WIDTH], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        i = row * WIDTH + column
        d = tl.load(d_gate + i).to(T) + tl.load(d_up + i).to(T)
        passed = tl.load(d_residual + i).to(T)
        scale = tl.load(scales + row)
        normed = tl.load(total + i).to(tl.float32) * scale
        d_weight += (d * normed.to(T)).to(tl.float32)
        weighted = (d * w).to(tl.float32)
        d_x = (weighted - normed * (tl.sum(weighted * normed) / WIDTH)) * scale
        tl.store(d_total + i, passed + d_x.to(T))
    tl.store(d_weights + tl.program_id(0) * WIDTH + column, d_weight)


@triton.jit
def rotate(
    x,
    cos,
    sin,
    out,
    LENGTH: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BACKWARD: tl.constexpr,
    T: tl.constexpr,
):
    """A program takes all heads of one token, which share its row of each table."""
    token, column = tl.program_id(0), tl.arange(0, HALF)[None, :]
    angle = (token % LENGTH) * 2 * HALF + column
    i = (token * HEADS + tl.arange(0, HEADS)[:, None]) * 2 * HALF + column
    low, high = tl.load(x + i).to(T), tl.load(x + i + HALF).to(T)
    cos_low, cos_high = tl.load(cos + angle).to(T), tl.load(cos + angle + HALF).to(T)
    sin_low, sin_high = tl.load(sin + angle).to(T), tl.load(sin + angle + HALF).to(T)
    if BACKWARD:
        tl.store(out + i, low * cos_low + high * sin_high)
        tl.store(out + i + HALF, high * cos_high - low * sin_low)
    else:
        tl.store(out + i, low * cos_low - high * sin_low)
        tl.store(out + i + HALF, high * cos_high + low * sin_high)
