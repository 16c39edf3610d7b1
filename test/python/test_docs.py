"""The manual's commands run, its IR is what they print, and its links lead somewhere."""

import os
import re
import runpy
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

import fsdpc
from programs import BIN, ROOT, run
from tiny_hub import write_model

DOCS = ROOT / "docs"
PATH = os.pathsep.join([str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]])


def follow(page, folder, skipped=()):
    """Runs the page's blocks in turn. The lines of an `mlir` block stand, in order, in what the last one printed."""
    output = ""
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if language == "mlir":
            lines = (re.escape(line.strip()).replace(r"\.\.\.", ".*") for line in code.splitlines())
            pattern = "(?s:.*?)".join(re.sub(r"%\w+", r"%\\w+", line) for line in lines)
            assert re.search(pattern, output), f"{code}\nis not in\n{output}"
        # `tools/dev` starts the tests, and what test_example.py runs.
        elif language != "diff" and not code.startswith(("tools/dev", *skipped)):
            shell = {"sh": ["bash", "-euo", "pipefail"], "python": [sys.executable]}[language]
            result = run(*shell, "-c", code, cwd=folder, env={**os.environ, "PATH": PATH})
            if "from the Hugging Face hub" in result.stderr:
                pytest.skip("the Hugging Face hub cannot be reached")
            assert result.returncode == 0, f"{code}\n{result.stderr}"
            output = result.stdout


@pytest.mark.parametrize("is_full_size", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_the_readme(is_full_size, tmp_path):
    # A folder hides the hub's model of its name. test_plans.py plans a smaller model for a cluster.
    if not is_full_size:
        write_model(tmp_path / "distilbert" / "distilgpt2", 64)
    for name in ("examples", "LICENSE"):
        (tmp_path / name).symlink_to(ROOT / name)
    follow(ROOT / "README.md", tmp_path, () if is_full_size else ("python examples/plan.py",))
    for name in ("tuned/model.safetensors", "trained/model.safetensors", *["plan.html"] * is_full_size):
        assert (tmp_path / name).stat().st_size > 0
    shutil.rmtree(tmp_path)


def test_the_tutorial_goes_through_every_pass(tmp_path):
    follow(DOCS / "tutorial.md", tmp_path)
    declared = "".join(file.read_text() for file in ROOT.glob("passes/*/Passes.td"))
    passes = re.findall(r'Fsdp_Pass<"([\w-]+)">', declared)
    assert passes
    assert [name for name in passes if f"--fsdp-{name}" not in (DOCS / "tutorial.md").read_text()] == []


def test_the_collective_that_the_manual_adds_is_the_tested_one():
    (declaration,) = re.findall(r"```tablegen\n(.*?) *```", (DOCS / "extending.md").read_text(), re.DOTALL)
    assert textwrap.dedent(declaration) in (ROOT / "test" / "extension" / "AllToAll.td").read_text()


def test_the_reference_is_what_tablegen_gives():
    reference = runpy.run_path(str(ROOT / "tools" / "reference.py"))
    for page in reference["PAGES"]:
        assert (DOCS / "reference" / page).read_text() == reference["generate"](page), "run tools/dev format"


def test_the_manual_names_all_of_the_trainer():
    manual = "".join(page.read_text() for page in DOCS.glob("*.md"))
    assert [name for name in vars(fsdpc.Trainer) if name[0] != "_" and not re.search(rf"[`.]{name}\b", manual)] == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
