"""Packs examples into a file of samples, and deals those out. Its memory does not grow with the file."""

from __future__ import annotations

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
import torch

from .batch_form import BatchForm
from .tokenizing import STORED, Tokens

IGNORED_LABEL = -100
_MAX_HELD_OUT = 64
_OPEN_SAMPLES = 64
_FEISTEL_ROUNDS = 4

Batch = dict[str, torch.Tensor]


def shuffled(position: int, count: int, key: str) -> int:
    """A permutation of the numbers below `count`: a Feistel network, applied until it gives one of them."""
    half = (count.bit_length() + 1) // 2
    while True:
        for turn in range(_FEISTEL_ROUNDS):
            left, right = divmod(position, 1 << half)
            noise = int.from_bytes(hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest())
            position = right << half | (left ^ noise) % (1 << half)
        if position < count:
            return position


def held_out_count(total: int, share: float) -> int:
    return min(int(total * share), _MAX_HELD_OUT)


def write_samples(examples: Iterable[Tokens], length: int, packs: bool, file: BinaryIO) -> None:
    """With `packs`, an example joins the fullest of the latest samples that has room. Otherwise it gets its own."""
    samples: deque[list[Tokens]] = deque()
    free: deque[int] = deque()
    for example in examples:
        fitting = [(room, index) for index, room in enumerate(free) if packs and room >= len(example)]
        if not fitting:
            samples.append([])
            free.append(length)
        _, index = min(fitting, default=(length, -1))
        samples[index].append(example)
        free[index] -= len(example)
        if len(samples) > _OPEN_SAMPLES:
            file.write(_sample_of(samples.popleft(), free.popleft()))
    file.writelines(map(_sample_of, samples, free))


def _sample_of(examples: list[Tokens], padding: int) -> bytes:
    """The stored tokens, and then their positions. The padding counts as one more example, and is not learned."""
    parts = [*examples, np.full(padding, ~0, STORED)]
    tokens = np.concatenate(parts)
    positions = np.concatenate([np.arange(len(part), dtype=STORED) for part in parts])
    # An example's first token would be predicted from the example before it.
    return np.where(positions == 0, np.minimum(tokens, ~tokens), tokens).tobytes() + positions.tobytes()


class Samples:
    """The last ones are held out."""

    def __init__(self, file: BinaryIO, length: int, form: BatchForm, held_out_share: float, seed: int) -> None:
        self._file = file
        self._sample_bytes = 2 * length * STORED.itemsize
        self._form = form
        self._seed = seed
        total = os.fstat(file.fileno()).st_size // self._sample_bytes
        self.count = total - held_out_count(total, held_out_share)
        self.held_out = range(self.count, total)

    def from_position(self, first: int, count: int) -> list[int]:
        """The samples at these places in training. Each pass has an order of its own."""
        places = (divmod(position, self.count) for position in range(first, first + count))
        return [shuffled(place, self.count, f"{self._seed}/{epoch}") for epoch, place in places]

    def batch(self, numbers: Sequence[int]) -> Batch:
        size = self._sample_bytes
        rows = [np.frombuffer(os.pread(self._file.fileno(), size, number * size), STORED) for number in numbers]
        stored, positions = torch.from_numpy(np.stack(rows)).long().chunk(2, dim=1)
        labels = torch.where(stored < 0, IGNORED_LABEL, stored)
        # Rolling puts the first label last, and that one is always ignored.
        batch = {
            "input_ids": torch.maximum(stored, ~stored),
            "labels": labels.roll(-1, 1) if self._form.needs_shifted_labels else labels,
        }
        return batch | {"position_ids": positions.contiguous()} if self._form.packs else batch

    def deal(self, numbers: Sequence[int], batch: int, rank: int, ranks: int) -> list[Batch]:
        """Batch n goes to rank n modulo the ranks."""
        return [
            self.batch(numbers[first : first + batch]) for first in range(rank * batch, len(numbers), ranks * batch)
        ]
