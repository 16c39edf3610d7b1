"""Draws whole training runs from a seed, and runs them with fsdpc and with PyTorch."""

import functools
import random
import re
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

import fsdpc
from models import numbers, oracle_on_ranks, rows
from programs import BIN, read_curve, run, succeed
from random_models import draw_case
from scribe import name_of

STEPS = 4
BATCH = 3
RUNS_OF_A_MODEL = 10
OPTIMISATIONS = ("fuse-kernels", "fuse-loss", "fold-products", "update-early")
PINS = {
    "recompute": ("all", "none"),
    "gathered": ("pass", "backward", "step"),
    "reduce": ("each", "last"),
    "prefetch": (0, 2),
}


@dataclass
class Leg:
    """The steps that one trainer or executable takes. `spare_bytes` is what its budget has beyond the smallest."""

    steps: range
    is_trainer: bool
    ranks: int
    options: dict
    pins: dict
    disabled: list
    is_stressed: bool
    spare_bytes: int | None

    def within_budget(self, attempt):
        """As a user would, it takes the smallest budget from the refusal. More that trains may need more again."""
        budget = None if self.spare_bytes is None else 1
        while True:
            try:
                return attempt(budget)
            except (fsdpc.CompileError, fsdpc.StepError) as refusal:
                smallest = max(map(int, re.findall(r"smallest that can .* \((\d+) bytes", str(refusal))), default=0)
                if budget is None or smallest <= budget:
                    raise
                budget = smallest + self.spare_bytes


def draw_mesh(draw, ranks):
    """Half of the legs on several ranks have one."""
    mesh, axes = {}, ("tensor", "tensor", "context", "context", "expert")
    for factor in {2: [2], 3: [3], 4: [2, 2]}.get(ranks, []):
        if draw.random() < 0.5:
            axis = draw.choice(axes)
            mesh[axis] = mesh.get(axis, 1) * factor
    return mesh


def draw_leg(draw, steps, trainer_share):
    ranks = draw.choices((1, 2, 3, 4), weights=(4, 7, 7, 2))[0]
    strategy = draw.choice(("full_shard", "full_shard", "shard_grad_op", "shard_optimizer", "hybrid_shard", "no_shard"))
    layout, bucket_bytes = draw.choice(("flat", "per_param")), draw.choice((0, 600, 1 << 24))
    options = {"strategy": strategy, "layout": layout, "bucket_bytes": bucket_bytes}
    if strategy == "hybrid_shard":
        options["shard_size"] = 2 if ranks == 4 else draw.choice((1, ranks))
    options["mesh"] = draw_mesh(draw, options.get("shard_size", ranks))
    return Leg(
        steps,
        draw.random() < trainer_share,
        ranks,
        options,
        {choice: draw.choice(values) for choice, values in PINS.items() if draw.random() < 0.05},
        [f"--disable={name}" for name in OPTIMISATIONS if draw.random() < 0.1],
        draw.random() < 0.1,
        draw.choices((None, 0, 3000, 1 << 30), weights=(15, 3, 1, 1))[0],
    )


@functools.cache
def draw_model(number):
    draw = random.Random(f"model {number}")
    return draw_case(draw), draw.choice((None, None, 0.3))


class RandomRun:
    """It has a folder of its own under `root`, and shares an export with the runs of the same model."""

    def __init__(self, seed, root, trainer_share):
        draw = random.Random(seed)
        self.seed, self.folder, self.export = seed, root / str(seed), root / f"model {seed // RUNS_OF_A_MODEL}"
        self.case, self.max_grad_norm = draw_model(seed // RUNS_OF_A_MODEL)
        resume = draw.choice((1, 2, 3, *[STEPS] * 5))
        self.legs = [draw_leg(draw, steps, trainer_share) for steps in (range(resume), range(resume, STEPS)) if steps]
        names = [name for name, _ in self.case.build()[0].named_parameters()]
        # The first always trains, so that there is a gradient.
        sets = [{name for name in names[1:] if draw.random() < share} for share in draw.choices((0, 0.3, 0.9), k=2)]
        change = draw.choice((1, 2, 3, *[STEPS] * 3))
        self.frozen = [sets[step >= change] for step in range(STEPS)]
        self.global_batch = draw.randint(1, 4 * BATCH)
        torch.manual_seed(seed)
        self.data = self.case.make_data(STEPS * self.global_batch)

    def __str__(self):
        return f"seed {self.seed}: {self.legs}, frozen {self.frozen}, global batch {self.global_batch}"

    def _freeze(self, model, step):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in self.frozen[step])

    def _samples(self, step):
        return rows(self.data, step * self.global_batch, self.global_batch)

    def expected(self):
        model, optimizer = self.case.build()
        curve = []
        for step in range(STEPS):
            self._freeze(model, step)
            curve += oracle_on_ranks(self.case, model, optimizer, [[[self._samples(step)]]], self.max_grad_norm)
        return curve, model

    def _deal_unevenly(self, step, ranks):
        draw, first, batches = random.Random(f"{self.seed}/{step}"), 0, [[] for _ in range(ranks)]
        while first < self.global_batch:
            count = draw.randint(1, BATCH)
            draw.choice(batches).append(rows(self._samples(step), first, count))
            first += count
        return batches

    def train_in_python(self, leg, rank):
        """Returns the leg's curve, and the weights after it."""

        def attempt(budget):
            model, optimizer = self.case.build()
            self._freeze(model, leg.steps[0])
            options = {"pins": {"*": leg.pins}, "compiler_flags": leg.disabled, "stress": leg.is_stressed, "threads": 1}
            options |= {**leg.options, "max_grad_norm": self.max_grad_norm, "memory_budget": budget}
            trainer = fsdpc.Trainer(model, optimizer, self.case.data(BATCH), self.case.loss_fn, **options)
            trainer.load(self.folder / "run", missing_ok=leg.steps[0] == 0)
            curve = []
            for step in leg.steps:
                self._freeze(model, step)
                curve.append(numbers(trainer.step(self._deal_unevenly(step, leg.ranks)[rank])))
            trainer.save(self.folder / "run")
            return curve, trainer.state_dict()

        return leg.within_budget(attempt)

    def _compiler_flags(self, leg):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in leg.options.items() if name != "mesh"]
        flags += [f"--mesh={name_of(mesh)}"] if (mesh := leg.options["mesh"]) else []
        flags += [f"--pin=*:{choice}={value}" for choice, value in leg.pins.items()]
        for step, (before, now) in enumerate(zip([set(), *self.frozen], self.frozen, strict=False), start=1):
            flags += [f"--{'freeze' if name in now else 'unfreeze'}={name}@{step}" for name in sorted(before ^ now)]
        micro_batches = -(-self.global_batch // (BATCH * leg.ranks))
        return [*flags, *leg.disabled, f"--world-size={leg.ranks}", f"--micro-batches={micro_batches}"]

    def train_as_executable(self, leg):
        """Returns the same."""
        case, folder = self.case, self.folder
        if not self.export.exists():
            options = {"precision": "fp32", "max_grad_norm": self.max_grad_norm}
            fsdpc.export(*case.build(), case.data(BATCH), self.export, case.loss_fn, **options)
        folder.mkdir(exist_ok=True)
        save_file(self.data, folder / "data")

        def attempt(budget):
            flags = self._compiler_flags(leg) + ([] if budget is None else [f"--memory-budget={budget}"])
            if (
                result := run(BIN / "fsdp-compile", self.export / "model.mlir", *flags, "-o", folder / "train")
            ).returncode:
                raise fsdpc.CompileError(result.stderr)

        leg.within_budget(attempt)
        metrics = f"metrics {leg.steps[0]}"
        inputs = "--weights", self.export / "weights.safetensors", "--data=data", "--no-shuffle", "--checkpoint-dir=run"
        flags = f"--global-batch={self.global_batch}", f"--steps={leg.steps.stop}", *["--stress"] * leg.is_stressed
        succeed("./train", *inputs, *flags, "--threads=1", "--metrics", metrics, "--save-weights=out", cwd=folder)
        return read_curve(folder / metrics), load_file(folder / "out")
