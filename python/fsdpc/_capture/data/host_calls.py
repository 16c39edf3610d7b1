"""The operators through which a program calls a Python function, and differentiates it."""

from __future__ import annotations

import contextlib
import itertools
import math
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy
import torch
from torch import SymInt, Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ..calls.packing import unpack

HOST_CALL = "fsdpc_python.call"


@dataclass
class Axis:
    """A size of a result: a constant, a part of an argument's size, or up to so many times the longest key."""

    constant: int | None = None
    argument: int | None = None
    divisor: int = 1
    factor: int = 1

    def exact(self, given: Sequence[Any]) -> Any:
        if self.argument is None:
            return self.constant
        return given[self.argument] if self.divisor == 1 else given[self.argument] // self.divisor


@dataclass
class HostCall:
    """One way in which a function is called. Its results are tensors, NumPy arrays and None, in any containers."""

    function: types.FunctionType
    template: bytes
    kept: list[Any]
    # The modules among its arguments, with the modes that they had in the trace.
    modes: list[tuple[nn.Module, bool]]
    autocast: torch.dtype | None
    # Where those modules hold the parameters and buffers that it uses.
    state: list[tuple[nn.Module, str]]
    # The numbers of the results that are lists with a tensor for each image, or the like.
    ragged: list[int] = field(default_factory=list)
    structure: tuple[TreeSpec, TreeSpec] | None = None
    # For each tensor that it returns, the numbers of the operands to which that passes a gradient.
    sources: list[set[int]] = field(default_factory=list)
    results: list[tuple[torch.dtype, list[Axis]] | None] = field(default_factory=list)

    def arguments_in(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The operators take those of `state` after them."""
        return tensors[: len(tensors) - len(self.state)]

    @contextlib.contextmanager
    def prepared(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, is_training in self.modes:
                stack.enter_context(mock.patch.object(module, "training", is_training))
            for (module, name), tensor in zip(self.state, tensors[len(self.arguments_in(tensors)) :], strict=True):
                table = module._parameters if name in module._parameters else module._buffers
                stack.enter_context(mock.patch.dict(table, {name: tensor}))
            yield

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> tuple[list[Any], TreeSpec]:
        """Inside `prepared`. A list of tensors counts as one result."""
        rest = iter(sizes)
        kept = [next(rest) if each is SymInt else each for each in self.kept]
        device = tensors[0].device if tensors else torch.device("cpu")
        args, kwargs = unpack(self.template, tensors, kept, device)
        with torch.autocast(device.type, self.autocast, self.autocast is not None, cache_enabled=False):
            return tree_flatten(self.function(*args, **kwargs), is_leaf=is_list_of_tensors)

    def flattened(self, results: Sequence[Any], outer: TreeSpec) -> tuple[list[Any], tuple[TreeSpec, TreeSpec]]:
        """A ragged list becomes its tensors' rows, and their numbers."""
        leaves, inner = tree_flatten([_joined(each) if n in self.ragged else each for n, each in enumerate(results)])
        return [torch.as_tensor(each) if isinstance(each, numpy.ndarray) else each for each in leaves], (outer, inner)

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        """The reverse, in a trace."""
        assert self.structure is not None
        rest, (outer, inner) = iter(tensors), self.structure
        results = tree_unflatten([each and next(rest) for each in self.results], inner)
        for number in self.ragged:
            rows, lengths = results[number]
            results[number] = list(torch.split(rows, lengths.tolist()))
        return tree_unflatten(results, outer)


def is_list_of_tensors(value: object) -> bool:
    return type(value) in (list, tuple) and all(isinstance(each, Tensor) for each in value)  # type: ignore[attr-defined]


def _joined(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return torch.cat(list(tensors)), torch.tensor(list(map(len, tensors)), device=tensors[0].device)


def candidates(tensors: Sequence[Tensor], sizes: Sequence[Any]) -> list[Any]:
    return [*(size for tensor in tensors for size in tensor.shape), *sizes]


class HostCalls:
    # Those of the program that is running. The runtime may call the operators from a thread of its own.
    active: HostCalls | None = None

    def __init__(self) -> None:
        self.calls: dict[str, HostCall] = {}
        # The results whose sizes were not those that the program has: a call's key, a result, an axis and a factor.
        self.misfits: list[tuple[str, int, int, int]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.misfits = []
        with mock.patch.object(HostCalls, "active", self):
            yield

    def correct(self, misfits: Sequence[Sequence[Any]]) -> None:
        """The next trace gives these sizes a symbol, and room."""
        for key, result, axis, factor in misfits:
            axes = self.calls[key].results[result][1]
            axes[axis] = Axis(factor=max(factor, axes[axis].factor))


def _active() -> HostCalls:
    assert HostCalls.active is not None
    return HostCalls.active


def _shapes(key: str, tensors: Sequence[Tensor], sizes: Sequence[Any], _rows: int) -> list[Tensor]:
    given = candidates(_active().calls[key].arguments_in(tensors), sizes)

    def size_of(axis: Axis) -> Any:
        return torch.library.get_ctx().new_dynamic_size() if (exact := axis.exact(given)) is None else exact

    return [torch.empty(list(map(size_of, each[1])), dtype=each[0]) for each in _active().calls[key].results if each]


def _call(key: str, tensors: Sequence[Tensor], sizes: Sequence[int], rows: int) -> list[Tensor]:
    host, call = _active(), _active().calls[key]
    given = candidates(call.arguments_in(tensors), sizes)
    planned = [(each[0], [axis.exact(given) for axis in each[1]]) for each in call.results if each]
    # The global batch is not empty here, so the function need not expect that.
    if tensors and all(0 in shape and None not in shape for _, shape in planned):
        return [tensors[0].new_empty(shape, dtype=dtype) for dtype, shape in planned]
    with torch.no_grad(), call.prepared(tensors):
        leaves, structure = call.flattened(*call.run(tensors, sizes))
    if structure != call.structure or [each is None for each in leaves] != [each is None for each in call.results]:
        raise RuntimeError(f"{call.function.__qualname__} returns other things than it did for the example batch")
    for number, (leaf, result) in enumerate(zip(leaves, call.results, strict=True)):
        for axis, (size, expected) in enumerate(zip(leaf.shape, result[1], strict=False) if result else ()):
            exact = expected.exact(given)
            if size > expected.factor * rows if exact is None else size != exact:
                host.misfits.append((key, number, axis, 2 * math.ceil(size / rows)))
    if host.misfits:
        raise RuntimeError(f"{call.function.__qualname__} returns other sizes than the program was planned for")
    return [leaf for leaf in leaves if leaf is not None]


def _gradient_shapes(
    _key: str, tensors: Sequence[Tensor], _sizes: Any, _gradients: Any, _seeded: Any, wanted: Sequence[bool]
) -> list[Tensor]:
    return [each.new_zeros(each.shape) for each in itertools.compress(tensors, wanted)]


def _gradients(
    key: str,
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    gradients: Sequence[Tensor],
    seeded: Sequence[bool],
    wanted: Sequence[bool],
) -> list[Tensor]:
    """It calls the function again. `gradients` are those of the results that are `seeded`."""
    if not any(each.numel() for each in gradients):
        return _gradient_shapes(key, tensors, sizes, gradients, seeded, wanted)
    # The runtime calls its operators below the layer that tracks views and writes for autograd.
    tracking_views = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False)
    with tracking_views, torch.inference_mode(False), torch.enable_grad():
        inputs = [each.clone().requires_grad_(flag) for each, flag in zip(tensors, wanted, strict=True)]
        with (call := _active().calls[key]).prepared(inputs):
            results = (each for each in call.flattened(*call.run(inputs, sizes))[0] if each is not None)
            pairs = zip(itertools.compress(results, seeded), gradients, strict=True)
            total = sum((each * seed.clone()).sum() for each, seed in pairs)
            if isinstance(total, Tensor) and total.requires_grad:
                total.backward()
    if any(each.requires_grad and each.grad is None for each in inputs[len(call.arguments_in(inputs)) :]):
        raise RuntimeError(f"{call.function.__qualname__} uses other parameters than it did for the example batch")
    return [torch.zeros_like(each) if each.grad is None else each.grad for each in itertools.compress(inputs, wanted)]


for _name, _schema, _fake, _kernel in (
    ("call", "SymInt[] sizes, int rows", _shapes, _call),
    ("gradients", "SymInt[] sizes, Tensor[] gradients, bool[] seeded, bool[] wanted", _gradient_shapes, _gradients),
):
    torch.library.define(f"fsdpc_python::{_name}", f"(str key, Tensor[] tensors, {_schema}) -> Tensor[]")
    torch.library.register_fake(f"fsdpc_python::{_name}", _fake)
    torch.library.impl(f"fsdpc_python::{_name}", "CompositeExplicitAutograd", _kernel)


class OnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: str, sizes: Sequence[Any], rows: int, *tensors: Tensor) -> Any:
        ctx.key, ctx.sizes = key, sizes
        ctx.save_for_backward(*tensors)
        results = torch.ops.fsdpc_python.call(key, [each.detach() for each in tensors], sizes, rows)
        sources = _active().calls[key].sources
        ctx.mark_non_differentiable(*(each for each, own in zip(results, sources, strict=True) if not own))
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        seeded, given = [each is not None for each in gradients], [each for each in gradients if each is not None]
        reached = set[int]().union(*itertools.compress(_active().calls[ctx.key].sources, seeded))
        wanted = [flag and number in reached for number, flag in enumerate(ctx.needs_input_grad[3:])]
        found = iter(torch.ops.fsdpc_python.gradients(ctx.key, ctx.saved_tensors, ctx.sizes, given, seeded, wanted))
        return None, None, None, *(next(found) if flag else None for flag in wanted)
