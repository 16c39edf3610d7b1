"""Chooses the dimensions that a call's program lets vary, from the shapes that have come so far."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..dims import Dim

# Those of a call's tensors.
Shapes = Sequence[Sequence[int]]
# The number of a tensor, and an axis.
Place = tuple[int, int]
T = TypeVar("T")

_MIN_LENGTH_BOUND = 64


@dataclass(frozen=True)
class Bounds:
    """`hints` are the sizes to trace at. The places without a dimension keep their size in `example`."""

    example: Shapes
    dim_at: dict[Place, int]
    highs: list[int]
    hints: list[int]

    def dims(self) -> list[Dim]:
        return [Dim(f"dimension {n}", high, high, is_meant_to_vary=False) for n, high in enumerate(self.highs)]

    def at(self, sizes: Sequence[T]) -> dict[str, list[T | int]]:
        """The shape of each tensor, given the size of each dimension."""
        return {
            str(n): [
                sizes[self.dim_at[n, axis]] if (n, axis) in self.dim_at else size for axis, size in enumerate(shape)
            ]
            for n, shape in enumerate(self.example)
        }

    def sizes_in(self, shapes: Shapes) -> tuple[int, ...] | None:
        """The size of each dimension; or None if the shapes differ from the example in any other way."""
        found = {number: shapes[n][axis] for (n, axis), number in self.dim_at.items()}
        sizes = tuple(found[number] for number in range(len(self.highs)))
        return sizes if list(self.at(sizes).values()) == list(map(list, shapes)) else None


def _power_of_two(at_least: float) -> int:
    return 1 << (int(at_least + 0.5) - 1).bit_length()


def _varying(seen: Sequence[Shapes]) -> tuple[dict[Place, int], list[tuple[int, ...]]]:
    """Places that have had equal sizes each time share a dimension. It returns each dimension's sizes too."""
    numbers: dict[tuple[int, ...], int] = {}
    dim_at = {}
    for n, shape in enumerate(seen[0]):
        for axis in range(len(shape)):
            if len(set(sizes := tuple(shapes[n][axis] for shapes in seen))) > 1:
                dim_at[n, axis] = numbers.setdefault(sizes, len(numbers))
    return dim_at, list(numbers)


def _apart(highs: Sequence[int]) -> list[int]:
    """Sizes that equal each other, or one of the model's, can send a trace down a special path."""
    return [max(high - 1 - 2 * highs[:n].count(high), min(high, 2)) for n, high in enumerate(highs)]


def widened(earlier: Sequence[Shapes], present: Sequence[Shapes]) -> Iterator[Bounds]:
    """From the widest to the narrowest. `present` has the shapes of all ranks in this call."""
    dim_at, sizes = _varying([*earlier, *present])
    # A batch that has only become smaller is probably an epoch's last.
    batch_sizes = {n for (_, axis), n in dim_at.items() if axis == 0 and earlier and max(sizes[n]) == sizes[n][0]}
    tried: list[list[int]] = []
    for widen in (lambda size: max(_power_of_two(1.5 * size), _MIN_LENGTH_BOUND), _power_of_two, int):
        highs = [max(each) if n in batch_sizes else widen(max(each)) for n, each in enumerate(sizes)]
        if sizes and highs not in tried:
            tried.append(highs)
            yield Bounds(present[0], dim_at, highs, _apart(highs))


def narrowest(present: Sequence[Shapes]) -> Bounds:
    """Only what differs between the ranks varies."""
    dim_at, sizes = _varying(present)
    return Bounds(present[0], dim_at, list(map(max, sizes)), list(map(max, sizes)))
