"""The small transformer that calibration trains, and what its profiles show."""

from __future__ import annotations

import collections
import contextlib
import json
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._compile.planning import Pins
from .._frontends.profile import Profile
from .._frontends.trainer import Trainer

STEPS = 5
LAYERS = 3
HEAD_WIDTH = 64
VOCABULARY = 4096
STREAMS = ("compute", "gather", "reduce")


@dataclass(frozen=True)
class Sizes:
    width: int
    length: int
    samples: int


SIZES = {"cpu": Sizes(640, 256, 3), "cuda": Sizes(4096, 2048, 3)}


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.merge = nn.Linear(width, width, bias=False)
        widen, narrow = nn.Linear(width, 3 * width, bias=False), nn.Linear(3 * width, width, bias=False)
        self.feed = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU(), narrow)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.mix(x).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2).chunk(3, dim=1)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed(x))


def _loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    return functional.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["tokens"].flatten())


class Probe:
    """It keeps its gradients, so that a reduction and an update are timed apart. `choices` are pinned."""

    def __init__(
        self, device: str, precision: str, overlaps: bool, offload_to: str | Path | None = None, **choices: str
    ) -> None:
        sizes = SIZES[device]
        blocks = (_Block(sizes.width) for _ in range(LAYERS))
        model = nn.Sequential(nn.Embedding(VOCABULARY, sizes.width), *blocks, nn.Linear(sizes.width, VOCABULARY, False))
        self._tokens = torch.randint(VOCABULARY, (sizes.samples, sizes.length))
        turns = 1 if overlaps else 0
        pins: Pins = {"*": {"bucket": "new", "prefetch": turns, "lag": turns, **choices}}
        self.trainer = Trainer(
            model,
            torch.optim.AdamW(model.parameters(), lr=1e-5),
            {"tokens": self._tokens},
            _loss,
            precision=precision,
            device=device,
            machine="cpu" if device == "cpu" else "h100",
            pins=pins,
            offload_to=offload_to,
            compiler_flags=["--disable=update-early"],
        )
        self.step()

    def step(self, samples: int | None = None) -> None:
        self.trainer.step({"tokens": self._tokens[:samples]})


class Timings:
    """The lengths of a profile's spans, in seconds."""

    def __init__(self, profile: Profile) -> None:
        with tempfile.TemporaryDirectory() as folder:
            profile.save_trace(Path(folder) / "trace")
            events = json.loads((Path(folder) / "trace").read_text())["traceEvents"]
        # (stream, name) -> step -> rank -> each span's length
        self._spans: dict[tuple[str, str], dict[int, dict[int, list[float]]]] = collections.defaultdict(dict)
        for event in events:
            if event["ph"] == "X" and event["tid"] < len(STREAMS):
                by_rank = self._spans[STREAMS[event["tid"]], event["name"]].setdefault(event["args"]["step"], {})
                by_rank.setdefault(event["pid"], []).append(event["dur"] / 1e6)

    def totals(self) -> dict[tuple[str, str], float]:
        """For each stream and name, the median over the steps of its time in one.

        A collective takes as long as it does for the rank that came last, and so waited for no other.
        """

        def in_step(key: tuple[str, str], by_rank: Mapping[int, list[float]]) -> float:
            is_shared = key[0] != "compute" or key[1].startswith(("waiting", "all-"))
            return sum(map(min if is_shared else statistics.mean, zip(*by_rank.values(), strict=True)))

        return {
            key: statistics.median(in_step(key, by_rank) for by_rank in by_step.values())
            for key, by_step in self._spans.items()
        }

    def shortest(self, name: str | None = None) -> float:
        """Of the spans of one name, or of all calls."""
        return min(
            min(lengths)
            for (_, own), by_step in self._spans.items()
            if (own == name if name else own.startswith("aten."))
            for by_rank in by_step.values()
            for lengths in by_rank.values()
        )


def profile_steps(probes: Sequence[Probe], samples: int | None = None) -> list[Timings]:
    """The probes take turns, so that a slow spell of the machine falls on all."""
    with contextlib.ExitStack() as stack:
        for probe in probes:
            probe.step(samples)
        profiles = [stack.enter_context(probe.trainer.profile()) for probe in probes]
        for probe in list(probes) * STEPS:
            probe.step(samples)
    return [Timings(profile) for profile in profiles]
