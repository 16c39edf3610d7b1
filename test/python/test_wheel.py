"""The wheel and the git URL, for a user without root on another Linux, beside the PyTorch that is there already."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from programs import ROOT
from tiny_hub import TEXT, write_model

pytestmark = pytest.mark.soak
sys.path.append(str(ROOT))
packages = pytest.importorskip("tools.wheel.packages", reason="it needs py-rattler")
OLDEST, NEWEST = packages.RELEASES[0], packages.RELEASES[-1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """FSDPC_TEST_WHEEL names one that has been built already."""
    if "FSDPC_TEST_WHEEL" in os.environ:
        return Path(os.environ["FSDPC_TEST_WHEEL"])
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([ROOT / "tools" / "dev", "wheel", folder], check=True, stdout=subprocess.DEVNULL)
    return next(folder.glob("*.whl"))


@pytest.fixture
def linux(tmp_path):
    from other_linux import OtherLinux

    if os.geteuid() != 0:
        pytest.skip("entering another root file system needs root")
    linux = OtherLinux(tmp_path / "root")
    write_model(linux.path("/home/user/model"))
    linux.path("/home/user/text").write_text(TEXT)
    shutil.copytree(ROOT / "test" / "formats" / "model-v1", linux.path("/home/user/export"))
    linux.give("/home/user")
    linux.run("python", "-m", "venv", "an environment")
    yield linux
    shutil.rmtree(linux.root)


def program(name):
    return f"/home/user/an environment/bin/{name}"


def install(linux, *arguments, **variables):
    linux.run(program("pip"), "install", "--quiet", "--no-compile", "--no-cache-dir", *arguments, **variables)


def assert_trains(linux, release, **variables):
    report = linux.run(program("fsdpc"), "doctor", **variables)
    print(report)
    assert f"torch {release}" in report
    assert re.search("ok +oneDNN.*ok +CUDA and NCCL", report, re.DOTALL)
    flags = "--data", "text", "--steps", 4, "--ranks", 2
    linux.run(program("fsdpc"), "finetune", "model", *flags, **variables)
    transformers.AutoModelForCausalLM.from_pretrained(linux.path("/home/user/finetuned"))
    assert "fsdp.all_gather" in linux.run(program("fsdp-opt"), "export/model.mlir", "--fsdp-pipeline=world-size=2")
    # An executable needs neither Python nor its variables.
    for target in ("cpu", "cuda"):
        linux.run(program("fsdp-compile"), "export/model.mlir", f"--target={target}", "-o", target, **variables)
        assert "--checkpoint-dir" in linux.run(f"./{target}", "--help")


@pytest.mark.parametrize("release", packages.RELEASES)
def test_the_wheel_trains_beside_each_release(release, wheel, linux):
    # The oldest lies outside the environment, as a cluster's module does.
    module = {"PYTHONPATH": "/home/user/a module"} if release == OLDEST else {}
    install(linux, f"torch=={release}", *(["--target", module["PYTHONPATH"]] if module else []))
    shutil.copy(wheel, linux.path("/tmp"))
    install(linux, f"/tmp/{wheel.name}", **module)
    assert any(linux.path("/home/user/an environment").glob("lib/*/site-packages/torch")) == (not module)
    assert_trains(linux, release, **module)


def test_the_git_url_builds_for_the_torch_that_is_there(linux):
    """It installs the last commit."""
    subprocess.run(["git", "clone", "--quiet", "--no-hardlinks", ROOT, linux.path("/home/user/fsdpc")], check=True)
    linux.give("/home/user/fsdpc")
    install(linux, f"torch=={NEWEST}")
    install(linux, "git+file:///home/user/fsdpc")
    runtimes = linux.path("/home/user/an environment").glob(
        "lib/python3.??/site-packages/fsdpc/_prebuilt/lib/fsdpc/torch-*"
    )
    assert [folder.name for folder in runtimes] == [f"torch-{NEWEST}"]
    assert_trains(linux, NEWEST)
