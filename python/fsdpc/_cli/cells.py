"""Reads the values of a record, as JSON, tables and spreadsheets store them."""

from __future__ import annotations

import ast
import contextlib
import json
import math
import re
import warnings
from typing import Any

from ..errors import Error

# A string or a closing brace, and the gap before the next element, where NumPy writes no comma.
_END_OF_ELEMENT = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|\})(\s+(?=[{'"]))?""")


def without_nans(values: dict[str, Any]) -> dict[str, Any]:
    """pandas writes NaN for a missing value."""
    return {key: None if isinstance(each, float) and math.isnan(each) else each for key, each in values.items()}


def string(values: Any, key: str, place: str, takes_numbers: bool = False) -> str:
    value = values.get(key) if isinstance(values, dict) else None
    if takes_numbers and isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Error(f"{place} has no string {key!r}")
    _check_encodes(value, repr(key), place)
    return value


def as_json(value: Any, what: str, place: str) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise Error(f"{place} has a value that JSON lacks: {error}. Store it as a string") from None
    _check_encodes(text, what, place)
    return text


def _check_encodes(text: str, what: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Error(f"{place} has half a surrogate pair in {what}") from None


def parsed(value: Any, key: str, place: str) -> Any:
    """Tables often hold nested values as JSON text, and `to_csv` writes them as Python prints them."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        # Python's parser raises MemoryError for what nests too deeply.
        with (
            contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError),
            warnings.catch_warnings(action="error"),
        ):
            return ast.literal_eval(_END_OF_ELEMENT.sub(lambda end: end[1] + ("," if end[2] else ""), value))
        raise Error(
            f"{place} has a string for {key!r} that is not JSON ({error}) or a Python literal. "
            "If to_csv wrote it, which prints nested lists as arrays, save the data with to_json or to_parquet"
        ) from None


def is_weighted(values: dict[str, Any], place: str) -> bool:
    """Whether a record or a message is to be learned."""
    weight = given = values.get("weight")
    if isinstance(given, str):
        with contextlib.suppress(ValueError):
            weight = json.loads(given.strip().lower() or "null")
    if weight not in (None, 0, 1):
        raise Error(
            f"{place} has the weight {given!r}; a weight is 0 or 1. "
            "If the key means something else, add --ignore-key weight"
        )
    return bool(weight != 0)
