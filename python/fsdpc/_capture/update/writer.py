"""Writes rules and declarations of state as MLIR text."""

from __future__ import annotations

import torch

from .. import syntax
from ..syntax import quoted, symbol
from . import nodes
from .layout import Form
from .merge import is_pointwise
from .nodes import Node, Shape
from .rules import Rule

_OVERLOADS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "fmod", *nodes.COMPARISONS), ".Tensor"),
    **{"where": ".self", "pow": ".Tensor_Tensor", "sum": ".dim_IntList"},
}
_HOST_TYPES = {torch.float32: "f32", torch.bool: "i1"}


def tensor_type(dtype: torch.dtype, shape: Shape, strides: Shape | None = None) -> str:
    return f"{syntax.element_type(dtype)}{list(shape)}" + (f" strides {list(strides)}" if strides else "")


def state_line(parameter: str, key: str, form: Form) -> str:
    line = f"fsdp.state {quoted(key)} of {symbol(parameter)} : {tensor_type(form.dtype, form.shape)}"
    return line + " in host" * (not form.on_device) + " number" * form.is_number


def _type(node: Node) -> str:
    return tensor_type(node.dtype, node.shape, node.strides)


def _host_type(node: Node) -> str:
    """The host holds integers as float64."""
    return _HOST_TYPES.get(node.dtype, "f64")


def _is_rounding(node: Node) -> bool:
    return node.op == "cast" and node.dtype is torch.float32 and not node.on_device


class RuleWriter:
    """`lines` is the rule's body, which names no parameter, and `buffers` declares the constants that it reads."""

    def __init__(self, rule: Rule) -> None:
        self._members = {owner: number for number, owner in enumerate(rule.members)}
        self._group = rule.members[0].parent if rule.members else None
        self._names: dict[Node, str] = {}
        # The tensors that hold numbers from the host, or a fill.
        self._tensors: dict[Node, str] = {}
        self._count, self._true = 0, ""
        self.lines: list[str] = []
        self.buffers: list[str] = []
        needed = nodes.in_order(rule.results())
        # An upload rounds by itself.
        on_host = {*rule.results(), *(arg for node in needed if not node.on_device for arg in node.args)}
        for node in sorted(needed, key=lambda each: (each.op != "get", each.on_device)):
            if node.op not in ("const", "full") and (node in on_host or not _is_rounding(node)):
                self._names[node] = self._get(node) if node.op == "get" else self._compute(node)
        if rule.condition is not None:
            self.lines.append(f"fsdp.only_if {self._number(rule.condition)}")
        for message, condition in rule.requirements.items():
            self.lines.append(f"fsdp.require {self._number(condition)}, {quoted(message)}")
        self.lines += [self._set(leaf, value) for leaf, value in rule.values.items()]

    def _emit(self, text: str, results: int = 1) -> str:
        names = [f"%{self._count + at}" for at in range(results)]
        self._count += results
        self.lines.append(f"{', '.join(names)} = {text}")
        return names[0]

    def _place(self, leaf: Node) -> str:
        kind, owner, key, _ = leaf.detail
        if kind == "setting":
            return f"setting {quoted(key.name)}" + (f" group {key.holder.group}" if owner is not self._group else "")
        member = self._members[owner]
        return str(kind) + (f" {quoted(key)}" if key is not None else "") + (f" of {member}" if member else "")

    def _get(self, leaf: Node) -> str:
        return self._emit(f"fsdp.get {self._place(leaf)} : {_type(leaf) if leaf.on_device else _host_type(leaf)}")

    def _set(self, leaf: Node, value: Node) -> str:
        if not leaf.on_device:
            return f"fsdp.set {self._place(leaf)} to {self._number(value)} : f64"
        name = self._tensor(value)
        if value.op in ("get", "view", "buffer") or not value.on_device:
            name = self._call("clone", f"{name}, 0" if value.strides else name, [_type(value)], _type(leaf))
        return f"fsdp.set {self._place(leaf)} to {name} : {_type(leaf)}"

    def _compute(self, node: Node) -> str:
        return self._on_device(node) if node.on_device else self._on_host(node)

    def _number(self, node: Node) -> str:
        if node not in self._names:
            value, type = nodes.constant_of(node) or 0.0, _host_type(node)
            if type == "i1":
                self._names[node] = self._emit(f"arith.constant {syntax.literal(bool(value))}")
            else:
                name = self._emit(f"arith.constant {syntax.real(value).removesuffix(' : f64')} : f64")
                self._names[node] = name if type == "f64" else self._emit(f"arith.truncf {name} : f64 to f32")
        return self._names[node]

    def _as_float64(self, node: Node) -> str:
        name, type = self._number(node), _host_type(node)
        return (
            name
            if type == "f64"
            else self._emit(f"arith.{'extf' if type == 'f32' else 'uitofp'} {name} : {type} to f64")
        )

    def _on_host(self, node: Node) -> str:
        if node.op == "cast":
            name = self._as_float64(node.args[0])
            if node.dtype is torch.bool:
                return self._emit(f"arith.cmpf une, {name}, {self._emit('arith.constant 0.0 : f64')} : f64")
            if node.dtype is torch.float32:
                return self._emit(f"arith.truncf {name} : f64 to f32")
            return name if node.dtype is torch.float64 else self._emit(f"math.trunc {name} : f64")
        operands = [self._number(arg) for arg in node.args]
        if node.op == "logical_not":
            self._true = self._true or self._emit("arith.constant true")
            operands.append(self._true)
        return self._emit(f"{nodes.HOST_OPS[node.op][1]} {', '.join(operands)} : {_host_type(node.args[-1])}")

    def _call(self, name: str, arguments: str, types: list[str], result: str, marks: str = "") -> str:
        return self._emit(f'compute.call "aten.{name}"({arguments}){marks} : ({", ".join(types)}) -> {result}')

    def _tensor(self, node: Node) -> str:
        if node.on_device and node.op != "full":
            return self._names[node]
        if node not in self._tensors:
            self._tensors[node] = self._fill(node) if node.op == "full" else self._upload(node)
        return self._tensors[node]

    def _upload(self, node: Node) -> str:
        """Constants go up too, so that rules which differ only in them share a kernel."""
        carrier = "f64[]" if node.dtype in (torch.float64, torch.int64, torch.int32) else "f32[]"
        if node.op == "const":
            name = self._emit(
                f"arith.constant {syntax.real(nodes.constant_of(node) or 0.0).removesuffix(' : f64')} : f64"
            )
        else:
            name = self._as_float64(node.args[0] if _is_rounding(node) else node)
        name = self._emit(f"fsdp.upload {name} : {carrier}")
        if node.dtype is torch.bool:
            return self._call("ne.Scalar", f"{name}, 0.0", [carrier], "i1[]")
        element = syntax.element_type(node.dtype)
        return name if carrier == _type(node) else self._call("_to_copy", f"{name}, {element}", [carrier], _type(node))

    def _fill(self, node: Node) -> str:
        [scalar], shape, element = node.args, list(node.shape), syntax.element_type(node.dtype)
        if nodes.constant_of(scalar) == 0:
            return self._call("zeros", f"{shape}, {element}", [], _type(node))
        ones = self._call("full", f"{shape}, 1.0, {element}", [], _type(node))
        return self._call("mul.Tensor", f"{ones}, {self._tensor(scalar)}", [_type(node), _type(scalar)], _type(node))

    def _on_device(self, node: Node) -> str:
        args = list(node.args)
        if node.op == "buffer":
            self.buffers.append(f"fsdp.buffer {symbol(node.detail[0])} : {_type(node)} constant = {node.detail[1]}")
            return self._emit(f"fsdp.read_buffer {symbol(node.detail[0])} : {_type(node)}")
        if node.op == "result":
            return f"%{int(self._names[args[0]][1:]) + node.detail}"
        if is_pointwise(node) and any(arg.shape == node.shape and arg.op != "full" for arg in args):
            args = [arg.args[0] if arg.op == "full" else arg for arg in args]
        exponent = nodes.constant_of(args[1]) if node.op == "pow" and not args[1].shape else None
        args = args if exponent is None else args[:1]
        names, types = [self._tensor(arg) for arg in args], [_type(arg) for arg in args]
        if node.op == "view":
            offset = f" offset {node.detail}" if node.detail else ""
            return self._emit(f"compute.view {names[0]}{offset} : {types[0]} -> {_type(node)}")
        if node.op == "call":
            return self._any_operator(node, names, types)
        name, marks = node.op + _OVERLOADS.get(node.op, ""), " {fsdp.pointwise}" * is_pointwise(node)
        if exponent is not None:
            name, names = (
                "pow.Tensor_Scalar",
                [*names, syntax.literal(exponent if node.dtype.is_floating_point else int(exponent))],
            )
        elif node.op == "cast":
            name, names = "_to_copy", [*names, syntax.element_type(node.dtype)]
        elif node.op == "clone":
            names.append("0")
        elif not is_pointwise(node):
            names += [str(list(node.detail[0])), syntax.literal(node.detail[1])]
        return self._call(name, ", ".join(names), types, _type(node), marks)

    def _any_operator(self, node: Node, names: list[str], types: list[str]) -> str:
        operator, marks = node.detail, " {fsdp.pointwise}" * node.detail.is_pointwise
        results = ", ".join(tensor_type(*each) for each in operator.results)
        text = f"compute.call {quoted(operator.name)}({operator.arguments.format(*names)}){marks}"
        location = f" {syntax.location(node.origin)}" if node.origin and node.origin.file else ""
        return self._emit(f"{text} : ({', '.join(types)}) -> {results}{location}", len(operator.results))
