"""Turns Python numbers, and small tensors outside the model, into hidden inputs of the program."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ...errors import CaptureError
from ..graph import HIDDEN_KEY_PREFIX, Graph
from ..recorder import Recorder
from ..redispatch import run_body
from .holders import is_number
from .numbers import Apply, Number, Variable, spelled, with_values

# A tensor with more elements stays a constant.
MAX_ELEMENTS = 64

_ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "subtract", "mul", "multiply", "div", "divide", "truediv", "true_divide", "pow"}
    | {"radd", "rmul", "rdiv", "rtruediv", "rpow", "iadd", "isub", "imul", "idiv", "itruediv", "ipow"}
)
# These round the number to the tensor's dtype first.
_SELECTING = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip", "clamp_min", "clamp_max", "lerp"})
# With the number of dimensions after the channels.
_CHANNEL_DROPOUTS = {functional.dropout1d: 1, functional.dropout2d: 2, functional.dropout3d: 3}
_FILLING = {
    torch.tensor: 0,
    torch.as_tensor: 0,
    torch.scalar_tensor: 0,
    torch.full: 1,
    torch.full_like: 1,
    Tensor.new_tensor: 1,
    Tensor.new_full: 2,
}


def _element(tensor: Tensor, index: int) -> Any:
    return tensor.reshape(-1)[index].item()


def with_tensors(result: object) -> object:
    """What a loss function returned, with tensors for the stand-ins that it reports, as a metric may be."""
    if type(result) is Number:
        return torch.scalar_tensor(result, dtype=torch.float64)  # type: ignore[arg-type]
    if type(result) in (tuple, list, dict):
        return tree_map(lambda leaf: with_tensors(leaf) if type(leaf) is Number else leaf, result)
    return result


class Inputs(TorchFunctionMode):
    """Each number that meets a tensor becomes a 0-d float64 key of the batch.

    `expressions` gets each key's expression. `tensors` names, by their ids, the real tensors that become inputs.
    """

    def __init__(
        self, graph: Graph, recorder: Recorder, expressions: dict[str, Any], tensors: Mapping[int, str]
    ) -> None:
        super().__init__()
        self._graph, self._recorder, self._expressions, self._tensors = graph, recorder, expressions, tensors
        self._declared: dict[str, Tensor] = {}
        self._rebuilt: dict[int, Tensor] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if any(id(leaf) in self._tensors for leaf in leaves):
            args, kwargs = tree_map(self._rebuild, (args, kwargs))
        has_number = any(type(leaf) is Number for leaf in leaves)
        result = self._with_inputs(func, list(args), dict(kwargs)) if has_number else None
        if result is None:
            args, kwargs = with_values((args, kwargs))
            return func(*args, **kwargs)
        return result

    def check_unwritten(self) -> None:
        if any(tensor._version for tensor in self._rebuilt.values()):
            raise CaptureError("the step writes a tensor that is not part of the model")

    def _input(self, expression: Any) -> Tensor:
        key = HIDDEN_KEY_PREFIX + hashlib.sha256(spelled(expression).encode(errors="replace")).hexdigest()[:16]
        if key not in self._declared:
            self._expressions[key] = expression
            self._declared[key] = torch.empty((), dtype=torch.float64)
            self._graph.inputs[key] = self._recorder.declare("batch", key, self._declared[key], "a Python number")
        return self._declared[key]

    def _rebuild(self, leaf: Any) -> Any:
        if id(leaf) in self._tensors and id(leaf) not in self._rebuilt:
            whole = Variable(self._tensors[id(leaf)])
            elements = [self._input(Apply(_element, (whole, index))) for index in range(leaf.numel())]
            self._rebuilt[id(leaf)] = torch.stack(elements).to(leaf.dtype).view(leaf.shape)
        return self._rebuilt.get(id(leaf), leaf)

    def _tensor(self, number: Any, dtype: torch.dtype) -> Any:
        if type(number) is Number:
            return self._input(number.expression).to(dtype)
        return torch.scalar_tensor(number, dtype=dtype) if type(number) in (int, float) else number

    def _with_inputs(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """The call's result, or None if the function needs its numbers as they are."""
        if func is functional.dropout or func in _CHANNEL_DROPOUTS:
            return self._dropout(_CHANNEL_DROPOUTS.get(func), *args, **kwargs)
        if func is functional.gumbel_softmax:
            with self:
                result: Tensor = run_body(func, args, kwargs)
            return result
        if func is functional.leaky_relu and not kwargs["inplace"]:
            scaled = self._with_inputs(torch.mul, [args[0], kwargs["negative_slope"]], {})
            return None if scaled is None else torch.where(args[0] > 0, args[0], scaled)
        if func is Tensor.bernoulli_ and len(args) == 2 and not kwargs:
            drawn = torch.rand_like(args[0], dtype=torch.float32)
            return Tensor.copy_(args[0], drawn < self._tensor(args[1], torch.float32))
        if func in _FILLING:
            return self._filled(func, args, kwargs)
        name = getattr(func, "__name__", "")
        is_in_place = (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        name = name.strip("_")
        if name in ("add", "sub") and type(kwargs.get("alpha")) is Number and len(args) == 2:
            is_tensor = isinstance(args[1], Tensor)
            args[1] = (
                self._with_inputs(torch.mul, [args[1], kwargs.pop("alpha")], {})
                if is_tensor
                else args[1] * kwargs.pop("alpha")
            )
        operands = args[1:] if name == "where" else [*args, *kwargs.values()]
        tensors = [each for each in operands if isinstance(each, Tensor)]
        numbers = [each.value if type(each) is Number else each for each in operands]
        numbers = [each for each in numbers if is_number(each)]
        is_known = name in _ARITHMETIC or name in _SELECTING or name == "where"
        if not is_known or not tensors or not kwargs.keys() <= {"min", "max", "weight", "exponent"}:
            return None
        dtypes = [torch.result_type(tensors[0], each) for each in (*tensors, *numbers)]
        dtype = functools.reduce(torch.promote_types, dtypes)
        # PyTorch computes with the number in float32, and rounds only the result.
        wide = torch.float32 if name in _ARITHMETIC and dtype in (torch.bfloat16, torch.float16) else dtype
        if wide != dtype and not is_in_place:
            args = [each.to(wide) if isinstance(each, Tensor) else each for each in args]
        computed: Tensor = func(
            *tree_map(lambda each: self._tensor(each, wide), args),
            **{key: self._tensor(each, wide) for key, each in kwargs.items()},
        )
        return computed if wide == dtype or is_in_place else computed.to(dtype)

    def _filled(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        at = _FILLING[func]
        if len(args) <= at or kwargs.get("requires_grad"):
            return None
        if type(args[at]) in (list, tuple) and all(type(each) is Number or is_number(each) for each in args[at]):
            numbers, args[at] = args[at], [each.value if type(each) is Number else each for each in args[at]]
            dtype = func(*with_values(args), **with_values(kwargs)).dtype
            return torch.stack([self._tensor(each if type(each) is Number else float(each), dtype) for each in numbers])
        if type(args[at]) is not Number:
            return None
        number, args[at] = args[at], args[at].value
        args, kwargs = with_values((args, kwargs))
        # The call tells the result's type. With a zero, the program is the same for every value.
        args[at] = type(number.value)(0)
        zeros: Tensor = func(*args, **kwargs)
        return zeros.add(self._tensor(number, zeros.dtype))

    def _dropout(
        self, shared: int | None, input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor | None:
        """The last `shared` dimensions have one mask."""
        if not training:
            return input
        if not 0 < p < 1 or (shared and input.dim() != shared + 2):
            return None
        kept = torch.rand(
            (*input.shape[:2], *[1] * shared) if shared else input.shape, dtype=torch.float32
        ) >= self._tensor(p, torch.float32)
        factor = (kept * self._tensor(1 / (1 - p), torch.float32)).to(input.dtype)
        return input.mul_(factor) if inplace else input * factor
