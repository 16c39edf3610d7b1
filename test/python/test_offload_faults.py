"""A job that offloads leaves no file behind, and loses no checkpoint to its disk."""

import contextlib
import math
import os
import random
import shutil
import stat
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fsdpc
from jobs import Job
from models import BATCH, Attender, Case, assert_identical, predict_tokens, tokens
from programs import succeed
from runs import command_for

DROPPING = Case(lambda: Attender(dropout=0.1), tokens, predict_tokens)
ON_DISK = [f"--pin=*:{store}=disk" for store in ("weights", "gradients", "optimizer", "activations")]
STEPS = 30


@pytest.fixture(scope="module")
def job_and_weights(tmp_path_factory):
    """The command that offloads, and the weights at which the same job ends without that."""
    folder = tmp_path_factory.mktemp("offload-faults")
    fsdpc.export(*DROPPING.build(), DROPPING.data(BATCH), folder, predict_tokens, precision="fp32", max_grad_norm=1)
    plain, offloading = (command_for(folder, DROPPING.data(40), 2, *f) for f in ([], ["--offload-to=.", *ON_DISK]))
    succeed(*plain, "--steps", STEPS, "--save-weights", folder / "expected")
    return offloading, load_file(folder / "expected")


def flags_for(folder, every):
    saving = "--checkpoint-dir", folder / "run", "--checkpoint-every", every, "--checkpoint-keep", 1
    return "--offload-to", folder / "disk", "--save-weights", folder / "out", *saving


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=pytest.mark.soak)])
def test_after_a_kill_no_file_is_left_and_no_bit_changes(kills, job_and_weights, tmp_path):
    (command, expected), draw, done = job_and_weights, random.Random(kills), 0
    while done < kills:
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        whole = *command, "--steps", STEPS, *flags_for(tmp_path, draw.randint(1, 3))
        with Job(whole) as job:
            step = draw.randint(-2, STEPS)
            if step > 0:
                job.wait_for(f"step {step}/")
            time.sleep(draw.uniform(0, 0.03 if step > 0 else 0.6))
            with contextlib.suppress(psutil.NoSuchProcess):
                draw.choice([job.launcher, *job.ranks()]).kill()
            if job.end() == 0:
                continue
        done += 1
        assert not any(tmp_path.glob("disk/*"))
        succeed(*whole)
        assert_identical(load_file(tmp_path / "out"), expected)


def test_the_file_is_private_and_its_failure_costs_no_checkpoint(job_and_weights, tmp_path):
    command, expected = job_and_weights
    with Job((*command, "--steps", STEPS, *flags_for(tmp_path, 4))) as job:
        victim = job.wait_for("step 6/").ranks()[1]
        victim.suspend()
        opened = [each for each in Path(f"/proc/{victim.pid}/fd").iterdir() if "/disk/" in os.readlink(each)]
        assert [(stat.S_IMODE(each.stat().st_mode), each.stat().st_nlink) for each in opened] == [(0o600, 0)]
        # From now on, every read of it ends too early.
        os.truncate(opened[0], 0)
        victim.resume()
        assert job.end() == 1
        assert f"the disk has failed: cannot read the offload file in {tmp_path / 'disk'}" in job.output
        assert "ended by signal" not in job.output
    assert "resum" in succeed(*command, "--steps", STEPS, *flags_for(tmp_path, 4)).stdout
    assert_identical(load_file(tmp_path / "out"), expected)


def test_a_disk_that_is_too_small_is_refused_at_the_start(tmp_path):
    layers, free = 24, shutil.disk_usage(tmp_path).free
    width = math.isqrt(free // layers // 8)
    if 16 * width**2 > psutil.virtual_memory().available:
        pytest.skip("the layers of a model that fills this disk would not fit into memory")
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    pins = {"*": {"weights": "disk", "optimizer": "disk", "prefetch": 0, "lag": 0}}
    optimizer, loss = torch.optim.AdamW(model.parameters()), lambda model, batch: model(batch["x"]).mean()
    with pytest.raises(fsdpc.Error, match=r"a rank needs \d+ MiB there, but only \d+ MiB are free"):
        fsdpc.Trainer(model, optimizer, {"x": torch.ones(2, width)}, loss, init=True, pins=pins, offload_to=tmp_path)
    assert not any(tmp_path.iterdir())
