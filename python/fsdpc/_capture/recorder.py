"""Records the ATen operators that run on fake tensors.

The recorder tracks storages, not tensors. Each storage maps to the value that
holds its present contents, and a tensor is that value seen through the tensor's
own sizes, strides and offset. View operators therefore leave no trace, and an
in-place operator just gives its storage a new value, which every alias sees.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from .._model.inventory import Inventory
from ..errors import CaptureError
from .blanks import Blanks
from .data.env import Env
from .data.operators import run_on_computed_sizes
from .data.sizes import ComputedSizes
from .graph import Call, Graph, Node, Origin, Read, Size, TensorType, Value, View, computed_in, to_size, to_stride
from .origins import OriginTracker, portable_path
from .real_kernels import as_real_kernel_yields, refuses_dtypes
from .repeats import Repeats

aten = torch.ops.aten

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
_REALLOCATING = (aten.resize_, aten.resize_as_, aten.set_)
_ASSERTIONS = (aten._assert_async, aten._linalg_check_errors)
_BATCH_NORMS = (aten.native_batch_norm, aten._native_batch_norm_legit, aten._native_batch_norm_legit_no_training)


@dataclass
class _Storage:
    # Held, so that no other storage takes its address.
    storage: torch.UntypedStorage
    value: Value
    offset: Size
    # What to call it in an error, if the step must not write it.
    read_only: str | None = None
    # Why forward must not read it any more, if it must not.
    unreadable: str | None = None
    # See `Recorder.source_of`.
    source: str | torch.Tensor | None = None


def outside_vmap(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def storage_key(tensor: torch.Tensor) -> int:
    return int(outside_vmap(tensor).untyped_storage()._cdata)


def _tensors_in(items: object) -> list[torch.Tensor]:
    """Of an operator's arguments or results."""
    if isinstance(items, list | tuple):
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [items] if isinstance(items, torch.Tensor) else []


@functools.cache
def _parameters_of(op: OpOverload) -> list[torch._C.Argument]:
    """PyTorch builds the list anew at each access."""
    return list(op._schema.arguments)


def in_schema_order(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    rest = _parameters_of(op)[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _guard_squeezed_sizes(tensor: torch.Tensor, dim: int | Sequence[int] | None = None) -> None:
    """Comparing a symbolic size makes the trace depend on it. PyTorch's `squeeze` just assumes that it is not 1."""
    axes = range(tensor.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in axes if tensor.dim() else ():
        bool(tensor.shape[axis] == 1)


# The seed of PyTorch's generator during a trace. No script would choose it, so another one shows that the step seeds.
TRACE_SEED = 0x5EED_F5D9_C0DE


class Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph, origins: OriginTracker, inventory: Inventory, env: Env, blanks: Blanks) -> None:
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
        self._views: dict[tuple[Value, TensorType, Size], Value] = {}
        # How many operators on tensors have come, and the keys of the random ones.
        self.dispatched = 0
        self.random_keys: list[int] = []
        self._constants: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # By the names that `source_of` gives.
        self.declared: dict[object, torch.Tensor] = {}
        self.producers: dict[Value, Node] = {}
        self._repeats = Repeats(env, blanks)
        self.sizes = ComputedSizes(graph, env, self.producers, self.append)
        # These give a call's condition, hear of a write before it happens, and trace a collective.
        self.condition_of: Callable[[Call], Size | None] = lambda call: None
        self.before_write: Callable[[int, Value], None] = lambda storage, contents: None
        self.communicate: Callable[[OpOverload, dict[str, Any]], Any] = lambda op, arguments: None
        # It may refuse an operator that reads values.
        self.before_read: Callable[[OpOverload], None] = lambda op: None

    @staticmethod
    def active() -> Recorder:
        return next(mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Recorder))

    def declare(self, kind: str, name: str, tensor: torch.Tensor, read_only: str | None) -> Value:
        """Makes `tensor` stand for a parameter, a buffer or a batch key."""
        value = self._define(tensor)
        self._storages[storage_key(tensor)].read_only = read_only
        self._storages[storage_key(tensor)].source = f"{kind} {name}"
        self.declared[f"{kind} {name}"] = tensor
        self.add(Read(kind, name, value), [value])
        return value

    def tensor_of(self, value: Value) -> torch.Tensor:
        """A fake tensor that holds `value`, which has static sizes."""
        tensor = torch.empty_strided(value.type.sizes, value.type.strides, dtype=value.type.dtype)
        self.hold(tensor, value, 0)
        return tensor

    def hold(self, tensor: torch.Tensor, contents: Value, start: Size) -> None:
        """Gives a new storage its contents, which begin at the offset `start`."""
        self._storages[storage_key(tensor)] = _Storage(tensor.untyped_storage(), contents, start)

    def held_by(self, tensor: torch.Tensor) -> tuple[Value, Size]:
        """The contents of a fake tensor's storage, and the offset at which they begin."""
        storage = self._storages[storage_key(tensor)]
        return storage.value, storage.offset

    def forbid_writing(self, tensor: torch.Tensor, what: str) -> None:
        storage = self._storages[storage_key(tensor)]
        storage.read_only = storage.read_only or what

    def contents_of(self, storage: int) -> Value:
        return self._storages[storage].value

    def replace_contents(self, storage: int, contents: Value) -> None:
        """For all tensors in the storage, and behind autograd's back."""
        self._storages[storage].value = contents

    def forbid_reading(self, storage: int, reason: str) -> None:
        """Backward may still read what forward has saved of it."""
        self._storages[storage].unreadable = reason

    def storages(self) -> set[int]:
        return set(self._storages)

    def origin(self) -> Origin:
        return self._origins.current()

    def most_calls_of_a_layer(self) -> int:
        return max(self._origins.layer_calls.values(), default=0)

    def can_be_constant(self, real: torch.Tensor) -> bool:
        """Whether the step may read this real tensor, and nothing but its bytes and its layout would matter."""
        is_plain = real.layout == torch.strided and not (real.is_meta or real.is_conj() or real.is_neg())
        return is_plain and not real.requires_grad and storage_key(real) not in self._owners

    def source_of(self, tensor: torch.Tensor) -> str | torch.Tensor | None:
        """The name under which a fake tensor's storage was declared, or the real tensor that it is a copy of."""
        storage = self._storages.get(storage_key(tensor))
        return None if storage is None else storage.source

    @contextlib.contextmanager
    def discarding(self) -> Iterator[list[Node]]:
        """Moves what runs inside from the graph into the list that it yields. No later node may use its results."""
        length, nodes = len(self._graph.nodes), list[Node]()
        yield nodes
        nodes += self._graph.nodes[length:]
        del self._graph.nodes[length:]
        for view in (node for node in nodes if isinstance(node, View)):
            self._views.pop((view.source, view.result.type, view.offset), None)

    def draw_key(self, origin: Origin) -> int:
        """Identifies a random operator.

        The key comes from PyTorch's real generator, which activation checkpointing
        rewinds. A recomputed dropout thus gets its first key again, and the same mask.
        """
        if torch.default_generator.initial_seed() != TRACE_SEED:
            raise CaptureError(
                f"{origin}: the step seeds PyTorch's generator and then draws, but a compiled step draws other numbers "
                "each time; keep fixed noise in a buffer, or put it into the batch"
            )
        with torch._C._DisableTorchDispatch():
            self.random_keys.append(int(torch.randint(2**62, (), device="cpu")))
        return self.random_keys[-1]

    def present_line(self) -> str:
        """The user's line that is running or, in backward, that is being differentiated."""
        origin = self._origins.current()
        return f"{portable_path(origin.file)}:{origin.line}" if origin.file else "the loss"

    def note_branch(self) -> str:
        """Of one on a size. It returns the present line."""
        self.branch_modules.setdefault(line := self.present_line(), self._origins.current().module)
        return line

    def needs_whole_batch(self, what: str, remedy: str) -> None:
        """Notes that the running code has PyTorch's meaning only if it sees the whole global batch at once."""
        message = f"{self._origins.current()}: {what}, and would see only one micro-batch of one rank; {remedy}"
        self._graph.indivisible = self._graph.indivisible or message

    def value_of(self, tensor: torch.Tensor, origin: Origin) -> Value:
        """The present contents of `tensor`."""
        tensor = self._as_fake(tensor, origin)
        storage = self._storages.get(key := storage_key(tensor))
        if storage is None:
            raise CaptureError(f"{origin}: uses a tensor that was left over from another trace")
        if storage.unreadable and torch._C._current_autograd_node() is None:
            raise CaptureError(f"{origin}: the step needs a tensor that it cannot know: {storage.unreadable}")
        self.reads.add(key)
        kind, offset = TensorType.of(tensor), to_stride(tensor.storage_offset()) - storage.offset
        is_whole = (kind, offset) == (storage.value.type, 0)
        value = storage.value if is_whole else self.view_of(storage.value, kind, offset, origin)
        # PyTorch conjugates and negates lazily, by a flag on a view.
        for is_flagged, operator in ((tensor.is_conj(), "aten._conj_physical"), (tensor.is_neg(), "aten.neg")):
            if is_flagged:
                value = self.append(operator, [value], [Value(value.type.row_major())], origin).results[0]
        return value

    def view_of(self, source: Value, kind: TensorType, offset: Size, origin: Origin) -> Value:
        value = self._views.get((source, kind, offset))
        if value is None:
            value = self._views[source, kind, offset] = Value(kind)
            self.add(View(source, offset, value, origin), [value])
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
        self.dispatched += func is not aten.promote_types.default
        if func.namespace in _COLLECTIVES:
            names = (argument.name for argument in func._schema.arguments)
            with self:
                return self.communicate(func, dict(zip(names, in_schema_order(func, args, kwargs), strict=True)))
        # In backward, the function modes would be asked about each size that is read.
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs, origin)

    def _dispatch(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], origin: Origin) -> Any:
        if func.overloadpacket in _REALLOCATING:
            raise CaptureError(f"{origin}: {func} changes a tensor's storage in place")
        if func in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            literal = func(*args)
            source = self.value_of(args[0], origin)
            self.append("aten.clone", [source], [self._define(literal)], origin)
            self._storages[storage_key(literal)].source = None if isinstance(args[0], FakeTensor) else args[0]
            return literal
        if func.overloadpacket in (aten.squeeze, aten.squeeze_):
            _guard_squeezed_sizes(*args, **kwargs)
        if func is aten.native_batch_norm.default and args[3] is not None and args[5]:
            # Its schema hides the update of the running statistics; this one's does not.
            func = aten._native_batch_norm_legit.default
        if not all(isinstance(each, FakeTensor) for each in _tensors_in([*args, *kwargs.values()])):
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: self._as_fake(tensor, origin), (args, kwargs))
        if refuses_dtypes(func, args):
            raise CaptureError(
                f"{origin}: {func} gets both float32 and bfloat16, which PyTorch refuses too; cast the float32 tensor "
                "or buffer, or train float32 parameters with precision='bf16', which casts as autocast does"
            )
        self.before_read(func)
        arguments = in_schema_order(func, args, kwargs)

        def infer() -> Any:
            special = run_on_computed_sizes(func, arguments, self.sizes, origin)
            return as_real_kernel_yields(func, args, kwargs) if special is None else special

        result = self._repeats.call(func, args, kwargs, infer)
        if torch.Tag.inplace_view not in func.tags:
            self._record(func, arguments, result, origin)
        return result

    def _record(self, op: OpOverload, arguments: list[Any], result: Any, origin: Origin) -> None:
        schema = _parameters_of(op)
        written = _tensors_in([a for a, s in zip(arguments, schema, strict=True) if s.is_write])
        named = {s.name: a for a, s in zip(arguments, schema, strict=True)}
        mask = named.get("output_mask")
        returned = _tensors_in(result if mask is None else list(itertools.compress(result, mask)))
        for tensor in returned:
            if tensor.layout != torch.strided or tensor.device.type != "cpu":
                raise CaptureError(
                    f"{origin}: {op} makes a {tensor.layout} tensor on {tensor.device}; a traced "
                    "step must use dense tensors on the device of its inputs"
                )
        fresh = [tensor for tensor in returned if storage_key(tensor) not in self._storages]
        is_item = isinstance(result, torch.SymInt) and bool(self.sizes.unbound(to_size(result)))
        # A custom operator without results is called for its effect.
        is_kept = op.overloadpacket in _ASSERTIONS or (op.namespace != "aten" and not op._schema.returns)
        if not written and not fresh and not is_kept and not is_item:
            return
        if op.namespace != "aten" and len(returned) < sum(each is not None for each in tree_leaves(result)):
            raise CaptureError(f"{origin}: the operator {op} returns a number; have it return a tensor")
        operands = _tensors_in(arguments)
        for tensor in operands if self._graph.computed else ():
            self.sizes.require_bounds(tensor, origin)

        # Leaving defaults out keeps an export valid when a schema gains arguments.
        while arguments and is_default(arguments[-1], schema[len(arguments) - 1]):
            arguments.pop()
        converted = [self._convert(argument, op, origin) for argument in arguments]
        # A call yields the new contents of each tensor that it writes, then its own results.
        contents = [Value(TensorType.of(tensor)) for tensor in written]
        results = contents + [self._define(tensor) for tensor in fresh]
        call = Call(str(op).removesuffix(".default"), converted, results, origin)
        call.autograd = self._origins.autograd_site(operands)
        self.sizes.count_ahead(call)
        self._add_call(call)
        if op.overloadpacket in _BATCH_NORMS and self._graph.may_be_zero(count := to_size(arguments[0].numel())):
            # PyTorch's own function leaves the running statistics alone if there are no samples.
            call.condition = count * (1 if call.condition is None else call.condition)
        self.sizes.bind(call, result)
        if torch.Tag.nondeterministic_seeded in op.tags:
            call.random_key = self.draw_key(origin)
        for tensor, value in zip(written, contents, strict=True):
            self._overwrite(tensor, value, op, origin)

    def _overwrite(self, tensor: torch.Tensor, new: Value, op: OpOverload, origin: Origin) -> None:
        storage = self._storages[storage_key(tensor)]
        if tensor.is_conj() or tensor.is_neg():
            raise CaptureError(f"{origin}: {op} writes through a conjugated or negated view")
        if storage.read_only:
            raise CaptureError(
                f"{origin}: {op} writes {storage.read_only} in place, but only registered buffers may change during a "
                "step; compute a new tensor instead"
            )
        self.before_write(storage_key(tensor), storage.value)
        offset = to_stride(tensor.storage_offset()) - storage.offset
        if (new.type, offset) != (storage.value.type, 0):
            window = [list(new.type.sizes), list(new.type.strides), offset]
            whole = Value(storage.value.type)
            self.append("aten.as_strided_scatter", [storage.value, new, *window], [whole], origin)
            new = whole
        storage.value = new

    def _convert(self, argument: Any, op: OpOverload, origin: Origin) -> object:
        if isinstance(argument, torch.Tensor):
            return self.value_of(argument, origin)
        if isinstance(argument, list | tuple):
            return [to_stride(i) if type(i) is torch.SymInt else self._convert(i, op, origin) for i in argument]
        if isinstance(argument, torch.SymInt):
            # A derivative divides by at least 1, which changes nothing: at 0 its result is empty.
            is_derivative = torch._C._current_autograd_node() is not None and not torch.is_grad_enabled()
            size = to_stride(argument) if is_derivative else to_size(argument)
            return self.sizes.derived(size, None, origin) if computed_in(size) else size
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

    def append(self, name: str, arguments: list[object], results: list[Value], origin: Origin) -> Call:
        """Adds a call to the graph without running it."""
        return self._add_call(Call(name, arguments, results, origin))

    def _add_call(self, call: Call) -> Call:
        call.condition = self.condition_of(call)
        self.add(call, call.results)
        return call

    def add(self, node: Node, results: Sequence[Value]) -> None:
        self._graph.nodes.append(node)
        self.producers.update(dict.fromkeys(results, node))

    def _define(self, tensor: torch.Tensor) -> Value:
        value = Value(TensorType.of(tensor))
        self.hold(tensor, value, to_stride(tensor.storage_offset()))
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
