"""Has the ranks agree on one form for all micro-batches of a step, however their collators have made them.

The global batch is the micro-batches joined along dimension 0. So a key that some of them lack is empty there, and one
that all lack is absent, which needs another program.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._capture.batches import Container, Flat, Path, key_of, type_name
from .._capture.forms import Form, as_input
from .._capture.program import Capture, Example
from .._native.runtime import ErrorCode, NativeTrainer
from ..errors import StepError

# Larger tensors of floats are zeros in the example on which functions for the host are tried.
_MAX_KEPT_FLOATS = 1 << 12


def _digest(value: Any) -> str:
    try:
        return (
            hashlib.sha256(pickle.dumps(value)).hexdigest()[:16]
            if type(value) not in (str, int, float, bool)
            else repr(value)
        )
    except (pickle.PicklingError, TypeError, AttributeError):
        return repr(value)


@dataclass(frozen=True)
class Outline:
    """What the other ranks learn of a micro-batch."""

    # By path, in the batch's order: "a tensor", "None", or the name of a type with the length of a container.
    kinds: dict[Path, str]
    tensors: dict[Path, tuple[torch.dtype, list[int]]]
    digests: dict[Path, str]

    @staticmethod
    def of(flat: Flat, read: set[Path]) -> Outline:
        tensors = {path: (tensor.dtype, list(tensor.shape)) for path, tensor in flat.tensors.items()}
        return Outline(
            _kinds_of(flat), tensors, {path: _digest(flat.values[path]) for path in read & flat.values.keys()}
        )

    def shapes(self) -> dict[str, list[int]]:
        return {key_of(path): shape for path, (_, shape) in self.tensors.items()}

    def has_values_of(self, form: Form) -> bool:
        """Those that the programs hold."""
        return all(
            self.digests.get(path) == _digest(form.values[path]) for path in form.read if form.values[path] is not None
        )

    def filled(self) -> set[Path]:
        return {path for path, (_, shape) in self.tensors.items() if 0 not in shape}


def _kinds_of(batch: Flat | Form) -> dict[Path, str]:
    def kind_of(path: Path) -> str:
        if container := batch.containers.get(path):
            return "a mapping" if container.length is None else f"a {container.kind.__name__} of {container.length}"
        value = batch.values.get(path, _kinds_of)
        return "a tensor" if value is _kinds_of else "None" if value is None else f"a {type(value).__name__}"

    return {path: kind_of(path) for path in batch.paths}


def joined_kinds(outlines: Sequence[Outline]) -> dict[Path, str]:
    """Those of the global batch. None is as good as absent."""
    kinds: dict[Path, str] = {}
    for path, kind in (item for outline in outlines for item in outline.kinds.items()):
        if kinds.setdefault(path, kind) == "None":
            kinds[path] = kind
        elif kind not in ("None", kinds[path]):
            raise StepError(f"'{key_of(path)}' is {kinds[path]} in one micro-batch of the step, and {kind} in another")
    return kinds


def shapes_with_absent(outlines: Sequence[Outline]) -> list[dict[str, list[int]]]:
    """Each micro-batch's. A key that it lacks has no rows."""
    known = {key: shape for outline in outlines for key, shape in outline.shapes().items()}
    for key in (
        key for key, shape in known.items() if not shape and any(key not in each.shapes() for each in outlines)
    ):
        raise StepError(f"some micro-batches of the step lack '{key}', which has no dimension to be empty in")
    return [{key: [0, *shape[1:]] for key, shape in known.items()} | outline.shapes() for outline in outlines]


def absence(outlines: Sequence[Sequence[Outline]]) -> str:
    """Names a tensor that only some of the ranks' micro-batches have, if there is one."""
    keys = dict.fromkeys(key for of_rank in outlines for outline in of_rank for key in outline.shapes())
    lacks = (
        (rank, key) for rank, own in enumerate(outlines) for each in own for key in keys if key not in each.shapes()
    )
    return next((f"rank {rank}: a micro-batch lacks the key '{key}'" for rank, key in lacks), "")


def suits(capture: Capture, outlines: Sequence[Outline]) -> bool:
    """Whether a capture is of the global batch that these micro-batches make up."""
    form = capture.form
    if joined_kinds(outlines) != _kinds_of(form):
        return False
    for path in (path for path in form.read if form.values[path] is not None):
        digests = {outline.digests.get(path) for outline in outlines}
        if len(digests) > 1:
            raise StepError(
                f"the step reads '{key_of(path)}', and its micro-batches differ in that; a compiled step can follow "
                "a tensor, or a number that only meets tensors in + - * /"
            )
        if digests != {_digest(form.values[path])}:
            return False
    filled = {key_of(path) for outline in outlines for path in outline.filled()}
    return filled == capture.filled_keys() and all(map(capture.has_room_for, shapes_with_absent(outlines)))


def inputs_of(capture: Capture, flat: Flat) -> dict[str, Tensor]:
    """What the program takes for a micro-batch."""
    form, inputs = capture.form, flat.keyed()
    for path in form.number_paths():
        if flat.values.get(path) is None and path in form.numbers:
            raise StepError(f"a micro-batch lacks the number '{key_of(path)}'")
        inputs[key_of(path)] = as_input(flat.values.get(path) or type(form.values[path])())
    return capture.empty_tensors() | inputs


def _kept(tensor: Tensor) -> Tensor:
    if tensor.is_meta or (tensor.is_floating_point() and tensor.numel() > _MAX_KEPT_FLOATS):
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
    return tensor.detach().to("cpu", copy=True)


class BatchForms:
    def __init__(self, native: NativeTrainer) -> None:
        self._native = native
        # By their names, the types of this rank's containers. Other ranks may not be able to import them.
        self._types: dict[str, type] = {}

    def _exchange(self, own: Any) -> list[Any]:
        return [own] if self._native.size == 1 else list(map(pickle.loads, self._native.exchange(pickle.dumps(own))))

    def outlines(self, flats: Sequence[Flat], read: set[Path]) -> list[list[Outline]]:
        """Collective. Each rank's."""
        return self._exchange([Outline.of(flat, read) for flat in flats])

    def example(self, flats: Sequence[Flat], outlines: Sequence[Sequence[Outline]]) -> Example:
        """Collective. One for the global batch, made of the fullest micro-batch and of what that lacks."""
        every = [outline for of_rank in outlines for outline in of_rank]
        kinds, shapes = joined_kinds(every), shapes_with_absent(every)
        fullest = sorted(range(len(every)), key=lambda number: -len(every[number].filled()))
        givers = {
            path: max(fullest, key=lambda n: (every[n].kinds.get(path) == kind, path in every[n].filled()))
            for path, kind in kinds.items()
        }
        first = sum(map(len, outlines[: self._native.rank]))
        self._types |= {type_name(each.kind): each.kind for flat in flats for each in flat.containers.values()}
        own = {path: self._part(flats[n - first], path) for path, n in givers.items() if 0 <= n - first < len(flats)}
        parts = {path: part for of_rank in self._exchange(own) for path, part in of_rank.items()}
        paths = list(dict.fromkeys([*every[fullest[0]].kinds, *kinds]))
        form, tensors = Form(paths, {}, {}), {}
        for path, (role, part) in ((path, parts[path]) for path in paths):
            if role == "tensor":
                tensors[key_of(path)] = part
            elif role == "container":
                form.containers[path] = self._container(*part)
            else:
                mine = [flat.values[path] for flat in flats if path in flat.values]
                form.values[path] = part if role == "value" else next(iter(mine), object())
        form = Form(paths, form.containers, form.values)
        numbers = {key_of(path): as_input(form.values[path]) for path in form.number_paths()}
        # A rank traces its own batch if that is whole, so that a batch of other dtypes or sizes is found out.
        whole = (
            flat.keyed()
            for flat, outline in zip(flats, outlines[self._native.rank], strict=True)
            if outline.filled() >= every[fullest[0]].filled() and len(flat.tensors) == len(tensors)
        )
        traced = next(whole, tensors)
        batch = {key: traced[key] for key in tensors} | numbers
        return Example(form, batch, tensors | numbers, [each | {key: [] for key in numbers} for each in shapes])

    def _part(self, flat: Flat, path: Path) -> tuple[str, Any]:
        if path in flat.tensors:
            return "tensor", _kept(flat.tensors[path])
        container = flat.containers.get(path)
        value = flat.values[path] if container is None else container
        try:
            if self._native.size > 1:
                pickle.dumps(value)
        except (pickle.PicklingError, TypeError, AttributeError):
            return (
                ("local", None)
                if container is None
                else ("container", (None, type_name(container.kind), container.length))
            )
        return ("value", value) if container is None else ("container", (container, "", None))

    def _container(self, container: Container | None, name: str, length: int | None) -> Container:
        if container is None and name not in self._types:
            raise StepError(f"another rank's batch has a {name}, which this rank has not seen and cannot import")
        return container or Container(self._types[name], length)


def other_form() -> StepError:
    return StepError("the batch has another form than the program takes", ErrorCode.OTHER_FORM)
