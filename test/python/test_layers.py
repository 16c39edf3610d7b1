"""Code depends only on its own layer and on those below it, in both languages."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# Each list starts at the bottom. The folders within one entry may not use each other.
RUNTIME = ["include", "support", "device", "comm", "state", "exec", "checkpoint", "data", "api", "train"]
COMPILER = [
    "schema",
    "dialects/compute",
    "dialects/fsdp planner",
    "passes",
    "passes/analysis",
    "passes/kernels",
    "passes/specialize passes/optimize passes/partition passes/shard passes/schedule passes/verify passes/lower",
    "compiler",
]
PYTHON = [
    "errors",
    "_support",
    "_native",
    "_model",
    "_capture",
    "_compile",
    "_state _sharded",
    "_frontends optim",
    "_cli lightning",
]


def violations(edges, layers, prefix=""):
    """The pairs of a path and a path that it uses which run upward, sideways or out of the layers."""
    heights = {prefix + folder: height for height, entry in enumerate(layers) for folder in entry.split()}

    def folder_of(path):
        return max((folder for folder in heights if f"{path}/".startswith(f"{folder}/")), key=len, default=None)

    def is_allowed(user, used):
        return None not in (user, used) and (user == used or heights[user] > heights[used])

    return [(user, used) for user, used in edges if not is_allowed(folder_of(user), folder_of(used))]


def includes(*folders):
    for file in sorted(file for folder in folders for file in (ROOT / folder).rglob("*")):
        if file.suffix in (".h", ".cpp", ".cu"):
            for used in re.findall(r'^#include "((?!mlir/|llvm/|lld/|fsdpc/)[^"]+)"', file.read_text(), re.MULTILINE):
                yield str(file.relative_to(ROOT)), used


def imports():
    package = ROOT / "python" / "fsdpc"
    modules = {".".join(file.relative_to(package.parent).with_suffix("").parts): file for file in package.rglob("*.py")}
    for module, file in sorted(modules.items()):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                names = [
                    f"{source}.{name.name}" if f"{source}.{name.name}" in modules else source for name in node.names
                ]
            else:
                names = [name.name for name in node.names] if isinstance(node, ast.Import) else []
            yield from ((module.replace(".", "/"), n.replace(".", "/")) for n in names if n.split(".")[0] == "fsdpc")


def test_runtime():
    assert violations(includes("runtime"), ["schema", *(f"runtime/{folder}" for folder in RUNTIME)]) == []


def test_compiler():
    assert violations(includes("schema", "dialects", "planner", "passes", "compiler"), COMPILER) == []


def test_python():
    assert violations(imports(), [*PYTHON, "__init__ __main__"], "fsdpc/") == []


def test_no_python_module_imports_itself_through_others():
    sorter = graphlib.TopologicalSorter()
    for user, used in imports():
        sorter.add(user, used)
    assert "fsdpc/_frontends/trainer" in list(sorter.static_order())


# The names of optimizers, and the keys of their state and of their own settings.
OPTIMIZER_WORDS = re.compile(
    r"adam|sgd|muon|rmsprop|rprop|adagrad|adadelta|adafactor|shampoo|\blion\b|\blamb\b|newton.?schulz|orthogonal"
    r"|exp_avg|momentum|nesterov|amsgrad|dampening|beta[12]|weight_?decay|ns_steps|\"master\"",
    re.IGNORECASE,
)
KNOW_OPTIMIZERS = ["runtime/checkpoint/Migration.cpp", "runtime/train/Options.cpp"]


def test_only_migrations_and_flags_know_an_optimizer():
    files = [file for folder in ("runtime", "schema", "dialects") for file in (ROOT / folder).rglob("*.*")]
    found = {str(file.relative_to(ROOT)): OPTIMIZER_WORDS.findall(file.read_text()) for file in files}
    assert sorted(name for name, words in found.items() if words) == KNOW_OPTIMIZERS


@pytest.mark.parametrize(
    "edge",
    [
        ("passes/analysis/Calls.cpp", "passes/lower/Manifest.h"),
        ("passes/shard/PadSegments.cpp", "passes/optimize/FuseLoss.cpp"),
        ("planner/Plan.cpp", "runtime/exec/Executor.h"),
    ],
)
def test_a_planted_dependency_is_found(edge):
    assert violations([edge, ("compiler/Compile.cpp", "passes/Passes.h")], COMPILER) == [edge]
