"""Finds out what a Python `if` on data does, by running the model's code with the branch going each way.

A branch of which one side raises is a check. Of any other, the trace follows the side with more work. The calls of the
other side are taken from the run that went there, and so are the tensors that later code uses in place of each other.
"""

from __future__ import annotations

import dis
import itertools
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import CaptureError
from ..origins import is_framework
from .plans import FLAG_REMEDY, BranchRefused, Flips, Leftovers, Plan, Run, check_plans, check_prediction, plans_from
from .tape import Site

# Each combination of this many branches without an effect of their own is traced.
_MAX_IDLE_BRANCHES = 4


@dataclass
class Branch:
    # The side that traces follow.
    outcome: bool = False
    is_settled: bool = False
    # For a check: what the other side raises.
    message: str | None = None
    # Whether both sides make the same calls.
    is_inert: bool = False
    # By the module in which it runs, a plan for each time that it does.
    plans: dict[str, list[Plan]] = field(default_factory=dict)

    def needs_plans(self) -> bool:
        return self.message is None and not self.is_inert


def _raised_message(error: CaptureError | None) -> str | None:
    """If the run has ended at a `raise` or an `assert` of the model's own, or of `torch.distributions`."""
    cause = None if error is None else error.__cause__
    if cause is None or isinstance(cause, CaptureError):
        return None
    frame = list(traceback.walk_tb(cause.__traceback__))[-1][0]
    is_raise = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
    is_own = not is_framework(frame.f_code.co_filename) or frame.f_globals["__name__"].startswith("torch.distributions")
    return f"{type(cause).__name__}: {cause}".removesuffix(": ") if is_raise and is_own else None


class Explorer:
    """`run` traces forward once, with no merging. `branches` gets what is found."""

    def __init__(self, branches: dict[Site, Branch], run: Callable[[Flips], Run]) -> None:
        self._branches, self._run = branches, run
        # The conditions on the batch's dimensions of all the sides that have run.
        self.guards: list[Any] = []
        self._leftovers = Leftovers()

    def explore(self) -> Run:
        """Returns the run that follows all branches' chosen sides."""
        base = self._settle()
        sites = [site for site, branch in self._branches.items() if branch.needs_plans() and base.occurrences(site)]
        plans: dict[int, Plan] = {}
        trials: list[tuple[Flips, Run]] = []
        # Inner branches come first, since an outer one must hold them whole.
        sites.sort(key=lambda site: -base.occurrences(site)[0])
        for site, parity in itertools.product(sites, (0, 1)):
            if flipped := base.occurrences(site)[parity::2]:
                flips = _every_second(site, parity)
                trials.append((flips, self._completed(flips)))
                plans |= plans_from(base, trials[-1][1], flipped, plans, self._leftovers)
        inert = [site for site, branch in self._branches.items() if branch.is_inert and base.occurrences(site)]
        for together in [sites] * (len(plans) > 1) + [sites + inert] * bool(plans and inert):
            trials.append((flips := _all_of(together), self._completed(flips)))
        check_plans(base.events, plans)
        for flips, actual in trials:
            check_prediction(base, plans, flips, actual)
        idle = [n for site in inert for n in base.occurrences(site)]
        self._check_idle(base, sorted(idle + [n for n, plan in plans.items() if not (plan.length or plan.others)]))
        self._leftovers.check(base.events, plans)
        self._check_callers(base)
        for site in sites:
            self._branches[site].plans = defaultdict(list)
            for start in base.occurrences(site):
                self._branches[site].plans[base.events[start].origin.module].append(plans[start])
        return base

    def _check_idle(self, base: Run, idle: Sequence[int]) -> None:
        """Branches without an effect of their own may have one together, as flags do that Python combines later."""
        # Of many, those go together that differ only in the module that runs them.
        groups: dict[object, list[int]] = defaultdict(list)
        counts: Counter[object] = Counter()
        for number in idle:
            place = base.events[number].site, base.events[number].origin.module
            counts[place] += 1
            groups[number if len(idle) <= _MAX_IDLE_BRANCHES else (place[0], counts[place])].append(number)
        if len(groups) > _MAX_IDLE_BRANCHES:
            cause = f"so do {len(groups) - 1} more branches that change nothing but Python values"
            raise BranchRefused(base.events[idle[0]].origin, cause, FLAG_REMEDY)
        known = {guard.expr for guard in base.guards}
        for size in range(1, len(groups) + 1):
            for chosen in itertools.combinations(groups.values(), size):
                run = self._run(_only(base, [number for group in chosen for number in group]))
                if run.error is not None or _calls_of(run) != _calls_of(base):
                    cause = "what that does depends on another such branch"
                    raise BranchRefused(base.events[chosen[0][0]].origin, cause, FLAG_REMEDY)
                for number in sorted(set(range(len(base.events))).difference(idle)):
                    self._leftovers.note(base.events[chosen[0][0]], number, base.events[number], run.events[number])
                self.guards += [guard for guard in run.guards if guard.expr not in known]

    def _check_callers(self, base: Run) -> None:
        """A function that returns a truth value may serve a check for one caller, and a branch for another."""
        for site in (site for site, branch in self._branches.items() if branch.message is not None):
            by_callers = {base.events[number].callers: number for number in base.occurrences(site)}
            for number in by_callers.values() if len(by_callers) > 1 else ():
                if self._run(_only(base, [number])).error is None:
                    cause = "only some of its callers raise an error then"
                    raise BranchRefused(base.events[number].origin, cause, "have the function return the tensor")

    def _completed(self, flips: Flips) -> Run:
        run = self._run(flips)
        if run.error is not None:
            raise run.error
        self.guards += run.guards
        return run

    def _settle(self) -> Run:
        """Chooses each branch's side."""
        base = self._run(lambda *_: False)
        while True:
            decisions = [event for event in base.events if event.func is None and event.site is not None]
            open_sites = [e.site for e in decisions if e.site and not self._branches[e.site].is_settled]
            if base.error is not None:
                message = _raised_message(base.error)
                if message is None or not decisions or decisions[-1].site not in open_sites:
                    raise base.error
                branch = self._branches[decisions[-1].site]
                branch.outcome, branch.message, branch.is_settled = not branch.outcome, message, True
                base = self._run(lambda *_: False)
            elif open_sites:
                base = self._settle_one(open_sites[0], base)
            else:
                return base

    def _settle_one(self, site: Site, base: Run) -> Run:
        branch = self._branches[site]
        other = self._run(_all_of([site]))
        branch.is_settled, message = True, _raised_message(other.error)
        last = next(event for event in reversed(other.events) if event.func is None)
        if message is not None and last.site == site:
            branch.message = message
        elif other.error is None and _calls_of(other) == _calls_of(base):
            branch.is_inert = True
        elif other.error is not None or len(other.events) > len(base.events):
            branch.outcome = not branch.outcome
            return other
        return base


def _calls_of(run: Run) -> list[object]:
    return [(event, event.operands) for event in run.events]


def _all_of(sites: Sequence[Site]) -> Flips:
    return lambda site, _: site in sites


def _only(base: Run, numbers: Sequence[int]) -> Flips:
    """Flips the branches that are the events of these numbers in `base`."""
    chosen = {(site := base.events[number].site, base.occurrences(site).index(number)) for number in numbers}
    return lambda site, number: (site, number) in chosen


def _every_second(site: Site, parity: int) -> Flips:
    return lambda each, number: each == site and number % 2 == parity
