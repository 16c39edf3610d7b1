"""Stand-ins for objects whose state can be neither saved nor compared, so that a step which uses one is refused."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ...errors import CaptureError
from .numbers import user_line


class _StandIn:
    def __init__(self, real: Any) -> None:
        self._real = real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class OlderIterator(_StandIn):
    """Stands for an iterator that is older than the step. `take` gives its next item, or refuses.

    An open file is such an iterator. What is written to a muted one is dropped.
    """

    def __init__(self, real: Any, take: Callable[[Any], Any], is_muted: bool) -> None:
        super().__init__(real)
        self._take = take
        if is_muted:
            self.write = self.writelines = lambda _: None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._take(self._real)

    def send(self, _value: object) -> Any:
        return self._take(self._real)


class LargeMapping(_StandIn):
    """Stands for a writable `numpy.memmap` that is too large to compare in every step. Its shape may be used."""

    def __init__(self, real: Any, label: str) -> None:
        super().__init__(real)
        self._label = label

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise CaptureError(
            f"{user_line()}: the step reads '{self._label}', a large memmap that may change between steps; "
            "open it with mode='r', or put its values into the batch"
        )

    __getitem__ = __iter__ = __array__ = _refuse

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name) if name in ("shape", "ndim", "size", "dtype") else self._refuse()
