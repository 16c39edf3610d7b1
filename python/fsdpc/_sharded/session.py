"""Decides for each call of a sharded model's modules whether it runs compiled or in PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._capture.calls.packing import Arguments
from .._capture.calls.trace import Invocation
from .._capture.python_state.tracing import PythonState
from .._compile.call_cache import Offer, Refusal
from .._compile.call_programs import Choice
from .._native.runtime import NativeTrainer
from .._support.device import DeviceRequest
from .._support.trees import map_tensors
from ..errors import CaptureError, StepError
from . import recompute
from .compiled import help_backward, help_recompute, recomputation, run_compiled
from .deferred import plain
from .interception import intercept
from .passes import Passes, in_backward
from .tree import Tree
from .turns import Request, Turns
from .unit import Unit

Forward = Callable[..., Any]

# By the default process group, and the ranks of a mesh.
_sessions: weakref.WeakKeyDictionary[object, dict[tuple[int, ...], Session]] = weakref.WeakKeyDictionary()


def session_of(mesh: DeviceMesh) -> Session:
    ranks = tuple(mesh.mesh.flatten().tolist())
    return _sessions.setdefault(torch.distributed.group.WORLD, {}).setdefault(ranks, Session(ranks))


def _must_run_in_pytorch() -> bool:
    """Whether something is in force that has to see each operator, or that would recompute with other masks."""
    return bool(
        in_backward()
        or (not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled())
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.is_anomaly_enabled()
    )


@dataclasses.dataclass
class _Outermost:
    """What the calls inside one call of the script's have come to."""

    refusal: Refusal | None = None
    # The modules in which the trace of one around them has stopped, as theirs would.
    hopeless: set[nn.Module] = dataclasses.field(default_factory=set)
    # The names of the parameters whose modules ran compiled.
    compiled: set[str] = dataclasses.field(default_factory=set)
    # Whether anything has run in PyTorch, so that another rank may still need this one.
    has_gathered: bool = False


class Session:
    """One for all sharded models on the same ranks, since a backward may pass through several."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._numbers = itertools.count()
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._passes: Passes | None = None
        self._outermost: _Outermost | None = None
        # While this is above 0, nothing is compiled.
        self._eager_depth = 0
        self._warned: set[str] = set()

    def next_number(self) -> int:
        return next(self._numbers)

    def add(self, unit: Unit) -> None:
        self._units[unit.number] = unit

    # Starting.

    def passes_for(self, unit: Unit) -> Passes:
        if self._passes is None:
            request = DeviceRequest(torch.device("cpu"), "auto", False, False, False)
            self._passes = Passes(
                Turns(NativeTrainer(request, unit.root().options.timeout, 0, self._ranks), self._serve)
            )
        return self._passes

    def tree_of(self, unit: Unit) -> Tree:
        """Collective, at the first call and after the model's parameters have been replaced."""
        root = unit.root()
        if root.tree is None or not root.tree.is_current():
            self.passes_for(root).turns.ask(Request("start", (root.number, 0), in_backward=in_backward()))
            self._start(root)
        tree: Tree = root.tree
        tree.adopt()
        return tree

    @torch.inference_mode(False)
    def _start(self, root: Unit) -> None:
        passes = self.passes_for(root)
        for whole in root.tree.wholes.values() if root.tree else ():
            passes.release(whole)
        tree = Tree(root, passes.join_backward)
        for unit in tree.units:
            unit.tree = tree
        for unit in reversed(tree.units):
            intercept(unit)

    def _serve(self, requests: Sequence[Request]) -> None:
        request = requests[0]
        if request.kind in ("call", "all ranks") or request.kind.startswith("end"):
            return
        root = self._units.get(request.subject[0])
        if root is None or (root.tree is None and request.kind != "start"):
            raise StepError("another rank calls a sharded model that this one does not have; shard the same on all")
        passes = self.passes_for(root)
        if request.kind == "start":
            self._start(root)
        elif request.kind in ("gather", "prefetch"):
            root.tree.adopt()
            root.tree.whole_at(request.subject).help_gather()
        elif request.kind == "recompute":
            help_recompute(root.tree, request)
        else:
            passes.join_backward(root.tree)
            if request.kind == "reduce":
                passes.start_reduce(root.tree.whole_at(request.subject), requests, is_idle=True)
            else:
                passes.wait_for_reduction()
                help_backward(root.tree, request)

    # Calls.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(
        self,
        unit: Unit,
        module: nn.Module,
        forward: Forward,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_region: bool = True,
    ) -> Any:
        """`module` is one of the unit's own, or lies inside it. Only a region can be compiled by itself."""
        is_own = module in unit.modules
        function: Forward = functools.partial(unit.with_casts, forward) if is_own else lambda a, k: forward(*a, **k)
        if PythonState.is_tracing():
            return function(args, kwargs)
        if is_own and unit.parent is None and unit.device.type != "cpu":
            args, kwargs = map_tensors(lambda tensor: tensor.to(unit.device), (args, kwargs))
        with self._call_of_script(unit, module):
            return self._run(unit, module, function, args, kwargs, is_region)

    @contextlib.contextmanager
    def _call_of_script(self, unit: Unit, module: nn.Module) -> Iterator[None]:
        if self._outermost is not None or in_backward():
            if unit.tree is None or (self._outermost is not None and unit.parent is None and module in unit.modules):
                self.tree_of(unit)
            yield
            return
        passes, outermost = self.passes_for(unit), _Outermost()
        passes.begin_forward()
        tree = self.tree_of(unit)
        self._outermost = outermost
        try:
            yield
        finally:
            self._outermost = None
        passes.end_forward()
        if outermost.has_gathered:
            passes.turns.ask(Request("end of a call"))
        self._warn(tree, module, outermost)

    def _warn(self, tree: Tree, module: nn.Module, outermost: _Outermost) -> None:
        if outermost.refusal is None or outermost.refusal.cause() in self._warned:
            return
        self._warned.add(outermost.refusal.cause())
        sizes = {name: shard.parameter.numel() for name, shard in tree.shards.items()}
        share = sum(sizes.get(name, 0) for name in outermost.compiled) / max(sum(sizes.values()), 1)
        warnings.warn(
            f"fsdpc cannot compile {type(module).__name__} as a whole: {outermost.refusal.reason}. It still trains "
            f"sharded, but partly in PyTorch, at about FSDP2's speed and in its memory. Submodules that hold "
            f"{share:.0%} of the parameters stay compiled",
            RuntimeWarning,
            stacklevel=7,
        )

    def _run(
        self,
        unit: Unit,
        module: nn.Module,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        is_region: bool,
    ) -> Any:
        tree, passes, outermost = unit.tree, self.passes_for(unit), self._outermost or _Outermost()
        whole, outcome, arguments = tree.wholes[unit], None, None
        if in_backward():
            passes.join_backward(tree)
        if module in unit.modules and unit.reshards():
            whole.is_pinned = False
        if is_region and module in tree.compilable:
            outcome, arguments = self._choose(unit, module, function, args, kwargs)
            recompute.remember(outcome if isinstance(outcome, Choice) else None)
        if isinstance(outcome, Choice):
            assert arguments is not None
            outermost.compiled |= outcome.trace.parameter_names
            result = run_compiled(passes, tree, tree.subjects[module], outcome, arguments.tensors)
            if module in unit.modules:
                passes.after_call(whole)
            return result

        outermost.has_gathered = True
        is_final = outcome is None or outcome.is_final
        if outcome is not None and is_final:
            outermost.refusal = outermost.refusal or outcome
            with contextlib.suppress(AttributeError):
                outermost.hopeless.update(
                    itertools.accumulate(outcome.path().split("."), nn.Module.get_submodule, initial=module)
                )
        self._eager_depth += not is_final
        try:
            with passes.running(whole) as finish:
                finish(result := function(args, kwargs))
        except Exception:
            if outcome is not None:
                tree.cache_of(module).forget_refusals()
            raise
        finally:
            self._eager_depth -= not is_final
        return result

    def _choose(
        self, unit: Unit, module: nn.Module, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Choice | Refusal | None, Arguments | None]:
        """None where it is no news that the call runs in PyTorch."""
        tree, passes = unit.tree, self.passes_for(unit)
        if choice := recompute.recall():
            passes.turns.ask(recomputation(tree.subjects[module], choice, passes.time()))
            return choice, Arguments(args, kwargs, unit.device)
        if self._eager_depth or _must_run_in_pytorch() or (self._outermost and module in self._outermost.hopeless):
            return None, None
        cache, trace, invocation = tree.cache_of(module), None, None
        try:
            arguments = Arguments(args, kwargs, unit.device)
            arguments.tensors = list(map(plain, arguments.tensors))
            kind = unit.device.type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            invocation = Invocation(arguments, torch.is_grad_enabled(), autocast)
            offer, trace = cache.offer(invocation, module.training)
            # Such a call is a step of `generate`, whose cache grows with each.
            if arguments.opaque and not invocation.needs_gradients:
                offer = Offer(refusal="it takes a cache", is_final=False)
        except CaptureError as error:
            offer = Offer(refusal=str(error))
        requests = passes.turns.ask(Request("call", tree.subjects[module], detail=dataclasses.astuple(offer)))
        if len(requests) < len(self._ranks):
            return None, None
        if invocation is None:
            return Refusal(offer.refusal), None
        offers = [Offer(*request.detail) for request in requests]
        callee = functools.partial(tree.callee, module, function)
        return cache.choose(invocation, module.training, trace, offers, callee), invocation.arguments

    # What the script asks for itself.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def unshard(self, unit: Unit) -> None:
        """The unit's modules have their whole parameters until the end of the next backward."""
        if PythonState.is_tracing():
            return
        passes = self.passes_for(unit)
        if self._outermost is None and not in_backward():
            passes.begin_forward()
        whole = self.tree_of(unit).wholes[unit]
        passes.gather(whole, prefetches=False)
        whole.is_pinned = whole.is_in_modules

    def reshard(self, unit: Unit) -> None:
        if unit.tree is not None and not PythonState.is_tracing():
            self.passes_for(unit).release(unit.tree.wholes[unit])

    def end_method(self, unit: Unit) -> None:
        """Of a method other than forward, for which the unit was unsharded."""
        if not torch.is_grad_enabled():
            self.reshard(unit)
        if self._outermost is None:
            self.wait_for_ranks(unit)

    def wait_for_ranks(self, unit: Unit) -> None:
        """Collective. It serves the ranks that still call the model, so that another collective can safely follow."""
        if not in_backward() and not PythonState.is_tracing():
            self.passes_for(unit).turns.ask(Request("end of a method"))

    def require_all_ranks(self, unit: Unit) -> None:
        """Before a collective of PyTorch's, which no rank can serve without having come to it."""
        passes = self.passes_for(unit)
        passes.wait_for_reduction()
        if len(passes.turns.ask(Request("all ranks", in_backward=in_backward()))) < len(self._ranks):
            raise StepError("only some ranks use the values of a sharded tensor here; do the same on all of them")

    @contextlib.contextmanager
    def all_gathered(self, unit: Unit) -> Iterator[None]:
        """The whole model is gathered once for the block, whose calls run in PyTorch and need no other rank."""
        passes = self.passes_for(unit)
        passes.begin_forward()
        with contextlib.ExitStack() as stack:
            for whole in self.tree_of(unit).wholes.values():
                stack.enter_context(passes.running(whole))
            stack.enter_context(mock.patch.object(self, "_outermost", _Outermost()))
            stack.enter_context(mock.patch.object(self, "_eager_depth", self._eager_depth + 1))
            yield
