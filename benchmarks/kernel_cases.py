"""What instructions.py compares: one computation, as our kernels and as Triton's."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton  # type: ignore[import-untyped]
from triton.backends.compiler import GPUTarget  # type: ignore[import-untyped]

from sass import Launch


@dataclass(frozen=True)
class Case:
    name: str
    elements: int
    ours: Sequence[Launch]
    # The launches of each configuration of the Triton kernel. The one with the fewest instructions is the peer.
    peers: Sequence[Sequence[Launch]]
    # The bytes that either side must store at least. A count that finds fewer has missed some of a loop's trips.
    stored_bytes: int


def triton_launch(
    kernel: Any,
    types: Mapping[str, str],
    constants: Mapping[str, Any],
    programs: int,
    warps: int,
    trips: Sequence[float] = (),
) -> Launch:
    """Compiles a `triton.jit` function for sm_90. `types` has an entry such as "*bf16" or "i32" for each argument.

    Every pointer and integer is declared a multiple of 16, as Triton finds for itself when it launches such sizes.
    """
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    aligned = [number for number, kind in enumerate(signature.values()) if kind[0] in "*i"]
    hints = {(number,): [["tt.divisibility", 16]] for number in aligned}
    source = triton.compiler.ASTSource(kernel, signature, dict(constants), hints)
    # Triton would write the newest version of PTX that its own ptxas reads.
    options = {"num_warps": warps, "ptx_version": 86}
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    return Launch(compiled.asm["ptx"], compiled.metadata.name, programs * warps * 32, trips)
