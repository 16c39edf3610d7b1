"""Writes the calls of a stretch of the model's code into a log, and answers them from one."""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy
import sympy
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..._support.device import raw_bytes
from ..blanks import Blanks, Layout, is_ordinary
from ..graph import Origin, computed_in
from ..origins import portable_path
from ..recorder import Recorder
from .functions import Kind
from .modes import Unlogged, settings_of

_SPELLED = frozenset({bool, float, complex, str, type(...), torch.device, torch.memory_format, torch.layout})
_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Mismatch(BaseException):
    """The code has left its log. It is no `Exception`, which the model's code might catch."""


class Use(NamedTuple):
    """One call of a torch function by the model's code."""

    kind: Kind
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    origin: Origin
    in_model: bool
    modes: tuple[object, ...]
    region: Any


class Raised(NamedTuple):
    kind: type[Exception]
    message: str


class Line(NamedTuple):
    key: tuple[object, ...]
    # A `Layout` for a new tensor, an int for a numbered one, a type and a list for a sequence, `Raised`,
    # or a plain value.
    result: Any
    random_keys: int
    # The conditions that PyTorch has placed on symbolic sizes in the call.
    guards: tuple[sympy.Basic, ...]


def digest_of(real: Tensor) -> bytes:
    with _disable_current_modes():
        return hashlib.sha256(raw_bytes(real)).digest()


class Numbering:
    """Numbers tensors as they appear, without keeping them alive, so that two runs can describe their calls alike.

    `describe_input` tells about a tensor that no call has returned. Origins are relative to the module `root`.
    """

    def __init__(self, describe_input: Callable[[Tensor], object], root: str = "") -> None:
        self._describe_input, self._root = describe_input, root
        self._numbers: dict[int, int] = {}
        self._tensors: list[weakref.ref[Tensor]] = []
        self._regions: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        self._region_count = 0
        self.layouts: list[Layout] = []
        # The numbers of the tensors that calls have returned.
        self.results: list[int] = []

    def __getitem__(self, number: int) -> Tensor | None:
        return self._tensors[number]()

    def live_results(self) -> Iterator[tuple[int, Tensor]]:
        return ((number, tensor) for number in self.results if (tensor := self[number]) is not None)

    def number_of(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        return number if number is not None and self._tensors[number]() is tensor else None

    def _add(self, tensor: Tensor, layout: Layout) -> int:
        number = self._numbers[id(tensor)] = len(self._tensors)
        self._tensors.append(weakref.ref(tensor))
        self.layouts.append(layout)
        return number

    def add_result(self, tensor: Tensor, layout: Layout) -> None:
        self.results.append(self._add(tensor, layout))

    def key_of(self, use: Use) -> tuple[object, ...]:
        if use.region is not None and use.region not in self._regions:
            self._region_count += 1
            settings = settings_of(use.region)
            self._regions[use.region] = self._region_count, settings
        origin, rest = use.origin, use.origin.below(self._root)
        module = origin.module if rest is None else (rest,)
        place = module, portable_path(origin.file), origin.line, use.in_model
        region = None if use.region is None else self._regions[use.region]
        return use.name, place, use.modes, region, self._describe(use.args), self._describe(use.kwargs)

    def _describe(self, item: Any) -> object:
        """No two arguments that code could tell apart, such as 1, 1.0 and True, get equal descriptions."""
        kind = type(item)
        if isinstance(item, Tensor):
            if (number := self.number_of(item)) is not None:
                return (number,)
            return self._describe_input(item), (layout := Layout.of(item)), self._add(item, layout)
        if kind is int or item is None or kind is torch.dtype:
            return item
        if kind in (tuple, list, torch.Size):
            return kind, *map(self._describe, item)
        if kind in _SPELLED or isinstance(item, numpy.number) or (kind is type and item in _SPELLED | {int}):
            return f"{kind.__name__} {item!r}"
        if kind is slice:
            return kind, *map(self._describe, (item.start, item.stop, item.step))
        if kind is dict and all(type(key) is str for key in item):
            return kind, *((key, self._describe(value)) for key, value in item.items())
        if kind in _SYMBOLIC and not computed_in(item.node.expr):
            return kind, item.node.expr
        raise Unlogged


class LogWriter:
    """`lines` is None once something has happened that a log cannot hold."""

    def __init__(self, numbering: Numbering, recorder: Recorder, keep: Callable[[Tensor], None]) -> None:
        self.numbering, self._recorder, self._keep = numbering, recorder, keep
        self.lines: list[Line] | None = []

    def spoil(self) -> None:
        self.lines = None

    def call(self, use: Use, trace: Callable[[], Any]) -> Any:
        lines, recorder = self.lines, self._recorder
        if lines is None:
            return trace()
        # A call that cannot be logged leaves it so.
        self.lines = None
        try:
            key = self.numbering.key_of(use)
        except Unlogged:
            return trace()
        guards, symbols = recorder.sizes.env.guards, recorder.sizes.env.var_to_range
        keys_before, guards_before, symbols_before = len(recorder.random_keys), len(guards), len(symbols)

        def add(described: Any) -> None:
            if len(symbols) == symbols_before:
                new_guards = tuple(guard.expr for guard in guards[guards_before:])
                lines.append(Line(key, described, len(recorder.random_keys) - keys_before, new_guards))
                self.lines = lines

        try:
            result = trace()
        except Exception as error:
            if type(error) in _ERRORS:
                add(Raised(type(error), str(error)))
            raise
        with contextlib.suppress(Unlogged):
            add(result if use.kind is Kind.PLAIN else self._describe(result))
        return result

    def _describe(self, result: Any, is_part: bool = False) -> Any:
        if result is None and is_part:
            return None
        if type(result) in (tuple, list) or type(result).__module__ == "torch.return_types":
            return type(result), [self._describe(each, is_part=True) for each in result]
        if not isinstance(result, Tensor):
            raise Unlogged
        number = self.numbering.number_of(result)
        if number is None and is_ordinary(result):
            self.numbering.add_result(result, layout := Layout.of(result))
            self._keep(result)
            return layout
        # A placeholder would not follow `transpose_` or `out=`.
        if number is None or self.numbering.layouts[number] != Layout.of(result):
            raise Unlogged
        return number


class LogReader:
    """Follows those of several logs that have the calls so far. New tensors are placeholders."""

    def __init__(
        self, logs: Sequence[Sequence[Line]], numbering: Numbering, recorder: Recorder, blanks: Blanks
    ) -> None:
        self.numbering, self._recorder, self._blanks = numbering, recorder, blanks
        self._logs = dict(enumerate(logs))
        self._at = 0

    def spoil(self) -> None:
        raise Mismatch

    def call(self, use: Use, _trace: Callable[[], Any]) -> Any:
        try:
            key, at = self.numbering.key_of(use), self._at
        except Unlogged:
            raise Mismatch from None
        self._logs = {number: log for number, log in self._logs.items() if at < len(log) and log[at].key == key}
        if not self._logs:
            raise Mismatch
        line, self._at = next(iter(self._logs.values()))[at], at + 1
        for _ in range(line.random_keys):
            self._recorder.draw_key(use.origin)
        for guard in line.guards:
            self._recorder.sizes.env.evaluate_expr(guard)
        if type(line.result) is Raised:
            raise line.result.kind(line.result.message)
        return line.result if use.kind is Kind.PLAIN else self._build(line.result)

    def _build(self, result: Any) -> Any:
        if type(result) is Layout:
            self.numbering.add_result(tensor := self._blanks.placeholder(result), result)
            return tensor
        if type(result) is tuple:
            return result[0]([self._build(each) for each in result[1]])
        return None if result is None else self.numbering[result]

    def finished(self) -> int:
        """The number of the log that ends here."""
        for number in (number for number, log in self._logs.items() if len(log) == self._at):
            return number
        raise Mismatch
