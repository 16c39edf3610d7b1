"""Gathers, reshards and reduces around the modules that run in PyTorch, and ends each backward pass."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._native.calls import Whole
from .._support.trees import map_tensors
from .recompute import saved_tensor_hooks
from .shards import show_gradients
from .tree import Tree
from .turns import Request, Turns
from .whole import WholeParameters


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


@dataclass(frozen=True, eq=False)
class Frame:
    """A place in a forward: the units whose parameters the code there can use, and the time on the ranks' clock."""

    wholes: tuple[WholeParameters, ...]
    time: int


class _SavedIn(torch.autograd.graph.saved_tensors_hooks):
    """Gathers when backward first needs anything of a call, by whichever way it has come, as from an auxiliary loss."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        def pack(tensor: Tensor) -> tuple[Tensor, int]:
            return tensor.detach(), tensor._version

        def unpack(packed: tuple[Tensor, int]) -> Tensor:
            # Autograd leaves this check to the hooks.
            if packed[0]._version != packed[1]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a {packed[0].dtype} tensor of shape {list(packed[0].shape)}"
                )
            on_use()
            return packed[0]

        super().__init__(pack, unpack)

    @staticmethod
    def can_enter() -> bool:
        """The hooks of others, such as a checkpoint's, must see every tensor."""
        hooks = saved_tensor_hooks()
        is_free = hooks is None or getattr(hooks[0], "__module__", None) == __name__
        return bool(is_free and torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


class Passes:
    """The state of the forward and the backward that are under way on one mesh."""

    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        self._running: list[WholeParameters] = []
        # Those that have memory, in order.
        self._gathered: dict[WholeParameters, None] = {}
        # By whether it is in backward: what the pass has last gathered.
        self._last: dict[bool, WholeParameters] = {}
        self._backwards = 0
        # Of the backward: its callback, which lives as long as it does; its trees; and the frame that it has come to.
        self._callback: weakref.ref[Callable[[], None]] | None = None
        self._trees: dict[Tree, None] = {}
        self._frame: Frame | None = None
        self._reducing: tuple[Tree, int, list[Whole]] | None = None

    def frame(self) -> Frame:
        # A recomputation starts in the middle of the units around it.
        around = self._running[0].unit.ancestors() if self._running else []
        outer = [whole for whole in (self._frame.wholes if self._frame else ()) if whole.unit in around]
        return Frame((*outer, *self._running), self.turns.clock)

    def time(self) -> int:
        return self._frame.time if self._frame else 0

    # Gathering.

    def _start_gather(self, whole: WholeParameters, kind: str) -> None:
        if not whole.has_values:
            self.turns.ask(Request(kind, whole.subject, in_backward=in_backward(), time=self.time()))
            whole.start_gather()
            self._gathered[whole] = None

    def gather(self, whole: WholeParameters, prefetches: bool = True) -> None:
        """Puts the whole parameters into their modules."""
        if whole.is_in_modules or not whole:
            return
        self._start_gather(whole, "gather")
        is_backward = in_backward()
        if prefetches:
            following = whole.successors.pop(is_backward, None)
            if (
                (last := self._last.get(is_backward)) is not None
                and last is not whole
                and last.unit.tree is whole.unit.tree
            ):
                last.successors[is_backward] = whole
            self._last[is_backward] = whole
            if following is not None:
                self._start_gather(following, "prefetch")
        whole.put_in()

    def release(self, whole: WholeParameters) -> None:
        if not whole.users:
            whole.release()
            self._gathered.pop(whole, None)

    # Forward.

    def begin_forward(self) -> None:
        """The optimizer may have stepped since anything was gathered, and a backward may have failed."""
        self._clear_failed_backward()
        self._last.clear()
        for whole in [whole for whole in self._gathered if not whole.is_pinned]:
            self.release(whole)

    def end_forward(self) -> None:
        """Frees what was prefetched in vain."""
        self._last.clear()
        for whole in [whole for whole in self._gathered if whole.is_unused()]:
            self.release(whole)

    def after_call(self, whole: WholeParameters) -> None:
        if whole.users or whole.is_pinned or (self._frame is not None and whole in self._frame.wholes):
            return
        if in_backward() or (torch.is_grad_enabled() and not whole.unit.reshards()):
            whole.take_out()
        else:
            self.release(whole)

    @contextlib.contextmanager
    def running(self, whole: WholeParameters) -> Iterator[Callable[[Any], None]]:
        """The block runs a module in PyTorch. It gives the module's result to the function that is yielded."""
        if not whole:
            yield lambda _: None
            return
        may_write_back = whole.unit.keeps_writes and not whole.is_in_modules and not in_backward()
        backwards = self._backwards
        self.gather(whole)
        whole.users += 1
        self._running.append(whole)
        arrive = functools.partial(self._arrive, whole.unit.tree, self.frame())

        def hook(tensor: Tensor) -> Tensor:
            if tensor.requires_grad and tensor.grad_fn is not None:
                tensor.register_hook(lambda _: arrive())
            return tensor

        is_recorded = torch.is_grad_enabled()
        try:
            with _SavedIn(arrive) if is_recorded and _SavedIn.can_enter() else contextlib.nullcontext():
                yield lambda result: map_tensors(hook, result) if is_recorded else None
            # After a backward inside the call, the optimizer may have stepped.
            if may_write_back and backwards == self._backwards:
                whole.write_back()
        finally:
            self._running.remove(whole)
            whole.users -= 1
            self.after_call(whole)

    # Backward.

    def join_backward(self, tree: Tree) -> None:
        if self._callback is None or self._callback() is None:
            self._clear_failed_backward()
            self._backwards += 1
            callback = functools.partial(Passes._end_backward, self)
            self._callback, self._frame = weakref.ref(callback), None
            torch.autograd.Variable._execution_engine.queue_callback(callback)
        self._trees[tree] = None

    def _leave_for(self, frame: Frame) -> None:
        """Backward is done with the units that `frame` lacks, at least for now."""
        earlier, self._frame = self._frame, frame
        for whole in reversed(earlier.wholes) if earlier else ():
            if whole not in frame.wholes and not whole.is_pinned:
                self._reduce(whole)
                self.release(whole)

    def _arrive(self, tree: Tree, frame: Frame) -> None:
        if not in_backward():
            return
        self.join_backward(tree)
        # A block's output may be its root's too, and then the root's hook comes last.
        if self._frame is None or not all(whole in self._frame.wholes for whole in frame.wholes):
            self._leave_for(frame)
        for whole in frame.wholes:
            whole.keeps_memory |= torch.is_grad_enabled()
            self.gather(whole)

    def prepare_compiled_backward(self, tree: Tree, frame: Frame) -> None:
        self.join_backward(tree)
        self._leave_for(frame)
        self.wait_for_reduction()

    def _reduce(self, whole: WholeParameters) -> None:
        if numbers := whole.with_gradients():
            requests = self.turns.ask(Request("reduce", whole.subject, detail=numbers, in_backward=True))
            self.start_reduce(whole, requests, is_idle=False)

    def start_reduce(self, whole: WholeParameters, requests: Sequence[Request], is_idle: bool) -> None:
        """A parameter is reduced if any rank has a gradient for it."""
        self.wait_for_reduction()
        numbers = sorted({number for request in requests for number in request.detail})
        self._reducing = whole.unit.tree, *whole.start_reduce(numbers, is_idle)

    def wait_for_reduction(self) -> None:
        reducing, self._reducing = self._reducing, None
        if reducing is not None:
            reducing[0].calls.wait(reducing[1])

    def _end_backward(self) -> None:
        for tree in list(self._trees):
            for whole in reversed(tree.wholes.values()):
                self._reduce(whole)
        self.turns.ask(Request("end of backward", in_backward=True))
        with torch.no_grad():
            shown = [s for tree in self._close_backward() for s in show_gradients(tree.shards.values(), tree.calls)]
        for parameter in (shard.parameter for shard in shown):
            for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
                hook(parameter)

    def _close_backward(self) -> list[Tree]:
        trees, self._trees, self._callback, self._frame = self._trees, {}, None, None
        self._last.pop(True, None)
        self.wait_for_reduction()
        for whole in list(self._gathered) if trees else ():
            if whole.is_pinned and not whole.users:
                # No hook would gather them for a second backward of what the script has computed with them.
                whole.take_out()
                whole.is_pinned = False
            else:
                self.release(whole)
        return list(trees)

    def _clear_failed_backward(self) -> None:
        """Its gradients never reach `.grad`, which the script has probably cleared since."""
        for tree in self._close_backward():
            for whole in tree.wholes.values():
                whole.drop_gradients()
            for shard in tree.shards.values():
                shard.drop_sum()
