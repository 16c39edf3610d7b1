"""Follows the model's code wherever it reads a tensor's values, during one run."""

from __future__ import annotations

import contextlib
import dis
import itertools
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch
from torch import SymBool, Tensor, nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.fx.experimental import symbolic_shapes

from ..._support.torch_functions import used_name
from ...errors import CaptureError
from ..graph import Call, Graph, Origin, Value, View, computed_in, live_nodes, to_size
from ..origins import is_framework
from ..recorder import Recorder
from .findings import Course, Findings, Retrace
from .forks import Forks
from .intercept import copy_of, intercepted
from .numbers import BUILTINS, is_unknown
from .operators import has_computed
from .pieces import Lengths, Pieces
from .tape import Site, Tape, leaves_of, mapped, present_site

aten = torch.ops.aten

# `tolist` makes a symbol of each element, and a loop over chosen indices has a branch for each that may be chosen.
_MAX_SYMBOLS = 1024
_ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "mul", "div", "truediv", "true_divide", "floordiv", "floor_divide", "pow"}
    | {"remainder", "mod", "radd", "rmul", "rdiv", "rtruediv", "iadd", "isub", "imul", "idiv"}
    | {"itruediv", "lt", "le", "gt", "ge", "eq", "ne"}
)
_SIZE_CODE = tuple(module.__file__ for module in (torch, symbolic_shapes, torch.fx.experimental.sym_node))
_COMPARE_SHAPES = (os.path.dirname(nn.__file__), torch.utils.checkpoint.__file__)

Run = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]


def _asker() -> FrameType:
    """The frame that has asked PyTorch about a size."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    outer = itertools.dropwhile(lambda frame: frame.f_code.co_filename not in _SIZE_CODE, frames)
    return next(frame for frame in outer if frame.f_code.co_filename not in _SIZE_CODE)


def _wants_hint() -> bool:
    """Whether the model's code is making a list or a tuple, which asks for a length only to reserve memory."""
    site = present_site()
    if site is None:
        return False
    instructions: list[Any] = [
        each for each in dis.get_instructions(site[0]) if each.offset <= site[1] and each.positions
    ]
    now = instructions[-1]
    starts = {each.positions[::2]: each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    return now.opname == "LIST_EXTEND" or starts.get(now.positions[::2]) in ("list", "tuple")


class Reads:
    def __init__(self, graph: Graph, recorder: Recorder, findings: Findings, course: Course) -> None:
        self._graph, self._recorder, self._findings, self._course = graph, recorder, findings, course
        self._sizes = recorder.sizes
        self._is_finding = course.merges or course.flips is not None
        self.tape = Tape(recorder)
        self._is_taping = course.flips is not None or (course.merges and bool(findings.branches))
        self.forks = Forks(recorder, self.tape, findings, course)
        self._pieces = Pieces(graph, recorder, findings, course)
        # The symbols that a branch or a check has asked about, and the floats that `.item()` has read.
        self._decided: set[sympy.Symbol] = set()
        self._floats: list[tuple[Value, Origin]] = []
        # The outcomes of conditions on the lengths of pieces. Exploring shows that those change nothing.
        self._of_pieces: dict[sympy.Basic, bool] = {}
        self._outcomes: dict[sympy.Basic, bool] = {}
        # A condition, and the length of the graph after its branch. To ask it again at once is no new branch.
        self._last_choice: tuple[sympy.Basic, int] | None = None
        recorder.before_read, recorder.sizes.env.listener = self._note_read, self

    @contextlib.contextmanager
    def following(self, run: Run) -> Iterator[None]:
        """`run` calls a torch function with the trace's rewrites."""
        self.forks.run, host = run, self._findings.host
        check, check_all, cond = torch._check_with, torch._check_tensor_all_with, copy_of(torch.cond)

        def check_sizes(kind: type, condition: Any, message: Any) -> None:
            with mock.patch.object(self._sizes, "message", message and _lazy(kind, message)):
                check(kind, condition, message)

        def check_values(kind: type, condition: Any, message: Any = None) -> None:
            if not is_unknown(condition):
                return check_all(kind, condition, message)
            text = _lazy(kind, message or "a check has failed")()
            with torch._C.DisableTorchFunction():
                return self.forks.check(condition.all(), lambda: text)

        def branch(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
            is_open = is_unknown(pred) or (isinstance(pred, SymBool) and computed_in(pred.node.expr))
            if not is_open:
                return cond(bool(pred), true_fn, false_fn, operands)
            truth = pred.reshape(()).bool() if isinstance(pred, Tensor) else self._as_tensor(pred.node.expr)
            return self.forks.regions.cond(truth, (true_fn, false_fn), operands)

        listed, iterated = FakeTensor.tolist, Tensor.__iter__
        with (
            mock.patch.object(torch, "_check_with", check_sizes),
            mock.patch.object(torch, "_check_tensor_all_with", check_values),
            mock.patch.object(FakeTensor, "tolist", lambda tensor: self._list_of(tensor, listed)),
            mock.patch.object(FakeTensor, "__iter__", lambda tensor: self._rows_of(tensor, iterated), create=True),
            mock.patch.object(logging.getLogger(symbolic_shapes.__name__), "disabled", True),
            intercepted(torch.cond, branch),
            contextlib.nullcontext() if host is None else host.tracing(self._graph, self._recorder),
            self.forks.recomputing_whole(),
        ):
            yield

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], run: Run) -> Any:
        """For a torch function that the model's own code calls."""
        first: Any = args[0] if args else None
        if func is Tensor.__len__ and first.dim() and not isinstance(to_size(first.shape[0]), int) and _wants_hint():
            return 0
        if is_unknown(first) and (func is Tensor.__bool__ or (func is Tensor.item and first.dtype == torch.bool)):
            self._note_read(aten._local_scalar_dense.default)
            torch._check(first.numel() == 1, lambda: "the truth value of a tensor with several elements is ambiguous")
            return self.forks.decide(first.detach().reshape(()).bool(), is_of_piece=False)
        leaves = leaves_of([args, kwargs])
        is_of_piece = self._pieces.touch(leaves)
        if is_of_piece:
            args, kwargs = mapped([args, kwargs], lambda each: bool(each) if type(each) is SymBool else each)
        elif any(type(each) is SymBool for each in leaves):
            args, kwargs = mapped([args, kwargs], self._as_decided)
        self.forks.regions.note_arguments(leaves)
        result = (
            self._pieces.call(func, args, kwargs, run) if is_of_piece else self._run(func, args, kwargs, leaves, run)
        )
        is_write = result is None and func.__name__ != "__get__"
        if self._is_taping and (is_write or _has_tensor(result) or (func is Tensor.item and has_computed(result))):
            self.tape.add(func, (list(args), dict(kwargs)), result, present_site(), is_of_piece=is_of_piece)
            self.forks.advance()
        return result

    def _as_decided(self, argument: Any) -> Any:
        """Where `a and b` gives `a`, the code passes on a condition that it has just branched on."""
        return self._outcomes.get(argument.node.expr, argument) if type(argument) is SymBool else argument

    def _run(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], leaves: Sequence[Any], run: Run) -> Any:
        first: Any = args[0] if args else None
        for lengths in (leaf for leaf in leaves if type(leaf) is Lengths):
            if func not in (torch.split, Tensor.split):
                self._refuse(lengths)
            return self._pieces.split(first, lengths, *args[2:3], **{k: v for k, v in kwargs.items() if k == "dim"})
        if func is Tensor.__format__ and first.dim() == 0 and not is_unknown(first):
            return format(first.item(), args[1])
        if is_unknown(first):
            if func is Tensor.item and first.is_floating_point():
                return self._float_of(first)
            if func is Tensor.__format__ and first.dim() == 0 and not args[1] and not self._course.is_rehearsal:
                return self._sizes.token_for(self._recorder.value_of(first, self._recorder.origin()))
            if func in (torch.unbind, Tensor.unbind) and [*args[1:], *kwargs.values()] in ([], [0]):
                rows = self._rows_if_varying(first)
                return run(func, args, kwargs) if rows is None else tuple(rows)
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            args = [first, _with_sizes_in_slices(args[1]), *args[2:]]
        elif has_computed(*leaves):
            args = self._with_tensors(func, args)
            if func in (torch.tensor, torch.as_tensor) and isinstance(args[0], Tensor):
                return args[0].to(kwargs.get("dtype") or args[0].dtype)
        return run(func, args, kwargs)

    def _with_tensors(self, func: Any, args: Sequence[Any]) -> Sequence[Any]:
        """Arithmetic gets the tensor that a number was read from, so that the loss sees what the number is."""

        def as_tensor(each: Any) -> Any:
            is_read = has_computed(each) and any(self._graph.computed[s].source for s in computed_in(to_size(each)))
            return self._as_tensor(to_size(each)) if is_read else each

        is_arithmetic = used_name(func).strip("_") in _ARITHMETIC or func in (torch.tensor, torch.as_tensor)
        return list(map(as_tensor, args)) if is_arithmetic else args

    def _as_tensor(self, expr: sympy.Basic) -> Tensor:
        self._decided |= computed_in(expr)
        with torch._C.DisableTorchFunction():
            return self._recorder.tensor_of(self._sizes.value_of(expr, self._recorder.origin()))

    def _float_of(self, tensor: Tensor) -> Tensor:
        """A 0-d tensor does the arithmetic of a float."""
        self._note_read(aten._local_scalar_dense.default)
        number = tensor.detach().reshape(()).to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        self._floats.append((self._recorder.value_of(number, origin := self._recorder.origin()), origin))
        return number

    def _note_read(self, op: OpOverload) -> None:
        if torch.Tag.data_dependent_output not in op.tags:
            return
        origin = self._recorder.origin()
        if self._is_finding:
            self._findings.reading_lines.add((origin.file, origin.line))
        elif self._course.is_rehearsal and (origin.file, origin.line) not in self._findings.reading_lines:
            raise DataDependentOutputException(op)

    def _list_of(self, tensor: Tensor, listed: Callable[[Any], Any]) -> Any:
        with torch._C.DisableTorchFunction():
            if not is_unknown(tensor):
                return listed(tensor)
            if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
                raise DataDependentOutputException(aten._local_scalar_dense.default)
            self._note_read(aten._local_scalar_dense.default)
            if tensor.dim() == 1 and (site := self._site_of_pieces(tensor)):
                return Lengths(tensor, site, self._iterate, self._refuse)
            shape = list(map(int, tensor.shape))
            if tensor.numel() > _MAX_SYMBOLS:
                raise DataDependentOutputException(aten._local_scalar_dense.default)
        return tensor.item() if not shape else [self._list_of(tensor[row], listed) for row in range(shape[0])]

    def _iterate(self, lengths: Lengths) -> Iterator[Any]:
        chosen = self._chosen_among(lengths.tensor)
        return self._refuse(lengths) if chosen is None else chosen

    def _refuse(self, lengths: Lengths) -> NoReturn:
        if has_computed(lengths.tensor.shape[0]):
            raise DataDependentOutputException(aten._local_scalar_dense.default)
        raise self._pieces.refusal(lengths.site)

    def _rows_of(self, tensor: FakeTensor, iterated: Callable[[Tensor], Iterator[Any]]) -> Iterator[Any]:
        if (chosen := self._chosen_among(tensor)) is not None:
            return (torch.tensor([index] * (tensor.dim() - 1) or index) for index in chosen)
        rows = self._rows_if_varying(tensor)
        return iterated(tensor) if rows is None else iter(rows)

    def _rows_if_varying(self, tensor: Tensor) -> list[Tensor] | None:
        site = self._site_of_pieces(tensor)
        return None if site is None else self._pieces.rows_of(tensor, site)

    def _site_of_pieces(self, tensor: Tensor) -> Site | None:
        """The present site, if one piece stands for all rows there. A run at fixed sizes does as the others did."""
        site = present_site()
        with torch._C.DisableTorchFunction():
            if not tensor.dim() or site in self._findings.loops:
                return None
            return site if site in self._findings.pieces or not isinstance(to_size(tensor.shape[0]), int) else None

    def _chosen_among(self, tensor: Tensor) -> Iterator[int] | None:
        """For ascending indices, such as those of the experts that have tokens: a loop over all that they may be."""
        with torch._C.DisableTorchFunction():
            if not has_computed(*tensor.shape[:1]) or any(to_size(size) != 1 for size in tensor.shape[1:]):
                return None
            value = self._recorder.value_of(tensor, self._recorder.origin())
        while isinstance(node := self._recorder.producers[value], View) and node.offset == 0:
            value = node.source
        if (
            not isinstance(node, Call)
            or value is not node.results[0]
            or to_size(tensor.shape[0]) != value.type.sizes[0]
        ):
            return None
        is_ascending = node.operator == "aten._unique2" or (
            node.operator == "aten.nonzero" and value.type.sizes[1] == 1
        )
        extremes = self._sizes.bounds.of(value) if is_ascending else None
        if extremes is None or not sympy.S(extremes.high).is_Integer or extremes.high - extremes.low > _MAX_SYMBOLS:
            return None
        return (index for index in range(extremes.low, int(extremes.high) + 1) if (tensor == index).any())

    def assume(self, condition: sympy.Basic) -> bool:
        self._decided |= computed_in(condition)
        return self._sizes.assume(condition, self._recorder.origin())

    def note_unknown(self) -> None:
        """A builtin may have asked, for which a stand-in need not."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        user = next((frame for frame in frames if not is_framework(frame.f_code.co_filename)), None)
        is_new = user is not None and id(user.f_globals) not in self._findings.namespaces
        if user and is_new and self._is_finding and not BUILTINS.isdisjoint(user.f_code.co_names):
            self._findings.namespaces[id(user.f_globals)] = user.f_globals
            self._findings.forget_branches()
            raise Retrace

    def choose(self, condition: sympy.Basic) -> bool:
        if condition in self._of_pieces:
            return self._of_pieces[condition]
        if self._last_choice == (condition, len(self._graph.nodes)):
            return self._outcomes[condition]
        file = _asker().f_code.co_filename
        if not is_framework(file):
            self.note_unknown()
            is_of_piece = self._pieces.is_about_length(condition)
            outcome = self.forks.decide(self._as_tensor(condition), is_of_piece)
            self._outcomes[condition], self._last_choice = outcome, (condition, len(self._graph.nodes))
            self._of_pieces |= {condition: outcome} if is_of_piece else {}
            return outcome
        return self._sizes.outcome_in_pytorch(
            condition, compares_shapes=file.startswith(_COMPARE_SHAPES), origin=self._recorder.origin()
        )

    def finish(self, results: Sequence[Value]) -> None:
        """Refuses a value that was read for Python alone, such as for a log, which no step would write."""
        graph = self._graph
        self.forks.finish()
        self._sizes.finish()
        unused = [each.origin for each in self._sizes.unused_reads(graph.nodes, self._decided)]
        if self._floats:
            calls = (node for node in live_nodes(graph.nodes, results) if isinstance(node, Call))
            live = {*results, *(value for call in calls for value in call.operands()), *self.forks.asked(graph.nodes)}
            live |= {node.source for node in graph.nodes if isinstance(node, View) and node.result in live}
            unused += [origin for value, origin in self._floats if value not in live]
        for origin in unused:
            raise CaptureError(
                f"{origin}: the code reads a tensor's value for Python alone, as for a log, and a compiled step runs "
                "no Python; return the tensor from the loss function, as a metric"
            )


def _lazy(kind: type, message: Any) -> Callable[[], str]:
    return lambda: f"{kind.__name__}: {message() if callable(message) else message}"


def _has_tensor(result: Any) -> bool:
    return isinstance(result, Tensor) or (
        isinstance(result, list | tuple) and any(isinstance(e, Tensor) for e in result)
    )


def _with_sizes_in_slices(index: Any) -> Any:
    """Python would ask a tensor at an end of a slice for its number."""
    if type(index) is tuple:
        return tuple(map(_with_sizes_in_slices, index))
    return mapped(index, lambda end: end.item() if is_unknown(end) else end) if type(index) is slice else index
