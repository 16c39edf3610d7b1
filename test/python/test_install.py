"""fsdpc outside its checkout: installed by CMake or by pip, and as a bundled executable."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import transformers

import fsdpc
from models import BATCH, CASES
from programs import BIN, ROOT, fail, run, succeed, torchrun
from runs import command_for
from tiny_hub import TEXT, write_model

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


@pytest.mark.soak
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_gives_all_that_finetuning_needs(source, tmp_path):
    """The git URL installs the last commit."""
    if os.geteuid() != 0:
        pytest.skip("hiding the checkout needs root")
    programs = tmp_path / "an environment" / "bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    if source == "wheel":
        subprocess.run([ROOT / "tools" / "dev", "wheel", tmp_path], check=True, stdout=subprocess.DEVNULL)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", package], check=True)

    hidden = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', ROOT
    write_model(tmp_path / "model")
    (tmp_path / "text").write_text(TEXT)
    for name in ("fsdpc", *PROGRAMS):
        assert_explains_itself(*hidden, programs / name)
    print(succeed(*hidden, programs / "fsdpc", "doctor", cwd=tmp_path).stdout)
    succeed(*hidden, programs / "fsdpc", "finetune", "model", "--data", "text", "--steps", 4, cwd=tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "finetuned")
    shutil.copytree(ROOT / "test" / "formats" / "model-v1", tmp_path / "export")
    succeed(*hidden, programs / "fsdp-compile", "export/model.mlir", cwd=tmp_path)
    assert_explains_itself(*hidden, tmp_path / "train")
    shutil.rmtree(programs.parent)
