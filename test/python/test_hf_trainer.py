"""With `fsdpc.prepare`, Hugging Face's and TRL's trainers log and save what they do under DDP."""

import os
import re
import socket
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import fsdpc
import hf_jobs
from drop_in import counting, run_in_group
from places import PLACES
from ranks import run_ranks
from tiny_hub import write_model

TIMES = re.compile(r"runtime|per_second|step_time|preparation_time")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return str(write_model(tmp_path_factory.mktemp("model"), positions=128, layers=2))


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step, self.was_sharded = step, False

    def on_step_end(self, args, state, control, model, **_):
        self.was_sharded = isinstance(next(model.parameters()), DTensor)
        control.should_training_stop |= state.global_step == self.step

    def on_train_end(self, args, state, control, model, **_):
        """One rank can save by itself."""
        if state.is_world_process_zero:
            model.save_pretrained(os.path.join(args.output_dir, "final"))


def train(rank, size, job, source, folder, stop, resumes, mesh=None):
    """Under DDP, and under fsdpc."""
    os.environ.update({"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)} if size > 1 else {})
    logs = []
    for name in ("ddp", "fsdpc"):
        torch.manual_seed(0)
        trainer, stopping = job(source, folder / name), StopAt(stop)
        trainer.add_callback(stopping)
        if name == "fsdpc":
            fsdpc.prepare(trainer, mesh=mesh)
        with counting() as counts:
            trainer.train(resume_from_checkpoint=resumes)
        assert (stopping.was_sharded, counts["forwards"] > 0) == (name == "fsdpc",) * 2, counts.warnings
        # Neither new lengths nor TRL's switching of adapters and checkpointing may need a trace in each step.
        assert counts["traces"] <= 7, counts
        # On the CPU, TRL's head loops over the tokens in Python, and so runs in PyTorch above the compiled backbone.
        is_trl = name == "fsdpc" and hf_jobs.USE_CPU and type(trainer).__module__.startswith("trl")
        assert ["chunked_logprob.py" in each and " 0%" not in each for each in counts.warnings] == [True] * is_trl, (
            counts.warnings
        )
        logs.append([{k: v for k, v in each.items() if not TIMES.search(k)} for each in trainer.state.log_history])
    return logs


def weights_in(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def assert_as_under_ddp(logs, folder, saved, tolerance):
    expected, actual = logs
    assert [list(each) for each in actual] == [list(each) for each in expected]
    assert sum("grad_norm" in each for each in actual) == hf_jobs.STEPS
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)
    for name in saved:
        torch.testing.assert_close(
            *(weights_in(folder / each / name) for each in ("fsdpc", "ddp")), rtol=0, atol=tolerance
        )


def across_a_stop(job, source, folder, sizes=(2, 2), tolerance=1e-5):
    for size, stop, resumes in zip(sizes, (2, None), (False, True), strict=True):
        logs = run_in_group(size, folder, train, job, source, folder, stop, resumes)[0]
    assert_as_under_ddp(logs, folder, ["checkpoint-2", "checkpoint-4", "final"], tolerance)


@pytest.mark.soak
@pytest.mark.parametrize("mesh", [{"tensor": 2}, {"context": 2}, "auto"], ids=str)
def test_a_mesh_changes_nothing_that_is_logged_or_saved(mesh, source, tmp_path):
    logs = run_in_group(2, tmp_path, train, hf_jobs.causal, source, tmp_path, None, False, mesh)[0]
    assert_as_under_ddp(logs, tmp_path, ["checkpoint-2", "checkpoint-4", "final"], 1e-5)


@pytest.mark.parametrize(
    "job",
    [
        *(hf_jobs.lora, hf_jobs.adafactor, hf_jobs.with_a_penalty, hf_jobs.classifier),
        *(hf_jobs.sft, hf_jobs.dpo_with_lora, hf_jobs.grpo_that_generates),
        *(pytest.param(job, marks=pytest.mark.soak) for job in (hf_jobs.dpo, hf_jobs.grpo)),
    ],
    ids=lambda job: job.__name__,
)
def test_across_a_stop_and_a_resume(job, source, tmp_path):
    across_a_stop(job, source, tmp_path)


def test_resuming_on_another_number_of_ranks(source, tmp_path):
    across_a_stop(hf_jobs.causal, source, tmp_path, sizes=(2, 3))
    ours, theirs = (torch.load(tmp_path / name / "checkpoint-4" / "optimizer.pt") for name in ("fsdpc", "ddp"))
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-4, atol=1e-6)


def test_autocast(source, tmp_path):
    across_a_stop(hf_jobs.bfloat16, source, tmp_path, tolerance=2**-9)


def train_on_a_gpu(rank, size, job, source, folder):
    hf_jobs.USE_CPU = False
    return train(rank, size, job, source, folder, None, False)


@pytest.mark.parametrize("job", ["adafactor", "bfloat16", "sft", "dpo", "dpo_with_lora", "grpo_that_generates"])
@pytest.mark.parametrize("where", ["cuda"])
def test_on_a_gpu(where, job, source, tmp_path):
    PLACES[where].require(1)
    (logs,) = run_ranks(1, train_on_a_gpu, getattr(hf_jobs, job), source, tmp_path, variables=PLACES[where].variables)
    assert_as_under_ddp(logs, tmp_path, ["final"], 2**-9 if job == "bfloat16" else 1e-5)


def test_one_process_without_a_launcher(source, tmp_path):
    (logs,) = run_ranks(1, train_alone, source, tmp_path)
    assert_as_under_ddp(logs, tmp_path, ["final"], 1e-5)


def train_alone(rank, size, source, folder):
    logs = train(rank, size, hf_jobs.causal, source, folder, None, False)
    trainer = hf_jobs.causal(source, folder / "again")
    with pytest.raises(TypeError, match="there is no option 'memory_budget'"):
        fsdpc.prepare(trainer, memory_budget=1)
    del transformers.Trainer._inner_training_loop
    with pytest.raises(
        NotImplementedError, match=r"transformers [\d.]+ has no Trainer._inner_training_loop.*tested with"
    ):
        fsdpc.prepare(trainer)
    return logs


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


# Accelerate starts several processes on one host only as it would for GPUs.
LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={}",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port={}",
}


# test_example.py runs TRL's trainers under torchrun.
@pytest.mark.soak(but="accelerate")
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_launchers(launcher, source, tmp_path):
    words = LAUNCHERS[launcher].format(free_port()).split()
    command = [sys.executable, "-m", *words, hf_jobs.__file__, "causal", source, tmp_path / "launched"]
    subprocess.run(command, check=True, timeout=200, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    run_in_group(2, tmp_path, train, hf_jobs.causal, source, tmp_path, None, False)
    torch.testing.assert_close(
        weights_in(tmp_path / "launched"), weights_in(tmp_path / "ddp" / "final"), rtol=0, atol=1e-5
    )


def test_the_optional_libraries_are_not_imported():
    names = ["accelerate", "lightning", "peft", "transformers", "trl"]
    code = f"import sys, fsdpc; sys.exit(str([n for n in {names} if n in sys.modules]).strip('[]') or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)
