"""Keeps the runtime on the programs that suit the model's present flags and the batches' shapes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ._capture.dims import Shapes
from ._capture.graph import Variant
from ._capture.program import Capture
from ._compile import compile_library
from ._runtime import NativeTrainer
from .errors import CaptureError, CompileError


class Programs:
    def __init__(self, native: NativeTrainer, capture: Capture, compiler_flags: Sequence[str], bf16: bool) -> None:
        self._native = native
        self._capture = capture
        self._compiler_flags = compiler_flags
        self._bf16 = bf16
        self._libraries: dict[tuple[object, ...], Path] = {}
        # By whether it evaluates.
        self._in_use: dict[bool, Path] = {}
        # Of the program that trains.
        self.group_of: dict[str, int] = {}

    def follow_model(self, evaluation: bool = False) -> None:
        """Selects the program for the model's flags, compiling it if they are new. No other rank is involved."""
        self._capture.inventory.refresh_buffers()
        variant = Variant(self._bf16, evaluation)
        flags = self._capture.flags(variant)
        if flags not in self._libraries:
            self._libraries[flags] = compile_library(self._capture.program(variant), self._compiler_flags)
        if self._in_use.get(evaluation) != self._libraries[flags]:
            self._native.use(self._libraries[flags])
            self._in_use[evaluation] = self._libraries[flags]
            self.group_of = self.group_of if evaluation else self._capture.optimizer.group_of()

    def widen(self, batches: Sequence[Shapes], evaluation: bool) -> bool:
        """Collective, after a refusal. Returns whether there is now a program that may take the batches.

        The examples may have had equal sizes by chance, as a source and its translation can.
        """
        own = [shapes for shapes in batches if self._capture.is_split_by(shapes)]
        new = [shapes for of_rank in self._native.exchange_json(own) for shapes in of_rank]
        if not new:
            return False
        capture, variant = self._capture.having_seen(new), Variant(self._bf16, evaluation)
        try:
            with self._native.together("compiling for new shapes", CaptureError):
                library = compile_library(capture.program(variant), self._compiler_flags)
        except (CaptureError, CompileError):
            return False
        self._capture, self._libraries = capture, {capture.flags(variant): library}
        return True
