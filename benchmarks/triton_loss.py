"""Cross-entropy in Triton, as the peer of our loss kernel: an online softmax that leaves the gradient in place.

Rows are padded to a multiple of 16 logits, so that every access is a vector. Only a row's last block is masked, and the
label's element is corrected once, after the loop.
"""
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201

import triton
import triton.language as tl


@triton.jit
def accumulate(x, maximum, total):
    following = tl.maximum(maximum, tl.max(x))
    return following, total * tl.exp(maximum - following) + tl.sum(tl.exp(x - following))


@triton.jit
def cross_entropy(logits, labels, losses, pitch, in_blocks, CLASSES: tl.constexpr, BLOCK: tl.constexpr):
    """`in_blocks` is the number of a row's logits that lie in whole blocks."""
    number, column = tl.program_id(0), tl.arange(0, BLOCK)
    row = logits + number.to(tl.int64) * pitch
    label = tl.load(labels + number)
    counts = label != -100
    picked = tl.load(row + label, counts, 0).to(tl.float32)

    last = in_blocks + column
    tail = tl.where(last < CLASSES, tl.load(row + last, last < pitch).to(tl.float32), -float("inf"))
    maximum, total = accumulate(tail, -3e38, 0.0)
    for start in range(0, in_blocks, BLOCK):
        maximum, total = accumulate(tl.load(row + start + column).to(tl.float32), maximum, total)
    tl.store(losses + number, tl.where(counts, maximum - picked + tl.log(total), 0))

    share = counts.to(tl.float32) / total
    tl.store(row + last, tl.exp(tail - maximum) * share, last < pitch)
    for start in range(0, in_blocks, BLOCK):
        tl.store(row + start + column, tl.exp(tl.load(row + start + column).to(tl.float32) - maximum) * share)
    tl.debug_barrier()
    tl.store(row + label, tl.exp(picked - maximum) * share - 1, counts)
