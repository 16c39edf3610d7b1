"""Follows the Python state through all the runs of a step that one program is made from."""

from __future__ import annotations

import contextlib
import contextvars
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._model.inventory import Inventory
from ...errors import CaptureError
from ..graph import Graph
from ..recorder import Recorder
from . import holders
from .guards import Guards
from .holders import MISSING, Holder, Place, differing, is_number
from .inputs import MAX_ELEMENTS, Inputs
from .leftovers import LaterLeftovers, Leftover, Leftovers
from .numbers import (
    Condition,
    FollowingFloat,
    Number,
    PlainNumbers,
    Variable,
    following_numbers,
    is_math_function,
    spelled,
)
from .rehearsal import Play, Rehearsal
from .watch import Watch

Rehearse = Callable[[], contextlib.AbstractContextManager[Play]]

_current: contextvars.ContextVar[PythonState] = contextvars.ContextVar("python_state")


class PythonState:
    """The numbers and small tensors with a label in `varying` become inputs of the program, as far as they can.

    `groups` are the optimizer's, which the step may not change.
    """

    def __init__(
        self,
        inventory: Inventory,
        loss_fn: object,
        leftovers: Leftovers,
        varying: Collection[str],
        groups: Sequence[Mapping[str, Any]],
    ) -> None:
        # A stand-in has to be in its place before any code copies the object that holds it.
        self.watch = Watch(inventory, loss_fn, [label.rpartition(".")[2] for label in varying])
        self._leftovers = leftovers
        self._groups = [(group, dict(group)) for group in groups]
        self._written: list[Leftover] = []
        self._inventory, self._varying = inventory, varying
        self._names: dict[Place, str] = {}
        self._conditions: list[Condition] = []
        # By the hidden key of the batch that holds its value.
        self.expressions: dict[str, Any] = {}
        # Traces further steps at fixed sizes. Each whole run sets it.
        self.rehearse: Rehearse | None = None
        self._needs_rehearsal = False

    @staticmethod
    def current() -> PythonState:
        return _current.get()

    @staticmethod
    def is_tracing() -> bool:
        return _current.get(None) is not None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """The block traces the step. Afterwards, a step that no program can stand for is refused."""
        token = _current.set(self)
        try:
            yield
            # The rehearsals take these tensors as constants, and the program does not.
            inputs = [holder for holder, key in self._names if key not in holder.read]
            found = self._leftovers.found_by(self.watch, self._written)
            if self.rehearse is not None and (found or self._needs_rehearsal or self.watch.unrepeatable()):
                with self.rehearse() as play:
                    Rehearsal(self.watch, play).check(found)
            if self.rehearse is not None and any(not isinstance(h, holders.TensorValues) for h, _ in self._names):
                self._check_stand_ins(self.rehearse)
            for holder in inputs:
                holder.read.pop("values", None)
            self._leftovers.add(self._written)
        finally:
            self.rehearse = None
            _current.reset(token)

    @contextlib.contextmanager
    def step(self, graph: Graph, recorder: Recorder) -> Iterator[contextlib.AbstractContextManager[object]]:
        """Surrounds one run. It yields the mode that turns numbers into inputs."""
        watch, tensors = self.watch, dict[int, str]()
        before, inputs = watch.snapshot(), Inputs(graph, recorder, self.expressions, tensors)

        def stand_in(holder: Holder, key: Any, value: Any) -> Any:
            if type(value) is Tensor and holder.label_of(key) in self._varying and _can_be_input(value):
                values = watch.values_of(value, holder.label_of(key))
                tensors[id(value)] = self._name((values, "values"))
            return self._stand_in(holder, key, value)

        with watch.substituting(stand_in if self._varying else lambda *_: MISSING):
            yield inputs if self._varying else contextlib.nullcontext()
        inputs.check_unwritten()
        changes = watch.changes(before, watch.snapshot())
        self._written += Leftovers.of(place for place in changes if not isinstance(place[0], holders.GeneratorState))
        self._needs_rehearsal |= any(watch.is_read(*p) or isinstance(p[0], holders.GeneratorState) for p in changes)
        for tensor in graph.constants.values():
            watch.note_used(tensor)

    def count_writes(self) -> int:
        return len(self._written)

    def writes_since(self, count: int) -> list[str]:
        """The labels of the places that later runs have written. A hook has another number in each run."""
        labels = (str(each.holder.label_of(each.key)) for each in self._written[count:])
        return sorted({re.sub(r"_hooks\w*\[\d+\]", "_hooks", label) for label in labels})

    def first_write(self) -> str:
        """Where the runs so far have changed a Python object, and what they have changed; or ""."""
        # A recurrent layer only notes that stand-ins have taken the place of its parameters.
        for each in (
            e for e in self._written if not str(e.holder.label_of(e.key)).rpartition(".")[2].startswith("_flat_weight")
        ):
            label = each.holder.label_of(each.key) if isinstance(each.holder, holders.Namespace) else each.holder.label
            return f"{self.watch.origin_of(each.holder, each.key)}: the call changes '{label}'"
        return ""

    def check_optimizer(self) -> None:
        """Called at the end of a run, before what it has written is undone."""
        for group, saved in self._groups:
            if keys := differing(saved, {key: _unwrapped(value) for key, value in group.items()}):
                raise CaptureError(
                    f"the step changes the optimizer's {keys[0]!r}; set it, or step the scheduler, between steps"
                )

    def guards(self) -> Guards:
        conditions = {spelled(condition.expression): condition for condition in self._conditions}
        variables = {name: place for place, name in self._names.items()}
        later = LaterLeftovers(self._leftovers, self.watch, self._written)
        return Guards(self._inventory, self.watch, variables, list(conditions.values()), later)

    def _name(self, place: Place) -> str:
        if place not in self._names:
            label, taken = place[0].label_of(place[1]), set(self._names.values())
            self._names[place] = next(n for count in range(len(taken) + 1) if (n := label + "'" * count) not in taken)
        return self._names[place]

    def _stand_in(self, holder: Holder, key: Any, value: Any) -> Any:
        if is_number(value) and holder.label_of(key) in self._varying:
            return Number(Variable(self._name((holder, key))), value, self._conditions)
        if key == "float" and value is MISSING and isinstance(holder, holders.Globals):
            return FollowingFloat
        return following_numbers(value) if is_math_function(value) else MISSING

    def _check_stand_ins(self, rehearse: Rehearse) -> None:
        """Code can tell a stand-in from a number, as by `type(x) is float`, and must not have."""
        count = len(self._conditions)
        with rehearse() as play:
            start, plain = self.watch.snapshot(), play(contextlib.nullcontext())
            self.watch.reset(start)
            with self.watch.substituting(self._stand_in):
                is_same = any(one == other for one, other in zip(play(PlainNumbers()), plain, strict=True))
        del self._conditions[count:]
        if not is_same:
            raise CaptureError("the step treats a stand-in for a number otherwise than the number")


def _unwrapped(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_unwrapped, value))
    return value.value if type(value) is Number else value


def _can_be_input(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return 0 < tensor.numel() <= MAX_ELEMENTS and tensor.is_floating_point() and not tensor.requires_grad
