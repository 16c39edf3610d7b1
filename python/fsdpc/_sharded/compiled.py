"""A compiled call as a node of the script's autograd graph."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._capture.calls.selection import Selection
from .._capture.graph import Value
from .._capture.python_state.holders import is_same
from .._compile.call_programs import CallPrograms, Choice, Program, dense
from .._native.calls import Run
from ..errors import StepError
from .deferred import Deferred, plain
from .passes import Frame, Passes
from .tree import Tree
from .turns import Request, Subject


@dataclass
class _Forward:
    """What one call leaves for its backward, apart from tensors."""

    passes: Passes
    frame: Frame
    tree: Tree
    subject: Subject
    choice: Choice
    seed: int
    results: dict[tuple[str | int, ...], Tensor] = field(default_factory=dict)
    # The outputs from which the call computes further ones.
    inner_outputs: dict[int, weakref.ref[Tensor]] = field(default_factory=dict)


def _output(choice: Choice, number: int, value: Value, results: Mapping[tuple[str | int, ...], Tensor]) -> Tensor:
    if number not in choice.program.selection.deferred:
        return results["output", number]
    tail, size_of = choice.trace.tails[number], functools.partial(choice.trace.size_at, choice.dims)
    sources = [results["source", number, n] for n in range(len(tail.sources))]

    def compute() -> Tensor:
        choice.programs.read.add(number)
        return tail.run(sources, size_of)

    return Deferred(list(map(size_of, value.type.sizes)), value.type.dtype, sources[0].device, compute)


def _local(gradient: Tensor) -> Tensor:
    """A loss that has met a DTensor sends one back."""
    whole = gradient.full_tensor() if isinstance(gradient, DTensor) else plain(gradient)
    if is_traceable_wrapper_subclass(whole):
        raise StepError(f"a compiled backward cannot take a gradient that is a {type(whole).__name__}")
    return whole.to_dense()


def _version_of(tensor: Tensor) -> tuple[Tensor, int]:
    """A tensor that shares the version counter and holds no memory, with the present version."""
    probe = tensor.detach()
    probe.data = probe.new_empty(0)
    return probe, probe._version


def _refuse_watching(call: _Forward, given: Collection[int]) -> None:
    """What one output gets from another inside the call never passes through its tensor."""
    for number, reference in call.inner_outputs.items():
        if (output := reference()) is not None and any(each != number for each in given):
            owners = (getattr(hook, "__module__", None) or "" for hook in (output._backward_hooks or {}).values())
            if output.retains_grad or any(not owner.startswith(("fsdpc.", "lightning.")) for owner in owners):
                raise StepError(
                    "a hook or retain_grad() on an output would miss the gradient from the outputs that are computed "
                    "from it; use a forward hook on the module that yields it, or shard with compile=False"
                )


class _Call(torch.autograd.Function):
    """Its `anchor` stands for the parameters, whose gradients go straight into their shards."""

    @staticmethod
    def forward(ctx: Any, call: _Forward, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        choice = call.choice
        # With several outputs, backward may well have to run another program from the same inputs.
        may_rerun = len(choice.trace.call.output_gradients) > 1
        updated = choice.trace.call.updates
        own = [t.clone() if may_rerun or n in updated or t.is_inference() else t for n, t in enumerate(inputs)]
        saved = call.tree.memory_for(choice.run(call.seed))
        call.results = choice.forward(own, call.seed, saved)
        ctx.call, ctx.anchor, ctx.versions = call, anchor.grad_fn, list(map(_version_of, own))
        ctx.read = [holder.get(key) for holder, key in choice.trace.call.read_in_backward]
        ctx.devices = [tensor.device for tensor in inputs]
        ctx.save_for_backward(saved, *(tensor.data for tensor in own))
        ctx.set_materialize_grads(False)
        outputs = {n: _output(choice, n, v, call.results) for n, v in choice.trace.call.own_outputs().items()}
        ctx.mark_non_differentiable(*(t for n, t in outputs.items() if n not in choice.trace.call.output_gradients))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call: _Forward = ctx.call
        choice, device = call.choice, call.tree.root.device
        if torch.is_grad_enabled():
            raise StepError(
                "a compiled backward cannot be differentiated; for create_graph=True, shard with compile=False"
            )
        numbered = zip(choice.trace.call.own_outputs(), gradients, strict=True)
        given = {n: dense(_local(g), device) for n, g in numbered if g is not None}
        if not given:
            return (None,) * (2 + len(ctx.versions))
        _refuse_watching(call, given)
        for (holder, key), value in zip(choice.trace.call.read_in_backward, ctx.read, strict=True):
            if not is_same(holder.get(key), value):
                raise StepError(
                    f"backward reads '{holder.label_of(key)}', which has changed since forward; set it before forward, "
                    "or shard with compile=False"
                )
        saved, *inputs = ctx.saved_tensors
        call.passes.prepare_compiled_backward(call.tree, call.frame)
        first = choice.program.selection
        wanted = Selection(tuple(given), first.deferred, torch._C._will_engine_execute_node(ctx.anchor))
        is_other = wanted != first
        if is_other and any(probe._version != version for probe, version in ctx.versions):
            raise StepError("one of the inputs that backward needs has been modified by an in-place operation")
        terms = [
            choice.programs.digest,
            call.frame.time,
            wanted.differentiated,
            wanted.deferred,
            wanted.trains,
            is_other,
        ]
        call.passes.turns.ask(Request("backward", call.subject, terms, in_backward=True, time=call.frame.time))
        choice = dataclasses.replace(choice, program=_program_for(choice.programs, wanted))
        if is_other:
            del saved
            saved = call.tree.memory_for(choice.run(call.seed))
            choice.forward(inputs, call.seed, saved)
        results = {n: choice.empty(value) for n, value in choice.program.interface.input_gradients.items()}
        _run_backward(call.tree, choice.program, choice.run(call.seed), saved, given, results)
        return None, None, *(results[n].to(each) if n in results else None for n, each in enumerate(ctx.devices))


def _program_for(programs: CallPrograms, selection: Selection) -> Program:
    if selection.trains:
        programs.expected = selection.differentiated
    return programs.program(selection)


def _run_backward(
    tree: Tree,
    program: Program,
    run: Run,
    saved: Tensor | None,
    given: Mapping[int, Tensor],
    results: Mapping[int, Tensor],
) -> None:
    if not program.interface.trained and not program.interface.input_gradients:
        return
    shards = [tree.shards[name] for name in program.interface.trained]
    adds = [shard.open_sum(tree.calls) for shard in shards]
    for shard, has_sum in zip(shards, adds, strict=True) if any(adds) else ():
        if not has_sum:
            shard.zero_sum()
    named = [{f"gradient {number}": tensor for number, tensor in each.items()} for each in (given, results)]
    tree.calls.backward(run, saved, any(adds), *named)


def help_backward(tree: Tree, request: Request) -> None:
    """Takes part in the backward of other ranks, and adds zeros to the gradients."""
    digest, _, differentiated, deferred, trains, is_other = request.terms
    program = _program_for(tree.programs[digest], Selection(tuple(differentiated), tuple(deferred), trains))
    if is_other:
        tree.calls.forward(Run(program.number, is_idle=True), None, {}, {})
    _run_backward(tree, program, Run(program.number, is_idle=True), None, {}, {})


def recomputation(subject: Subject, choice: Choice, time: int) -> Request:
    selection = choice.program.selection
    terms = [choice.programs.digest, selection.differentiated, selection.deferred]
    return Request("recompute", subject, terms, in_backward=True, time=time)


def help_recompute(tree: Tree, request: Request) -> None:
    digest, differentiated, deferred = request.terms
    program = tree.programs[digest].program(Selection(tuple(differentiated), tuple(deferred)))
    tree.calls.forward(Run(program.number, is_idle=True), None, {}, {})


def run_compiled(passes: Passes, tree: Tree, subject: Subject, choice: Choice, arguments: Sequence[Tensor]) -> Any:
    """Collective."""
    inputs = [*map(plain, arguments), *choice.trace.held_tensors()]
    seed = choice.draw_seed()
    call = _Forward(passes, passes.frame(), tree, subject, choice, seed)
    own = choice.trace.call.own_outputs()
    if choice.program.selection.differentiated:
        anchor = torch.zeros((), device="cpu", requires_grad=True).view(())
        outputs = dict(zip(own, _Call.apply(call, anchor, *inputs), strict=True))
        call.inner_outputs = {
            n: weakref.ref(outputs[n]) for n in choice.trace.inner_outputs if type(outputs[n]) is Tensor
        }
    else:
        call.results = choice.forward(inputs, seed, None)
        outputs = {number: _output(choice, number, value, call.results) for number, value in own.items()}
    results, call.results = call.results, {}
    choice.update_buffers(results, len(arguments))
    return choice.result(inputs, outputs)
