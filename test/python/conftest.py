import functools
import os

import pytest

import fsdpc
from models import BATCH, CASES


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the long tests in place of the others")


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if bool(item.get_closest_marker("soak")) != config.getoption("soak")]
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
