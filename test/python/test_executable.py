"""Training executables, run as a user runs them."""

import contextlib
import os
import pty
import re
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

import fsdpc
from models import BATCH, CASES, LENGTH, VOCABULARY, Case, assert_same_curve, oracle, tokens
from programs import TIMEOUT_SECONDS, compile_executable, fail, read_curve, read_metrics, succeed, torchrun

GPT2 = CASES["gpt2"]
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=40 * LENGTH + 1).astype(np.uint16)
SAMPLES = torch.tensor(TOKENS[:-1].astype(np.int64)).view(-1, LENGTH)


@pytest.fixture
def command(exported, tmp_path):
    """A command that works. Later flags replace earlier ones."""
    TOKENS.tofile(tmp_path / "tokens.bin")

    def build(*changes):
        flags = {"--weights": exported("gpt2") / "weights.safetensors", "--data": tmp_path / "tokens.bin", "--steps": 3}
        flags.update(zip(changes[::2], changes[1::2], strict=True))
        return [
            compile_executable(exported("gpt2"), 2, "--bucket-bytes=0"),
            *(w for flag in flags.items() for w in flag),
        ]

    return build


def test_links_no_python_mlir_or_llvm(command):
    libraries = succeed("ldd", command()[0]).stdout
    assert "libtorch_cpu" in libraries
    assert not re.search(r"^\s*\S*(python|mlir|llvm|torch_cuda)|not found", libraries, re.IGNORECASE | re.MULTILINE)


@pytest.mark.parametrize(("launcher", "global_batch"), [([], 4), ([*torchrun(2), "--no-python"], 4), ([], 7), ([], 1)])
def test_a_token_file_matches_pytorch(command, tmp_path, launcher, global_batch):
    succeed(*launcher, *command("--metrics", tmp_path / "m", "--global-batch", global_batch), "--no-shuffle")
    curve, _ = oracle(GPT2, {"input_ids": SAMPLES, "labels": SAMPLES}, 3, global_batch)
    assert_same_curve(read_curve(tmp_path / "m"), curve)


def test_labels_that_the_step_does_not_explain_must_be_named(tmp_path):
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["input_ids"])[:, :-2].flatten(0, 1), batch["labels"][:, 2:].flatten())

    case = Case(lambda: nn.Sequential(nn.Embedding(VOCABULARY, 5), nn.Linear(5, VOCABULARY)), tokens, loss_fn)
    TOKENS.tofile(tmp_path / "tokens.bin")

    def command_for(labels):
        folder = tmp_path / str(labels)
        fsdpc.export(*case.build(), tokens(BATCH), folder, loss_fn, labels=labels, precision="fp32")
        inputs = "--weights", folder / "weights.safetensors", "--data", tmp_path / "tokens.bin"
        return compile_executable(folder, 1), *inputs, "--steps", 3, "--no-shuffle", "--metrics", tmp_path / "m"

    assert 'export with labels="shifted" or "unshifted"' in fail(*command_for(None))
    succeed(*command_for("shifted"))
    shifted = torch.tensor(TOKENS[1:].astype(np.int64)).view(-1, LENGTH)
    assert_same_curve(read_curve(tmp_path / "m"), oracle(case, {"input_ids": SAMPLES, "labels": shifted}, 3, BATCH)[0])


def test_metrics_append_and_progress_is_plain_off_a_terminal(command, tmp_path):
    output = succeed(*command("--metrics", tmp_path / "m")).stdout
    succeed(*command("--metrics", tmp_path / "m", "--steps", 1, "--lr", 0.25))
    records = read_metrics(tmp_path / "m")
    assert [(record["step"], record["lr"]) for record in records] == [(1, 1e-3), (2, 1e-3), (3, 1e-3), (1, 0.25)]
    for record in records:
        assert record["tokens_per_second"] * record["step_seconds"] == pytest.approx(2 * BATCH * LENGTH)
        assert record["peak_bytes"] > 1 << 20
    assert re.search(rf"\nstep 2/3  loss {records[1]['loss']:.4f}  \d+ tokens/s  memory \d+ MiB  \d+s left\n", output)
    assert "\r" not in output
    assert "\x1b" not in output


def test_progress_is_one_line_on_a_terminal(command):
    screen, terminal = pty.openpty()
    subprocess.run(list(map(str, command())), stdout=terminal, timeout=TIMEOUT_SECONDS, check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert re.search(rb"\rstep 1/3[^\n]*\rstep 2/3[^\n]*\rstep 3/3[^\n]*\n$", shown)


def test_transformers_loads_the_saved_weights(command, tmp_path):
    model = GPT2.build()[0]
    model.config.save_pretrained(tmp_path / "a földer")
    succeed(*command("--save-weights", tmp_path / "a földer" / "model.safetensors"), "--no-shuffle")
    loaded = type(model).from_pretrained(tmp_path / "a földer")
    torch.testing.assert_close(loaded.state_dict(), oracle(GPT2, {"input_ids": SAMPLES, "labels": SAMPLES}, 3, 4)[1])


def test_weights_that_do_not_fit_are_listed_by_name(command, exported, tmp_path):
    weights = load_file(exported("gpt2") / "weights.safetensors")
    weights["lm_head.weight"] = weights.pop("transformer.wte.weight")
    weights["extra"] = torch.ones(1)
    save_file(weights, tmp_path / "w")
    succeed(*command("--weights", tmp_path / "w"), "--allow-unused-weights")

    del weights["transformer.ln_f.bias"]
    weights["transformer.ln_f.weight"] = torch.ones(36)
    weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"].long()
    save_file(weights, tmp_path / "w")
    assert fail(*command("--weights", tmp_path / "w")).splitlines() == [
        f"error: {tmp_path / 'w'} does not fit the model:",
        "  'transformer.wpe.weight' is I64 [26, 35], but the model's is F32 [26, 35]",
        "  'transformer.ln_f.weight' is F32 [36], but the model's is F32 [35]",
        "  'transformer.ln_f.bias' is missing",
        "  'extra' is not in the model (--allow-unused-weights skips it)",
    ]


def test_missing_and_short_files_are_named(command, exported, tmp_path):
    (tmp_path / "cut").write_bytes((exported("gpt2") / "weights.safetensors").read_bytes()[:-5])
    assert re.search(
        r"cut: the tensor '\S+' ends 5 bytes after the file does", fail(*command("--weights", tmp_path / "cut"))
    )
    assert "tokens.bin is not a safetensors file" in fail(*command("--weights", tmp_path / "tokens.bin"))
    for flag in ("--weights", "--data", "--metrics", "--save-weights"):
        assert f"{tmp_path}/no/file: No such file or directory" in fail(*command(flag, tmp_path / "no" / "file"))
    TOKENS[:5].tofile(tmp_path / "few")
    assert "few is too short: it has 5 tokens, and one sample needs 13" in fail(*command("--data", tmp_path / "few"))


def test_a_token_outside_the_vocabulary_stops_the_run_before_it_starts(command, tmp_path):
    np.concatenate([TOKENS[:150], [777], TOKENS[151:]]).astype(np.uint16).tofile(tmp_path / "bad")
    message = fail(*command("--data", tmp_path / "bad", "--metrics", tmp_path / "m"), "--no-shuffle")
    assert "bad: the token at position 150 is 777, outside the model's vocabulary of 101" in message
    assert not (tmp_path / "m").exists() or not read_metrics(tmp_path / "m")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "'labels' is missing"),
        (SAMPLES.int(), "'labels' is I32, but the program takes I64"),
        (SAMPLES[:, :5], "'labels' has the shape [40, 5], but the program takes batches of [2, 13]"),
        (SAMPLES[:9], "'labels' has 9 samples, but 'input_ids' has 40"),
        (
            SAMPLES.index_put((torch.tensor(3), torch.tensor(6)), torch.tensor(-1)),
            "'labels' holds -1 in sample 3 at position 6",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_named(command, tmp_path, labels, message):
    save_file({"input_ids": SAMPLES} | ({} if labels is None else {"labels": labels.clone()}), tmp_path / "d")
    assert f"{tmp_path / 'd'}: the tensor {message}" in fail(*command("--data", tmp_path / "d"), "--no-shuffle")


@pytest.mark.parametrize(
    ("flag", "value"), [("--steps", "-1"), ("--steps", "ten"), ("--lr", "nan"), ("--global-batch", "0")]
)
def test_a_bad_flag_is_named(command, flag, value):
    assert flag in fail(*command(flag, value))


def test_outputs_never_destroy_inputs(command, tmp_path):
    for flag in ("--metrics", "--save-weights"):
        assert flag in fail(*command(flag, tmp_path / "tokens.bin"))
    assert (tmp_path / "tokens.bin").read_bytes() == TOKENS.tobytes()


def test_a_wrong_number_of_ranks_is_refused(command):
    job = {"RANK": "0", "WORLD_SIZE": "3", "MASTER_PORT": "unused"}
    assert "was compiled for 2 rank(s), but the launcher started 3" in fail(*command(), env={**os.environ, **job})
