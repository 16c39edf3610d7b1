"""Tells what in a trace depends on the number of samples."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .dims import BatchShapes, Symbols
from .graph import Graph


@dataclass
class Probe:
    samples: int | torch.SymInt


def run_with_probe(run: Callable[..., Graph], shapes: BatchShapes, symbols: Symbols) -> Graph:
    sizes = {key: shapes.shape_of(key, symbols.sizes) for key in shapes._batch}
    key = shapes.sample_key()
    return run(sizes, symbols.env if symbols.hints else None, Probe(1 if key is None else sizes[key][0]))
