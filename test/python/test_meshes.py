"""Under every mesh, an executable trains as single-process PyTorch does, and resumes what another has saved."""

import functools
import itertools
import json
import re

import pytest
from safetensors.torch import load_file

import fsdpc
from bounds import bound_for_bf16
from meshes import MESHES, MODELS
from models import BATCH, dealt, oracle_on_ranks, rows
from programs import BIN, read_curve, succeed
from repeats import combinations
from runs import assert_same_run, command_for, run_executable
from scribe import WITH_EXPERTS, name_of, scribe
from zoo import ZOO

STEPS = 3
CASES = {**ZOO, **MODELS, "experts": WITH_EXPERTS, "two experts": scribe(favour=99.0)}
ALL_MESHES = [(size, name_of(mesh)) for size, meshes in MESHES.items() for mesh in meshes]


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @functools.cache
    def folder_of(name, precision="fp32"):
        case, folder = CASES[name], tmp_path_factory.mktemp(name)
        fsdpc.export(*case.build(), case.data(BATCH), folder, case.loss_fn, precision=precision)
        return folder

    return folder_of


def check(folder, name, size, *flags):
    case, data = CASES[name], CASES[name].data(STEPS * size * BATCH)
    model, optimizer = case.build()
    curve = oracle_on_ranks(case, model, optimizer, dealt(data, STEPS, size))
    assert_same_run(run_executable(folder, data, size, STEPS, "--threads=1", compiler_flags=flags), curve, model)


def scheduled(folder, options):
    """The function `micro_batch`, as it runs, and all the declarations."""
    text = succeed(BIN / "fsdp-opt", folder / "model.mlir", f"--fsdp-pipeline={options}").stdout
    return text.split('fsdp.func "micro_batch"')[1].split("\n  }\n")[0], text


QUICK = [
    ("llama", 4, "tensor=2,context=2"),
    ("llama", 3, "tensor=3"),
    ("gpt2", 4, "tensor=4"),
    ("gemma2", 3, "context=3"),
    ("mixtral", 3, "expert=3"),
    ("mixtral", 4, "tensor=2,expert=2"),
    ("mixtral", 4, "context=2,expert=2"),
    ("scribe", 6, "tensor=2,context=3"),
]


@pytest.mark.parametrize(("name", "size", "mesh"), combinations(MODELS, ALL_MESHES, quick=QUICK))
def test_each_axis_and_each_pair_matches_pytorch(name, size, mesh, export):
    check(export(name), name, size, f"--mesh={mesh}")


@pytest.mark.soak
@pytest.mark.parametrize("name", sorted(ZOO.keys() - MODELS.keys()))
def test_calls_without_a_rule_run_on_whole_operands(name, export):
    check(export(name), name, 6, "--mesh=tensor=2,context=3")


@pytest.mark.parametrize(
    ("name", "size", "method"),
    combinations(MODELS, [2, 3], ["heads", "keys"], quick=[("gemma2", 2, "heads"), ("gemma2", 3, "keys")]),
)
def test_attention_exchanges_heads_or_passes_keys(name, size, method, export):
    check(export(name), name, size, f"--mesh=context={size}", f"--split-attention={method}")


@pytest.mark.parametrize(("size", "mesh"), [(3, "expert=3"), (6, "expert=6"), (4, "tensor=2,expert=2")])
@pytest.mark.soak(but="^3")
def test_no_token_is_dropped_when_one_rank_gets_them_all(size, mesh, export):
    check(export("two experts"), "two experts", size, f"--mesh={mesh}")


@pytest.mark.parametrize(
    "flags",
    [
        "--strategy=shard_grad_op",
        "--strategy=shard_optimizer",
        "--strategy=no_shard",
        "--strategy=hybrid_shard --shard-size=2",
        "--layout=per_param",
        "--strategy=hybrid_shard --shard-size=2 --layout=per_param",
        "--pin=*:recompute=all",
        "--pin=*:gathered=step --pin=*:reduce=last",
        "--overlap-bytes=64",
        "--memory-budget=1GiB",
    ],
)
@pytest.mark.parametrize("mesh", ["tensor=2", "context=2", "expert=2"])
@pytest.mark.soak(but="^tensor.*overlap|^expert.*size=2 |^context.*recompute")
def test_the_axes_compose_with_strategies_and_plans(mesh, flags, export):
    check(export("experts"), "experts", 4, f"--mesh={mesh}", *flags.split())


@pytest.mark.parametrize(("name", "mesh"), [("llama", "tensor=2,context=2"), ("experts", "tensor=2,expert=2")])
@pytest.mark.soak(but="experts")
def test_bf16_is_as_close_to_fp32_as_autocast(name, mesh, export):
    data = CASES[name].data(STEPS * 4 * BATCH)
    run = run_executable(export(name, "bf16"), data, 4, STEPS, "--threads=1", compiler_flags=[f"--mesh={mesh}"])
    bound_for_bf16(CASES[name], dealt(data, STEPS, 4)).check(*run)


@pytest.mark.parametrize("options", ["world-size=4", "world-size=2 layout=per_param"])
def test_no_weight_of_an_expert_is_gathered_across_its_axis(options, export):
    step, text = scheduled(export("mixtral"), f"{options} mesh=expert=2")
    parameters = re.findall(r"fsdp\.parameter @\S*experts\S* .*", text)
    assert len(parameters) == 4
    assert all('in_slabs 2 over "expert"' in line for line in parameters)
    # A slab has two of the four experts, and no call sees more than that.
    assert set(re.findall(r"f32\[(\d+), (?:88, 32|32, 88|32, 44|44, 32)\]", step)) == {"2"}
    assert "fsdp.dispatch" in step


@pytest.mark.parametrize("axis", ["tensor", "context"])
@pytest.mark.parametrize("name", [*MODELS, "experts"])
@pytest.mark.soak(but="mixtral|scribe")
def test_all_heavy_calls_are_split(name, axis, export):
    passes = "select-variant", "prune-gradients", "simplify-attention", "select-target", "fuse-loss"
    passes += f"declare-mesh=world-size=2 mesh={axis}=2", f"propagate-shardings=axis={axis}"
    text = succeed(BIN / "fsdp-opt", export(name) / "model.mlir", *(f"--fsdp-{each}" for each in passes)).stdout
    heavy = re.findall(r'"(?:aten\.\w*mm|fsdpc\.attention\w*|fsdpc\.linear_cross_entropy)".*s0.*', text)
    assert len(heavy) > 20
    assert [call for call in heavy if "fsdp.split" not in call] == []
    assert axis == "context" or all('"heads"' in call for call in heavy if "attention" in call)


def test_fused_projections_are_split_and_never_gathered_whole(export):
    step, _ = scheduled(export("scribe"), "world-size=2 mesh=tensor=2")
    assert "joins 0 splits 0" in step
    # These are the shapes of the fused weights and of their gradients, and then those of a rank's parts.
    assert not re.search(r"f32\[(72, 24|24, 72|68, 24|24, 68)\]", step)
    assert {"36", "34"} <= set(re.findall(r"f32\[(\d+), 24\]", step))


SAVING = [(4, ""), (1, ""), *((4, name_of(mesh)) for mesh in MESHES[4]), (3, "tensor=3"), (6, "context=2,expert=3")]


@pytest.mark.parametrize("pairs", [list(itertools.pairwise(SAVING[4:])), pytest.param(None, marks=pytest.mark.soak)])
def test_a_checkpoint_of_each_mesh_resumes_under_each_other(pairs, export, tmp_path):
    case, folder, samples = WITH_EXPERTS, export("experts"), 7
    data, (model, optimizer) = case.data(4 * samples), case.build()
    curve = oracle_on_ranks(case, model, optimizer, [[[rows(data, n * samples, samples)]] for n in range(4)])
    for number, pair in enumerate(pairs or itertools.permutations(SAVING, 2)):
        run = tmp_path / str(number)
        for (size, mesh), steps in zip(pair, (2, 4), strict=True):
            flags = f"--checkpoint-dir={run}", f"--metrics={run}.jsonl", f"--save-weights={run}.out", "--threads=1"
            command = command_for(folder, data, size, *[f"--mesh={mesh}"] * bool(mesh))
            succeed(*command, f"--global-batch={samples}", f"--steps={steps}", *flags)
        assert_same_run((read_curve(run.with_suffix(".jsonl")), load_file(f"{run}.out")), curve, model)


@pytest.mark.parametrize(("mesh", "share"), [("context=4", 0.35), ("tensor=4", 0.4)])
def test_a_rank_plans_for_its_share_of_the_activations(mesh, share, tmp_path):
    case = MODELS["llama"]
    batch = {key: tensor.repeat(1, 79)[:, :1024] for key, tensor in case.data(1).items() if key != "attention_mask"}
    fsdpc.export(*case.build(), batch, tmp_path, precision="fp32")

    def activations(*flags):
        plan = succeed(BIN / "fsdp-compile", tmp_path / "model.mlir", "--plan-only", "--json=-", *flags).stdout
        return json.loads(plan)["memory"]["parts"]["activations"]

    assert activations("--world-size=4", f"--mesh={mesh}") <= share * activations()
