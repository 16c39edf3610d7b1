"""Stands between the model's code and the trace during one forward pass, and takes each call to the logs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..graph import Graph, Origin
from ..origins import OriginTracker
from ..python_state.watch import paused
from ..recorder import Recorder
from .blocks import Blocks
from .functions import Kind, classify
from .log import LogReader, LogWriter, Use
from .modes import Unlogged, present_modes, present_region


class Follower:
    """`log` is that of the whole pass."""

    def __init__(
        self,
        graph: Graph,
        recorder: Recorder,
        origins: OriginTracker,
        blocks: Blocks | None,
        log: LogWriter | LogReader | None,
    ) -> None:
        self._graph, self._recorder, self._origins, self._blocks, self._log = graph, recorder, origins, blocks, log
        self._is_following = True
        self._progress = self._present_progress()
        if blocks is not None:
            origins.on_enter = functools.partial(self._at_boundary, blocks, blocks.enter)
            origins.on_leave = functools.partial(self._at_boundary, blocks, blocks.leave)

    def _present_progress(self) -> object:
        return self._recorder.dispatched, len(self._graph.nodes), torch._C._autograd._get_sequence_nr()

    def catch_up(self) -> None:
        """Code can reach the trace without a torch function, as a custom autograd function does."""
        if self._progress != self._present_progress():
            self._spoil()

    def _spoil(self) -> None:
        for each in (self._log, self._blocks):
            if each is not None:
                each.spoil()

    def call(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], trace: Callable[[], Any]) -> Any:
        """What `trace` gives for this call."""
        if not self._is_following:
            return trace()
        self.catch_up()
        self._is_following = False
        try:
            use = self._use_of(func, args, kwargs)
            if use is None:
                self._spoil()
                return trace()
            inner = trace if self._blocks is None else functools.partial(self._blocks.call, use, trace)
            return inner() if self._log is None else self._log.call(use, inner)
        finally:
            self._is_following, self._progress = True, self._present_progress()

    def _use_of(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Use | None:
        (kind, name), region = classify(func), present_region()
        if self._blocks is not None:
            self._blocks.stop() if kind is Kind.BACKWARD else self._blocks.note_region(region)
        if kind in (Kind.BACKWARD, Kind.UNKNOWN):
            return None
        try:
            return Use(kind, name, args, kwargs, *self._origins.in_forward(), present_modes(), region)
        except Unlogged:
            return None

    def _at_boundary(self, blocks: Blocks, cross: Callable[[str], None], path: str) -> None:
        if self._is_following and path in blocks.kinds:
            with paused(), torch._C.DisableTorchFunction():
                self.catch_up()
                cross(path)
                self._progress = self._present_progress()

    def finish(self, returned: object, assigned_buffers: Mapping[str, torch.Tensor]) -> None:
        self.catch_up()
        self._is_following = False
        if self._blocks is not None:
            self._blocks.finish(bool(assigned_buffers))
        if self._log is not None:
            with paused(), torch._C.DisableTorchFunction():
                end = Use(Kind.PLAIN, "the end", [returned], assigned_buffers, Origin(), False, (), None)
                self._log.call(end, lambda: None)
