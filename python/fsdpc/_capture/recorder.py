"""Records the ATen operators that run on fake tensors.

The recorder tracks storages, not tensors. Each storage maps to the value that
holds its present contents, and a tensor is that value seen through the tensor's
own sizes, strides and offset. View operators therefore leave no trace, and an
in-place operator just gives its storage a new value, which every alias sees.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from .._model.inventory import Inventory
from ..errors import CaptureError
from .graph import Call, Graph, Origin, Read, Size, TensorType, Value, View, to_size
from .origins import OriginTracker, portable_path
from .real_kernels import as_real_kernel_yields, refuses_dtypes

aten = torch.ops.aten

_NAMESPACES = ("aten", "fsdpc")
_REALLOCATING = (aten.resize_, aten.resize_as_, aten.set_)
_ASSERTIONS = (aten._assert_async, aten._linalg_check_errors)


@dataclass
class _Storage:
    # Held, so that no other storage takes its address.
    storage: torch.UntypedStorage
    value: Value
    offset: Size
    # What to call it in an error, if the step must not write it.
    read_only: str | None = None
    # See `Recorder.source_of`.
    source: str | torch.Tensor | None = None
    views: dict[tuple[TensorType, Size], Value] = field(default_factory=dict)


def storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _tensors_in(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _guard_squeezed_sizes(tensor: torch.Tensor, dim: int | Sequence[int] | None = None) -> None:
    """Comparing a symbolic size makes the trace depend on it. PyTorch's `squeeze` just assumes that it is not 1."""
    axes = range(tensor.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in axes if tensor.dim() else ():
        bool(tensor.shape[axis] == 1)


# The seed of PyTorch's generator during a trace. No script would choose it, so another one shows that the step seeds.
TRACE_SEED = 0x5EED_F5D9_C0DE


def _draw_random_key(origin: Origin) -> int:
    """Identifies a random operator.

    The key comes from PyTorch's real generator, which activation checkpointing
    rewinds. A recomputed dropout thus gets its first key again, and the same mask.
    """
    if torch.default_generator.initial_seed() != TRACE_SEED:
        raise CaptureError(
            f"{origin}: the step seeds PyTorch's generator and then draws, but a compiled step draws other numbers "
            "each time; keep fixed noise in a buffer, or put it into the batch"
        )
    with unset_fake_temporarily():
        return int(torch.randint(2**62, ()))


class Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph, origins: OriginTracker, inventory: Inventory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._graph = graph
        self._origins = origins
        entries = inventory.parameters + inventory.buffers
        self._taken_names = {entry.name for entry in entries}
        with torch._C.DisableTorchFunctionSubclass():
            self._owners = {storage_key(entry.tensor): entry.name for entry in entries}
        # The storages whose contents have been asked for.
        self.reads: set[int] = set()
        # By the line of a branch on a size, the module in which it first ran.
        self.branch_modules: dict[str, str] = {}
        self._storages: dict[int, _Storage] = {}
        self._constants: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @staticmethod
    def active() -> Recorder:
        return next(mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder))

    def declare(self, kind: str, name: str, tensor: torch.Tensor, read_only: str | None) -> Value:
        """Makes `tensor` stand for a parameter, a buffer or a batch key."""
        value = self._define(tensor)
        self._storages[storage_key(tensor)].read_only = read_only
        self._storages[storage_key(tensor)].source = f"{kind} {name}"
        self._graph.nodes.append(Read(kind, name, value))
        return value

    def tensor_of(self, value: Value) -> torch.Tensor:
        """A fake tensor that holds `value`, which has static sizes."""
        tensor = torch.empty_strided(value.type.sizes, value.type.strides, dtype=value.type.dtype)
        self._storages[storage_key(tensor)] = _Storage(tensor.untyped_storage(), value, 0)
        return tensor

    def has_read(self, real: torch.Tensor) -> bool:
        """Whether the trace took this real tensor as a constant."""
        return id(real) in self._constants

    def source_of(self, tensor: torch.Tensor) -> str | torch.Tensor | None:
        """The name under which a fake tensor's storage was declared, or the real tensor that it is a copy of."""
        storage = self._storages.get(storage_key(tensor))
        return None if storage is None else storage.source

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """Leaves out of the graph what runs inside. The trace must end afterwards."""
        length = len(self._graph.nodes)
        yield
        del self._graph.nodes[length:]

    def present_line(self) -> str:
        """The user's line that is running or, in backward, that is being differentiated."""
        origin = self._origins.current()
        return f"{portable_path(origin.file)}:{origin.line}" if origin.file else "the loss"

    def note_branch(self) -> str:
        """Of one on a size. It returns the present line."""
        self.branch_modules.setdefault(line := self.present_line(), self._origins.current().module)
        return line

    def leaves_out_collective(self) -> None:
        self._graph.communicates = self._graph.communicates or self._origins.current()

    def needs_whole_batch(self, what: str, remedy: str) -> None:
        """Notes that the running code has PyTorch's meaning only if it sees the whole global batch at once."""
        message = f"{self._origins.current()}: {what}, and would see only one micro-batch of one rank; {remedy}"
        self._graph.indivisible = self._graph.indivisible or message

    def value_of(self, tensor: torch.Tensor, origin: Origin) -> Value:
        """The present contents of `tensor`."""
        tensor = self._as_fake(tensor, origin)
        storage = self._storages.get(storage_key(tensor))
        if storage is None:
            raise CaptureError(f"{origin}: uses a tensor that was left over from another trace")
        self.reads.add(storage_key(tensor))
        window = (TensorType.of(tensor), to_size(tensor.storage_offset()) - storage.offset)
        if window != (storage.value.type, 0) and window not in storage.views:
            storage.views[window] = Value(window[0])
            self._graph.nodes.append(View(storage.value, window[1], storage.views[window], origin))
        value = storage.views.get(window, storage.value)
        # PyTorch conjugates and negates lazily, by a flag on a view.
        for is_flagged, operator in ((tensor.is_conj(), "aten._conj_physical"), (tensor.is_neg(), "aten.neg")):
            if is_flagged:
                value = self._append(operator, [value], [Value(value.type.row_major())], origin).results[0]
        return value

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        origin = self._origins.current()
        if func.namespace not in _NAMESPACES:
            raise CaptureError(
                f"{origin}: the operator {func} is not part of ATen, so a compiled program "
                "cannot call it; write it with PyTorch's own operators"
            )
        if func.overloadpacket in _REALLOCATING:
            raise CaptureError(f"{origin}: {func} changes a tensor's storage in place")
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            literal = func(*args)
            source = self.value_of(args[0], origin)
            self._append("aten.clone", [source], [self._define(literal)], origin)
            self._storages[storage_key(literal)].source = None if isinstance(args[0], FakeTensor) else args[0]
            return literal
        if func.overloadpacket in (aten.squeeze, aten.squeeze_):
            _guard_squeezed_sizes(*args, **kwargs)
        if func is aten.native_batch_norm.default and args[3] is not None and args[5]:
            # Its schema hides the update of the running statistics; this one's does not.
            func = aten._native_batch_norm_legit.default
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda tensor: self._as_fake(tensor, origin), (args, kwargs)
        )
        if refuses_dtypes(func, args):
            raise CaptureError(
                f"{origin}: {func} gets both float32 and bfloat16, which PyTorch refuses too; cast the float32 tensor "
                "or buffer, or train float32 parameters with precision='bf16', which casts as autocast does"
            )
        result = as_real_kernel_yields(func, args, kwargs)
        if torch.Tag.inplace_view not in func.tags:
            self._record(func, in_schema_order(func, args, kwargs), result, origin)
        return result

    def _record(self, op: OpOverload, arguments: list[Any], result: Any, origin: Origin) -> None:
        schema = op._schema.arguments
        written = _tensors_in([a for a, s in zip(arguments, schema, strict=True) if s.is_write])
        named = {s.name: a for a, s in zip(arguments, schema, strict=True)}
        if named.get("scale_grad_by_freq") and "backward" in op.name():
            self.needs_whole_batch(
                "scale_grad_by_freq counts each index over the global batch", "set scale_grad_by_freq=False"
            )
        mask = named.get("output_mask")
        returned = _tensors_in(result if mask is None else list(itertools.compress(result, mask)))
        for tensor in returned:
            if tensor.layout != torch.strided or tensor.device.type != "cpu":
                raise CaptureError(
                    f"{origin}: {op} makes a {tensor.layout} tensor on {tensor.device}; a traced "
                    "step must use dense tensors on the device of its inputs"
                )
        fresh = [tensor for tensor in returned if storage_key(tensor) not in self._storages]
        if not written and not fresh and op.overloadpacket not in _ASSERTIONS:
            return

        # Leaving defaults out keeps an export valid when a schema gains arguments.
        while arguments and is_default(arguments[-1], schema[len(arguments) - 1]):
            arguments.pop()
        converted = [self._convert(argument, op, origin) for argument in arguments]
        # A call yields the new contents of each tensor that it writes, then its own results.
        contents = [Value(TensorType.of(tensor)) for tensor in written]
        results = contents + [self._define(tensor) for tensor in fresh]
        call = self._append(str(op).removesuffix(".default"), converted, results, origin)
        call.autograd = self._origins.autograd_site(_tensors_in(arguments))
        if torch.Tag.nondeterministic_seeded in op.tags:
            call.random_key = _draw_random_key(origin)
        for tensor, value in zip(written, contents, strict=True):
            self._overwrite(tensor, value, op, origin)

    def _overwrite(self, tensor: torch.Tensor, new: Value, op: OpOverload, origin: Origin) -> None:
        storage = self._storages[storage_key(tensor)]
        if tensor.is_conj() or tensor.is_neg():
            raise CaptureError(f"{origin}: {op} writes through a conjugated or negated view")
        if storage.read_only:
            raise CaptureError(
                f"{origin}: {op} writes {storage.read_only} in place; only registered buffers may change during a step"
            )
        offset = to_size(tensor.storage_offset()) - storage.offset
        if (new.type, offset) != (storage.value.type, 0):
            window = [list(new.type.sizes), list(new.type.strides), offset]
            whole = Value(storage.value.type)
            self._append("aten.as_strided_scatter", [storage.value, new, *window], [whole], origin)
            new = whole
        storage.value = new
        storage.views.clear()

    def _convert(self, argument: Any, op: OpOverload, origin: Origin) -> object:
        if isinstance(argument, torch.Tensor):
            return self.value_of(argument, origin)
        if isinstance(argument, list | tuple):
            return [self._convert(item, op, origin) for item in argument]
        if isinstance(argument, torch.SymInt):
            return to_size(argument)
        # Reading a symbolic float or truth value ties the trace to the traced sizes.
        if isinstance(argument, torch.SymFloat):
            return float(argument)
        if isinstance(argument, torch.SymBool):
            return bool(argument)
        if isinstance(argument, torch.device | torch.layout):
            return None
        if isinstance(argument, bool | int | float | str | torch.dtype | torch.memory_format | None):
            return argument
        raise CaptureError(f"{origin}: {op} takes a {type(argument).__name__}, which a program cannot hold")

    def _append(self, name: str, arguments: list[object], results: list[Value], origin: Origin) -> Call:
        call = Call(name, arguments, results, origin)
        self._graph.nodes.append(call)
        return call

    def _define(self, tensor: torch.Tensor) -> Value:
        value = Value(TensorType.of(tensor))
        self._storages[storage_key(tensor)] = _Storage(
            tensor.untyped_storage(), value, to_size(tensor.storage_offset())
        )
        return value

    def _as_fake(self, tensor: torch.Tensor, origin: Origin) -> torch.Tensor:
        """A real tensor that the step reads becomes a constant of the program."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._constants:
            if owner := self._owners.get(storage_key(tensor)):
                raise CaptureError(
                    f"{origin}: uses an alias of '{owner}' that was made outside the step, and would go stale"
                )
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
                raise CaptureError(
                    f"{origin}: uses a parameter of shape {list(tensor.shape)} that is not registered in the model; "
                    "if it is a second model's, pass that one in frozen="
                )
            if tensor.is_meta:
                raise CaptureError(
                    f"{origin}: uses a tensor of shape {list(tensor.shape)} that is on meta, and is no parameter or "
                    "buffer, so nothing can give it values"
                )
            name = f"constant{len(self._constants)}"
            while name in self._taken_names:
                name += "_"
            fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            self._constants[id(tensor)] = (tensor, fake)
            self._graph.constants[name] = tensor
            self.declare("buffer", name, fake, "a tensor that is not part of the model")
        return self._constants[id(tensor)][1]


def is_default(value: object, argument: torch._C.Argument) -> bool:
    if not argument.has_default_value():
        return False
    if isinstance(value, torch.device | torch.layout):
        return True
    default = argument.default_value
    return type(value) is type(default) and not isinstance(value, list) and value == default
