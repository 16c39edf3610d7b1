import atexit
import functools
import gc
import os
import re
import sys

import pytest

import fsdpc
from fsdpc._compile.compiler import compile_library
from models import BATCH, CASES
from programs import ROOT

# The tests of GPU kernels read programs and machine code as the benchmark of instructions does.
sys.path.append(str(ROOT / "benchmarks"))


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the long tests in place of the others")


def pytest_collection_finish():
    # The imported libraries stay, so no later collection of garbage need look at them.
    gc.freeze()
    atexit.register(gc.unfreeze)


def is_long(item):
    return any(
        "but" not in mark.kwargs or not re.search(mark.kwargs["but"], item.callspec.id)
        for mark in item.iter_markers("soak")
    )


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if is_long(item) != config.getoption("soak")]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    # The workers of xdist have their folders side by side, and share one compile cache.
    own = tmp_path_factory.getbasetemp()
    os.environ["FSDPC_CACHE_DIR"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled")
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Case name -> the folder into which it has been exported."""

    @functools.cache
    def export(name):
        case, folder = CASES[name], tmp_path_factory.mktemp(name)
        fsdpc.export(*case.build(), case.data(BATCH), folder, case.loss_fn, precision="fp32")
        return folder

    return export


@pytest.fixture
def programs(monkeypatch):
    """The text of each program that is traced. Only a new one costs a compilation."""
    texts = []
    monkeypatch.setattr(
        "fsdpc._compile.programs.compile_library", lambda text, f: texts.append(text) or compile_library(text, f)
    )
    return texts
