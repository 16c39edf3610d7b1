"""Has a shard stand for its whole tensor, in a script that was written for DDP.

Where a shard meets a plain tensor, PyTorch refuses. Where it is summed up or pickled, PyTorch silently takes this
rank's rows. Operators on shards give plain DTensors, so a subclass would not do, and that class itself is patched.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.utils._pytree import tree_leaves, tree_map_only

from .._capture.python_state.tracing import PythonState
from .._support.torch_functions import used_name
from ..errors import StateError, StepError
from .deferred import Deferred, plain
from .tensors import split
from .unit import Unit

# These read no values of the shard.
_METADATA = frozenset(("__get__", "__set__", "_has_compatible_shallow_copy_type", "to", "type_as"))
_WRITING = frozenset(("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__setitem__"))
_READING = frozenset(("__array__", "numpy", "tolist", "item", "__float__", "__int__", "__bool__"))
# For these, a DTensor may start a collective of its own.
_REDUCING = frozenset(
    [
        "all",
        "amax",
        "amin",
        "any",
        "linalg_norm",
        "linalg_vector_norm",
        "max",
        "mean",
        "median",
        "min",
        "norm",
        "std",
        "sum",
        "var",
    ]
)

_roots: list[Unit] = []
_patch = contextlib.ExitStack()


def _root_for(tensor: DTensor) -> Unit | None:
    return next((root for root in _roots if root.mesh == tensor.device_mesh), None)


class _Whole(torch.autograd.Function):
    """Its gradient is the mean of the ranks' own."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, root: Unit) -> Tensor:
        ctx.root, ctx.placements = root, [Replicate() if each.is_partial() else each for each in tensor.placements]
        if not all(each.is_replicate() for each in tensor.placements):
            root.session.require_all_ranks(root)
        return tensor.full_tensor().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        root: Unit = ctx.root
        root.session.require_all_ranks(root)
        share = DTensor.from_local((gradient / root.mesh.size()).contiguous(), root.mesh, [Partial()] * root.mesh.ndim)
        return share.redistribute(placements=ctx.placements), None


def as_whole(tensor: DTensor) -> Tensor:
    """Collective, unless all ranks hold it."""
    root = _root_for(tensor)
    return tensor if root is None else _Whole.apply(tensor, root)


def _assign(name: str, tensor: DTensor, value: Tensor) -> None:
    """`tensor.data = value` would leave the local tensor as it is."""
    own = value if isinstance(value, DTensor) else split(value, tensor.device_mesh, tensor.device)
    if name == "grad":
        tensor.grad = own
    else:
        tensor.data.copy_(own)


def _call(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if name == "__set__" and isinstance(args[0], DTensor) and isinstance(args[1], Tensor):
        attribute = used_name(func)
        if attribute in ("data", "grad"):
            return _assign(attribute, args[0], args[1])
    if name in _METADATA or PythonState.is_tracing():
        return func(*args, **kwargs)
    if name == "__reduce_ex__" and args[0].device_mesh.size() > 1:
        raise StateError(
            "this would save one rank's shard of a tensor, and lose the rest; save through the framework, on all ranks"
        )
    if func is torch.autograd.grad:
        raise StepError("torch.autograd.grad does not reach sharded parameters; call backward, and read their .grad")
    tensors = [each for each in tree_leaves((kwargs.get("out"), args, kwargs)) if isinstance(each, Tensor)]
    # PyTorch itself takes a plain scalar for one that all ranks have.
    others = {id(each) for each in tensors if not isinstance(each, DTensor) and (each.dim() or each.requires_grad)}
    writes = name in _WRITING or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs
    if writes and isinstance(target := tensors[0], DTensor):
        everywhere = [Replicate()] * target.device_mesh.ndim

        def replicated(each: Tensor) -> Tensor:
            return DTensor.from_local(each, target.device_mesh, everywhere) if id(each) in others else each

        args, kwargs = tree_map_only(Tensor, replicated, (args, kwargs)) if others else (args, kwargs)
    elif others or writes or name in _READING:
        args, kwargs = tree_map_only(DTensor, as_whole, (args, kwargs))
    elif name in _REDUCING and isinstance(tensors[0], DTensor) and (root := _root_for(tensors[0])):
        root.session.require_all_ranks(root)
    result = func(*args, **kwargs)
    if writes or not isinstance(result, DTensor) or result.dim():
        return result
    # A number is plain, unless it comes from scalar parameters alone, as their optimizer state does.
    return result if all(isinstance(each, DTensor) and not each.dim() for each in tensors) else as_whole(result)


def _torch_function(
    _class: type,
    func: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    if Deferred in types:
        args, kwargs = tree_map_only(Deferred, plain, (args, kwargs))
    with torch._C.DisableTorchFunctionSubclass():
        return _call(func, args, kwargs or {})


@contextlib.contextmanager
def shards_as_wholes(root: Unit) -> Iterator[None]:
    """For the DTensors on the root's mesh. Such blocks may end in any order."""
    if not _roots:
        _patch.enter_context(mock.patch.object(DTensor, "__torch_function__", classmethod(_torch_function)))
    _roots.append(root)
    try:
        yield
    finally:
        _roots.remove(root)
        if not _roots:
            _patch.close()
