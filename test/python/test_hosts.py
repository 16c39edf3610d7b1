"""Jobs that span hosts, and those that mpirun and srun start."""

import sys
import textwrap

import pytest
import torch
from safetensors.torch import load_file

from hosts import ADDRESSES, run_together, succeed_together, two_hosts
from models import BATCH, CASES, assert_same_curve, assert_same_weights, oracle
from programs import ROOT, read_curve, require, succeed
from runs import command_for

STEPS = 4
LLAMA = CASES["llama"]


@pytest.fixture
def hosts():
    with two_hosts() as prefixes:
        yield prefixes


def training(folder, output, size, *compiler_flags):
    command = command_for(folder, LLAMA.data(STEPS * size * BATCH), size, *compiler_flags)
    return [*command, "--steps", STEPS, "--metrics", output / "metrics", "--save-weights", output / "out"]


def assert_trained(output, size):
    curve, weights = oracle(LLAMA, LLAMA.data(STEPS * size * BATCH), STEPS, size * BATCH)
    assert_same_curve(read_curve(output / "metrics"), curve)
    assert_same_weights({key: load_file(output / "out")[key] for key in weights}, weights)


def torchrun_on(host, ranks):
    where = f"--node-rank={host}", f"--master-addr={ADDRESSES[0]}", "--master-port=29500"
    return [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={ranks}", *where]


@pytest.mark.parametrize("flags", ["--strategy=full_shard", "--strategy=hybrid_shard --shard-size=2"])
@pytest.mark.soak(but="hybrid")
def test_two_hosts_of_two_ranks_match_pytorch(flags, hosts, exported, tmp_path):
    command = [*training(exported("llama"), tmp_path, 4, *flags.split()), "--checkpoint-dir", tmp_path / "run"]
    succeed_together([[*on, *torchrun_on(host, 2), "--no-python", *command] for host, on in enumerate(hosts)])
    assert_trained(tmp_path, 4)


SCRIPT = """
    import sys, torch
    from models import BATCH, CASES, dealt
    from runs import train

    torch.distributed.init_process_group("gloo")
    rank, case = torch.distributed.get_rank(), CASES["mlp"]
    trainer, curve = train(rank, case, dealt(case.data(4 * 3 * BATCH), 4, 3))
    torch.save((curve, trainer.state_dict()), f"{sys.argv[1]}/{rank}")
    torch.distributed.destroy_process_group()
"""


@pytest.mark.soak
def test_trainers_on_hosts_of_different_sizes_meet_through_their_process_group(hosts, tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    variables = "env", f"PYTHONPATH={ROOT / 'test' / 'python'}", "GLOO_SOCKET_IFNAME=wire"
    script = tmp_path / "script.py", tmp_path
    succeed_together([[*on, *variables, *torchrun_on(host, host + 1), *script] for host, on in enumerate(hosts)])
    curve, weights = oracle(CASES["mlp"], CASES["mlp"].data(4 * 3 * BATCH), 4, 3 * BATCH)
    for rank in range(3):
        actual = torch.load(tmp_path / str(rank))
        assert_same_curve(actual[0], curve)
        assert_same_weights(actual[1], weights)


FULLY_SHARD = """
    import torch
    from places import Place
    from test_device_scripts import train

    torch.distributed.init_process_group("gloo")
    train(torch.distributed.get_rank(), 3, Place("cpu"))
    torch.distributed.destroy_process_group()
"""


@pytest.mark.soak
def test_fully_shard_spans_hosts(hosts, tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(FULLY_SHARD))
    variables = "env", f"PYTHONPATH={ROOT / 'test' / 'python'}", "GLOO_SOCKET_IFNAME=wire"
    script = tmp_path / "script.py"
    succeed_together([[*on, *variables, *torchrun_on(host, host + 1), script] for host, on in enumerate(hosts)])


def as_slurm_task(task, tasks):
    """What srun tells a task. Slurm itself needs daemons and a key."""
    step = f"SLURM_STEP_NUM_TASKS={tasks}", "SLURM_STEP_NUM_NODES=2", "SLURM_STEP_NODELIST=10.77.0.[1-2]"
    return "env", f"SLURM_PROCID={task}", "SLURM_JOB_ID=7", "SLURM_STEP_ID=0", *step


def test_sruns_tasks_find_each_other_when_dealt_to_the_hosts_in_turn(hosts, exported, tmp_path):
    command = training(exported("llama"), tmp_path, 3)
    succeed_together([[*hosts[task % 2], *as_slurm_task(task, 3), *command] for task in range(3)])
    assert_trained(tmp_path, 3)


def test_a_host_that_never_comes_is_an_error(hosts, exported, tmp_path):
    command = training(exported("llama"), tmp_path, 2)
    [(status, output)] = run_together([[*hosts[0], *as_slurm_task(0, 2), *command, "--timeout", 1]])
    assert status == 1
    assert "rank 1 did not come" in output


def test_mpirun_starts_a_job(exported, tmp_path):
    require("mpirun.openmpi")
    options = "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated"
    succeed("mpirun.openmpi", *options, "-n", 3, *training(exported("llama"), tmp_path, 3))
    assert_trained(tmp_path, 3)
