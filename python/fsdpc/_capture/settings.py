"""The options of a step that are not the optimizer's."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

PRECISIONS = ("fp32", "bf16", "bf16-params")


@dataclass(frozen=True)
class Guard:
    """What a step does about a large gradient, or one that is not finite."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool = False

    @staticmethod
    def checked(max_grad_norm: float | None, skip_nonfinite: bool) -> Guard:
        if max_grad_norm is not None and not (isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0):
            raise ValueError(f"max_grad_norm must be None or a number above 0, not {max_grad_norm!r}")
        return Guard(None if max_grad_norm in (None, math.inf) else float(max_grad_norm or 0), bool(skip_nonfinite))


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be 'fp32', 'bf16' or 'bf16-params', not {precision!r}")
