"""A user's Triton kernel."""

import torch
import triton
import triton.language as tl

BLOCK = 64


@triton.jit
def softsign(source, target, width, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + offsets, mask=offsets < count)
    tl.store(target + offsets, x / (width + tl.abs(x)), mask=offsets < count)


def launch(x, width):
    result = torch.empty_like(x)
    softsign[(triton.cdiv(x.numel(), BLOCK),)](x, result, width, x.numel(), BLOCK)
    return result
