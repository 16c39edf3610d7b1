"""Finds the tensors of a model that are views of the same elements. Sharding gives each its own copy."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class View(NamedTuple):
    """Where a tensor's bytes lie. The last dimension runs over the bytes of one element."""

    name: str
    first_byte: int
    sizes: Sequence[int]
    strides: Sequence[int]

    @property
    def end_byte(self) -> int:
        return self.first_byte + 1 + sum((size - 1) * step for size, step in zip(self.sizes, self.strides, strict=True))


Pair = tuple[View, View]


def _view(name: str, tensor: Tensor) -> View:
    first = int(tensor.storage_offset()) * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    return View(name, first, [*tensor.shape, tensor.itemsize], [*(s * tensor.itemsize for s in tensor.stride()), 1])


def _windows(views: Sequence[View], unit: int = 1) -> list[Tensor]:
    """The views over new memory of zeros, which has one byte for every `unit` bytes of theirs."""
    start = min(view.first_byte for view in views)
    memory = torch.zeros((max(view.end_byte for view in views) - start) // unit, dtype=torch.uint8, device="cpu")
    return [
        memory.as_strided(
            [*view.sizes[:-1], view.sizes[-1] // unit],
            [*(step // unit for step in view.strides[:-1]), 1],
            (view.first_byte - start) // unit,
        )
        for view in views
    ]


def _overlapping_an_earlier(views: Sequence[View]) -> Iterator[int]:
    """The index of each view that has a byte in common with one before it."""
    unit = math.gcd(*(view.sizes[-1] for view in views), *(view.first_byte - views[0].first_byte for view in views))
    for index, window in enumerate(_windows(views, unit)):
        if window.any():
            yield index
        window.fill_(1)


def _clusters(views: Sequence[View]) -> Iterator[list[View]]:
    """Runs of views whose ranges of addresses intersect. Column slices do, without having an element in common."""
    cluster: list[View] = []
    end = 0
    for view in sorted(views, key=lambda view: view.first_byte):
        if cluster and view.first_byte >= end:
            yield cluster
            cluster = []
        cluster.append(view)
        end = max(end, view.end_byte)
    yield cluster


def overlapping(tensors: Sequence[tuple[str, Tensor]]) -> list[Pair]:
    """The pairs that have an element in common."""
    spaces = defaultdict(list)
    for name, tensor in tensors:
        if tensor.numel():
            # Tensors on meta have no addresses, but their storages still have identities.
            spaces[tensor.untyped_storage()._cdata if tensor.is_meta else tensor.device].append(_view(name, tensor))
    return [
        (earlier, cluster[index])
        for views in spaces.values()
        for cluster in _clusters(views)
        if len(cluster) > 1
        for index in _overlapping_an_earlier(cluster)
        for earlier in cluster[:index]
        if any(_overlapping_an_earlier([earlier, cluster[index]]))
    ]


def following(pairs: Sequence[Pair], loaded: Collection[str], read: Callable[[str], Tensor]) -> Mapping[str, Tensor]:
    """The values that the tensors not in `loaded` would now have, had they gone on sharing memory with those in it."""
    results: dict[str, Tensor] = {}
    for pair in pairs:
        follower, leader = sorted(pair, key=lambda view: view.name in loaded)
        if follower.name in loaded or leader.name not in loaded:
            continue
        old = results[follower.name] if follower.name in results else read(follower.name)
        windows = _windows([follower, leader])
        for window, values in zip(windows, (old, read(leader.name)), strict=True):
            # An expanded dimension takes only its first element.
            once = tuple(slice(None) if step else slice(1) for step in window.stride())
            window[once] = values.reshape(-1).view(torch.uint8).view(window.shape)[once]
        results[follower.name] = windows[0].flatten().clone().view(old.dtype)
    return results
