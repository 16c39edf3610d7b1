"""Records ATen's operators on stand-ins: factories, views, reductions, and any other as a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import syntax
from ..recorder import in_schema_order, is_default
from . import elementwise, nodes, scalars, tensors
from .lines import running_line
from .nodes import Node, cast
from .reductions import REDUCTIONS
from .tensors import Operator, StandIn, Window, holding, read

aten = torch.ops.aten

_FILLS = {"zeros": 0, "ones": 1, "empty": 0}
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


class Context(scalars.Judge, Protocol):
    """The run of a step that the operators belong to."""

    def refuse(self, problem: str) -> NoReturn:
        """Ends the trace, with the line that is running."""

    def stand_in_for(self, tensor: torch.Tensor) -> StandIn:
        """For a parameter, or a constant."""

    def note_blocks(self, value: Node) -> None:
        """The step has reshaped a tensor to this matrix."""


def overwrite(context: Context, tensor: StandIn, value: Node) -> None:
    if tensor.cell.read_only:
        context.refuse(
            f"step() writes {tensor.cell.read_only}, which a compiled update cannot; keep it in optimizer.state[p]"
        )
    tensors.write(tensor, value)


def by_formula(context: Context, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> StandIn | None:
    """Applies a pointwise function, if it has a formula for these arguments."""
    found = elementwise.find_formula(name)
    value = None if found is None else found[0](*args, **kwargs)
    if found is None or value is None:
        return None
    if not found[1]:
        return holding(value)
    target: StandIn = args[0]
    if elementwise.category(value.dtype) > elementwise.category(target.window.dtype):
        raise RuntimeError(f"a result of {value.dtype} cannot be written into a tensor of {target.window.dtype}")
    overwrite(context, target, value)
    return target


def filled(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> StandIn | None:
    """The result of a factory such as `zeros`, `full_like` or `new_ones`, whose fill may be a stand-in."""
    kind, rest = name.removeprefix("new_").removesuffix("_like"), list(args)
    if kind not in (*_FILLS, "full"):
        return None
    model = None if kind == name else rest.pop(0) if rest else kwargs["input"]
    fill = _FILLS[kind] if kind in _FILLS else kwargs["fill_value"] if "fill_value" in kwargs else rest.pop()
    if model is not None and name.endswith("_like"):
        shape = model.window.shape
    else:
        sizes = kwargs.get("size", rest[0] if rest and isinstance(rest[0], Sequence) else rest)
        shape = tuple(size.__index__() for size in sizes)
    dtype = scalars.unpatched(kwargs.get("dtype")) or (None if model is None else model.window.dtype)
    if not isinstance(dtype, torch.dtype | None):
        return None
    if dtype is None and kind == "full":
        dtype = fill.window.dtype if type(fill) is StandIn else elementwise.dtype_of_number(fill)
    return holding(nodes.full(cast(elementwise.node_of(fill), dtype or torch.get_default_dtype()), shape))


def record(context: Context, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], checks: bool) -> Any:
    """All tensors among the arguments are stand-ins. With `checks`, the `_ex` forms of linalg raise on failure."""
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        context.refuse(f"the operator {op} is not part of ATen; write step() with PyTorch's own operators")
    if torch.Tag.nondeterministic_seeded in op.tags:
        context.refuse(
            f"step() draws random numbers ({op}), which would depend on how the parameters are sharded; "
            "draw them beforehand, and keep them in optimizer.state[p]"
        )
    if name in ("resize_", "resize_as_") and not args[0].numel():
        shape = tuple(args[1] if name == "resize_" else args[1].shape)
        tensors.rebind(args[0], holding(nodes.full(nodes.const(0, args[0].dtype), shape)))
        return args[0]
    if name in ("set_", "resize_", "resize_as_", "view_as_real", "view_as_complex") or op is aten.view.dtype:
        context.refuse(f"{op} changes or reinterprets a tensor's storage; compute a new tensor instead")
    if name in _SPECIAL:
        return _SPECIAL[name](context, *args, **kwargs)
    if "out" not in kwargs:
        for result in (by_formula(context, name, args, kwargs), filled(name, args, kwargs)):
            if result is not None:
                return result
    if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
        return _view(context, op, args, kwargs)
    functional = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name.endswith("_") else None
    if functional is not None and type(args[0]) is StandIn:
        overwrite(context, args[0], read(record(context, functional, args, kwargs, checks)))
        return args[0]
    operands = [each for each in args if type(each) is StandIn]
    if op.__name__ in REDUCTIONS and all(each.numel() and not each.is_complex() for each in operands):
        value = REDUCTIONS[op.__name__](*(read(each) if type(each) is StandIn else each for each in args), **kwargs)
        if value is not None:
            return tuple(map(holding, value)) if isinstance(value, tuple) else holding(value)
    if checks and name.endswith("_ex") and any(each.name == "check_errors" for each in op._schema.arguments):
        kwargs = {**kwargs, "check_errors": True}
    results = _call(context, op, args, kwargs)
    if op in (aten.max.dim, aten.min.dim):
        # The call stays only if its indices are used.
        return record(context, getattr(aten, f"a{name}").default, args, kwargs, checks), results[1]
    return results


def item(context: Context, tensor: StandIn) -> Any:
    if tensor.numel() != 1:
        raise RuntimeError(f"a tensor with {tensor.numel()} elements cannot be converted to a number")
    value = nodes.view(read(tensor), ())
    if value.dtype is torch.bool:
        return context.decide(value)
    kind, number = float if value.dtype.is_floating_point else int, cast(value, torch.float64)
    return kind(nodes.constant_of(number) or 0) if number.op == "const" else scalars.Scalar(number, kind, context)


def _copy(_: Context, tensor: StandIn, dtype: torch.dtype | None = None, **options: Any) -> StandIn:
    value = cast(read(tensor), dtype or tensor.window.dtype)
    return holding(nodes.contiguous(value) if options.get("memory_format") == torch.contiguous_format else value)


def _equal(context: Context, one: StandIn, other: StandIn) -> bool:
    same = by_formula(context, "eq", (one, other), {}) if one.shape == other.shape else None
    return same is not None and bool(item(context, record(context, aten.all.default, (same,), {}, False)))


_SPECIAL: dict[str, Callable[..., Any]] = {
    "clone": _copy,
    "_to_copy": _copy,
    "lift_fresh": _copy,
    "lift_fresh_copy": _copy,
    "equal": _equal,
    "scalar_tensor": lambda _, value, dtype=None, **__: filled("full", ((), float(value)), {"dtype": dtype}),
    "_local_scalar_dense": lambda context, tensor: scalars.fixed(item(context, tensor)),
    "_linalg_check_errors": lambda *_, **__: None,
}

# By an operator and the description of its arguments.
_known_results: dict[str, Any] = {}


class _Result:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.window = Window(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _on_meta(tensor: StandIn) -> torch.Tensor:
    dtype, shape, strides, offset = tensor.window
    end = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.empty(end, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def _described(value: Any) -> Any:
    return value.window if type(value) is StandIn else list(map(_described, value)) if type(value) is list else value


def _results_of(context: Context, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What the operator returns, with a `_Result` for each tensor."""
    key = repr((op, _described([*args, *kwargs.values()]), *kwargs, torch.get_default_dtype()))
    if key not in _known_results:
        on_meta, options = tree_map_only(StandIn, _on_meta, (args, dict(kwargs)))
        if any(each.name == "device" for each in op._schema.arguments):
            options["device"] = "meta"
        try:
            _known_results[key] = tree_map_only(torch.Tensor, _Result, op(*on_meta, **options))
        except (RuntimeError, NotImplementedError):
            if torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags:
                context.refuse(f"the size of the result of {op} depends on data; use torch.where or a mask instead")
            raise
    return _known_results[key]


def _view(context: Context, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    source, found = args[0], _results_of(context, op, args, kwargs)
    if type(found) is not _Result:
        return [tensors.over(source.cell, each.window) for each in found]
    result = tensors.over(source.cell, found.window)
    if op is aten.view.default and len(found.window.shape) == 2:
        context.note_blocks(read(result))
    if torch.Tag.inplace_view not in op.tags:
        return result
    tensors.rebind(source, result)
    return source


def _call(context: Context, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    found, schema = _results_of(context, op, args, kwargs), op._schema.arguments
    returned = [each.window for each in tree_leaves(found) if type(each) is _Result]
    if found is not None and not returned:
        return found
    if returned and StandIn not in map(type, tree_leaves(args)) and any(each.name == "dtype" for each in schema):
        # A program has no default dtype.
        kwargs = {**kwargs, "dtype": returned[0].dtype}
    arguments = in_schema_order(op, args, kwargs)
    written = tree_leaves([value for value, each in zip(arguments, schema, strict=True) if each.is_write])
    results = [each.window for each in written] or returned
    if not results:
        context.refuse(f"{op} yields no tensor, and a compiled update cannot check its data; leave it out")
    while arguments and is_default(arguments[-1], schema[len(arguments) - 1]):
        arguments.pop()
    operands: list[Node] = []
    text = ", ".join(_spelled(context, op, argument, operands) for argument in arguments)
    types = tuple((each.dtype, each.shape) for each in results)
    is_pointwise = torch.Tag.pointwise in op.tags and len(results) == 1 and not written
    values = tensors.call(Operator(str(op).removesuffix(".default"), text, types, is_pointwise), tuple(operands))
    values[0].origin = values[0].origin or running_line()
    for tensor, value in zip(written, values, strict=False):
        overwrite(context, tensor, value)
    outputs = iter(written or map(holding, values))
    return next(outputs) if type(found) is _Result else tree_map_only(_Result, lambda _: next(outputs), found)


def _spelled(context: Context, op: OpOverload, argument: Any, operands: list[Node]) -> str:
    match argument:
        case StandIn():
            operands.append(read(argument))
            return "{}"
        case list() | tuple():
            return f"[{', '.join(_spelled(context, op, each, operands) for each in argument)}]"
        case None | torch.device() | torch.layout():
            return "none"
        case bool() | int() | float() | str():
            return syntax.literal(argument).replace("{", "{{").replace("}", "}}")
        case torch.dtype():
            return syntax.element_type(argument)
        case torch.memory_format():
            return str(_MEMORY_FORMATS.index(argument))
    return context.refuse(f"{op} takes a {type(argument).__name__}, which a program cannot hold")
