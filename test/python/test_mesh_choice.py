"""The mesh "auto" follows the model, the machine and the budget, and says why the other meshes lost."""

import json
import re

import pytest
from torch.optim import SGD

import fsdpc
from models import BATCH, Case, dealt, oracle_on_ranks, tokens
from programs import BIN, ROOT, fail, succeed
from ranks import run_ranks
from runs import assert_same_run, train
from scribe import scribe
from zoo import TEXT, build

CPU = json.loads((ROOT / "planner" / "machines" / "cpu.json").read_text())
SLOW_LINK = CPU["inside_host"] | {"gather_bytes_per_second": 1e7, "reduce_bytes_per_second": 1e7}


WIDE = Case(
    build("LlamaForCausalLM", **TEXT | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}),
    tokens,
    make_optimizer=lambda model: SGD(model.parameters(), lr=1e-3),
)


@pytest.fixture(scope="module")
def slow_machine(tmp_path_factory):
    path = tmp_path_factory.mktemp("machine") / "slow.json"
    path.write_text(json.dumps(CPU | {"inside_host": SLOW_LINK}))
    return path


@pytest.fixture(scope="module")
def many_tokens(tmp_path_factory):
    case, folder = scribe(width=64, stages=1), tmp_path_factory.mktemp("many_tokens")
    fsdpc.export(*case.build(), tokens(512, 32), folder, case.loss_fn, precision="fp32")
    return BIN / "fsdp-compile", folder / "model.mlir", "--mesh=auto", "--plan-only"


def plan_of(*command):
    return json.loads(succeed(*command, "--json=-").stdout)


def test_many_tokens_stay_data_parallel_and_every_factorisation_is_compared(many_tokens):
    plan = plan_of(*many_tokens, "--world-size=4")
    assert plan["mesh"] == ""
    meshes = {"", "tensor=2", "context=2", "tensor=4", "context=4", "tensor=2,context=2"}
    assert {each["mesh"] for each in plan["alternatives"]} == meshes
    assert {each["shards"] for each in plan["alternatives"] if not each["mesh"]} == {1, 2, 4}
    assert [bool(each["verdict"]) for each in plan["alternatives"]] == [False] + [True] * (
        len(plan["alternatives"]) - 1
    )


def test_ranks_without_a_batch_join_a_pool(many_tokens):
    assert plan_of(*many_tokens, "--world-size=2", "--busy-ranks=1")["mesh"] != ""


def test_a_budget_that_only_a_mesh_meets_gets_one(many_tokens, tmp_path):
    refusal = fail(*many_tokens[:2], "--plan-only", "--world-size=4", "--memory-budget=1")
    budget = int(re.search(r"\((\d+) bytes", refusal)[1]) - (4 << 20)
    table = succeed(*many_tokens, "--world-size=4", f"--memory-budget={budget}").stdout
    assert "The mesh is" in table
    assert re.search(r"^data-parallel +- +its smallest plan takes", table, re.MULTILINE)
    assert "cannot be met; the smallest that can is" in fail(*many_tokens, "--world-size=4", "--memory-budget=1MiB")


def test_a_strategy_keeps_its_shards(many_tokens):
    plan = plan_of(*many_tokens, "--world-size=4", "--strategy=hybrid_shard", "--shard-size=2")
    assert {(each["mesh"], each["shards"]) for each in plan["alternatives"]} == {
        (mesh, 2) for mesh in ("", "tensor=2", "context=2")
    }


def train_with_a_choice(rank, size, machine):
    trainer, curve = train(rank, WIDE, dealt(WIDE.data(2 * size * BATCH), 2, size), mesh="auto", machine=machine)
    return (curve, trainer.state_dict()), trainer.mesh, str(trainer.plan())


def test_a_trainer_splits_wide_layers_on_a_slow_link_and_reports_the_other_meshes(slow_machine):
    model, optimizer = WIDE.build()
    curve = oracle_on_ranks(WIDE, model, optimizer, dealt(WIDE.data(2 * 2 * BATCH), 2, 2))
    run, mesh, table = run_ranks(2, train_with_a_choice, slow_machine)[1]
    assert_same_run(run, curve, model)
    assert mesh == {"tensor": 2, "context": 1, "expert": 1}
    assert re.search(r"^tensor=2 .*\(chosen\)\n(.*\n)*data-parallel .* for communication", table, re.MULTILINE)
