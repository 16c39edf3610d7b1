"""The trainer's compile options are those of `fsdp-compile`, with the same choices and defaults."""

import dataclasses
import inspect
import json
import re

import pytest

import fsdpc
from fsdpc._capture.settings import PRECISIONS
from fsdpc._compile.options import LAYOUTS, STRATEGIES, CompileOptions
from programs import BIN, ROOT, succeed

KEYWORDS = inspect.signature(fsdpc.Trainer).parameters
FIELDS = [field.name for field in dataclasses.fields(CompileOptions) if field.name not in ("world_size", "target")]
DEFAULTS = CompileOptions(world_size=4, target="cpu", **{name: KEYWORDS[name].default for name in FIELDS})


def test_choices_and_defaults_are_the_compilers():
    text = succeed(BIN / "fsdp-compile", "--help").stdout
    entries = dict(re.findall(r"^  --([\w-]+)(.*(?:\n    =.*)*)", text, re.MULTILINE))
    for name, choices in (("strategy", STRATEGIES), ("layout", LAYOUTS)):
        assert tuple(re.findall(r"\n    =(\w+)", entries[name])) == choices
        assert re.findall(r"=(\w+) .*the default", entries[name]) == [getattr(DEFAULTS, name)]
    assert entries["precision"].startswith(f"=<{'|'.join(PRECISIONS)}>")
    assert entries["micro-batches"].endswith(f"(default: {DEFAULTS.micro_batches})")


def test_the_flags_reach_the_plan():
    options = dataclasses.replace(DEFAULTS, strategy="hybrid_shard", shard_size=2, memory_budget=2e9, micro_batches=3)
    model = ROOT / "test" / "passes" / "Inputs" / "three-blocks.mlir"
    flags = *options.flags(), *options.planning().flags()
    plan = json.loads(succeed(BIN / "fsdp-compile", model, *flags, "--plan-only", "--json=-").stdout)
    assert (plan["world_size"], plan["shards"], plan["micro_batches"]) == (4, 2, 3)
    assert plan["memory"]["budget_bytes"] == 2_000_000_000


def test_ranks_compare_every_keyword_by_its_meaning():
    assert list(DEFAULTS.facts()) == FIELDS
    one = dataclasses.replace(DEFAULTS, memory_budget=1e9, compiler_flags=["--prefetch=2"], pins={})
    other = dataclasses.replace(DEFAULTS, memory_budget=10**9, compiler_flags=("--prefetch=2",))
    assert one.facts() == other.facts() != DEFAULTS.facts()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "zero"}, "strategy must be one of full_shard, "),
        ({"layout": "rows"}, "layout must be one of flat, per_param, not 'rows'"),
        ({"strategy": "hybrid_shard"}, "hybrid_shard needs a shard_size"),
        ({"shard_size": 2}, "no other strategy takes one"),
        ({"strategy": "hybrid_shard", "shard_size": 3}, "shard_size=3 does not divide the 4 ranks"),
        ({"precision": "fp16"}, "precision must be"),
        ({"memory_budget": True}, "memory_budget must be a number of bytes"),
        ({"micro_batches": 0}, "micro_batches must be a whole number from 1"),
        ({"pins": {"*": "recompute"}}, "pins must map module patterns"),
    ],
)
def test_a_bad_option_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dataclasses.replace(DEFAULTS, **changes)
