"""What docs/faults.md promises, for whole jobs."""

import contextlib
import os
import random
import re
import shutil
import signal
import stat
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import fsdpc
from fsdpc._cli.ranks import _supervise
from fsdpc._frontends.signals import SignalNote
from jobs import Job, is_running, wait_until
from models import BATCH, CASES, LENGTH, VOCABULARY, Case, assert_identical, gpt2, tokens
from programs import BIN, compile_executable, fail, read_metrics, require, run, succeed, torchrun
from ranks import run_ranks

DROPPING = Case(lambda: gpt2(dropout=0.1, layers=2), tokens)
MLP = CASES["mlp"]
FOREVER = 10**8
CKPT = BIN / "fsdp-ckpt"
TORCHRUN = [*torchrun(2), "--no-python"]
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "2"]


def write_tokens(path, samples):
    np.random.default_rng(0).integers(VOCABULARY, size=samples * LENGTH, dtype=np.uint16).tofile(path)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults") / "ein Ördner"
    fsdpc.export(*DROPPING.build(), DROPPING.data(BATCH), folder, precision="fp32")
    write_tokens(folder / "data", 50)
    return folder


def training(folder, steps, *flags, ranks=2, data=None):
    inputs = "--weights", folder / "weights.safetensors", "--data", data or folder / "data"
    return [compile_executable(folder, ranks, "--bucket-bytes=0"), *inputs, "--steps", steps, *flags]


def trained(folder, steps, output, *flags):
    succeed(*training(folder, steps, "--save-weights", output, *flags))
    return load_file(output)


@pytest.mark.parametrize("kills", [5, pytest.param(100, marks=pytest.mark.soak)])
def test_kills_at_random_moments_change_no_bit(kills, folder, tmp_path):
    steps, draw, done, in_saves = 30, random.Random(kills), 0, 0
    expected = trained(folder, steps, tmp_path / "expected")
    while done < kills:
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        flags = "--checkpoint-dir", tmp_path / "run", "--checkpoint-every", draw.randint(1, 3), "--checkpoint-keep", 1
        with Job(training(folder, steps, "--save-weights", tmp_path / "out", *flags)) as job:
            step = draw.randint(-2, steps)
            if step > 0:
                job.wait_for(f"step {step}/")
            time.sleep(draw.uniform(0, 0.01 if step > 0 else 0.6))
            with contextlib.suppress(psutil.NoSuchProcess):
                draw.choice([job.launcher, *job.ranks()]).kill()
            if job.end() == 0:
                continue
        done += 1
        in_saves += any((tmp_path / "run").glob(".fsdpc-draft-*"))
        assert_identical(trained(folder, steps, tmp_path / "out", *flags), expected)
    print(f"{kills} kills, of which {in_saves} left a save unfinished")
    assert in_saves >= kills // 10


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_named_whichever_rank_the_launcher_hears_of_first(victim, folder, tmp_path):
    with Job(["sh", "-c", 'exec "$@" 2>"$0"', tmp_path / "stderr", *training(folder, FOREVER)]) as job:
        ranks = job.wait_for("step 2/").ranks()
        # The launcher then finds both ranks ended, and reaps rank 0 first.
        job.launcher.suspend()
        wait_until(lambda: job.launcher.status() == psutil.STATUS_STOPPED)
        ranks[victim].kill()
        wait_until(lambda: not any(map(is_running, ranks)))
        job.launcher.resume()
        assert job.end() == 1
    errors = (tmp_path / "stderr").read_text()
    assert f"error on rank {1 - victim}: rank {victim} died" in errors
    assert re.findall(r"rank (\d) was ended by signal (\d+)", errors) == [(str(victim), "9")]


def test_the_python_launcher_names_each_killed_rank_once(capsys):
    scripts = "exit 1", "kill -9 $$", "sleep 0.3; kill -9 $$"
    ranks = [subprocess.Popen(["sh", "-c", script]) for script in scripts]
    ranks[0].wait()
    assert _supervise(ranks, SignalNote()) == 1
    assert sorted(re.findall(r"rank (\d) was ended by signal 9", capsys.readouterr().err)) == ["1", "2"]


def test_a_stopped_rank_ends_the_job_and_the_others_do_not_spin(folder):
    with Job(training(folder, FOREVER, "--timeout", 3, ranks=3)) as job:
        ranks = job.wait_for("step 2/").ranks()
        ranks[1].suspend()
        time.sleep(0.5)
        waiting = [job.launcher, ranks[0], ranks[2]]
        before = sum(sum(each.cpu_times()[:2]) for each in waiting)
        time.sleep(1)
        assert sum(sum(each.cpu_times()[:2]) for each in waiting) - before < 0.1
        assert job.end() == 1
        assert re.search(r"error on rank 2: rank 1 did not answer within 3 s, so an? [\w -]+ cannot finish", job.output)
        assert "ended by signal" not in job.output


def test_a_job_that_is_suspended_as_a_whole_goes_on(folder):
    with Job(training(folder, FOREVER, "--timeout", 3)) as job:
        ranks = job.wait_for("step 2/").ranks()
        for rank in ranks:
            rank.suspend()
            time.sleep(0.2)
        time.sleep(3.5)
        shown = job.output.count("\n")
        for rank in reversed(ranks):
            rank.resume()
            time.sleep(0.2)
        job.wait_for(f"step {shown + 5}/")


@pytest.mark.parametrize("launcher", [[], TORCHRUN, MPIRUN], ids=["own", "torchrun", "mpirun"])
def test_no_rank_outlives_a_killed_launcher(launcher, folder):
    if launcher:
        require(launcher[0])
    with Job([*launcher, *training(folder, FOREVER, "--log-every", 50)]) as job:
        ranks = job.wait_for("step 50/").ranks()
        job.launcher.kill()
        job.end()
        assert len(ranks) == 2
        assert not any(map(is_running, ranks))


def listening(processes):
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == psutil.CONN_LISTEN}


def test_a_job_on_one_host_is_private(folder):
    with Job(training(folder, FOREVER)) as job:
        ranks = job.wait_for("step 2/").ranks()
        assert not listening([job.launcher, *ranks])
        files = {path: os.readlink(path) for path in Path(f"/proc/{ranks[0].pid}/fd").iterdir()}
        modes = {stat.S_IMODE(path.stat().st_mode) for path, name in files.items() if "memfd:" in name}
        assert modes == {0o600}
        assert "/dev/shm" not in Path(f"/proc/{ranks[0].pid}/maps").read_text()


def listen_with_dtensors(_rank, _size):
    fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), MLP.loss_fn, layout="per_param").sharded_state_dict()
    return listening([psutil.Process()])


def test_our_own_process_group_listens_on_loopback():
    assert set.union(*run_ranks(2, listen_with_dtensors)) == {"127.0.0.1"}


@pytest.mark.parametrize(("way", "status"), [("term", 143), ("ctrl-c", 130), ("one rank", 143)])
def test_a_signal_finishes_the_step_and_saves(way, status, folder, tmp_path):
    flags = "--checkpoint-dir", tmp_path / "run"
    with Job(training(folder, FOREVER, *flags, "--save-weights", tmp_path / "out")) as job:
        ranks = job.wait_for("step 3/").ranks()
        {"term": job.launcher.terminate, "ctrl-c": job.press_ctrl_c, "one rank": ranks[1].terminate}[way]()
        assert job.end() == status, job.output
        step = int(re.search(r"stopped by a signal after step (\d+)", job.output)[1])
    assert [path.name for path in (tmp_path / "run").iterdir()] == [f"step-{step:08}"]
    assert not (tmp_path / "out").exists()
    assert_identical(trained(folder, step + 2, tmp_path / "a", *flags), trained(folder, step + 2, tmp_path / "b"))


def test_without_checkpoints_a_signal_saves_the_weights(folder, tmp_path):
    with Job(training(folder, FOREVER, "--save-weights", tmp_path / "out", ranks=1)) as job:
        job.wait_for("step 3/").press_ctrl_c()
        assert job.end() == 130
        step = re.search(r"stopped by a signal after step (\d+)", job.output)[1]
    succeed(*training(folder, step, "--save-weights", tmp_path / "expected", ranks=1))
    assert_identical(load_file(tmp_path / "out"), load_file(tmp_path / "expected"))


def loop_until_a_signal(rank, _size, run_dir):
    os.setpgid(0, 0)
    trainer = fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), MLP.loss_fn)
    loader = DataLoader([MLP.data(BATCH)] * 9, batch_size=None, num_workers=1, multiprocessing_context="fork")

    def loop():
        with trainer.stop_signals(loader) as signals:
            for batch in loader:
                if rank == 1 and trainer.completed_steps == 2:
                    # As torchrun sends it.
                    os.killpg(0, signal.SIGTERM)
                    time.sleep(0.3)
                trainer.step(batch)
                if signals.received():
                    trainer.save(run_dir, wait=False)
                    break

    with pytest.raises(SystemExit) as exiting:
        loop()
    return exiting.value.code, signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_trainers_loop_hears_of_a_signal_on_every_rank(tmp_path):
    assert run_ranks(2, loop_until_a_signal, tmp_path) == [(143, True)] * 2
    assert "step-00000003 is whole" in succeed(CKPT, "verify", tmp_path).stdout


@pytest.mark.soak
def test_torchrun_restarts_and_the_job_resumes_by_itself(folder, tmp_path):
    flags = "--checkpoint-dir", tmp_path / "run", "--checkpoint-every", 5, "--checkpoint-keep", 2
    command = training(folder, 400, *flags, "--save-weights", tmp_path / "out")
    with Job([*torchrun(2), "--max-restarts=1", "--no-python", *command]) as job:
        job.wait_for("step 12/").ranks()[1].kill()
        assert job.end() == 0, job.output
        assert "resuming after step" in job.output
    assert_identical(load_file(tmp_path / "out"), trained(folder, 400, tmp_path / "expected"))


def test_a_second_job_on_one_folder_is_refused(folder, tmp_path):
    flags = "--checkpoint-dir", tmp_path, "--checkpoint-every", 50, "--checkpoint-keep", 1
    with Job(training(folder, FOREVER, *flags)) as job:
        owner = job.wait_for("step 2/").ranks()[0].pid
        refusal = f"another job (process {owner}) saves into {tmp_path}"
        assert refusal in fail(*training(folder, FOREVER, *flags))
        with pytest.raises(fsdpc.StateError, match=re.escape(refusal)):
            fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), MLP.loss_fn).save(tmp_path)
        job.launcher.terminate()
        assert job.end() == 143
    succeed(CKPT, "verify", tmp_path)


def with_mounts(script, folder, *command):
    """Runs a shell script that has mounts of its own. `$0` is the folder, and `"$@"` the command."""
    if (probe := run("unshare", "--mount", "mount", "-t", "tmpfs", "none", folder)).returncode != 0:
        pytest.skip(f"mounting needs root: {probe.stderr.strip()}")
    return run("unshare", "--mount", "sh", "-ec", script, folder, *command)


def test_a_file_keeps_a_second_job_out_where_the_disk_is_not_known_to_be_local(folder, tmp_path):
    script = """
        mount -t ramfs none "$0"
        "$@" >/dev/null & first=$!
        until [ -e "$0/.fsdpc-lock" ]; do kill -0 $first; sleep 0.1; done
        timeout 20 "$@" || true
        kill $first; wait $first || true
        ls -A "$0"
    """
    result = with_mounts(script, tmp_path, *training(folder, FOREVER, "--checkpoint-dir", tmp_path))
    assert re.search(r"another job \(process \d+\) saves into", result.stderr)
    assert ".fsdpc-lock" not in result.stdout
    assert re.search(r"^step-\d+$", result.stdout, re.MULTILINE)


def save_and_fork(_rank, _size, run_dir):
    trainer = fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), MLP.loss_fn)
    trainer.save(run_dir)
    if (worker := os.fork()) == 0:
        time.sleep(60)
        os._exit(0)
    (run_dir.parent / "worker").write_text(str(worker))
    os._exit(0)


def test_a_worker_that_outlives_its_job_does_not_keep_the_folder(tmp_path):
    run_ranks(1, save_and_fork, tmp_path / "run", dying={0: 0})
    try:
        fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), MLP.loss_fn).save(tmp_path / "run")
    finally:
        os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)
    succeed(CKPT, "verify", tmp_path / "run")


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        ('head -c 9m /dev/zero >"$0/filler" 2>/dev/null || true', "No space left on device"),
        ('mount -o remount,ro "$0"', "Read-only file system"),
    ],
    ids=["full", "read-only"],
)
def test_a_disk_that_takes_nothing_leaves_the_earlier_checkpoint(harm, reason, folder, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    script = f"""
        mount -t tmpfs -o size=8m none "$0"
        "$@" --steps 2
        {harm}
        "$@" --steps 9 || echo "status $?"
        cp -r "$0/run" "$0/../copy"
    """
    command = training(folder, 0, "--checkpoint-dir", disk / "run", "--checkpoint-every", 2, "--checkpoint-keep", 1)
    del command[command.index("--steps") : command.index("--steps") + 2]
    result = with_mounts(script, disk, *command)
    assert "status 1" in result.stdout, result.stderr
    assert re.search(rf"error: .*{disk}/run.*: {reason}", result.stderr)
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["step-00000002"]
    succeed(CKPT, "verify", tmp_path / "copy")


def test_metrics_on_a_full_disk_stay_whole_lines_and_cost_no_weights(folder, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=4k none "$0"; "$@" || cp "$0/metrics" "$0/.."'
    command = training(folder, 60, "--metrics", disk / "metrics", "--save-weights", tmp_path / "out")
    assert "training goes on without metrics" in with_mounts(script, disk, *command).stderr
    assert 0 < len(read_metrics(tmp_path / "metrics")) < 60
    assert_identical(load_file(tmp_path / "out"), trained(folder, 60, tmp_path / "expected"))


def test_a_tiny_shared_memory_file_system_does_not_matter(folder):
    result = with_mounts('mount -t tmpfs -o size=4k none "$0"; exec "$@"', "/dev/shm", *training(folder, 3))
    assert result.returncode == 0, result.stderr


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_is_never_run(folder, tmp_path):
    torch.save(Planted(tmp_path / "ran"), tmp_path / "weights.pt")
    np.save(tmp_path / "tokens.npy", np.array([Planted(tmp_path / "ran")]))
    assert "of the type '|O'" in fail(*training(folder, 1, data=tmp_path / "tokens.npy"))
    with pytest.raises(fsdpc.StateError, match="is not a safetensors file"):
        fsdpc.Trainer(*MLP.build(), MLP.data(BATCH), MLP.loss_fn, weights=tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


def peak_without_libraries(process):
    """How many pages of its libraries the kernel maps into a process differs by up to 2 MiB from job to job."""
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10
    libraries = sum(each.rss - each.anonymous for each in process.memory_maps() if re.search(r"\.so\b", each.path))
    process.resume()
    return peak - libraries


@pytest.mark.parametrize("steps", [600, pytest.param(5000, marks=pytest.mark.soak)])
def test_memory_grows_with_neither_steps_nor_data(steps, folder, tmp_path):
    peaks = []
    for samples in (100_000, 1_000_000):
        flags = "--checkpoint-dir", tmp_path / f"run{samples}", "--checkpoint-every", 50, "--checkpoint-keep", 1
        data, metrics = write_tokens(tmp_path / "data", samples), tmp_path / f"metrics{samples}"
        with Job(training(folder, FOREVER, *flags, "--metrics", metrics, data=data)) as job:
            peaks += [peak_without_libraries(job.wait_for(f"step {step}/").ranks()[0]) for step in (200, steps)]
    print(f"MiB after 200 and {steps} steps, then with ten times the data:", [f"{peak / 2**20:.1f}" for peak in peaks])
    assert max(peaks) - min(peaks) < 2 << 20


def watch_memory(_rank, _size, steps, run_dir):
    trainer, batch, sizes = fsdpc.Trainer(*DROPPING.build(), tokens(BATCH)), tokens(BATCH), []
    for step in range(1, steps + 1):
        trainer.step(batch).loss.item()
        if step % 100 == 0:
            trainer.evaluate(batch)
            trainer.save(run_dir, keep=1)
            sizes.append((psutil.Process().memory_info().rss, psutil.Process().num_fds()))
    return sizes[1], sizes[-1]


@pytest.mark.soak
def test_a_trainers_memory_is_flat(tmp_path):
    for (early, early_files), (late, late_files) in run_ranks(2, watch_memory, 5000, tmp_path):
        print(f"MiB after 200 and 5000 steps: {early / 2**20:.1f}, {late / 2**20:.1f}")
        assert late - early < 2 << 20
        assert late_files == early_files
