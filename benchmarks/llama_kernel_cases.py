"""The kernels that the compiler generates for the layers of Hugging Face's Llama, each with its peer in Triton."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import triton.language as tl  # type: ignore[import-untyped]

import triton_layers
from fused_step import FusedStep, tensors_of
from kernel_cases import Case, triton_launch
from llama_step import LENGTH, MODELS, SAMPLES, launch_of, llama_step

TOKENS = SAMPLES * LENGTH
TYPES = defaultdict(lambda: "*bf16", count="i32", rows="i32", scales="*fp32", d_weights="*fp32")
# The peer's backward has one program for each multiprocessor of an H100.
SUMMING_PROGRAMS = 132


def case_of(
    step: FusedStep,
    name: str,
    marks: tuple[str, int, int],
    width: int,
    peer: Any,
    shapes: Sequence[tuple[Mapping[str, int], int]],
    trips: Sequence[float] = (),
) -> Case:
    """`marks` tell which kernel is meant: a part of its name, and its numbers of inputs and results.

    `shapes` has the constants and the number of programs for each block size of the peer.
    """
    elements = TOKENS * width

    def matches(inputs: str, results: str) -> bool:
        stored = tensors_of(results, [SAMPLES])
        return (len(tensors_of(inputs, [SAMPLES])), len(stored)) == marks[1:] and stored[-1].numel() == elements

    call = next(op for op in step.kernel_calls if marks[0] in op.operands and matches(op.input_types, op.result_types))
    peers = [
        [triton_launch(peer, TYPES, {**constants, "T": dtype}, programs, warps, trips)]
        for constants, programs in shapes
        for warps in (4, 8)
        for dtype in (tl.bfloat16, tl.float32)
    ]
    stored_bytes = sum(each.nbytes for each in tensors_of(call.result_types, [SAMPLES]) if each.numel() == elements)
    return Case(name, elements, [launch_of(step, call)], peers, stored_bytes)


def cases() -> Iterator[Case]:
    for model, (hidden, intermediate, heads, _) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            step = llama_step(model, Path(folder))
        flat = [({"BLOCK": block}, TOKENS * intermediate // block) for block in (1024, 2048, 4096)]
        yield case_of(
            step, f"SwiGLU forward, {model}", ("silu_mul", 2, 1), intermediate, triton_layers.swiglu_forward, flat
        )
        yield case_of(
            step,
            f"SwiGLU backward, {model}",
            ("silu_backward", 3, 2),
            intermediate,
            triton_layers.swiglu_backward,
            flat,
        )
        rows = [({"WIDTH": hidden}, TOKENS)]
        yield case_of(step, f"RMSNorm forward, {model}", ("mean", 3, 3), hidden, triton_layers.norm_forward, rows)
        rows, trips = [({"WIDTH": hidden}, SUMMING_PROGRAMS)], [TOKENS / SUMMING_PROGRAMS]
        yield case_of(
            step, f"RMSNorm backward, {model}", ("sum", 6, 2), hidden, triton_layers.norm_backward, rows, trips
        )
        for direction, mark in (("forward", "cat"), ("backward", "slice_backward")):
            sizes = {"LENGTH": LENGTH, "HEADS": heads, "HALF": hidden // heads // 2, "BACKWARD": mark != "cat"}
            name = f"Rotary {direction}, {model}"
            yield case_of(step, name, (mark, 6, 1), hidden, triton_layers.rotate, [(sizes, TOKENS)])
