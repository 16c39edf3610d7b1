"""The types of the commands' flags."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path


def is_hub_name(text: str) -> bool:
    """OWNER/NAME, unless it looks like a mistyped path, which must not fetch a stranger's data."""
    is_file_name = re.search(
        r"\.(txt|md|jsonl?|jsonlines|jl|ndjson|[ct]sv|parquet|arrow|gz|bz2|xz|zst)$", text, re.IGNORECASE
    )
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and not is_file_name and not Path(text).parent.exists()


def whole(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def positive(text: str) -> int:
    if whole(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _ranged(is_allowed: Callable[[float], bool], description: str) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not is_allowed(float(text)):
            raise argparse.ArgumentTypeError(f"{text!r} is not {description}")
        return float(text)

    return number


above_zero = _ranged(lambda value: 0 < value < 1e12, "a number above 0 and below 1e12")
amount = _ranged(lambda value: 0 <= value < math.inf, "0 or more")
share = _ranged(lambda value: 0 <= value < 1, "at least 0 and below 1")
