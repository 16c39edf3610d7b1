"""Finds the module and the source line behind each traced operator."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

import torch
from torch import nn
from torch.utils import checkpoint

from .graph import AutogradSite, Origin

_FRAMEWORK_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
)
_TRACERS = [os.path.join(os.path.dirname(__file__), *path) for path in (["program.py"], ["calls", "trace.py"])]


def is_framework(file: str) -> bool:
    return file.startswith(_FRAMEWORK_FOLDERS)


def _first_user_line(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    for frame, line in frames:
        # The line that asks for a trace is no part of it, and must not make it another program.
        if frame.f_code.co_filename in _TRACERS:
            break
        if not is_framework(frame.f_code.co_filename):
            return frame.f_code.co_filename, line
    return "", 0


def _python_caller_in_backward() -> Origin | None:
    """None if autograd's engine itself calls the operator, as it does for PyTorch's own derivatives."""
    # This frame would make the list a cycle that holds a hook's arguments, whose tuple PyTorch goes on to reuse.
    frames = traceback.walk_stack(sys._getframe(1))
    above = list(itertools.takewhile(lambda entry: entry[0].f_code.co_name != "_engine_run_backward", frames))
    is_from_python = any(frame.f_code.co_name == "__torch_function__" for frame, _ in above)
    return Origin("", *_first_user_line(above)) if is_from_python else None


@functools.cache
def portable_path(file: str) -> str:
    """Shortens a path to its importable part, so that an export names no local folder."""
    folders = [os.path.abspath(entry) + os.sep for entry in sys.path]
    holders = [folder for folder in folders if file.startswith(folder)]
    return file.removeprefix(max(holders, key=len)) if holders else os.path.basename(file)


class OriginTracker:
    """Follows the module stack. A backward operator takes its forward operator's origin."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._paths = {id(module): path for path, module in modules}
        self._stack = [""]
        self._in_model = [False]
        # By their ids, how often the modules that hold parameters have been called.
        self.layer_calls: Counter[int] = Counter()
        self._by_autograd_node: dict[int, Origin] = {}
        # These get a module's path before its own hooks and its forward run, and after its forward.
        self.on_enter: Callable[[str], None] = lambda path: None
        self.on_leave: Callable[[str], None] = lambda path: None

    @contextlib.contextmanager
    def following_modules(self) -> Iterator[None]:
        def enter(module: nn.Module, *_: object) -> None:
            self._stack.append(self._paths.get(id(module), self._stack[-1]))
            self.layer_calls[id(module)] += bool(module._parameters)
            self._in_model.append(self._in_model[-1] or id(module) in self._paths)
            self.on_enter(self._paths.get(id(module), ""))

        def leave(module: nn.Module, *_: object) -> None:
            self.on_leave(self._paths.get(id(module), ""))
            self._stack.pop()
            self._in_model.pop()

        def leave_early(module: nn.Module, *_: object) -> None:
            """Checkpointing ends a recomputation by an exception. After any other, the stack says where that was."""
            if isinstance(sys.exception(), checkpoint._StopRecomputationError):
                leave(module)

        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave),
            hooks.register_module_forward_hook(leave_early, always_call=True),
        ):
            yield

    def current(self) -> Origin:
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled():
            return self._by_autograd_node.get(node._sequence_nr(), Origin())
        origin = self.in_forward()[0]
        # Autograd numbers an operator's node just before the operator runs.
        self._by_autograd_node.setdefault(torch._C._autograd._get_sequence_nr() - 1, origin)
        return origin

    def in_forward(self) -> tuple[Origin, bool]:
        """Also whether the code runs inside one of the models."""
        return Origin(self._stack[-1], *_first_user_line(traceback.walk_stack(sys._getframe()))), self._in_model[-1]

    def autograd_site(self, operands: Iterable[torch.Tensor]) -> AutogradSite:
        """Describes the operator that is being dispatched."""
        is_differentiated = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
        return AutogradSite(
            node=torch._C._autograd._get_sequence_nr() - 1 if is_differentiated else None,
            # Of all user code, only a custom function's forward runs without forward-mode differentiation.
            in_custom_function=not torch._C._is_fwd_grad_enabled(),
            is_checkpointed=torch._C._autograd._top_saved_tensors_default_hooks(True) is not None,
            in_model=self._in_model[-1],
            user_line=None if torch._C._current_autograd_node() is None else _python_caller_in_backward(),
        )

    def of_exception(self, error: BaseException) -> Origin:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        return Origin(self._stack[-1], *_first_user_line(frames))
