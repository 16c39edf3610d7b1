"""Finds or makes the one program that takes the calls of all ranks to a module."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._capture.calls.bounds import Shapes, narrowest, widened
from .._capture.calls.step import FixedSize, SideEffect
from .._capture.calls.trace import Callee, Invocation, Trace
from .._native.calls import NativeCalls
from .._native.runtime import message_of
from ..errors import CaptureError, CompileError
from .call_programs import CallPrograms, Choice

# No further trace is made once so many have each served a single call, or once there are so many in all.
_MAX_UNUSED_TRACES = 8
_MAX_TRACES = 32
# Code that depends on a size gets a trace for so many shapes: those of a full batch, and of an epoch's last.
_MAX_RIGID_TRACES = 2
# As an `Origin` spells its module.
_IN_MODULE = re.compile(r" \(in ([^)]*)\)")


@dataclass(frozen=True)
class Refusal:
    """Why a call has to run in PyTorch. Unless it `is_final`, the next such call may be compiled."""

    reason: str
    is_final: bool = True

    def cause(self) -> str:
        """The same for one line in any layer."""
        return _IN_MODULE.sub("", self.reason)

    def path(self) -> str:
        """Of the submodule in which the trace stopped, if that is known."""
        return found[1] if (found := _IN_MODULE.search(self.reason)) else ""


@dataclass(frozen=True)
class Offer:
    """What a rank tells the others about its call. All fields are fit for JSON."""

    signature: str = ""
    shapes: Shapes = ()
    # Of a trace that holds.
    digest: str = ""
    # The outputs that this rank reads, and the Python numbers that keep a trace from holding.
    read: Sequence[int] = ()
    changed_numbers: Sequence[str] = ()
    refusal: str = ""
    is_final: bool = True


@dataclass
class _Known:
    trace: Trace
    varying: frozenset[str]
    uses: int = 0


class CallCache:
    """`programs` is shared among a trainer's caches, and goes by the digests of traces.

    With `defers`, a program leaves out the last projection of an output that has not been read so far.
    """

    def __init__(
        self, calls: NativeCalls, flags: Sequence[str], programs: dict[str, CallPrograms], defers: bool = True
    ) -> None:
        self._calls, self._flags, self._programs, self._defers = calls, flags, programs, defers
        # These go by signature. The newest trace comes first.
        self._known: dict[str, list[_Known]] = defaultdict(list)
        self._with_side_effects: set[str] = set()
        # Why no trace can let the sizes vary that do.
        self._rigidity = ""
        # Whether the ranks' shapes have differed, so that a trace for one shape would seldom serve again.
        self._is_uneven = False
        # By signature, and by what the caller has given as the module's mode.
        self._refusals: dict[tuple[str, bool], str] = {}
        # By the tensors' numbers of dimensions, so that evaluation starts with what training has learnt.
        self._seen: dict[tuple[int, ...], list[Shapes]] = defaultdict(list)
        # The Python numbers that are to be inputs, and those that cannot be.
        self._varying: frozenset[str] = frozenset()
        self._fixed: frozenset[str] = frozenset()
        # The ranks' digests, where they differ although they were traced together.
        self._apart: set[tuple[str, ...]] = set()
        self._last_change = "the shapes or the arguments"

    def forget_refusals(self) -> None:
        """For a call that has failed in PyTorch too, and so was no fair trial."""
        self._refusals.clear()

    def offer(self, invocation: Invocation, mode: bool) -> tuple[Offer, Trace | None]:
        """No other rank is involved."""
        if refusal := self._refusals.get((invocation.signature, mode)):
            return Offer(refusal=refusal), None
        numbers: set[str] = set()
        for known in self._known[invocation.signature]:
            changes = known.trace.changes(invocation.arguments)
            if not changes and known.trace.dims_of(invocation.shapes) is not None:
                read = sorted(self._programs[known.trace.digest].read)
                return Offer(invocation.signature, invocation.shapes, known.trace.digest, read), known.trace
            if changes and all(change.is_numeric for change in changes):
                numbers.update(change.label for change in changes)
            if changes and known is self._known[invocation.signature][0] and not self._is_exhausted():
                self._last_change = changes[0].label.replace("loss_fn", "arguments")
        return Offer(invocation.signature, invocation.shapes, changed_numbers=sorted(numbers)), None

    def choose(
        self,
        invocation: Invocation,
        mode: bool,
        trace: Trace | None,
        offers: Sequence[Offer],
        callee: Callable[[], Callee],
    ) -> Choice | Refusal:
        """Collective, with the offers of all ranks, and the trace that came with this rank's."""
        if refusal := _refusal_in(offers):
            return refusal
        if len({offer.signature for offer in offers}) > 1:
            return Refusal("the ranks call it with different kinds of arguments")
        if trace is None or len({offer.digest for offer in offers}) > 1:
            found = self._common_trace(invocation, mode, offers, callee)
            if isinstance(found, Refusal):
                return found
            trace = found
        for known in self._known[invocation.signature]:
            known.uses += known.trace is trace
        programs = self._programs[trace.digest]
        read = {number for offer in offers if offer.digest == trace.digest for number in offer.read}
        try:
            program = programs.program(programs.selection(read if self._defers else trace.tails))
        except CompileError as error:
            self._refusals[invocation.signature, mode] = str(error)
            return Refusal(str(error))
        dims = trace.dims_of(invocation.shapes)
        assert dims is not None
        return Choice(programs, program, trace, dims, trace.numbers())

    def _is_exhausted(self) -> bool:
        everything = [each for known in self._known.values() for each in known]
        return len(everything) >= _MAX_TRACES or sum(each.uses < 2 for each in everything) >= _MAX_UNUSED_TRACES

    def exchange(self, offer: Offer) -> list[Offer]:
        """Collective."""
        return [Offer(*fields) for fields in self._calls.trainer.exchange_json(dataclasses.astuple(offer))]

    def _common_trace(
        self, invocation: Invocation, mode: bool, offers: Sequence[Offer], callee: Callable[[], Callee]
    ) -> Trace | Refusal:
        present = [offer.shapes for offer in offers]
        self._varying |= {label for offer in offers for label in offer.changed_numbers} - self._fixed
        fitting = (k.trace for k in self._known[invocation.signature] if k.varying >= self._varying)
        trace = next((t for t in fitting if _takes(t, present) and not t.changes(invocation.arguments)), None)
        digests = tuple(offer.digest for offer in self.exchange(Offer(digest=trace.digest if trace else "")))
        if (trace is None or len(set(digests)) > 1) and digests not in self._apart:
            made = self._make(invocation, mode, present, callee)
            trace = made if isinstance(made, Trace) else None
            own = (
                Offer(digest=made.digest)
                if isinstance(made, Trace)
                else Offer(refusal=made.reason, is_final=made.is_final)
            )
            offers = self.exchange(own)
            if refusal := _refusal_in(offers):
                return refusal
            digests = tuple(offer.digest for offer in offers)
        if trace is None or len(set(digests)) > 1:
            self._apart.add(digests)
            return Refusal("the ranks compute different things in it")
        return trace

    def _make(
        self, invocation: Invocation, mode: bool, present: Sequence[Shapes], callee: Callable[[], Callee]
    ) -> Trace | Refusal:
        signature = invocation.signature
        if self._is_exhausted():
            return Refusal(f"it would have to be compiled again and again, because of {self._last_change}")
        earlier = self._seen[tuple(map(len, invocation.shapes))]
        try:
            invocation.arguments.check()
            trace = self._trace(invocation, earlier, present, callee())
        # Whatever has stopped the trace, PyTorch can run the call, or shows what is wrong with it.
        except Exception as error:
            if isinstance(error, SideEffect) and signature not in self._with_side_effects:
                self._with_side_effects.add(signature)
                return Refusal(str(error), is_final=False)
            self._refusals[signature, mode] = message_of(error)
            return Refusal(message_of(error))
        finally:
            earlier += [shapes for shapes in present if shapes not in earlier]
        if isinstance(trace, Refusal):
            return trace
        self._with_side_effects.discard(signature)
        self._known[signature].insert(0, _Known(trace, self._varying))
        if trace.digest not in self._programs:
            self._programs[trace.digest] = CallPrograms(trace, self._calls, self._flags)
        return trace

    def _trace(
        self, invocation: Invocation, earlier: Sequence[Shapes], present: Sequence[Shapes], callee: Callee
    ) -> Trace | Refusal:
        """It takes the numbers that have changed as inputs, if it can."""
        try:
            return self._widest(invocation, earlier, present, callee)
        except CaptureError as error:
            if not self._varying or isinstance(error, SideEffect):
                raise
        wanted, self._varying = self._varying, frozenset()
        trace = self._widest(invocation, earlier, present, callee)
        self._fixed |= wanted
        return trace

    def _widest(
        self, invocation: Invocation, earlier: Sequence[Shapes], present: Sequence[Shapes], callee: Callee
    ) -> Trace | Refusal:
        """A refusal holds for the present shapes alone."""
        for bounds in () if self._rigidity else widened(earlier, present):
            try:
                if _takes(trace := Trace(callee, invocation, bounds, self._varying), present):
                    return trace
            except FixedSize as error:
                self._rigidity = str(error)
                break
            except SideEffect:
                raise
            except CaptureError:
                continue
        bounds = narrowest(present)
        others = sum(not _takes(known.trace, present) for known in self._known[invocation.signature])
        self._is_uneven |= bool(bounds.highs)
        if self._rigidity and (self._is_uneven or others >= _MAX_RIGID_TRACES):
            return Refusal(self._rigidity)
        if not _takes(trace := Trace(callee, invocation, bounds, self._varying), present):
            self._rigidity = f"the ranks' sizes differ, and no one program takes them: {trace.narrowing()}"
            return Refusal(self._rigidity)
        return trace


def _takes(trace: Trace, present: Sequence[Shapes]) -> bool:
    return all(trace.dims_of(shapes) is not None for shapes in present)


def _refusal_in(offers: Sequence[Offer]) -> Refusal | None:
    refusing = [offer for offer in offers if offer.refusal]
    return Refusal(refusing[0].refusal, all(offer.is_final for offer in refusing)) if refusing else None
