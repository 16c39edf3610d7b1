"""Intercepts, above autograd, the few functions whose meaning is lost below it."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._guards import SLoc, detect_fake_mode
from torch.autograd.graph import _engine_run_backward
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from . import recurrent
from .attention import scaled_dot_product_attention
from .collectives import Collectives
from .data.operators import ctc_loss, masked_select
from .data.reads import Reads
from .forms import Unread, with_inputs
from .label_means import classification_loss
from .lookups import LOOKUPS, Lookups
from .origins import is_framework
from .outline import Outline
from .recorder import Recorder
from .redispatch import run_body
from .replay.functions import Kind, classify
from .torch_modules import traceable_modules

_READ_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_LEAVES = (Tensor, int, float, torch.SymInt, torch.dtype, type(None))
_WRITE_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """One operator on every device, where the CPU's own dropout would be four."""
    if not training or not 0 < p < 1 or inplace:
        return functional.dropout(input, p, training, inplace)
    return torch.native_dropout(input, p, True)[0]


def _deep_copy(tensor: Tensor, memo: dict[int, object]) -> Tensor:
    """PyTorch's own would go through `set_`."""
    if not tensor.is_leaf:
        raise RuntimeError("only tensors that are leaves of the graph can be deep-copied")
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _set_storage(*_: object, **__: object) -> Tensor:
    """If the recorder refused the operator, PyTorch would miscount the storage's references, and crash later."""
    raise RuntimeError("set_ changes a tensor's storage in place")


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention: scaled_dot_product_attention,
    torch.ops.aten.scaled_dot_product_attention.default: scaled_dot_product_attention,
    functional.dropout: _dropout,
    functional.ctc_loss: ctc_loss,
    torch.ctc_loss: ctc_loss,
    torch.masked_select: masked_select,
    Tensor.masked_select: masked_select,
    Tensor.__deepcopy__: _deep_copy,
    Tensor.set_: _set_storage,
    **recurrent.REPLACEMENTS,
}
# PyTorch's Python functions that call one of the rewritten functions.
_CALL_REWRITTEN = tuple(
    getattr(functional, name)
    for name in ("multi_head_attention_forward", "linear_cross_entropy")
    if hasattr(functional, name)
)
# These run the model's code, in hooks and to recompute activations.
_RUN_BACKWARD = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


def _is_gpu(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"


def _without_gpus(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """A trace is for any device, and runs on the CPU. So a step may name its GPU, which then means the same."""
    if torch.is_autocast_enabled("cuda"):
        raise RuntimeError("it uses CUDA's autocast; remove that, and pass precision='bf16'")
    if func is Tensor.cuda:
        return Tensor.cpu, args[:1], {}
    if func is Tensor.to:
        args = ["cpu" if _is_gpu(each) else each for each in args]
    return func, args, {**kwargs, "device": "cpu"} if _is_gpu(kwargs.get("device")) else kwargs


def _is_pytorchs_derivative() -> bool:
    """Whether backward is running, and no code of the model's stands between autograd's engine and this call."""
    if torch._C._current_autograd_node() is None:
        return False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is _engine_run_backward.__code__:
            break
        if not is_framework(frame.f_code.co_filename):
            return False
    return True


def _branches_located(recorder: Recorder) -> contextlib.AbstractContextManager[object]:
    """PyTorch would locate a branch on a size in its own code, if that is where the size is compared."""
    env = getattr(detect_fake_mode(), "shape_env", None)

    def locate(_framework_location: str | None = None) -> SLoc:
        return SLoc(recorder.note_branch(), None)

    return contextlib.nullcontext() if env is None else mock.patch.object(env, "_get_sloc", locate)


class Rewrites(TorchFunctionMode):
    """Replaces attention, recurrent layers, lookups, dropout and means over labels.

    `fakes` maps the id of each real parameter and buffer to its stand-in, for code that holds one
    in a list or a closure. `frozen` has the ids of stand-ins that only pretend to need a gradient.
    It is entered inside a `Recorder`.
    """

    def __init__(
        self,
        fakes: Mapping[int, Tensor],
        frozen: Collection[int],
        reads: Reads,
        collectives: Collectives,
        lookups: Lookups,
    ) -> None:
        super().__init__()
        self._reads, self._collectives, self._lookups = reads, collectives, lookups
        self.outline = Outline(fakes.values())
        # It gets each call of the model's code, and a function that traces it.
        self.follow: Callable[..., Any] = lambda func, args, kwargs, trace: trace()
        self.saw_gradient_hook = False
        # By a stand-in's id: the `requires_grad` that was last set, and the line that did.
        self.set_flags: dict[int, tuple[bool, str]] = {}
        self._fakes, self._fake_ids = fakes, set(map(id, fakes.values()))
        self._frozen = frozen
        self._is_inside_pytorch = False
        self._entries: list[contextlib.ExitStack] = []

    def __enter__(self) -> Rewrites:
        self._entries.append(contextlib.ExitStack())
        if len(self._entries) == 1:
            self._entries[0].enter_context(traceable_modules(self._collectives))
            self._entries[0].enter_context(self._reads.following(self._call_on_cpu))
            self._entries[0].enter_context(_branches_located(Recorder.active()))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: object) -> None:
        with self._entries.pop():
            super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        leaves = [*args, *kwargs.values()]
        if not all(isinstance(each, _LEAVES) for each in leaves):
            leaves = tree_leaves(leaves)
        if not self._fakes.keys().isdisjoint(map(id, leaves)):
            args, kwargs = tree_map(lambda leaf: self._fakes.get(id(leaf), leaf), (args, kwargs))
        if any(type(leaf) is Unread for leaf in leaves):
            args, kwargs = with_inputs(func, args, kwargs)
        if func == _READ_REQUIRES_GRAD and id(args[0]) in self._frozen:
            return False
        if func in _WRITE_REQUIRES_GRAD and id(args[0]) in self._fake_ids:
            flag = args[1] if args[1:] else kwargs.get("requires_grad", True)
            self.set_flags[id(args[0])] = flag, Recorder.active().present_line()
        if func is Tensor.register_hook:
            self.saw_gradient_hook = True
            args, kwargs = (args[0], self.outline.watching(*args[1:], **kwargs)), {}
        if self._is_inside_pytorch or (not self.outline.is_in_hook and _is_pytorchs_derivative()):
            return self._call_on_cpu(func, args, kwargs)
        if classify(func)[0] is Kind.QUERY:
            return self._reads.call(func, args, kwargs, self._call_on_cpu)
        return self.follow(func, args, kwargs, functools.partial(self._trace, func, args, kwargs))

    def _trace(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        described = self.outline.arguments(func, args, kwargs)
        result = self._reads.call(func, args, kwargs, self._call_on_cpu)
        self.outline.add(func, args, described, result)
        return result

    def _call_on_cpu(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        func, args, kwargs = _without_gpus(func, args, kwargs)
        return self._collectives.call(func, args, kwargs, self._call)

    def _call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func in _REPLACEMENTS:
            return _REPLACEMENTS[func](*args, **kwargs)
        if func in LOOKUPS:
            return self._lookups.call(func, args, kwargs)
        if func in (functional.cross_entropy, functional.nll_loss):
            return classification_loss(func, args, kwargs)
        if func in _CALL_REWRITTEN or func in _RUN_BACKWARD:
            # PyTorch switches a mode off inside each function that the mode handles.
            with (
                self,
                mock.patch.object(self, "_is_inside_pytorch", self._is_inside_pytorch or func in _CALL_REWRITTEN),
            ):
                return run_body(func, args, kwargs)
        return func(*args, **kwargs)
