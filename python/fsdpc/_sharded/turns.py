"""Lets ranks take different paths through a model. They agree on each collective, and all take part in it."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .._native.runtime import NativeTrainer

# A root's number, and that of a module in it.
Subject = tuple[int, int]

# A rank that waits for one of these has done all else.
_ENDS = ("end of a call", "all ranks", "end of a method", "end of backward")
# These hold no rank up for long, and go first.
_URGENT = ("start", "reduce", "prefetch")
_PATHS_KEPT_PER_RANK = 4


class Request(NamedTuple):
    """Requests with an equal `kind`, `subject` and `terms` are served as one. All fields are fit for JSON."""

    kind: str
    subject: Subject = (0, 0)
    terms: Any = None
    # What the rank tells the others besides.
    detail: Any = None
    in_backward: bool = False
    # In backward: the `clock` at the time of the forward.
    time: int = 0

    def is_like(self, other: Request) -> bool:
        return self[:3] == other[:3]


def _parsed(message: bytes) -> Request:
    kind, subject, *rest = json.loads(message)
    return Request(kind, tuple(subject), *rest)


class Turns:
    """`serve` takes part in what only other ranks have asked for. It gets their requests."""

    def __init__(self, native: NativeTrainer, serve: Callable[[Sequence[Request]], None]) -> None:
        self._native, self._serve = native, serve
        # How many requests have been served. Like all state here, it is the same on all ranks.
        self.clock = 0
        # For each rank's path through the present forward, and for earlier paths: when each subject came.
        self._paths: list[dict[Subject, int]] = [{} for _ in range(native.size)]
        self._earlier: deque[Mapping[Subject, int]] = deque(maxlen=_PATHS_KEPT_PER_RANK * native.size)

    def ask(self, request: Request) -> list[Request]:
        """Serves the others until it is this request's turn. It returns the requests of all ranks that share it."""
        message = json.dumps(request).encode()
        while True:
            requests = list(map(_parsed, self._native.exchange(message)))
            chosen = self._choose(requests)
            ranks = [rank for rank, each in enumerate(requests) if each.is_like(chosen)]
            self._note(chosen, ranks)
            if self._native.rank in ranks:
                return [requests[rank] for rank in ranks]
            self._serve([requests[rank] for rank in ranks])

    def _choose(self, requests: Sequence[Request]) -> Request:
        """Any choice is right. The best lets the ranks that lag catch up, so that they do not compute one by one."""
        if all(each.is_like(requests[0]) for each in requests):
            return requests[0]
        subjects = {each.subject for each in requests if each.kind not in _ENDS}

        def lateness(request: Request) -> tuple[object, ...]:
            ahead = sum(self._comes_before(other, request.subject) for other in subjects)
            place = -request.time if request.in_backward else ahead
            end = _ENDS.index(request.kind) if request.kind in _ENDS else -1
            return request.in_backward, end, request.kind not in _URGENT, place, request.subject, request.kind != "call"

        return min(requests, key=lateness)

    def _comes_before(self, one: Subject, other: Subject) -> bool:
        return any(one in path and other in path and path[one] < path[other] for path in self._earlier)

    def _note(self, chosen: Request, ranks: Sequence[int]) -> None:
        self.clock += 1
        if chosen.kind in ("call", "gather") and not chosen.in_backward:
            for rank in ranks:
                self._paths[rank].setdefault(chosen.subject, len(self._paths[rank]))
        elif chosen.kind in _ENDS:
            for rank in ranks:
                path, self._paths[rank] = self._paths[rank], {}
                if path and path not in self._earlier:
                    self._earlier.append(path)
