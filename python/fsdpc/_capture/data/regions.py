"""Traces work that the step does only under a condition on its data.

All of it is in the graph. Its results are chosen by the condition, and so are the gradients that leave it. The calls
that take long or may fail also carry the condition, so that the runtime skips them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.autograd.graph import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ...errors import CaptureError
from ..graph import Call, Origin, Size, Value
from ..recorder import Recorder, storage_key
from ..schemas import is_pointwise, name_of
from .aliases import Aliases
from .extremes import Extremes
from .gates import Gates, Path, Side, Written, is_leaf

# Besides most pointwise operators, these cannot fail, and join generated kernels if they have no condition.
_ALWAYS_RUN = frozenset(
    {"_to_copy", "clone", "cat", "sum", "mean", "as_strided_scatter", "scalar_tensor", "slice_backward", "copy"}
    | {"native_layer_norm", "native_layer_norm_backward", "_softmax", "_softmax_backward_data"}
)
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})


def _needs_condition(call: Call) -> bool:
    if not call.operator.startswith("aten.") or not call.results:
        return True
    if name_of(call) in _DIVISIONS and not call.results[0].type.dtype.is_floating_point:
        return True
    return name_of(call) not in _ALWAYS_RUN and not is_pointwise(call)


def _next_node() -> int:
    return int(torch._C._autograd._get_sequence_nr())


@dataclass(eq=False)
class Region:
    # Whether it runs, if the region around it does.
    truth: Tensor
    value: Value
    # 1 if it runs, and 0 otherwise.
    flag: sympy.Symbol
    # The sides of the Python branches that it is in. `torch.cond` adds none, since its backward passes on zeros.
    path: Path
    # The sequence number of its first autograd node and, once it has ended, those of all.
    first_node: int
    nodes: set[int] = field(default_factory=set)
    older_storages: set[int] = field(default_factory=set)
    # Of the older tensors that it writes: their contents before it, and by their ids the autograd nodes before it.
    contents: dict[int, Value] = field(default_factory=dict)
    histories: dict[int, Written] = field(default_factory=dict)
    # By their ids, the views of older storages that it uses.
    views: dict[int, Tensor] = field(default_factory=dict)
    exit: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __contains__(self, node: Node | None) -> bool:
        return node is not None and node._sequence_nr() in self.nodes and not is_leaf(node)


def _nodes_of_view(view: Tensor) -> Iterator[int]:
    """After a write, a view gets new nodes at its next use. That may be in a region, and later uses share them."""
    # The merge of an inner branch may have put another tensor in its place, and then no later code uses it.
    if view._base is None:
        return
    # PyTorch refuses some views after a write, and then no later code can use them.
    with contextlib.suppress(RuntimeError):
        node = view.grad_fn
        while node is not None and node is not view._base.grad_fn and node.next_functions:
            yield node._sequence_nr()
            node = node.next_functions[0][0]


class Regions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.all: list[Region] = []
        self._open: list[Region] = []
        self._by_node: dict[int, Region] = {}
        self.gates, self._aliases = Gates(), Aliases(recorder)
        recorder.condition_of, recorder.before_write = self._condition_of, self._before_write

    def is_inside(self) -> bool:
        return bool(self._open)

    def _condition_of(self, call: Call) -> Size | None:
        if not self.all or not _needs_condition(call):
            return None
        if self._open:
            return self._open[-1].flag
        node = torch._C._current_autograd_node()
        is_derivative = node is not None and call.autograd.user_line is None and not torch.is_grad_enabled()
        region = self._by_node.get(node._sequence_nr()) if is_derivative and call.results else None
        return None if region is None else region.flag

    def _before_write(self, storage: int, contents: Value) -> None:
        self._aliases.note_write(storage)
        for region in self._open:
            if storage in region.older_storages:
                region.contents.setdefault(storage, contents)

    def note_arguments(self, arguments: Iterable[object]) -> None:
        """Before a call that may write one of them."""
        for tensor in (each for each in arguments if self._open and isinstance(each, Tensor)):
            base = tensor if tensor._base is None else tensor._base
            for region in self._open:
                if storage_key(base) in region.older_storages:
                    region.histories.setdefault(id(base), (base, base.grad_fn, base.output_nr))
                    region.views |= {} if tensor is base else {id(tensor): tensor}

    def enter_followed(self, truth: Tensor) -> Side:
        """Begins the side of a Python branch that the trace follows."""
        region = self._enter(truth)
        region.path |= {side := Side(region.flag, True, truth)}
        return side

    def enter_opposite(self, followed: Side) -> None:
        self._enter(followed.truth.logical_not()).path |= {followed.opposite()}

    def _enter(self, truth: Tensor) -> Region:
        recorder = self._recorder
        value = recorder.value_of(truth, recorder.origin())
        flag = recorder.sizes.read(value, Extremes(0, 1), recorder.origin())
        path = self._open[-1].path if self._open else frozenset()
        region = Region(truth, value, flag, path, _next_node(), older_storages=recorder.storages())
        region.exit.enter_context(recorder.sizes.in_branch())
        self._open.append(region)
        self.all.append(region)
        return region

    def leave(self, results: Iterable[object]) -> None:
        """Ends the innermost region. Later code may use its `results`, once they are merged."""
        region, recorder = self._open.pop(), self._recorder
        region.exit.close()
        shared = [number for view in region.views.values() for number in _nodes_of_view(view)]
        region.nodes, region.older_storages = set(range(region.first_node, _next_node())).difference(shared), set()
        for number in region.nodes:
            self._by_node.setdefault(number, region)
        self.gates.note_nodes(region.nodes, region.path)
        # Fake tensors remember the sizes that they have computed, and outside the region those may not have been.
        detect_fake_mode().epoch += 1  # type: ignore[union-attr]
        for storage, before in region.contents.items():
            after = recorder.contents_of(storage)
            chosen = recorder.append(
                "aten.where.self", [region.value, after, before], [Value(after.type)], recorder.origin()
            )
            recorder.replace_contents(storage, chosen.results[0])
        written = [history for history in region.histories.values() if history[0].grad_fn in region]
        nodes = [each.grad_fn for each in results if isinstance(each, Tensor)]
        self.gates.enclose(region.__contains__, region.truth, nodes, written)

    def merge(self, followed: Side, own: Tensor, other: Tensor, origin: Origin) -> Tensor:
        """What stands, after a Python branch, for the tensors that its sides leave in one variable."""
        merged = self._choose(followed.truth, own, other)
        self.gates.note_merge(merged, followed)
        self._aliases.note_merge(merged, (own, other), origin)
        return merged

    def _choose(self, truth: Tensor, taken: Any, otherwise: Any) -> Tensor:
        for one, other in ((taken, otherwise), (otherwise, taken)):
            if not isinstance(other, Tensor) and isinstance(one, Tensor) and one.dim() == 0:
                return torch.where(truth, taken, otherwise)
        are_tensors = isinstance(taken, Tensor) and isinstance(otherwise, Tensor)
        if not are_tensors or taken.dim() != otherwise.dim() or not _have_one_shape(taken, otherwise):
            raise CaptureError(
                f"{self._recorder.origin()}: the two sides of a branch on data give results of different shapes; "
                "pad them to one"
            )
        # A zero of any dtype beside a loss changes no number, and two kinds of float differ only in rounding.
        if taken.dim() and taken.dtype != otherwise.dtype and not all(map(torch.is_floating_point, (taken, otherwise))):
            raise CaptureError(
                f"{self._recorder.origin()}: the two sides of a branch on data give {taken.dtype} and "
                f"{otherwise.dtype}; cast them to one"
            )
        return torch.where(truth, taken, otherwise)

    def cond(self, truth: Tensor, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
        """`torch.cond`. The branches are the model's code, and run with all modes on."""
        outcomes = []
        for holds, branch in zip((truth, truth.logical_not()), branches, strict=True):
            self._enter(holds)
            # A result that is an operand as it came has no node in the region.
            outcomes.append(tree_map_only(Tensor, Tensor.clone, branch(*operands)))
            self.leave(tree_leaves(outcomes[-1]))
        (taken, structure), (otherwise, other_structure) = map(tree_flatten, outcomes)
        if structure != other_structure:
            raise CaptureError(f"{self._recorder.origin()}: the branches of torch.cond return different containers")
        return tree_unflatten([self._choose(truth, *pair) for pair in zip(taken, otherwise, strict=True)], structure)

    def drop_conditions(self, nodes: Iterable[object], rewritten: Callable[[Value], Value]) -> None:
        """If the loss has made a region's condition that of the global batch, each micro-batch runs the region."""
        flags = {region.flag for region in self.all if rewritten(region.value) is not region.value}
        for call in nodes if flags else ():
            if isinstance(call, Call) and call.condition in flags and (call.results or call.binds):
                call.condition = None


def _have_one_shape(one: Tensor, other: Tensor) -> bool:
    return all(guard_or_false(a == b) for a, b in zip(one.shape, other.shape, strict=True))
