"""Decides which of a model's blocks are traced, and which follow the log of an earlier one and become its copies.

Blocks are traced until two of a kind have made the same calls. A later one that leaves all logs has only placeholders
to go on with, so the trace starts again, and traces that block too.
"""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..._model.inventory import Inventory
from ..blanks import is_ordinary
from ..data.findings import Findings, NeedsFullTrace
from ..graph import Graph, Value
from ..outline import Outline
from .copies import Copy, Held, Input, Result, Template, Tools, edge_of
from .functions import Kind
from .log import LogReader, LogWriter, Mismatch, Numbering, Use, digest_of
from .modes import Unlogged

# How many blocks must have made the same calls before one is copied.
ALIKE_BEFORE_COPYING = 2


def repeated_blocks(inventory: Inventory) -> dict[str, object]:
    """Path -> kind, for the outermost members of module lists that have enough siblings of their kind."""
    paths = {id(module): path for path, module in inventory.modules()}
    found: dict[str, object] = {}
    pending = list(inventory.models.values())
    while pending:
        parent = pending.pop()
        is_list = isinstance(parent, nn.ModuleList | nn.Sequential) and len(parent) > ALIKE_BEFORE_COPYING
        kinds = {child: _kind_of(child) if is_list else None for child in parent.children()}
        counts = Counter(kinds.values())
        for child, kind in kinds.items():
            if kind is not None and counts[kind] > ALIKE_BEFORE_COPYING:
                found[paths[id(child)]] = kind
            else:
                pending.append(child)
    return found


def _kind_of(module: nn.Module) -> object:
    parameters = tuple((each.shape, each.dtype, each.requires_grad) for each in module.parameters())
    # A module list is never called, and a single layer is traced about as fast as it is copied.
    is_block = parameters and next(module.children(), None) is not None and not isinstance(module, nn.ModuleList)
    return (type(module), parameters) if is_block else None


@dataclass
class _Open:
    """The block that is running."""

    path: str
    first_node: int
    first_key: int
    inputs: list[Input] = field(default_factory=list)
    # By the contents of a storage, the first input that has them.
    aliases: dict[Value, int] = field(default_factory=dict)
    # A template keeps its tensors.
    kept: list[Tensor] = field(default_factory=list)


class Blocks:
    """For one run. `is_plain` says whether nothing has happened so far that a copy would have to take part in."""

    def __init__(
        self,
        kinds: Mapping[str, object],
        graph: Graph,
        tools: Tools,
        outline: Outline,
        findings: Findings,
        is_plain: Callable[[], bool],
    ) -> None:
        self.kinds, self._graph, self._tools, self._outline = kinds, graph, tools, outline
        self._findings, self._is_plain = findings, is_plain
        self._templates: dict[object, list[Template]] = defaultdict(list)
        self._open: _Open | None = None
        self._log: LogWriter | LogReader | None = None
        # The block in which each region of activation checkpointing has made its calls.
        self._owners: weakref.WeakKeyDictionary[Any, _Open | None] = weakref.WeakKeyDictionary()
        self._is_stopped = self._recomputes = False
        self.has_copied = False

    def enter(self, path: str) -> None:
        if self._open is not None or self._is_stopped or not self._is_plain():
            return
        recorder, kind = self._tools.recorder, self.kinds[path]
        self._open = _Open(path, len(self._graph.nodes), len(recorder.random_keys))
        numbering = Numbering(self._describe_input, path)
        repeats = any(each.count >= ALIKE_BEFORE_COPYING for each in self._templates[kind])
        if not repeats or path in self._findings.unlike_blocks:
            self._log = LogWriter(numbering, recorder, self._open.kept.append)
            return
        self.has_copied = True
        self._log = LogReader([each.lines for each in self._templates[kind]], numbering, recorder, self._tools.blanks)

    def call(self, use: Use, trace: Callable[[], Any]) -> Any:
        if use.kind is Kind.UNCOPIED:
            self.spoil()
        try:
            return trace() if self._log is None else self._log.call(use, trace)
        except Mismatch:
            raise self._unlike() from None

    def note_region(self, region: Any) -> None:
        """Backward runs all of a region's code again, and would find that a copy in it has saved nothing."""
        if region is None or self._is_stopped:
            return
        self._recomputes = True
        try:
            is_shared = self._owners.setdefault(region, self._open) is not self._open
        except TypeError:
            is_shared = True
        if is_shared:
            self.stop()

    def spoil(self) -> None:
        """For what no log of the present block can hold."""
        if isinstance(self._log, LogReader):
            raise self._unlike()
        self._log = None

    def stop(self) -> None:
        """For what no copy can take part in, wherever it happens."""
        if self.has_copied:
            raise NeedsFullTrace
        self._is_stopped, self._log = True, None

    def leave(self, path: str) -> None:
        block, log = self._open, self._log
        if block is None or block.path != path:
            return
        self._open = self._log = None
        if isinstance(log, LogReader):
            self._copy(block, log)
        elif log is not None:
            self._learn(block, log)

    def finish(self, has_assigned_buffers: bool) -> None:
        """After forward. A recomputation would assign the buffers again, and a copy's never runs."""
        if self._open is not None or not self._is_plain() or (has_assigned_buffers and self._recomputes):
            self.stop()

    def _unlike(self) -> NeedsFullTrace:
        assert self._open is not None
        return NeedsFullTrace(self._open.path)

    def _describe_input(self, tensor: Any) -> object:
        block, gradients = self._open, self._tools.gradients
        assert block is not None
        if not is_ordinary(tensor) or tensor._backward_hooks:
            raise Unlogged
        try:
            contents, start = self._tools.recorder.held_by(tensor)
        except KeyError:
            raise Unlogged from None
        alias = block.aliases.setdefault(contents, len(block.inputs))
        block.inputs.append(Input(tensor, contents, tensor.requires_grad, edge_of(tensor)))
        # Fake tensors know the values of small literals, and a call may take one as a number.
        literal = None if tensor.constant is None else digest_of(tensor.constant)
        return contents.type, start, alias, literal, tensor.requires_grad, gradients.dtypes.get(id(tensor))

    def _learn(self, block: _Open, log: LogWriter) -> None:
        recorder, kind, lines = self._tools.recorder, self.kinds[block.path], log.lines
        keys = recorder.random_keys[block.first_key :]
        writes_input = any(recorder.held_by(each.tensor)[0] is not each.contents for each in block.inputs)
        if lines is None or writes_input or len(set(keys)) < len(keys):
            return
        # Only the first block to meet a condition on sizes places it.
        lines = [line._replace(guards=()) for line in lines]
        template = next((each for each in self._templates[kind] if each.lines == lines), None)
        if template is None:
            try:
                results = {number: self._result(tensor) for number, tensor in log.numbering.live_results()}
            except (RuntimeError, Unlogged):
                # PyTorch has no history for some views after a write.
                return
            template = Template(block.path, lines, block.inputs, results, self._graph.nodes[block.first_node :], keys)
            if template.has_dependent_inputs():
                return
            self._templates[kind].append(template)
        template.count += 1

    def _result(self, tensor: Any) -> Result:
        if tensor.requires_grad and tensor.grad_fn is None:
            raise Unlogged
        return Result(tensor, Held.of(tensor, self._tools.recorder), edge_of(tensor), tensor.constant is not None)

    def _copy(self, block: _Open, log: LogReader) -> None:
        try:
            template = self._templates[self.kinds[block.path]][log.finished()]
        except Mismatch:
            raise NeedsFullTrace(block.path) from None
        template.mark_repeated()
        placeholders, keys = dict(log.numbering.live_results()), self._tools.recorder.random_keys[block.first_key :]
        Copy(template, block.path, block.inputs, keys, self._tools).replace(placeholders)
        inputs = [(own.tensor, other.tensor) for own, other in zip(template.inputs, block.inputs, strict=True)]
        self._outline.add_copy(inputs, [(template.results[n].tensor, each) for n, each in placeholders.items()])
