"""Every model type of the installed libraries trains for one step as in PyTorch, or is refused with its line."""

import dataclasses
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from census import report
from census.catalog import subjects_of
from census.compare import differences
from census.examine import examine, prepare
from census.isolation import examine_isolated
from census.subject import CRASHED, HOLDS, KINDS, NOT_BUILT, REFUSED, WRONG, Subject

# A new release of a library may bring types that the census cannot shrink, but must not empty a kind.
MINIMUM_BUILT = 0.8


@pytest.mark.soak
@pytest.mark.parametrize("kind", KINDS)
def test_the_model_types_of_a_kind_train_as_in_pytorch(kind, tmp_path):
    # The census forks, which a process that has run other tests cannot do safely.
    command = sys.executable, "-m", "census", "--kind", kind, "--json", tmp_path / "census.json"
    run = subprocess.run(command, cwd=Path(__file__).parent, check=False)
    findings = report.load(tmp_path / "census.json")

    assert len(findings) == len(subjects_of(kind))
    assert [report.line(each) for each in findings if each.outcome in (CRASHED, WRONG)] == []
    refused = [each for each in findings if each.outcome == REFUSED]
    assert [report.line(each) for each in refused if not (each.names_line and each.names_remedy)] == []
    assert report.share_that_holds(findings) >= (0.98 if kind == "causal" else 0.9)
    assert sum(each.outcome != NOT_BUILT for each in findings) >= MINIMUM_BUILT * len(findings)
    assert run.returncode == 0


def subject_named(kind, name):
    return next(subject for subject in subjects_of(kind) if subject.name == name)


def test_a_model_type_holds_and_is_reported(tmp_path):
    finding = examine(subject_named("causal", "llama"))
    assert finding.outcome == HOLDS, finding.message
    report.save([finding], tmp_path / "census.json")
    assert "100.0%" in report.table(report.load(tmp_path / "census.json"))


def test_a_gradient_that_is_off_by_a_percent_is_wrong_unless_it_is_only_rounding():
    workload, _, batch, expected = prepare(subject_named("masked", "bert"))
    changes = {name: 1.01 * change for name, change in expected.changes.items()}
    found = differences(dataclasses.replace(expected, changes=changes), expected, workload, batch)
    unnoticed = [name for name in changes if not any(f" {name} " in line for line in found)]
    assert unnoticed == [name for name in changes if name.endswith("key.bias")]


def test_a_signal_or_a_hang_is_a_crash_once_pytorch_has_trained_the_model():
    def die(subject, on_built):
        if subject.name != "early":
            on_built()
        if subject.name == "hang":
            time.sleep(60)
        os.kill(os.getpid(), signal.SIGKILL)

    subjects = [Subject("causal", name, None) for name in ("early", "late", "hang")]
    outcomes = {each.name: each.outcome for each in examine_isolated(die, subjects, jobs=3, timeout_seconds=1)}
    assert outcomes == {"early": NOT_BUILT, "late": CRASHED, "hang": CRASHED}
