"""fsdpc outside its checkout: installed by CMake, and as a bundled executable."""

import os
import re
import shutil
import sys
import tomllib

import pytest

import fsdpc
from _fsdpc_programs import releases
from models import BATCH, CASES
from programs import BIN, ROOT, fail, run, succeed, torchrun
from runs import command_for

FSDPC = sys.executable, "-m", "fsdpc"
PROGRAMS = ("fsdp-opt", "fsdp-compile", "fsdp-ckpt")


def assert_explains_itself(*command):
    assert re.search(r"(example:|\n ) (\./train|fsdp\S+) \S", succeed(*command, "--help").stdout)
    assert fsdpc.__version__ in succeed(*command, "--version").stdout


def test_every_program_has_an_example_and_the_one_version(exported):
    executable = command_for(exported("mlp"), CASES["mlp"].data(BATCH), 1)[0]
    for command in (FSDPC, [executable], *([BIN / name] for name in PROGRAMS)):
        assert_explains_itself(*command)
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == fsdpc.__version__


def test_another_torch_is_named_at_import():
    message = fail(sys.executable, "-c", "import torch; torch.__version__ = '2.1.0+cpu'; import fsdpc")
    assert re.search(r"ImportError: fsdpc was built for torch [\d.]+, but this is torch 2.1.0\+cpu", message)


def test_a_wheel_has_a_runtime_for_each_release(tmp_path):
    for version in ("2.11.0+cu130", "2.12.1", "2.13.0a0+abc"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "torch-version").write_text(f"{version}\n")
    assert releases.find_runtime(tmp_path, "2.11.0+cpu") == tmp_path / "2.11.0+cu130"
    assert releases.find_runtime(tmp_path, "2.13.0a0+abc") == tmp_path / "2.13.0a0+abc"
    for version in ("2.12.0", "2.13.0", "2.13.0a0+def"):
        with pytest.raises(ImportError, match=rf"2.11.0, 2.12.1, .* this is torch {re.escape(version)}\. .* build"):
            releases.find_runtime(tmp_path, version)


def test_an_executable_names_a_torch_that_has_been_replaced(exported, tmp_path):
    (tmp_path / "other.c").write_text("unsigned long aoti_torch_abi_version() { return 0x0263010000000000; }")
    succeed("cc", "-shared", "-fPIC", "-o", tmp_path / "other.so", tmp_path / "other.c")
    executable = command_for(exported("mlp"), CASES["mlp"].data(BATCH), 1)[0]
    message = fail(executable, "--help", env={**os.environ, "LD_PRELOAD": str(tmp_path / "other.so")})
    assert re.search(r"compiled for torch [\d.]+, but it found torch 2.99.1", message)


def test_the_doctor_trains_with_no_program_on_the_path(tmp_path):
    variables = {**os.environ, "PATH": str(tmp_path), "FSDPC_CACHE_DIR": str(tmp_path / "cache")}
    assert re.search("ok +a step on the CPU", succeed(*FSDPC, "doctor", env=variables).stdout)


def test_the_doctor_says_what_is_missing(tmp_path):
    (tmp_path / "a file").touch()
    result = run(*FSDPC, "doctor", env={**os.environ, "FSDPC_CACHE_DIR": str(tmp_path / "a file")})
    assert result.returncode == 1
    assert re.search("FAILED +compile cache +.*a file", result.stdout)


def test_a_cpp_program_finds_the_installed_package_and_trains(tmp_path):
    prefix, example, build = tmp_path / "a préfix", ROOT / "examples" / "cpp", tmp_path / "build"
    succeed("cmake", "--install", ROOT / "build", "--prefix", prefix)
    for name in PROGRAMS:
        assert_explains_itself(prefix / "bin" / name)
    succeed(sys.executable, example / "export_model.py", tmp_path)
    options = f"-DCMAKE_PREFIX_PATH={prefix}", f"-DMODEL={tmp_path}/model.mlir", "-DRANKS=2"
    succeed("cmake", "-S", example, "-B", build, "-G", "Ninja", *options)
    succeed("cmake", "--build", build)
    assert f"{ROOT}/build" not in succeed("ldd", build / "fit_wave", build / "step.so").stdout
    arguments = build / "step.so", tmp_path / "weights.safetensors"
    output = succeed(*torchrun(2), "--no-python", build / "fit_wave", *arguments).stdout
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert losses[-1] < losses[0] / 50


def test_a_bundle_trains_on_a_host_that_has_only_glibc(exported, tmp_path):
    if os.geteuid() != 0:
        pytest.skip("chroot needs root")
    executable, *flags = command_for(exported("mlp"), CASES["mlp"].data(8 * BATCH), 2)
    succeed(*FSDPC, "bundle", executable, "-o", tmp_path / "a bundle")
    tools = [shutil.which(name) for name in ("sh", "dirname", "readlink")]
    of_glibc = r"/\S+/(?:ld-linux\S+|lib(?:c|m|dl|rt|pthread|util)\.so\S+)"
    for path in {"/bin/sh", *tools, *re.findall(of_glibc, succeed("ldd", executable).stdout), flags[1], flags[3]}:
        target = tmp_path / str(path).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    (tmp_path / "proc").mkdir()
    script = 'mount --rbind /proc "$0/proc" && exec chroot "$0" "$@"'
    there = succeed(
        "unshare", "--mount", "sh", "-c", script, tmp_path, f"/a bundle/{executable.name}", *flags, "--steps=3"
    )
    here = succeed(executable, *flags, "--steps=3")
    assert re.findall(r"loss \S+", there.stdout) == re.findall(r"loss \S+", here.stdout) != []
    shutil.rmtree(tmp_path / "a bundle")
