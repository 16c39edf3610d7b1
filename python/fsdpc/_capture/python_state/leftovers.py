"""What one program's steps would leave in Python objects, for the steps of another program to find."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .holders import MISSING, Elements, Holder, Namespace, Place, is_plain, is_same
from .watch import Watch, holds_stand_in


@dataclass(frozen=True)
class Leftover:
    holder: Holder
    key: Any
    before: Any
    after: Any


def _identity(holder: Holder, key: Any) -> object:
    """The same in every watch. A container counts as one place, since its new keys may differ from trace to trace."""
    return type(holder), id(holder.target), key if isinstance(holder, Namespace) else None


class Leftovers:
    """Training may set a statistic that only evaluation reads, or one phase of it a flag for the next."""

    def __init__(self) -> None:
        self._known: dict[object, dict[Any, Leftover]] = {}
        self.additions = 0

    def __iter__(self) -> Iterator[Leftover]:
        return (each for leftovers in self._known.values() for each in leftovers.values())

    @staticmethod
    def of(places: Iterable[Place]) -> list[Leftover]:
        """What a run has just written. Of a tensor, an object that cannot be used at all is kept."""
        values = ((holder, key, holder.contents().get(key, MISSING)) for holder, key in places)
        return [
            Leftover(holder, key, holder.saved.get(key, MISSING), object() if holds_stand_in(value) else value)
            for holder, key, value in values
        ]

    def add(self, written: Iterable[Leftover]) -> None:
        found: dict[object, dict[Any, Leftover]] = {}
        for each in written:
            found.setdefault(_identity(each.holder, each.key), {})[each.key] = each
        self._known.update(found)
        self.additions += bool(found)

    def found_by(self, watch: Watch, written: Iterable[Leftover]) -> list[Leftover]:
        """Those that the watched step may read, if the script has not written them since.

        Where the step writes the place too, it may do so only because it has not found the earlier value there.
        """
        own = {_identity(each.holder, each.key) for each in written}
        own_values = {(id(each.holder.target), each.key): each.after for each in written}
        holders = {(type(holder), id(holder.target)): holder for holder in watch.holders}
        found = []
        for identity, leftovers in self._known.items():
            for each in leftovers.values():
                own_value = own_values.get((id(each.holder.target), each.key), each.after)
                if identity in own and (not is_plain(each.after) or is_same(own_value, each.after)):
                    continue
                holder = holders.get((type(each.holder), id(each.holder.target)))
                if holder is None or not watch.is_read(holder, each.key):
                    continue
                if is_same(holder.saved.get(each.key, MISSING), each.before):
                    found.append(Leftover(holder, each.key, each.before, each.after))
        return found


class LaterLeftovers:
    """Tells when a program that was traced after this one leaves something that this one may read."""

    def __init__(self, leftovers: Leftovers, watch: Watch, written: Sequence[Leftover]) -> None:
        self._leftovers, self._additions = leftovers, leftovers.additions
        self._find = functools.partial(leftovers.found_by, watch, written)
        self._rehearsed = {_identity(each.holder, each.key) for each in self._find()}

    def labels(self) -> list[str]:
        if self._additions == self._leftovers.additions:
            return []
        new = [each for each in self._find() if _identity(each.holder, each.key) not in self._rehearsed]
        if not new:
            self._additions = self._leftovers.additions
        return [each.holder.label_of(each.key) for each in new]


def put_back(leftover: Leftover) -> None:
    holder = leftover.holder
    if isinstance(holder, Elements):
        holder.reset({**holder.contents(), leftover.key: leftover.after}, [leftover.key])
    else:
        holder.put(leftover.key, leftover.after)
