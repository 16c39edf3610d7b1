"""Traces work that the step does only under a condition on its data.

All of it is in the graph. Its results are chosen by the condition, and so are the gradients that leave it. The calls
that take long or may fail also carry the condition, so that the runtime skips them.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from ..graph import Call, Size, Value
from ..recorder import Recorder, storage_key
from ..schemas import is_pointwise, name_of
from .extremes import Extremes

# Besides most pointwise operators, these cannot fail, and join generated kernels if they have no condition.
_ALWAYS_RUN = frozenset(
    {"_to_copy", "clone", "cat", "sum", "mean", "as_strided_scatter", "scalar_tensor", "slice_backward", "copy"}
    | {"native_layer_norm", "native_layer_norm_backward", "_softmax", "_softmax_backward_data"}
)
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})

# The alternatives under which something runs, each a set of flags that must all be 1.
Alternatives = frozenset[frozenset[sympy.Symbol]]
_ALWAYS: Alternatives = frozenset([frozenset()])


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
    # Whether a parameter that only it uses has no gradient where it is skipped, rather than one of zeros.
    leaves_none: bool
    # The sequence numbers of its autograd nodes.
    first_node: int
    end_node: int = 1 << 62
    older_storages: set[int] = field(default_factory=set)
    # Of the older tensors that it writes: their contents before it, and by their ids the autograd nodes before it.
    contents: dict[int, Value] = field(default_factory=dict)
    histories: dict[int, tuple[Tensor, Node | None, int]] = field(default_factory=dict)
    exit: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __contains__(self, node: Node | None) -> bool:
        return (
            node is not None
            and self.first_node <= node._sequence_nr() < self.end_node
            and not hasattr(node, "variable")
        )


class Regions:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.all: list[Region] = []
        self._open: list[Region] = []
        self._by_node: dict[int, Region] = {}
        # From the last node of a tensor that a region writes, to the one that gets its gradient if that is skipped.
        self._bypasses: dict[Node | None, list[Node | None]] = defaultdict(list)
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

    def enter(self, truth: Tensor, leaves_none: bool = True) -> Region:
        recorder = self._recorder
        value = recorder.value_of(truth, recorder.origin())
        flag = recorder.sizes.read(value, Extremes(0, 1), recorder.origin())
        region = Region(truth, value, flag, leaves_none, _next_node(), older_storages=recorder.storages())
        region.exit.enter_context(recorder.sizes.in_branch())
        self._open.append(region)
        self.all.append(region)
        return region

    def leave(self, results: Iterable[object]) -> None:
        """Ends the innermost region. Later code may use its `results`, once `choose` has merged them."""
        region, recorder = self._open.pop(), self._recorder
        region.exit.close()
        region.end_node, region.older_storages = _next_node(), set()
        for number in range(region.first_node, region.end_node):
            self._by_node.setdefault(number, region)
        # Fake tensors remember the sizes that they have computed, and outside the region those may not have been.
        detect_fake_mode().epoch += 1  # type: ignore[union-attr]
        for storage, before in region.contents.items():
            after = recorder.contents_of(storage)
            chosen = recorder.append(
                "aten.where.self", [region.value, after, before], [Value(after.type)], recorder.origin()
            )
            recorder.replace_contents(storage, chosen.results[0])
        written = [history for history in region.histories.values() if history[0].grad_fn in region]
        self._gate(region, [each.grad_fn for each in results if isinstance(each, Tensor)], written)

    def _gate(
        self, region: Region, results: Sequence[Node | None], written: Sequence[tuple[Tensor, Node | None, int]]
    ) -> None:
        """Where the region is skipped, no gradient leaves it but those of the tensors that it would have written."""
        passed: dict[tuple[Node | None, int], list[Tensor | None]] = {}
        for tensor, before, output in written:
            arrived = passed[before, output] = [None]
            self._bypasses[tensor.grad_fn].append(before)
            tensor.grad_fn.register_prehook(functools.partial(_remember, arrived, tensor.output_nr))  # type: ignore[union-attr]
        pending = [node for node in (*results, *(tensor.grad_fn for tensor, _, _ in written)) if node in region]
        seen = set(pending)
        while pending:
            node = pending.pop()
            edges = node.next_functions  # type: ignore[union-attr]
            pending += [edge for edge, _ in edges if edge in region and edge not in seen and not seen.add(edge)]  # type: ignore[func-returns-value]
            leaving = {
                n: passed.pop(edge, [None])
                for n, edge in enumerate(edges)
                if edge[0] is not None and edge[0] not in region
            }
            if leaving:
                node.register_hook(functools.partial(_gated, region.truth, leaving))  # type: ignore[union-attr]

    def choose(self, truth: Tensor, taken: Any, otherwise: Any) -> Tensor:
        for one, other in ((taken, otherwise), (otherwise, taken)):
            if not isinstance(other, Tensor) and isinstance(one, Tensor) and one.dim() == 0:
                return torch.where(truth, taken, otherwise)
        are_tensors = isinstance(taken, Tensor) and isinstance(otherwise, Tensor)
        if not are_tensors or taken.dim() != otherwise.dim() or not _have_one_shape(taken, otherwise):
            raise CaptureError(
                f"{self._recorder.origin()}: the two sides of a branch on data give results of different shapes; "
                "pad them to one"
            )
        # A float32 zero beside a bfloat16 loss, as in PyTorch, changes no number.
        return torch.where(truth, taken, otherwise)

    def cond(self, truth: Tensor, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]) -> Any:
        """`torch.cond`. The branches are the model's code, and run with all modes on."""
        outcomes = []
        for holds, branch in zip((truth, truth.logical_not()), branches, strict=True):
            self.enter(holds, leaves_none=False)
            # A result that is an operand as it came has no node in the region.
            outcomes.append(tree_map_only(Tensor, Tensor.clone, branch(*operands)))
            self.leave(tree_leaves(outcomes[-1]))
        (taken, structure), (otherwise, other_structure) = map(tree_flatten, outcomes)
        if structure != other_structure:
            raise CaptureError(f"{self._recorder.origin()}: the branches of torch.cond return different containers")
        return tree_unflatten([self.choose(truth, *pair) for pair in zip(taken, otherwise, strict=True)], structure)

    def uses(self, root: Tensor, names: Mapping[int, str]) -> dict[str, Size]:
        """For each parameter that only regions use, a size that is above 0 if one has run. `names` is by ids."""
        if root.grad_fn is None or not any(region.leaves_none for region in self.all):
            return {}
        reached: dict[Node, Alternatives] = {root.grad_fn: _ALWAYS}
        order, pending = [], [root.grad_fn]
        while pending:
            order.append(node := pending.pop())
            following = {edge for edge, _ in node.next_functions if edge is not None} - reached.keys()
            reached.update(dict.fromkeys(following, frozenset()))
            pending += following
        leaves = [node for node in order if hasattr(node, "variable")]
        for node in sorted(set(order).difference(leaves), key=lambda node: -node._sequence_nr()):
            own = reached[node]
            for before in (each for each in self._bypasses.get(node, ()) if each in reached):
                reached[before] = _simplified(reached[before] | own)
            if (region := self._by_node.get(node._sequence_nr())) and region.leaves_none:
                own = _simplified(flags | {region.flag} for flags in own)
            for edge, _ in node.next_functions:
                if edge is not None:
                    reached[edge] = _simplified(reached[edge] | own)
        return {
            names[id(node.variable)]: sympy.Add(*(sympy.Mul(*flags) for flags in reached[node]))
            for node in leaves
            if id(node.variable) in names and reached[node] != _ALWAYS
        }

    def drop_conditions(self, nodes: Iterable[object], rewritten: Callable[[Value], Value]) -> None:
        """If the loss has made a region's condition that of the global batch, each micro-batch runs the region."""
        flags = {region.flag for region in self.all if rewritten(region.value) is not region.value}
        for call in nodes if flags else ():
            if isinstance(call, Call) and call.condition in flags and (call.results or call.binds):
                call.condition = None


# With more alternatives than this, a parameter counts as used wherever the flags that they share are set.
_MAX_ALTERNATIVES = 256


def _simplified(alternatives: Iterable[frozenset[sympy.Symbol]]) -> Alternatives:
    found = set(alternatives)
    if frozenset() in found:
        return _ALWAYS
    if len(found) > _MAX_ALTERNATIVES:
        common = frozenset.intersection(*found)
        return frozenset([common])
    return frozenset(flags for flags in found if not any(other < flags for other in found))


def _have_one_shape(one: Tensor, other: Tensor) -> bool:
    return all(guard_or_false(a == b) for a, b in zip(one.shape, other.shape, strict=True))


def _remember(arrived: list[Tensor | None], output: int, gradients: tuple[Tensor | None, ...]) -> None:
    arrived[0] = gradients[output]


def _gated(
    truth: Tensor, leaving: Mapping[int, list[Tensor | None]], gradients: tuple[Tensor | None, ...], _: object
) -> tuple[Tensor | None, ...]:
    """Zeros would not be enough: the region has run on zeros, and may have made NaN of those."""
    gated = list(gradients)
    for number, (passed,) in leaving.items():
        if gated[number] is not None or passed is not None:
            own = gated[number]
            gated[number] = torch.where(truth, 0 if own is None else own, 0 if passed is None else passed)
    return tuple(gated)
