"""Turns a library's exception into a message for the user."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..errors import Error


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = " ".join(str(error).strip().partition("\n\n")[0].split())
        raise Error(f"{what}: {reason}") from error
