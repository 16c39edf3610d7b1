"""Decides the branches on data of one run, and merges their sides by the plans that exploring has made."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import set_checkpoint_early_stop

from ..graph import Call, Node, Origin, Value, live_nodes
from ..recorder import Recorder
from .branches import Branch
from .findings import Course, Findings, Retrace
from .gates import Side
from .plans import BranchRefused, Else, Plan, arguments_of
from .regions import Regions
from .tape import Named, Operand, Ref, Site, Tape, leaves_of, present_site

# A `while` on data would never end, since a run takes each branch the same way.
_MAX_REPEATS = 1100
# One that calls the same layers again and again, as `generate` does, is slow to trace.
_MAX_REPEATS_OF_LAYERS = 12


@dataclass(frozen=True)
class _Open:
    """A branch whose followed side is running."""

    start: int
    plan: Plan
    side: Side
    origin: Origin


class Forks:
    def __init__(self, recorder: Recorder, tape: Tape, findings: Findings, course: Course) -> None:
        self._recorder, self._tape, self._findings, self._course = recorder, tape, findings, course
        self.regions = Regions(recorder)
        # It calls a torch function with the trace's rewrites.
        self.run: Callable[..., Any] = lambda func, args, kwargs: func(*args, **kwargs)
        self._counts: Counter[object] = Counter()
        self._open: list[_Open] = []
        self._asked: list[Value] = []

    def recomputing_whole(self) -> contextlib.AbstractContextManager[object]:
        """Activation checkpointing would stop at its last saved tensor, which may be inside a branch."""
        return set_checkpoint_early_stop(False) if self._findings.branches else contextlib.nullcontext()

    def asked(self, nodes: Sequence[Node]) -> set[Value]:
        """The values that the conditions of branches are computed from."""
        return {
            value for node in live_nodes(nodes, self._asked) if isinstance(node, Call) for value in node.operands()
        } | set(self._asked)

    def check(self, truth: Tensor, message: Callable[[], str]) -> None:
        origin = self._recorder.origin()
        self._recorder.sizes.check(self._recorder.value_of(truth, origin), message, origin)

    def _branch_at(self, site: Site | None) -> Branch:
        findings, course = self._findings, self._course
        is_in_backward = torch._C._current_autograd_node() is not None
        if site is None or (site not in findings.branches and (is_in_backward or not (course.merges or course.flips))):
            raise DataDependentOutputException(torch.ops.aten._local_scalar_dense.default)
        if course.merges and not (findings.is_explored and site in findings.branches):
            findings.branches.setdefault(site, Branch())
            findings.is_explored = False
            raise Retrace
        return findings.branches.setdefault(site, Branch())

    def decide(self, truth: Tensor, is_of_piece: bool) -> bool:
        """The way that the code goes. `truth` is the value of its condition."""
        site, origin, flips = present_site(), self._recorder.origin(), self._course.flips
        branch = self._branch_at(site)
        assert site is not None
        self._counts.update([site, (site, origin.module)])
        repeats = self._counts[site, origin.module]
        is_recurrent = min(repeats, self._recorder.most_calls_of_a_layer()) > _MAX_REPEATS_OF_LAYERS
        if repeats > _MAX_REPEATS or is_recurrent:
            raise BranchRefused(origin, "that decides how often a loop runs")
        outcome = branch.outcome != bool(flips and flips(site, self._counts[site] - 1))
        if flips or self._course.merges:
            stack = self._tape.present_stack() if flips else {}
            self._tape.add(None, (), None, site, is_of_piece=is_of_piece, outcome=outcome, **stack)
        if not self._course.merges:
            return outcome
        with torch._C.DisableTorchFunction():
            self._asked.append(self._recorder.value_of(truth, origin))
            # The tensor may be written later, and backward needs the value of now.
            holds = truth.clone() if outcome else truth.logical_not()
            if branch.message is not None and is_of_piece:
                raise BranchRefused(origin, "that value is the length of one of a varying number of pieces")
            if branch.message is not None:
                self.check(holds, lambda: re.sub(r"<tensor \d+>", "…", branch.message or ""))
            elif plans := branch.plans.get(origin.module):
                plan = plans[(self._counts[site, origin.module] - 1) % len(plans)]
                if plan.length or plan.others:
                    side = self.regions.enter_followed(holds)
                    self._open.append(_Open(len(self._tape.events) - 1, plan, side, origin))
            elif not branch.is_inert:
                raise BranchRefused(origin, "only backward does so")
            self.advance()
        return outcome

    def advance(self) -> None:
        """After each event. It ends the branches whose followed sides are complete."""
        while self._open and self._open[-1].start + self._open[-1].plan.length == len(self._tape.events) - 1:
            with torch._C.DisableTorchFunction():
                self._merge(self._open.pop())

    def finish(self) -> None:
        for branch in self._open:
            raise BranchRefused(branch.origin, "its sides do not meet again")

    def _merge(self, branch: _Open) -> None:
        plan, regions = branch.plan, self.regions
        own = {ref: self._tape.results[branch.start + ref.event][ref.place] for ref in plan.merges}
        regions.leave(own.values())
        others: list[list[Tensor]] = []

        def tensor_for(operand: Operand | Else) -> Tensor:
            return others[operand.event][operand.place] if isinstance(operand, Else) else self._older(branch, operand)

        if plan.others:
            regions.enter_opposite(branch.side)
            for event in plan.others:
                args, kwargs = arguments_of(
                    event, list(map(tensor_for, event.operands)), self._recorder.sizes.env.symint
                )
                regions.note_arguments(leaves_of([args, kwargs]))
                has_gradients, autocast = event.modes
                with (
                    torch.set_grad_enabled(has_gradients),
                    torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False),
                ):
                    others.append(
                        [each for each in tree_leaves(self.run(event.func, args, kwargs)) if isinstance(each, Tensor)]
                    )
            regions.leave(tensor_for(each) for each in plan.merges.values() if isinstance(each, Else))
        with torch.enable_grad() if any(each.requires_grad for each in own.values()) else contextlib.nullcontext():
            merged = {
                ref: regions.merge(branch.side, own[ref], tensor_for(other), branch.origin)
                for ref, other in plan.merges.items()
            }
        for ref, tensor in merged.items():
            # The model's variables hold the followed side's tensors, which become the merged ones.
            torch._C._swap_tensor_impl(own[ref], tensor)
            own[ref].constant = None  # type: ignore[attr-defined]

    def _older(self, branch: _Open, operand: Operand) -> Tensor:
        if sighting := branch.plan.sightings.get(operand):
            return self._tape.taken_by(branch.start + sighting[0], sighting[1])
        if isinstance(operand, Ref) and torch._C._current_autograd_node() is None:
            return self._tape.results[branch.start + operand.event][operand.place]
        if isinstance(operand, Named) and operand.name in self._recorder.declared:
            return self._recorder.declared[operand.name]
        raise BranchRefused(branch.origin, "one side uses a tensor that cannot be found from the other")
