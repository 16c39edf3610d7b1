"""Checks that the systems of a benchmark learned, and learned the same.

On fresh random tokens, a loss stays near the logarithm of the vocabulary whether or not the model trains. So a
run's last step takes the first step's batch again, and the check compares how far the loss of that batch fell.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

# As a share of the first loss. Weight decay alone, or another order of summation, moves a loss by far less.
MIN_FALL = 1e-4


@dataclass(frozen=True)
class Tolerance:
    """How far a system may differ from the reference: in each step's loss, and in the fall. Both are relative."""

    loss: float
    fall: float


FP32 = Tolerance(loss=1e-4, fall=0.01)
BF16 = Tolerance(loss=2**-8, fall=0.05)


def batch_numbers(steps: int) -> list[int]:
    """The batch that each step takes. The last step repeats the first one's."""
    return [*range(steps - 1), 0]


def mean_over_ranks(losses_of_ranks: Iterable[Sequence[float]]) -> list[float]:
    return [statistics.fmean(step) for step in zip(*losses_of_ranks, strict=True)]


def check_learning(losses: Mapping[str, Sequence[float]], reference: str, tolerance: Tolerance) -> None:
    """Exits unless every system's loss fell as far as the reference's. `losses` has each system's in each step."""
    falls = {system: curve[0] - curve[-1] for system, curve in losses.items()}
    print("The first batch's loss fell by", ", ".join(f"{f:.5f} ({s})" for s, f in falls.items()), file=sys.stderr)
    # Each condition is written so that NaN fails it.
    if not falls[reference] > MIN_FALL * losses[reference][0]:
        sys.exit(f"error: {reference} learned nothing: the first batch's loss fell by {falls[reference]:.3g}")
    for system, curve in losses.items():
        if not abs(falls[system] - falls[reference]) <= tolerance.fall * falls[reference]:
            sys.exit(
                f"error: the first batch's loss fell by {falls[system]:.5g} with {system}, "
                f"but by {falls[reference]:.5g} with {reference}"
            )
        for step, (own, expected) in enumerate(zip(curve, losses[reference], strict=True), start=1):
            if not abs(own - expected) <= tolerance.loss * expected:
                sys.exit(f"error: step {step}'s loss is {own:.7g} with {system}, but {expected:.7g} with {reference}")
