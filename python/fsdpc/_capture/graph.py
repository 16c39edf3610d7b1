"""The traced graph: ATen calls and strided views, in single-assignment form."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import sympy
import torch
from torch.utils._sympy.functions import Max

from ..errors import CaptureError

Size: TypeAlias = int | sympy.Expr

# A key of the batch that starts with this holds a Python number, which a trainer adds itself.
HIDDEN_KEY_PREFIX = "python "
# A collective of the model's. All ranks take part in it, whether or not this one reads the result.
EXCHANGE = "fsdpc.exchange"


def to_size(value: int | torch.SymInt) -> Size:
    """Unwraps a size without making the trace depend on its example value."""
    if isinstance(value, torch.SymInt):
        expr = value.node.expr
        return int(expr) if expr.is_number else expr
    return value


@functools.lru_cache(maxsize=1 << 16)
def _computed_in(expr: sympy.Basic) -> frozenset[sympy.Symbol]:
    return frozenset(symbol for symbol in expr.free_symbols if symbol.name.startswith("u"))


def computed_in(*items: object) -> set[sympy.Symbol]:
    """The symbols that stand for sizes which the step computes from its data, and not for the batch's dimensions."""
    return {symbol for item in items if isinstance(item, sympy.Basic) for symbol in _computed_in(item)}


def to_stride(value: int | torch.SymInt) -> Size:
    """PyTorch keeps the strides of an empty tensor above 0. Nothing reads those, and a program has no maxima."""
    size = to_size(value)
    if isinstance(size, int) or not _computed_in(size):
        return size
    return size.xreplace(
        {each: each.args[1] for each in size.atoms(Max) if each.args[:1] == (1,) and len(each.args) == 2}
    )


@dataclass(frozen=True)
class Origin:
    """Where an operator came from: a module's path, and a line of its source."""

    module: str = ""
    file: str = ""
    line: int = 0

    def below(self, root: str) -> str | None:
        """What follows the path of a submodule in that of this one's module. None if that is outside it."""
        return self.module.removeprefix(root) if root and f"{self.module}.".startswith(f"{root}.") else None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else "the model"
        return f"{place} (in {self.module})" if self.module else place


class RefusedAt(CaptureError):
    """For code that is refused after it has run, so that no traceback leads to it."""

    def __init__(self, origin: Origin, cause: str) -> None:
        super().__init__(f"{origin}: {cause}")
        self.origin = origin

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return CaptureError, (str(self),)


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> TensorType:
        if not tensor._has_symbolic_sizes_strides:
            return TensorType(tensor.dtype, tuple(tensor.shape), tensor.stride())
        return TensorType(tensor.dtype, tuple(map(to_size, tensor.shape)), tuple(map(to_stride, tensor.stride())))

    def row_major(self) -> TensorType:
        strides = tuple(math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes)))
        return TensorType(self.dtype, self.sizes, strides)


@dataclass(eq=False)
class Value:
    type: TensorType


@dataclass(eq=False)
class Read:
    """Names a parameter, a buffer, a tensor of the batch, the step's counts or its totals."""

    kind: str
    name: str
    result: Value


@dataclass(eq=False)
class View:
    source: Value
    offset: Size
    result: Value
    origin: Origin


@dataclass(frozen=True)
class AutogradSite:
    """How autograd saw a call."""

    # The sequence number of the node that differentiates it, if one does.
    node: int | None = None
    # It is part of a custom function's forward, whose backward is the user's own.
    in_custom_function: bool = False
    # Activation checkpointing may run it again in backward.
    is_checkpointed: bool = False
    # It runs inside the forward of one of the models.
    in_model: bool = False
    # In backward: the line of the hook or custom function that makes the call, if one does.
    user_line: Origin | None = None
    # Several blocks have it, and `node` differentiates it for all of them.
    is_repeated: bool = False


@dataclass(eq=False)
class Call:
    """An operator. `arguments` follows its schema, with a `Value` for each tensor."""

    operator: str
    arguments: list[object]
    results: list[Value]
    origin: Origin
    random_key: int | None = None
    autograd: AutogradSite = AutogradSite()
    # The symbols that get their sizes here.
    binds: tuple[sympy.Symbol, ...] = ()
    # The call matters only where this size is above 0.
    condition: Size | None = None

    def operands(self) -> list[Value]:
        flat = [x for a in self.arguments for x in (a if isinstance(a, list) else [a])]
        return [x for x in flat if isinstance(x, Value)]


@dataclass
class Computed:
    """What is known of a computed symbol."""

    origin: Origin
    # The tensor that `.item()` has read, and whether it was capture that did so.
    source: Value | None = None
    is_own: bool = False
    # Its upper bound in terms of the batch's dimensions, which tells whether it grows with the samples.
    bound: Size | None = None
    # Its range, once the trace has ended, and why the range ends there.
    low: int = 0
    high: int = 0
    reason: str = ""
    # A size that it only stands for.
    alias: Size | None = None


class BackwardStart:
    """Separates the forward pass from the backward pass."""


Node = Read | View | Call | BackwardStart


@dataclass(frozen=True)
class Variant:
    """One way to run the model. Each needs a trace of its own."""

    precision: str = "fp32"
    evaluation: bool = False


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    # See `Outline`.
    outline: list[object] = field(default_factory=list)
    inputs: dict[str, Value] = field(default_factory=dict)
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    gradients: dict[str, Value] = field(default_factory=dict)
    # The gradient that backward starts from. A call yields it, and it serves nothing else.
    seed: Value | None = None
    buffer_updates: dict[str, Value] = field(default_factory=dict)
    # By name: the `requires_grad` that the step has last set on a parameter, and the line that did.
    set_flags: dict[str, tuple[bool, str]] = field(default_factory=dict)
    # Each a name, a sum and a count, which the step adds up over the global batch. The loss's comes first.
    tallies: list[tuple[str, Value, Value]] = field(default_factory=list)
    # What runs on each micro-batch before the first is trained on, and the new counts that it yields; if anything.
    counting: list[Node] = field(default_factory=list)
    counts: Value | None = None
    # What runs after the last micro-batch. It yields the step's numbers, and the divisor of the summed gradients.
    ending: list[Node] = field(default_factory=list)
    reports: dict[str, Value] = field(default_factory=dict)
    divisor: Value | None = None
    # If the step has PyTorch's meaning only on a global batch of one micro-batch: where and why, and the remedy.
    indivisible: str = ""
    # Where the model would exchange something with other ranks, which the trace has left out.
    communicates: Origin | None = None
    computed: dict[sympy.Symbol, Computed] = field(default_factory=dict)
    # The batch's dimensions that are 0 in some micro-batches.
    emptiable: set[sympy.Symbol] = field(default_factory=set)
    # For the parameters that a branch may skip: a size that is above 0 if one has been used.
    used_if: dict[str, Size] = field(default_factory=dict)

    def at_bounds(self, size: Size) -> Size | None:
        """With each computed symbol at its upper bound. None if one has none."""
        bounds = {symbol: self.computed[symbol].bound for symbol in computed_in(size)}
        if not bounds:
            return size
        return None if None in bounds.values() else sympy.S(size).xreplace({s: sympy.S(b) for s, b in bounds.items()})

    def may_be_zero(self, size: object) -> bool:
        return isinstance(size, sympy.Expr) and bool(computed_in(size) or size.free_symbols & self.emptiable)

    def varying_values(self) -> set[Value]:
        """Those that may differ from step to step."""
        varying: set[Value] = set()
        for node in self.nodes:
            match node:
                case Read() if node.kind != "buffer" or node.name in self.buffer_updates:
                    varying.add(node.result)
                case View() if node.source in varying:
                    varying.add(node.result)
                case Call() if node.random_key is not None or not varying.isdisjoint(node.operands()):
                    varying.update(node.results)
        return varying


def mentioned_by(node: Node) -> set[sympy.Symbol]:
    """The computed symbols that a node needs."""
    if isinstance(node, View):
        return computed_in(node.offset, *node.result.type.sizes, *node.result.type.strides)
    if not isinstance(node, Call):
        return set()
    flat = [x for a in node.arguments for x in (a if isinstance(a, list) else [a])]
    types = [size for value in node.results for size in value.type.sizes + value.type.strides]
    return computed_in(node.condition, *flat, *types).difference(node.binds)


def live_nodes(nodes: Sequence[Node], results: Iterable[Value], sizes: Iterable[Size] = ()) -> list[Node]:
    """Those that `results` and `sizes` need, the assertions and the collectives."""
    live: set[object] = {*results, *computed_in(*sizes)}
    has_computed = any(isinstance(node, Call) and node.binds for node in nodes)
    kept: list[Node] = []
    for node in reversed(nodes):
        if isinstance(node, Call):
            yielded = [*node.results, *node.binds]
            if yielded and live.isdisjoint(yielded) and node.operator != EXCHANGE:
                continue
            live.update(node.operands())
        elif isinstance(node, View | Read) and node.result not in live:
            continue
        if isinstance(node, View):
            live.add(node.source)
        live.update(mentioned_by(node) if has_computed else ())
        kept.append(node)
    return kept[::-1]
