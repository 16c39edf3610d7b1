"""Tells whether a branch on a size is a mere shortcut, by comparing the calls on either side of it."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy
import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd.graph import Node
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves

from .._support.device import raw_bytes
from .backward import is_custom_function
from .data.pieces import Lengths
from .graph import computed_in, to_size
from .recorder import Recorder, outside_vmap, storage_key

# What these return has their argument's values.
_KEEP_VALUES = ("contiguous", "clone", "expand", "expand_as")
# These compute the same with and without leading dimensions of size 1, as `squeeze` drops from a single sample.
_BROADCAST = re.compile(
    r"(__r?)?(add|sub|rsub|mul|div|pow|eq|ne|lt|gt)(__)?|abs|square|exp|log|tanh|sigmoid|float|long|to|detach"
    r"|view|reshape|(mse|l1|smooth_l1|huber)_loss|binary_cross_entropy(_with_logits)?"
)
_MAX_RANK = 8
# Through these, the model's code has backward call it.
_REACH_BACKWARD = (Tensor.register_hook, Tensor.grad_fn.__get__)  # type: ignore[union-attr]
# Follows the forward pass in an outline, if the model's own code runs in backward.
_BACKWARD = "backward"
# Starts the entry that stands for all calls of a copied block.
_COPY = "copy"


@dataclass(frozen=True, eq=False)
class _Constant:
    """A real tensor. It equals another that has its values."""

    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Constant):
            return False
        return self.tensor is other.tensor or raw_bytes(self.tensor) == raw_bytes(other.tensor)


@dataclass(frozen=True)
class _Known:
    # Held, so that no other tensor takes its id.
    tensor: Tensor
    number: int
    # The tensor's version when it had the values that `number` stands for.
    version: int


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _custom_nodes(roots: Iterable[Tensor]) -> list[Node]:
    """The nodes of custom autograd functions behind `roots`, in the order of their calls."""
    pending = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        following = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= following
        pending += following
    return sorted(filter(is_custom_function, seen), key=lambda node: node._sequence_nr())


def _trained(result: object) -> list[Tensor]:
    loss = result.get("loss") if isinstance(result, Mapping) else result
    return [leaf for leaf in tree_leaves(loss) if isinstance(leaf, Tensor) and leaf.requires_grad]


def has_saved_tensor_hooks() -> bool:
    """Whether the model's own are active. Those of activation checkpointing only run forward again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and not getattr(hooks[1], "__module__", "").startswith("torch.")


def _padded_rank(func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> int:
    name = getattr(func, "__name__", "")
    reduces_all = name in ("sum", "mean") and len(args) == 1 and not kwargs
    classifies_rows = name == "cross_entropy" and bool(args) and isinstance(args[0], Tensor) and args[0].dim() <= 2
    return _MAX_RANK if reduces_all or classifies_rows or _BROADCAST.fullmatch(name) else 0


class Outline:
    """The torch functions that the model's code calls, and which parameter, input or result goes where.

    It is taken above PyTorch's own code, whose shortcuts never change a result. `state` has the stand-ins
    of the parameters and buffers.
    """

    def __init__(self, state: Collection[Tensor]) -> None:
        self._hooked = [tensor for tensor in state if tensor._backward_hooks]
        self._reaches_backward = bool(self._hooked)
        self.calls: list[object] = []
        self.is_in_hook = False
        self._known: dict[int, _Known] = {}
        self._count = 0
        # By storage: the number of the tensor through which it was last seen.
        self._last_seen: dict[int, int] = {}

    def arguments(self, func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """Describes a call's arguments before the call can write them."""
        describe = functools.partial(self._describe, rank=_padded_rank(func, args, kwargs))
        named = [[name, *map(describe, tree_leaves(kwargs[name]))] for name in sorted(kwargs)]
        return [*map(describe, tree_leaves(args)), *named]

    def add(self, func: Callable[..., object], args: Sequence[object], described: list[object], result: object) -> None:
        self._reaches_backward |= func in _REACH_BACKWARD or has_saved_tensor_hooks()
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if getattr(func, "__name__", "") in _KEEP_VALUES and tensors and args and isinstance(args[0], Tensor):
            source, copy = self._known[id(args[0])], tensors[0]
            if copy.requires_grad == source.tensor.requires_grad:
                writes = _version(source.tensor) - source.version
                self._known[id(copy)] = _Known(copy, source.number, _version(copy) - writes)
                self._last_seen[storage_key(copy)] = source.number
                return
        if tensors or result is None or func is Tensor.register_hook:
            for tensor in tensors:
                if id(tensor) not in self._known:
                    self._number_anew(tensor)
            modes = [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")]
            # A result's rank is compared where the result is used.
            self.calls.append([func, modes, described, [self._describe(tensor, _MAX_RANK) for tensor in tensors]])

    def add_copy(self, inputs: Sequence[tuple[Tensor, Tensor]], results: Sequence[tuple[Tensor, Tensor]]) -> None:
        """For a block that has made an earlier one's calls. Each pair has a tensor of that block, and this one's."""

        def ordered(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[tuple[int, Tensor]]:
            return sorted(((self._known[id(earlier)].number, own) for earlier, own in pairs), key=lambda pair: pair[0])

        # What the inputs are is part of this entry too.
        outer, self.calls = self.calls, [_COPY]
        self.calls += [[number, self._describe(tensor, _MAX_RANK)] for number, tensor in ordered(inputs)]
        for number, tensor in ordered(results):
            self._number_anew(tensor)
            self.calls.append([number, self._describe(tensor, _MAX_RANK)])
        outer.append(self.calls)
        self.calls = outer

    def watching(self, hook: Callable[[Tensor], Tensor | None]) -> Callable[[Tensor], Tensor | None]:
        """A gradient hook that does as `hook` does, and adds what that returns to the outline."""

        def watched(gradient: Tensor) -> Tensor | None:
            self._receive([gradient])
            with mock.patch.object(self, "is_in_hook", True):
                changed = hook(gradient)
            self._note([changed])
            return changed

        return watched

    def of_forward(self, result: object, buffers: Iterable[Tensor]) -> list[object]:
        """The outline of a forward pass that has returned `result`, and left `buffers` in the model."""
        with torch._C.DisableTorchFunction():
            leaves = tree_flatten_with_path(dict(result) if isinstance(result, Mapping) else result)[0]
            self.calls += [[keystr(path), self._describe(leaf)] for path, leaf in leaves]
            self._note(buffers)
            if nodes := _custom_nodes(_trained(result)):
                self._reaches_backward = True
                # A custom function may give a gradient to an input that its forward never touches.
                known = [each for each in self._known.values() if each.tensor.requires_grad]
                numbers = {(each.tensor.grad_fn, each.tensor.output_nr): each.number for each in known}
                for edge in (edge for node in nodes for edge in node.next_functions):
                    leaf = getattr(edge[0], "variable", None)
                    self.calls.append((edge[0] and numbers.get(edge)) if leaf is None else self._describe(leaf))
        calls, self.calls = self.calls, []
        return [calls, _BACKWARD] if self._reaches_backward else [calls]

    def of_backward(self, result: object) -> list[object]:
        """What follows `of_forward`. If the model's own code runs in backward, this runs it, outside the graph."""
        with torch._C.DisableTorchFunction():
            roots = _trained(result) if self._reaches_backward else []
            for node in _custom_nodes(roots):
                node.register_prehook(self._receive)
                node.register_hook(lambda gradients, _: self._note(gradients))
            for tensor in self._hooked:
                hooks: Any = tensor._backward_hooks
                hooks.update({key: self.watching(hook) for key, hook in hooks.items()})
        if not roots:
            return []
        self.calls = []
        with Recorder.active().discarding():
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        return [self.calls]

    def _receive(self, gradients: Iterable[Tensor | None]) -> None:
        """Whether PyTorch's derivatives pass a gradient on or copy it depends on sizes, so each counts as new."""
        with torch._C.DisableTorchFunction():
            for gradient in gradients:
                if gradient is not None:
                    self._number_anew(gradient)

    def _note(self, tensors: Iterable[Tensor | None]) -> None:
        with torch._C.DisableTorchFunction():
            self.calls.append([self._describe(tensor) for tensor in tensors])

    def _number_anew(self, tensor: Tensor) -> None:
        self._count += 1
        self._known[id(tensor)] = _Known(tensor, self._count, _version(tensor))

    def _source_of(self, tensor: Tensor) -> object:
        """What tells apart the tensors that no call in the outline has returned."""
        if is_custom_function(tensor.grad_fn) or outside_vmap(tensor) is not tensor:
            return self._last_seen.get(storage_key(tensor))
        source = Recorder.active().source_of(tensor) if isinstance(tensor, FakeTensor) else tensor
        return _Constant(source) if isinstance(source, Tensor) else source

    def _describe(self, item: object, rank: int = 0) -> object:
        """A tensor's shape is padded to `rank` with leading ones."""
        match item:
            case Tensor():
                if id(item) not in self._known:
                    self._number_anew(item)
                    self.calls.append([self._count, self._source_of(item)])
                known = self._known[id(item)]
                if item.layout == torch.strided:
                    self._last_seen[storage_key(item)] = known.number
                writes = _version(item) - known.version
                shape = [1] * (rank - item.dim()) + [to_size(size) for size in item.shape]
                return [known.number, writes, item.dtype, item.requires_grad, shape]
            case Lengths():
                return self._describe(item.tensor)
            case slice():
                return [self._describe(part) for part in (item.start, item.stop, item.step)]
            case torch.Size():
                return [to_size(size) for size in item]
            case torch.SymInt():
                return to_size(item)
            case numpy.ndarray():
                return [item.dtype.str, list(item.shape), item.tobytes()]
            case float() if math.isnan(item):
                return "nan"
            case int() | float() | str() | None:
                return item
            case _ if callable(item):
                return "a function"
            case _:
                return repr(item)


def lacks_backward(outline: Sequence[object]) -> bool:
    """Whether the model's own code runs in backward, and the outline ends before it."""
    return bool(outline) and outline[-1] is _BACKWARD


def part_at_copy(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two outlines first differ where one has a copied block, so that the calls may be the same."""
    pairs = zip(one[0], other[0], strict=False)
    first = next((pair for pair in pairs if None in differing_sizes(*pair)), ())
    return any(isinstance(entry, list) and entry[:1] == [_COPY] for entry in first)


def differing_sizes(one: object, other: object) -> Iterator[tuple[Any, Any] | None]:
    """The pairs of symbolic sizes that are spelled differently in two outlines, and None for any other difference."""
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        for pair in zip(one, other, strict=True):
            yield from differing_sizes(*pair)
    elif one != other:
        are_sizes = all(isinstance(each, int | sympy.Expr) for each in (one, other))
        # A computed size follows from the calls, which are compared.
        if not (are_sizes and computed_in(one, other)):
            yield (one, other) if are_sizes else None
