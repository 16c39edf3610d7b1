"""The recorder and the rewrites, as they run while the Python state is watched."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

from ..outline import has_saved_tensor_hooks
from ..recorder import Recorder, outside_vmap
from ..rewrites import Rewrites
from .tracing import PythonState
from .watch import paused

# These read no values.
_LAYOUT = ("__get__", "__len__", "dim", "is_floating_point", "numel", "size")
_DEVICE_OF = torch.ops.prim.device.default


class WatchedRecorder(Recorder):
    """Nearly all of a trace's Python calls are below it, and none of them is the user's."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # PyTorch would wrap the method below, and the one that it calls is wrapped already.
        return False

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        # Autograd asks this of each tensor, and more often than it calls operators.
        if func is _DEVICE_OF and type(args[0]) is FakeTensor:
            return args[0].device
        with paused():
            return super().__torch_dispatch__(func, types, args, kwargs)


class WatchedRewrites(Rewrites):
    """Notes the real tensors whose values may be read without an operator, as by `tolist`."""

    # The mode that turns numbers into inputs. The rewrites enter themselves again for backward, and it with them.
    inputs: contextlib.AbstractContextManager[object] = contextlib.nullcontext()

    def __enter__(self) -> Rewrites:
        super().__enter__()
        self.inputs.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self.inputs.__exit__(None, None, None)
        super().__exit__(*error)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with paused():
            name = getattr(func, "__name__", "")
            first = outside_vmap(args[0]) if args and isinstance(args[0], torch.Tensor) else None
            if first is not None and type(first) is not FakeTensor and name not in _LAYOUT:
                PythonState.current().watch.note_used(first)
            if not _may_call_user(func, name, [*args, *(kwargs or {}).values()]):
                return super().__torch_function__(func, types, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs)


def _may_call_user(func: object, name: str, arguments: Sequence[object]) -> bool:
    is_foreign = not (getattr(func, "__module__", None) or "torch").startswith("torch")
    return is_foreign or has_saved_tensor_hooks() or name in ("backward", "grad") or any(map(callable, arguments))
