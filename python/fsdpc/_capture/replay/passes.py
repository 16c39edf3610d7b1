"""The logs of whole forward passes, by which a later process can tell that a stored trace still holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import FakeTensor

from ..data.env import Env
from ..dims import Dim, Symbols
from ..graph import Size, to_size
from ..recorder import Recorder
from .log import Line, Numbering, digest_of
from .modes import Unlogged


@dataclass(frozen=True)
class Start:
    """The sizes that a pass runs at."""

    # Of each symbol: its bound, its traced size, and whether it may be 0.
    dims: tuple[tuple[int, int, bool], ...]
    shapes: tuple[tuple[str, tuple[Size, ...]], ...]

    @staticmethod
    def of(shapes: Mapping[str, Sequence[int | SymInt]], env: Env) -> Start:
        dims = tuple((high, int(env.hints[symbol]), symbol in env.emptiable) for symbol, high in env.highs.items())
        return Start(dims, tuple((key, tuple(map(to_size, shape))) for key, shape in shapes.items()))

    def new_env(self) -> Env:
        dims = [Dim("", hint, high, may_be_empty=may_be_empty) for high, hint, may_be_empty in self.dims]
        return Symbols(dims, [dim.example for dim in dims]).env


@dataclass(frozen=True)
class Effects:
    """What a pass's Python does besides its calls. It may branch on sizes, and rewind the generator."""

    guards: list[tuple[Any, str]]
    random_keys: list[int]
    # As a trial at other sizes may.
    has_failed: bool

    @staticmethod
    def of(recorder: Recorder, has_failed: bool) -> Effects:
        guards = [(guard.expr, str(guard.sloc)) for guard in recorder.sizes.env.guards]
        return Effects(guards, list(recorder.random_keys), has_failed)


@dataclass(frozen=True)
class Pass:
    start: Start
    lines: list[Line]
    effects: Effects


def whole_numbering(recorder: Recorder, note_used: Callable[[Tensor], None]) -> Numbering:
    """Its inputs are the parameters, the buffers, the batch, and real tensors, of which `note_used` hears."""
    return Numbering(functools.partial(_describe_input, recorder, note_used))


def _describe_input(recorder: Recorder, note_used: Callable[[Tensor], None], tensor: Tensor) -> object:
    if type(tensor) is FakeTensor and recorder.declared.get(source := recorder.source_of(tensor)) is tensor:
        return source
    if type(tensor) is not Tensor or not recorder.can_be_constant(tensor):
        raise Unlogged
    note_used(tensor)
    return tensor.device.type, digest_of(tensor)
