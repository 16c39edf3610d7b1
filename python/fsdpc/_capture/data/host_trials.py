"""Runs a function for the host on the example batch, and on that batch twice over, to learn what it does."""

from __future__ import annotations

import contextlib
import math
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import sympy
import torch
from torch import SymInt, Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import TreeSpec, tree_leaves

from ..backward import autograd_nodes
from ..graph import EXCHANGE, Call, Graph, Origin, Read, Size, Value, View, live_nodes, to_size
from ..recorder import Recorder, storage_key
from ..schemas import laid_out, run_nodes, yielded_by
from .host_calls import Axis, HostCall, candidates, is_list_of_tensors
from .operators import has_computed


class Unsuitable(BaseException):
    """A function has turned out not to be one for the host. The model's code must not catch this."""


class _Uses(TorchDispatchMode):
    """Notes the storages that are computed with."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.storages.update(storage_key(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Trial:
    operands: list[Tensor]
    # The sizes that a result's may follow, and the rows of the longest key.
    given: list[int]
    rows: int
    results: list[Any]
    structure: TreeSpec
    # The storages that it has computed with.
    storages: set[int]


def learn(
    call: HostCall,
    tensors: Sequence[Tensor],
    sizes: Sequence[Any],
    graph: Graph,
    example: Mapping[str, Tensor],
    max_elements: int,
) -> None:
    """Fills `call` in. It may use parameters of at most `max_elements`."""
    fakes = [*tensors, *(getattr(*place) for place in call.state)]
    values = [Recorder.active().value_of(each, Origin()) for each in tensors]
    with _disable_current_modes(), _without_drawing():
        doubled = {key: torch.cat([each, each]) if each.dim() else each for key, each in example.items()}
        try:
            first = second = _try(call, fakes, values, sizes, graph, example)
            # Not all batches can be joined along dimension 0. The first misfit then corrects a size.
            with contextlib.suppress(Exception):
                second = _try(call, fakes, values, sizes, graph, doubled)
            call.ragged = [
                number
                for number, (one, other) in enumerate(zip(first.results, second.results, strict=True))
                if is_list_of_tensors(one)
                and (len(one) != len(other) or (second is first and one and type(one) is list))
            ]
            (leaves, call.structure), (leaves_twice, structure) = (
                call.flattened(each.results, each.structure) for each in (first, second)
            )
        except Exception as error:
            raise Unsuitable from error
    are_plain = all(each is None or type(each) is Tensor for each in leaves + leaves_twice)
    used = [each for each in first.operands[len(tensors) :] if storage_key(each) in first.storages]
    if not are_plain or all(each is None for each in leaves) or structure != call.structure:
        raise Unsuitable
    if sum(each.numel() for each in used) > max_elements:
        raise Unsuitable
    state = zip(call.state, first.operands[len(tensors) :], strict=True)
    call.state = [place for place, each in state if storage_key(each) in first.storages]
    call.sources = [_sources(each, [*first.operands[: len(tensors)], *used]) for each in leaves if each is not None]
    given = enumerate(candidates(tensors, sizes))
    symbolic = [number for number, each in given if type(each) is SymInt and not has_computed(each)]
    call.results = [
        None
        if one is None
        else (one.dtype, [_axis(*pair, first, second, symbolic) for pair in zip(one.shape, other.shape, strict=True)])
        for one, other in zip(leaves, leaves_twice, strict=True)
    ]


def _try(
    call: HostCall,
    fakes: Sequence[Tensor],
    values: Sequence[Value],
    sizes: Sequence[Any],
    graph: Graph,
    batch: Mapping[str, Tensor],
) -> _Trial:
    arguments, numbers = _evaluate(graph, batch, values, list(map(to_size, sizes)))
    # One element stands for each parameter, since the model may be too large for one rank.
    operands = [*arguments, *(torch.rand(()).to(each.dtype).expand(each.shape) for each in fakes[len(values) :])]
    operands = [real.detach().requires_grad_(fake.requires_grad) for real, fake in zip(operands, fakes, strict=True)]
    versions, draws = [each._version for each in operands], _generators()
    with call.prepared(operands), (uses := _Uses()):
        results, structure = call.run(operands, numbers)
    # Backward calls it again, and must get the same.
    has_gradient = any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(results))
    if versions != [each._version for each in operands] or (has_gradient and draws != _generators()):
        raise Unsuitable
    rows = max((len(each) for each in batch.values() if each.dim()), default=1)
    return _Trial(operands, candidates(arguments, numbers), rows, results, structure, uses.storages)


def _sources(result: Tensor, operands: Sequence[Tensor]) -> set[int]:
    edges = (edge for node in autograd_nodes(result).values() for edge, _ in node.next_functions)
    reached = {id(result), *(id(getattr(edge, "variable", None)) for edge in edges)}
    return {number for number, each in enumerate(operands) if each.requires_grad and id(each) in reached}


def _axis(size: int, size_twice: int, first: _Trial, second: _Trial, symbolic: Sequence[int]) -> Axis:
    given = list(enumerate(zip(first.given, second.given, strict=True)))
    for number, pair in given:
        if pair == (size, size_twice) and (number in symbolic or size != size_twice):
            return Axis(argument=number)
    if size == size_twice:
        return Axis(constant=size)
    # Merged patches are a fixed part of the patches.
    for number, (whole, whole_twice) in given:
        if 1 < size < whole and whole % size == 0 and whole // size * size_twice == whole_twice:
            return Axis(argument=number, divisor=whole // size)
    return Axis(factor=math.ceil(size / max(first.rows, 1)))


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()))


@contextlib.contextmanager
def _without_drawing() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _evaluate(
    graph: Graph, batch: Mapping[str, Tensor], values: Sequence[Value], sizes: Sequence[Size]
) -> tuple[list[Tensor], list[int]]:
    """The real values on a batch. What the parameters or the buffers take part in is made up."""
    known = {
        symbol: real / unit
        for key, value in graph.inputs.items()
        if key in batch
        for size, real in zip(value.type.sizes, batch[key].shape, strict=True)
        for unit, symbol in [sympy.S(size).as_coeff_Mul()]
        if unit
    }

    def size_of(size: Size) -> int:
        symbols = sympy.S(size).free_symbols
        return int(sympy.S(size).xreplace({symbol: known.get(symbol, sympy.Integer(2)) for symbol in symbols}))

    tensors: dict[Value, Tensor] = {}
    nodes = [node for node in graph.nodes if not isinstance(node, Call) or node.results or node.binds]
    for node in live_nodes(nodes, values, sizes):
        if isinstance(node, Read):
            given = {"batch": batch, "buffer": graph.constants}.get(node.kind, {}).get(node.name)
            tensors |= {} if given is None else {node.result: given.detach().cpu().contiguous()}
        elif isinstance(node, View) and node.source in tensors:
            run_nodes([node], tensors, size_of)
        elif isinstance(node, Call) and node.operator != EXCHANGE and all(v in tensors for v in node.operands()):
            yielded = yielded_by(node, tensors, size_of)
            pairs = list(zip(node.results, yielded, strict=False))
            shapes = [pair for value, real in pairs for pair in zip(value.type.sizes, real.shape, strict=True)]
            known |= {size: sympy.Integer(n) for size, n in shapes or zip(node.binds, yielded, strict=False)}
            tensors |= {value: laid_out(real, value, size_of) for value, real in pairs}
    for value in (value for value in values if value not in tensors):
        tensors[value] = torch.rand(list(map(size_of, value.type.sizes))).to(value.type.dtype)
    return [tensors[value].clone() for value in values], list(map(size_of, sizes))
