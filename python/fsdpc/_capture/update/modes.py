"""Intercepts what a step asks of PyTorch.

Functions are caught above the dispatcher, where a number may still be a stand-in. The step sees the model's own
parameters, so whatever it has noted about them still holds, and each is exchanged for its stand-in here.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..python_state.watch import paused
from . import elementwise, nodes, operators, scalars, tensors
from .operators import by_formula, overwrite
from .scalars import Scalar
from .tensors import StandIn, holding, read

_METADATA = frozenset(("dim", "size", "numel", "nelement", "is_complex", "is_floating_point", "__len__", "stride"))
_FOREACH_FUNCTIONS: dict[str, Callable[..., Any]] = {"norm": torch.linalg.vector_norm, "max": torch.max}
_FOREACH_OPTIONS = ("alpha", "value", "ord", "dtype")


class Context(operators.Context, Protocol):
    def is_parameter(self, tensor: Tensor) -> bool: ...

    def gradient_of(self, parameter: Tensor) -> StandIn | None: ...

    def set_gradient(self, parameter: Tensor, gradient: StandIn | None) -> None: ...


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([each if type(each) is StandIn else _mapped(function, each) for each in value])
    if type(value) is slice:
        return slice(*_mapped(function, (value.start, value.stop, value.step)))
    return function(value)


def _plain(value: Any) -> Any:
    return scalars.unpatched(scalars.fixed(value))


class _Operators(TorchDispatchMode):
    def __init__(self, exchange: Callable[[Any], Any], context: Context) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._exchange, self._context = exchange, context
        # The name of the function that is being dispatched.
        self.function = ""

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.namespace in ("prim", "profiler") or func is torch.ops.aten.promote_types.default:
            return func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            options = {key: _mapped(self._exchange, value) for key, value in (kwargs or {}).items()}
            checks = not self.function.endswith("_ex")
            return operators.record(self._context, func, _mapped(self._exchange, args), options, checks)


class Functions(TorchFunctionMode):
    """`operators` must be entered with it."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self.operators = _Operators(self._exchange, context)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = func.__name__
        if name == "__get__":
            return self._attribute(args[0], func.__self__.__name__)  # type: ignore[attr-defined]
        if name in _METADATA or name.startswith("_record_function"):
            with torch._C.DisableTorchFunction():
                return func(*_mapped(_plain, args), **(kwargs or {}))
        self._context.clock += 1
        with paused():
            if name == "__set__":
                return self._assign(args[0], func.__self__.__name__, args[1])  # type: ignore[attr-defined]
            given = _mapped(self._exchange, args)
            options = {key: _mapped(self._exchange, value) for key, value in kwargs.items()} if kwargs else {}
            result = self._call(func, name.partition(".")[0], given, options)
            # After `p += x`, `p` must still be the key of its state.
            return args[0] if args and result is given[0] else result

    def _exchange(self, value: Any) -> Any:
        return value if type(value) is StandIn or not isinstance(value, Tensor) else self._context.stand_in_for(value)

    def _attribute(self, tensor: Tensor, name: str) -> Any:
        context = self._context
        if name in ("grad", "_grad"):
            return context.gradient_of(tensor) if context.is_parameter(tensor) else None
        if name == "requires_grad" and context.is_parameter(tensor) and context.gradient_of(tensor) is not None:
            return True
        if name in ("shape", "ndim", "is_sparse", "requires_grad"):
            with torch._C.DisableTorchFunction():
                return getattr(tensor, name)
        stand_in = self._exchange(tensor)
        return tensors.over(stand_in.cell, stand_in.window) if name == "data" else getattr(stand_in, name)

    def _assign(self, tensor: Tensor, name: str, value: Any) -> None:
        if name in ("grad", "_grad") and self._context.is_parameter(tensor):
            self._context.set_gradient(tensor, self._exchange(value))
        elif name == "data" and not self._exchange(tensor).cell.read_only:
            tensors.rebind(self._exchange(tensor), self._exchange(value))
        elif name != "requires_grad" or value or type(tensor) is not StandIn:
            self._context.refuse(f"step() assigns a tensor's .{name}; do that between steps")

    def _call(self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        context = self._context
        if (out := kwargs.pop("out", None)) is not None:
            result = self._call(func, name, args, kwargs)
            for target, value in zip(out, result, strict=True) if isinstance(result, tuple) else [(out, result)]:
                overwrite(context, target, read(value))
            return out
        if name == "where" and func is Tensor.where:
            args = [args[1], args[0], *args[2:]]
        for quick in (by_formula, _special):
            if (result := quick(context, name, args, kwargs)) is not None:
                return result
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, kwargs)
        if name == "__setitem__":
            return self._set_item(*args)
        if name in ("addmm", "addmm_") and Scalar in map(type, kwargs.values()) and args[0].dtype.itemsize > 2:
            # The factors stay inputs. In 16 bits, that would round once more.
            scaled = self._call(torch.mul, "mul", (args[0], kwargs.get("beta", 1)), {})
            terms, target = (scaled, torch.mm(*args[1:])), args[0] if name == "addmm_" else None
            return self._call(torch.add, "add", terms, {"alpha": kwargs.get("alpha", 1), "out": target})
        self.operators.function = name
        return func(*_mapped(_plain, args), **{key: _mapped(_plain, value) for key, value in kwargs.items()})

    def _for_each(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args = [*args, *(value for key, value in kwargs.items() if key not in _FOREACH_OPTIONS)]
        options = {key: value for key, value in kwargs.items() if key in _FOREACH_OPTIONS}
        function = _FOREACH_FUNCTIONS.get(name) or getattr(Tensor, name, None) or getattr(torch, name)
        results = []
        for at in range(next(len(each) for each in args if isinstance(each, list | tuple))):
            own = [each[at] if isinstance(each, list | tuple) else each for each in args]
            if name.startswith("addc") and len(own) == 4:
                factors = own.pop()
                options["value"] = factors[at] if type(factors) is StandIn else factors
            results.append(self._call(function, function.__name__, own, dict(options)))
        return args[0] if name.endswith("_") else tuple(results)

    def _set_item(self, tensor: StandIn, index: Any, value: Any) -> None:
        if scalars.is_scalar(value):
            value = holding(nodes.cast(scalars.node_of(value), tensor.dtype))
        if type(index) is StandIn and (index.dtype, index.shape, value.shape) == (torch.bool, tensor.shape, ()):
            by_formula(self._context, "masked_fill_", (tensor, index, value), {})
        else:
            tensor[_mapped(_plain, index)] = value


def _tensor_of(data: Any, dtype: torch.dtype | None) -> StandIn | None:
    """For `torch.tensor`, unless the data are plain numbers in a list."""
    if isinstance(data, list | tuple):
        parts = [_tensor_of(each, dtype) for each in data] if {Scalar, StandIn} & set(map(type, data)) else []
        return torch.stack(parts) if parts else None  # type: ignore[arg-type, return-value]
    if type(data) is StandIn:
        return holding(nodes.cast(read(data), dtype or data.dtype))
    if type(data) not in (Scalar, bool, int, float):
        return None
    return holding(nodes.cast(scalars.node_of(data), dtype or elementwise.dtype_of_number(data)))


def _to_list(context: Context, tensor: StandIn) -> Any:
    parts: Any = tensor.unbind() if tensor.dim() else None
    return operators.item(context, tensor) if parts is None else [_to_list(context, each) for each in parts]


def _special(context: Context, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The result of a function that no operator stands for, or None."""
    match name:
        case "item":
            return operators.item(context, args[0])
        case "tolist":
            return _to_list(context, args[0])
        case "__bool__" | "is_nonzero":
            return bool(operators.item(context, args[0]))
        case "__float__" | "__int__" | "__index__":
            return getattr(scalars.fixed(operators.item(context, args[0])), name)()
        case "__repr__" | "__format__":
            return "<tensor>"
        case "__deepcopy__":
            return holding(read(args[0]))
        case "requires_grad_" | "share_memory_" | "detach_":
            return args[0]
        case "numpy" | "__array__" | "data_ptr" | "untyped_storage" | "storage" | "__dlpack__" | "__reduce_ex__":
            context.refuse(f"step() reaches for a tensor's memory by {name}(); compute with PyTorch's own operators")
        case "backward" | "grad":
            context.refuse("step() differentiates, but a compiled update gets only the gradient of the loss")
        case "as_tensor" if args and type(args[0]) is StandIn and kwargs.get("dtype") in (None, args[0].dtype):
            return args[0]
        case "tensor" | "as_tensor" | "scalar_tensor" | "new_tensor" if args:
            default = args[0].dtype if name == "new_tensor" else torch.get_default_dtype() if name[0] == "s" else None
            dtype = scalars.unpatched(kwargs.get("dtype")) or default
            return _tensor_of(args[name == "new_tensor"], dtype) if isinstance(dtype, torch.dtype | None) else None
    return operators.filled(name, args, kwargs)
