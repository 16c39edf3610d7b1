"""Builds the runtime with sanitizers, and the readers with libFuzzer, and runs them."""

import fcntl
import functools
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save

from programs import BIN, ROOT

pytestmark = pytest.mark.soak

FUZZ_SECONDS = int(os.environ.get("FSDPC_FUZZ_SECONDS", "600"))
FORMATS = ROOT / "test" / "formats"
CHECKPOINT = FORMATS / "checkpoint-v1" / "executable" / "step-00000002"
ENVIRONMENT = {
    **os.environ,
    "CCACHE_BASEDIR": str(ROOT),
    # MLIR's libraries are not instrumented, and would not undo what its headers poison.
    "ASAN_OPTIONS": "allow_user_poisoning=0:protect_shadow_gap=0",
    # Nor is OpenMP's, so TSan would take PyTorch's own loops for races.
    "OMP_NUM_THREADS": "1",
}
SANITIZERS = {"asan": "address,undefined", "tsan": "thread"}


def output_of(*command, cwd=ROOT):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, check=False, **options)
    assert result.returncode == 0, result.stdout[-8000:]
    return result.stdout


@functools.cache
def programs_of(preset):
    with (ROOT / "build" / f"{preset}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        output_of("cmake", "--preset", preset)
        output_of("cmake", "--build", "--preset", preset, "--parallel", len(os.sched_getaffinity(0)))
    return ROOT / "build" / preset / "bin"


@pytest.mark.parametrize("suite", ["runtime", "communicator"])
@pytest.mark.parametrize("preset", SANITIZERS)
def test_sanitizers_find_nothing(preset, suite):
    output = output_of(programs_of(preset) / f"fsdpc-{suite}-tests", "--gtest_brief=1")
    assert not re.search("Sanitizer|runtime error", output), output
    print(re.search(r"PASSED.*", output)[0])


@pytest.mark.parametrize("preset", SANITIZERS)
def test_sanitizers_find_nothing_in_a_whole_run(preset, exported, tmp_path):
    lib, folder = programs_of(preset).with_name("lib"), exported("llama")
    (tmp_path / "data").write_bytes(npy(np.arange(1000) % 101))
    # Each resumes from the last.
    for ranks, steps, flag in ((3, 6, "--global-batch=7"), (2, 12, "--max-grad-norm=1"), (2, 18, "--stress")):
        compiling = f"--world-size={ranks}", "--bucket-bytes=0", "--emit=object", "-o", tmp_path / "program.o"
        output_of(BIN / "fsdp-compile", folder / "model.mlir", *compiling)
        linking = lib / "libfsdpc_main.a", lib / "libfsdpc_runtime.so", f"-Wl,-rpath,{lib},--allow-shlib-undefined"
        output_of("c++", f"-fsanitize={SANITIZERS[preset]}", "program.o", *linking, "-o", "train", cwd=tmp_path)
        inputs = "--weights", folder / "weights.safetensors", "--data=data", "--validation-data=data"
        saving = "--checkpoint-dir=run", "--checkpoint-every=2", "--checkpoint-keep=1", "--save-weights=out"
        output = output_of("./train", *inputs, *saving, f"--steps={steps}", flag, cwd=tmp_path)
        assert not re.search("Sanitizer|runtime error", output), output
        assert f"validation after step {steps}" in output


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def seeds_for(reader):
    ids = torch.arange(12).view(4, 3)
    tensors = save({"ids": ids, "labels": ids.clone()})
    llmc = np.array([20240520, 1, 12, *[0] * 253], "<i4").tobytes() + np.arange(12, dtype="<u2").tobytes()
    span = {"ph": "X", "pid": 0, "tid": 1, "ts": 1.5, "dur": 2, "name": "a", "args": {"step": 1, "module": "m"}}
    lines = {"text": "é"}, {"prompt": "a", "completion": "b"}, {"messages": [{"role": "user", "content": "c"}]}
    jsonl = "\r\n".join(map(json.dumps, lines))
    return {
        "weights": [
            tensors,
            tensors[8 : tensors.rindex(b"}") + 1],
            b'{"weight_map": {"weights/embed.weight": "rank-00000.safetensors"}}',
        ],
        "data": [tensors, llmc, npy(ids.numpy()), npy(np.arange(9, dtype="u2")), np.arange(99, dtype="u4").tobytes()],
        "checkpoint": [path.read_bytes() for path in FORMATS.glob("checkpoint-v*/**/manifest.json")],
        "planner": [
            (FORMATS / "machine-v1.json").read_bytes(),
            json.dumps({"traceEvents": [span]}).encode(),
            b"6.5 GiB",
            b"h.*:prefetch=2",
        ],
        "model": [
            path.read_bytes()
            for path in (*FORMATS.glob("model-v?/model.mlir"), ROOT / "test" / "dialects" / "round-trip.mlir")
        ],
        "text": [jsonl.encode("utf-8-sig"), jsonl.encode("utf-16"), b"plain\n\ntext"],
    }[reader]


@pytest.mark.parametrize("reader", ["weights", "data", "checkpoint", "planner", "model", "text"])
def test_fuzzing_finds_nothing(reader, tmp_path):
    """A finding is left in the test's folder, as crash-HASH."""
    shutil.copytree(CHECKPOINT, tmp_path, dirs_exist_ok=True)
    (tmp_path / "corpus").mkdir()
    for number, seed in enumerate(seeds_for(reader)):
        (tmp_path / "corpus" / str(number)).write_bytes(seed)
    is_python = reader == "text"
    fuzzer = (
        [sys.executable, ROOT / "test" / "fuzz" / "text.py"] if is_python else [programs_of("fuzz") / f"fuzz-{reader}"]
    )
    output = output_of(*fuzzer, "corpus", "-seed=1", "-timeout=10", f"-max_total_time={FUZZ_SECONDS}", cwd=tmp_path)
    print(reader, re.search(r"Done \d+ runs.*", output)[0])


def test_no_using_declaration_is_unused(tmp_path):
    """clang-tidy makes this check in a unit's main file only, which the sources of a unity build are not."""
    output_of("cmake", "--preset", "default", "-B", tmp_path, "-DCMAKE_UNITY_BUILD=OFF")
    generated = [f"fsdpc_{part}_generated" for part in ("dialects", "passes", "compiler")]
    output_of("cmake", "--build", tmp_path, "--target", *generated)
    files = [Path(entry["file"]) for entry in json.loads((tmp_path / "compile_commands.json").read_text())]
    declaring = [file for file in files if re.search(r"^ *using [\w:]+;", file.read_text(), re.MULTILINE)]
    assert declaring
    for file in declaring:
        output_of("clang-tidy-22", "-p", tmp_path, "--quiet", "--checks=-*,misc-unused-using-decls", file)
