"""Has each step call, as an operator, a Python function that no trace can follow.

Vision-language models compute positions and windows in Python loops over their images' sizes, and speech models draw
masks with NumPy. Such a function is found by the error that it causes.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import traceback
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import SymInt, Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_map

from ...errors import CaptureError
from ..calls.packing import pack
from ..graph import Call, Graph, Origin, RefusedAt, Size, to_size
from ..origins import is_framework
from ..python_state.numbers import fixed
from ..python_state.watch import holds_stand_in, paused
from ..recorder import Recorder
from .extremes import Extremes
from .host_calls import HostCall, HostCalls, OnHost
from .host_trials import Unsuitable, learn
from .intercept import copy_of, intercepted
from .sizes import UnboundedSize

_VALUE_ERRORS = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
_CPU = torch.device("cpu")


class HostFunctions(HostCalls):
    """Serves all programs of one trainer. `example` has the values of a batch, and is the same on all ranks."""

    def __init__(self, model_elements: int) -> None:
        super().__init__()
        # All of a function's parameters are gathered at once, and it runs at PyTorch's speed.
        self.max_elements = model_elements // 2
        self.example: Mapping[str, Tensor] = {}
        self.functions: list[types.FunctionType] = []
        self._tried: set[types.CodeType] = set()

    def adopt(self, error: CaptureError) -> bool:
        """Returns whether another trace may get past the error, with one more function on the host."""
        cause = error.__cause__
        is_about_values = isinstance(error, RefusedAt | UnboundedSize) or isinstance(cause, _VALUE_ERRORS)
        is_about_values |= "numpy" in str(cause).lower() or (isinstance(cause, TypeError) and "Sym" in str(cause))
        for code in _suspects(error, self.max_elements) if is_about_values else ():
            functions = [f for f in gc.get_referrers(code) if type(f) is types.FunctionType and f.__code__ is code]
            if code not in self._tried and len(functions) == 1:
                self._tried.add(code)
                self.functions.append(functions[0])
                return True
        return False

    @contextlib.contextmanager
    def tracing(self, graph: Graph, recorder: Recorder) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(HostCalls, "active", self))
            for function in self.functions:
                stack.enter_context(intercepted(function, _Caller(self, function, copy_of(function), graph, recorder)))
            yield


def _elements_of(module: nn.Module) -> int:
    with torch._C.DisableTorchFunction():
        return sum(each.numel() for each in module.parameters())


def _suspects(error: CaptureError, max_elements: int) -> Iterator[types.CodeType]:
    """The model's functions around the error, from the inside out, up to a module that is too large."""
    frames = [frame for frame, _ in traceback.walk_tb((error.__cause__ or error).__traceback__)]
    if isinstance(error, RefusedAt):
        origin = error.origin
        codes = {
            f.__code__
            for f in gc.get_objects()
            if type(f) is types.FunctionType and f.__code__.co_filename == origin.file
        }
        around = (code for code in codes if any(line == origin.line for _, _, line in code.co_lines()))
        yield from sorted(around, key=lambda code: -code.co_firstlineno)
        return
    for frame in reversed(frames):
        if frame.f_code is nn.Module._call_impl.__code__ and _elements_of(frame.f_locals["self"]) > max_elements:
            return
        if not is_framework(frame.f_code.co_filename):
            yield frame.f_code


@dataclass(frozen=True, eq=False)
class _Caller:
    """Stands for a function during one trace."""

    host: HostFunctions
    # The second has the code that the first has outside the trace.
    intercepted: types.FunctionType
    function: types.FunctionType
    graph: Graph
    recorder: Recorder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # One such function may call another while it is being learnt.
        if self.recorder not in _get_current_dispatch_mode_stack():
            return self.function(*args, **kwargs)
        with paused(), torch._C.DisableTorchFunction():
            try:
                key, tensors, sizes = self._describe(args, kwargs)
            except (Unsuitable, CaptureError) as error:
                self.host.functions.remove(self.intercepted)
                raise Unsuitable from error
        results = OnHost.apply(key, sizes, self._rows(), *tensors)
        call = self.host.calls[key]
        with paused(), torch._C.DisableTorchFunction():
            self._bound(call, results, call.arguments_in(tensors))
        return call.rebuilt(results)

    def _first_sizes(self) -> list[Size]:
        return [value.type.sizes[0] for value in self.graph.inputs.values() if value.type.sizes]

    def _longest(self) -> Size:
        """The batch's key with the most rows."""
        return max(self._first_sizes(), key=self.recorder.sizes.highest, default=1)

    def _rows(self) -> int:
        return self.recorder.sizes.highest(self._longest())

    def _describe(self, args: Any, kwargs: Any) -> tuple[str, list[Tensor], list[Any]]:
        def marked(each: Any) -> Any:
            # A size is a plain number in a trace at fixed sizes, and both must come to one call.
            return _Size(each) if type(each) in (int, SymInt) else each

        arguments = tree_map(lambda each: marked(fixed(each)), (list(args), kwargs))
        packed = pack(
            arguments, _CPU, lambda each: isinstance(each, _Size) or not isinstance(each, list | tuple | dict | set)
        )
        sizes = [each.value for each in packed.kept if isinstance(each, _Size)]
        # A result may have a row for each of some key that the function does not get, as for each patch of the images.
        sizes += [self.recorder.sizes.env.symint(size) for size in self._first_sizes()]
        kept = [SymInt if isinstance(each, _Size) else each for each in packed.kept]
        modules = [each for each in kept if isinstance(each, nn.Module)]
        modes = [(each, each.training) for module in modules for each in module.modules()]
        tables = ((each, {**each._parameters, **each._buffers}) for each, _ in modes)
        state = [(module, name) for module, table in tables for name, each in table.items() if each is not None]
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        if any(holds_stand_in(each) for each in kept if not isinstance(each, nn.Module)):
            raise Unsuitable
        kinds = [(each.dtype, each.dim()) for each in packed.tensors], list(self.graph.inputs), autocast
        digest = hashlib.sha256(repr((packed.template, kinds, [mode for _, mode in modes])).encode()).hexdigest()
        name = f"{self.function.__name__} {digest[:8]}"
        for number in range(len(self.host.calls) + 1):
            known = self.host.calls.get(key := f"{name} {number}")
            if known is None:
                call = HostCall(self.function, packed.template, kept, modes, autocast, state)
                learn(call, packed.tensors, sizes, self.graph, self.host.example, self.host.max_elements)
                self.host.calls[key] = call
                if any(name in module._parameters for module, name in call.state):
                    warnings.warn(
                        f"{self.recorder.present_line()}: {self.function.__qualname__} depends on its data, and "
                        "cannot be compiled; each step runs it and its layers in PyTorch",
                        stacklevel=1,
                    )
                break
            if known.function.__code__ == self.function.__code__ and all(
                a is b for a, b in zip(known.kept, kept, strict=True)
            ):
                break
        return key, [*packed.tensors, *(getattr(*place) for place in self.host.calls[key].state)], sizes

    def _bound(self, call: HostCall, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
        axes = (each[1] for each in call.results if each)
        for result, of_result in zip(results, axes, strict=True):
            for size, axis in zip(result.shape, of_result, strict=True):
                if axis.constant is None and axis.argument is None:
                    self.recorder.sizes.limit(to_size(size), Extremes(0, axis.factor * self._longest()))
        # The global batch is not empty here, so the function need not expect that.
        counts = [to_size(each.numel()) for each in tensors]
        if counts and all(map(self.graph.may_be_zero, counts)):
            node = self.recorder.producers[self.recorder.value_of(results[0], Origin())]
            assert isinstance(node, Call)
            node.condition = sum(counts) * (1 if node.condition is None else node.condition)


@dataclass(frozen=True, eq=False)
class _Size:
    value: Any
