"""Watches the Python state outside an optimizer's groups and state, which a user's `step()` may read or write."""

from __future__ import annotations

import contextlib
import dis
import functools
import io
import logging
import types
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from ..._model.inventory import Inventory
from ..python_state.bytecode import READ
from ..python_state.guards import Guards
from ..python_state.holders import MISSING, Holder
from ..python_state.leftovers import LaterLeftovers, Leftovers
from ..python_state.numbers import is_math_function
from ..python_state.watch import Watch
from .scalars import BUILTIN_CLASSES, following


@contextlib.contextmanager
def muted() -> Iterator[io.StringIO]:
    """A traced step has made-up values, which must reach no log. It yields what was printed."""
    level, printed = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield printed
    finally:
        logging.disable(level)


@functools.lru_cache(maxsize=1024)
def _called_classes(code: types.CodeType) -> set[str]:
    # The lowest bit of the argument prepares a call.
    loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL" and (each.arg or 0) & 1)
    return {each.argval for each in loads}.intersection(BUILTIN_CLASSES)


class StepWatch(Watch):
    """It starts from what is added, and not from the models."""

    def __init__(self, inventory: Inventory) -> None:
        self._no_models = Inventory(nn.Module())
        super().__init__(self._no_models, None, ())
        self._own = {id(entry.tensor) for entry in inventory.parameters + inventory.buffers}
        self._called: set[tuple[Holder, str]] = set()
        self.is_muted = True

    def hide(self, *values: object) -> None:
        """Something else follows what these hold."""
        self.holders_of.update({id(each): [] for each in values})
        self._alive += values

    def add(self, *values: object, label: str = "") -> None:
        self._pending.extend((each, label or getattr(type(each), "__name__", ""), READ, None) for each in values)
        self._walk()

    def add_optimizer(self, optimizer: object, ignored: Collection[str]) -> None:
        self._meet(optimizer, "optimizer")
        self.ignore(optimizer, ignored)
        self._walk()

    def ignore(self, optimizer: object, attributes: Collection[str]) -> None:
        for holder in self.holders_of[id(optimizer)]:
            holder.ignored = {*holder.ignored, *attributes}
            holder.read = {key: None for key in holder.read if key not in attributes}

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """The user's code runs in the block, where `float`, `int` and `math` keep a stand-in a stand-in."""

        def stand_in(holder: Holder, key: Any, value: Any) -> Any:
            if value is MISSING and (holder, key) in self._called:
                return BUILTIN_CLASSES[key]
            return following(value) if is_math_function(value) else MISSING

        with self.substituting(stand_in), self.watching():
            yield

    def guards(self) -> Guards:
        return Guards(self._no_models, self, {}, [], LaterLeftovers(Leftovers(), self, []))

    def _first_call(self, frame: types.FrameType, is_torch: bool) -> None:
        own_globals = self._globals(frame.f_globals)
        for name in _called_classes(frame.f_code) & ({"float"} if is_torch else BUILTIN_CLASSES.keys()):
            if (own_globals, name) not in self._called:
                self._called.add((own_globals, name))
                own_globals.read.pop(name, None)
                self._read(own_globals, name, READ)
        super()._first_call(frame, is_torch)
