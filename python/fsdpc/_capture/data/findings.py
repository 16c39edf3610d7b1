"""What earlier runs of a step have found out about its code, so that the next can go further."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ...errors import CaptureError
from .branches import Branch, Explorer
from .host import HostFunctions
from .plans import Flips, Run
from .tape import Site

Traced = TypeVar("Traced")
# Each costs another run up to it.
_MAX_UNLIKE_BLOCKS = 4


class Retrace(BaseException):
    """Ends a run that has found something. It is no `Exception`, which the model's code might catch."""


class NeedsFullTrace(BaseException):
    """Ends a run in which a copy cannot stand for this block or, without one, in which no block can be copied."""

    def __init__(self, block: str | None = None) -> None:
        self.block = block


@dataclass(frozen=True)
class Course:
    """How one run treats branches on data."""

    # Whether it merges their sides, as the run that becomes the program does.
    merges: bool = False
    # For a run that explores: the branches that go the other way, and the sites whose pieces come twice.
    flips: Flips | None = None
    doubled: tuple[Site, ...] = ()
    # A rehearsal has its own stand-ins for values that only later steps read.
    is_rehearsal: bool = False


@dataclass
class Findings:
    """For one variant of a step. Without `host`, no function can run on the host."""

    host: HostFunctions | None = None
    branches: dict[Site, Branch] = field(default_factory=dict)
    # The places that take a tensor apart into a varying number of pieces, and those that need a real loop.
    pieces: dict[Site, None] = field(default_factory=dict)
    loops: set[Site | None] = field(default_factory=set)
    # Those of the last run's pieces that it has not put together again.
    loose: set[Site] = field(default_factory=set)
    # The lines that read values, as files and numbers.
    reading_lines: set[tuple[str, int]] = field(default_factory=set)
    # By their ids, the globals of the modules that pass computed sizes to `int`, `len`, `min` or `max`.
    namespaces: dict[int, dict[str, Any]] = field(default_factory=dict)
    is_explored: bool = False
    # The conditions that the other sides of branches place on the batch's dimensions.
    guards: list[Any] = field(default_factory=list)
    # Whether blocks may be copied, and the paths of those that have left the logs of the earlier ones.
    copies_blocks: bool = True
    unlike_blocks: set[str] = field(default_factory=set)

    def is_plain(self) -> bool:
        """Whether the step's Python goes its way whatever the data are, as far as is known."""
        return not (self.branches or self.pieces or self.loops or (self.host is not None and self.host.functions))

    def trace_in_full(self, block: str | None) -> None:
        self.unlike_blocks.update([] if block is None else [block])
        self.copies_blocks = block is not None and len(self.unlike_blocks) <= _MAX_UNLIKE_BLOCKS

    def need_loop(self, *sites: Site) -> Retrace:
        for site in sites:
            self.pieces.pop(site, None)
            self.loops.add(site)
        self.forget_branches()
        return Retrace()

    def forget_branches(self) -> None:
        self.branches.clear()
        self.is_explored = False

    def trace(self, whole: Callable[[], Traced], forward: Callable[[Course], Run]) -> Traced:
        """Calls `whole` until it finds nothing new. `forward` traces forward alone, with the same sizes."""
        # Guards and the plans of branches hold sizes, and those of an earlier trace may have meant something else.
        self.is_explored &= not (self.guards or any(branch.needs_plans() for branch in self.branches.values()))
        while True:
            try:
                if (self.branches or self.pieces) and not self.is_explored:
                    self._explore(forward)
                return whole()
            except Retrace:
                continue
            except NeedsFullTrace as need:
                self.trace_in_full(need.block)
            except CaptureError:
                if not (loose := self.loose & self.pieces.keys()):
                    raise
                self.need_loop(*loose)

    def _explore(self, forward: Callable[[Course], Run]) -> None:
        explorer = Explorer(self.branches, lambda flips: forward(Course(flips=flips)))
        base = explorer.explore()

        def counts_pieces(*sites: Site) -> bool:
            """Code that does so, or does anything else once for each, needs the real number of them."""
            doubled = forward(Course(flips=lambda *_: False, doubled=sites))
            one, other = ([event for event in run.events if not event.is_of_piece] for run in (base, doubled))
            return doubled.error is not None or one != other

        if (sites := list(self.pieces)) and counts_pieces(*sites):
            raise self.need_loop(next((site for site in sites[:-1] if counts_pieces(site)), sites[-1]))
        self.guards, self.is_explored = explorer.guards, True
