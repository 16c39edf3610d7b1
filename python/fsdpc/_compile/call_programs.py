"""The programs that are made from one trace of a call, and how their forward runs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._capture.calls.packing import unpack
from .._capture.calls.selection import Selection
from .._capture.calls.step import Alias
from .._capture.calls.trace import Trace
from .._capture.calls.writer import Interface
from .._capture.graph import Value
from .._native.calls import NativeCalls, Run
from .._native.runtime import return_freed_memory
from ..errors import CompileError, Error
from .compiler import compile_library

_ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class Program:
    number: int
    selection: Selection
    interface: Interface


def dense(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor's values as a program takes them, in its own memory if that will do."""
    tensor = tensor.detach().to(device).resolve_conj().resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT_BYTES else tensor


class CallPrograms:
    """All ranks make the same programs at the same time, so a rank can take part in any without having called it."""

    def __init__(self, trace: Trace, calls: NativeCalls, flags: Sequence[str]) -> None:
        self.digest, self.calls = trace.digest, calls
        self._trace, self._flags = trace, [*flags, "--split-backward"]
        self._programs: dict[Selection, Program] = {}
        outputs = {n: each.type for n, each in trace.call.own_outputs().items()}
        real = list(trace.call.output_gradients) or [n for n, kind in outputs.items() if kind.dtype.is_floating_point]
        # The outputs that got a gradient the last time. The first guess is the first scalar, or else the first output.
        self.expected = tuple(([n for n in real if not outputs[n].sizes] or real)[:1])
        # The outputs that were deferred, and that this rank has read all the same.
        self.read: set[int] = set()

    def selection(self, read: Collection[int]) -> Selection:
        differentiated = self.expected if self._trace.call.output_gradients else ()
        return Selection(differentiated, tuple(n for n in self._trace.tails if n not in (*self.expected, *read)))

    def program(self, selection: Selection) -> Program:
        """Collective, the first time for each selection."""
        if selection not in self._programs:
            with self.calls.trainer.together("compiling a call", CompileError):
                text, interface = self._trace.write(selection)
                try:
                    number = self.calls.load(compile_library(text, self._flags))
                except (Error, OSError) as error:
                    raise CompileError(str(error)) from error
            return_freed_memory()
            self._programs[selection] = Program(number, selection, interface)
        return self._programs[selection]


@dataclass(frozen=True)
class Choice:
    """A program for one rank's call. `trace` is that rank's own, and `numbers` has the hidden inputs."""

    programs: CallPrograms
    program: Program
    trace: Trace
    dims: tuple[int, ...]
    numbers: Mapping[str, float]

    def empty(self, value: Value) -> Tensor:
        shape = [self.trace.size_at(self.dims, size) for size in value.type.sizes]
        return torch.empty(shape, dtype=value.type.dtype, device=self.programs.calls.trainer.device)

    def draw_seed(self) -> int:
        """Like PyTorch's own dropout, the masks follow the generator, which checkpoints and recomputation restore."""
        return int(torch.randint(2**62, (), device="cpu")) if self.trace.is_random else 0

    def run(self, seed: int) -> Run:
        return Run(self.program.number, self.dims, seed=seed)

    def forward(self, inputs: Sequence[Tensor], seed: int, saved: Tensor | None) -> dict[tuple[str | int, ...], Tensor]:
        """Collective. The keys are those of the interface's results."""
        calls = self.programs.calls
        named = {str(number): dense(tensor, calls.trainer.device) for number, tensor in enumerate(inputs)}
        for key, value in self.numbers.items():
            named[key] = torch.full((), value, dtype=torch.float64, device=calls.trainer.device)
        results = {key: self.empty(value) for key, value in self.program.interface.results.items()}
        calls.forward(self.run(seed), saved, named, {str(key): tensor for key, tensor in results.items()})
        return results

    def update_buffers(self, results: Mapping[tuple[str | int, ...], Tensor], argument_count: int) -> None:
        with torch.no_grad():
            for number, (_, is_assigned) in self.trace.call.updates.items():
                places, new = self.trace.held[number - argument_count], results["update", number]
                if is_assigned:
                    for module, key in places:
                        module._buffers[key] = new
                else:
                    places[0][0].get_buffer(places[0][1]).copy_(new)

    def _view(self, alias: Alias, inputs: Sequence[Tensor], outputs: Mapping[int, Tensor]) -> Tensor:
        base = inputs[alias.number] if alias.is_input else outputs[alias.number]
        if alias.window is None:
            return base
        base, (kind, offset) = (base.detach() if alias.is_detached else base).contiguous(), alias.window
        sizes, strides = ([self.trace.size_at(self.dims, n) for n in each] for each in (kind.sizes, kind.strides))
        return base.as_strided(sizes, strides, int(base.storage_offset()) + self.trace.size_at(self.dims, offset))

    def result(self, inputs: Sequence[Tensor], outputs: Mapping[int, Tensor]) -> Any:
        """What the module returns, given the outputs that are no aliases."""
        call = self.trace.call
        tensors = [
            self._view(each, inputs, outputs) if isinstance(each, Alias) else outputs[n]
            for n, each in enumerate(call.outputs)
        ]
        kept = self.trace.kept_results(self.dims)
        return unpack(call.packed.template, tensors, kept, self.programs.calls.trainer.device)
