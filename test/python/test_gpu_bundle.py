"""The bundle's stages end in time, whatever their commands do, and its race runs."""

import os
import re
import sys
import time

import psutil
import pytest

from places import PLACES
from programs import ROOT, succeed

sys.path.append(str(ROOT))
from tools.gpu_bundle.watch import Outcome, Watcher

TESTS = """
import os, sys, time
for name in sys.argv[1:]:
    print(name, flush=True)
    if name == "hangs":
        time.sleep(1000)
    if name == "crashes":
        os._exit(3)
    print("ok", flush=True)
"""


@pytest.fixture
def watcher(tmp_path):
    return Watcher(tmp_path, os.environ, tmp_path / "log", time.monotonic() + 100, silence_seconds=2)


def test_the_tests_after_a_hang_and_a_crash_still_run(watcher):
    names = ["first", "hangs", "hangs-not", "crashes", "last"]
    assert watcher.run_tests(names, lambda rest: (sys.executable, "-c", TESTS, *rest)) == Outcome.HUNG
    text = watcher.log.read_text()
    assert [word for word in text.splitlines() if word in names] == names
    assert text.count("ok\n") == 3
    assert 'File "<string>", line 6' in text


def test_a_command_that_keeps_printing_ends_at_the_deadline_with_its_children(watcher):
    watcher.deadline = time.monotonic() + 1
    script = "(trap '' ABRT; exec sleep 1000) & echo $!; while echo; do sleep 0.1; done"
    assert watcher.run("sh", "-c", script) == Outcome.LATE
    child = int(watcher.log.read_text().split()[0])
    assert not psutil.wait_procs([psutil.Process(child)] if psutil.pid_exists(child) else [], timeout=30)[1]


def test_the_race_trains_on_the_standin():
    """The same capture, precision and target as on a GPU, where a fault of the compiler could not be fixed."""
    place = PLACES["standin"]
    place.require(1)
    race = sys.executable, ROOT / "benchmarks" / "gpu.py", "--size=tiny", "--systems=fsdpc", "--time-limit=200"
    first, last = re.search(r"loss (\S+) to (\S+)", succeed(*race, env=place.environment).stdout).groups()
    assert float(last) < float(first)
