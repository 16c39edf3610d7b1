"""Splits the cases of a test between the default suite and the long tests."""

import itertools

import pytest


def combinations(*axes, quick):
    """Every combination of the axes' values, as parameters. Those that are not in `quick` are long tests.

    A value that is a tuple gives several parameters.
    """
    cases = [
        tuple(part for value in values for part in (value if isinstance(value, tuple) else [value]))
        for values in itertools.product(*axes)
    ]
    assert all(case in cases for case in quick), f"some of {quick} are not among {cases}"
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.soak) for case in cases]
