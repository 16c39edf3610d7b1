"""The example behind `tools/dev train`."""

import os
import re
import sys

import pytest

from programs import ROOT, fail, read_metrics, run, succeed

EXAMPLE = sys.executable, ROOT / "examples" / "finetune.py"
NO_HUB = "cannot load distilbert/distilgpt2 from the Hugging Face hub"


def held_out_losses(output):
    return tuple(map(float, re.search(r"transformers: (\S+) before, (\S+) after", output).groups()))


def test_fine_tunes_distilgpt2(tmp_path):
    result = run(*EXAMPLE, "--steps", 6, "--length", 64, "--output", tmp_path)
    if NO_HUB in result.stderr:
        pytest.skip("the Hugging Face hub cannot be reached")
    assert result.returncode == 0, result.stderr
    before, after = held_out_losses(result.stdout)
    assert after < before < 4.5


def test_without_the_hub_it_names_an_option_that_works_offline(tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    message = fail(*EXAMPLE, "--output", tmp_path, env=offline)
    assert NO_HUB in message
    assert "--from-scratch" in message

    (tmp_path / "a text.txt").write_text((ROOT / "LICENSE").read_text(), encoding="utf-8-sig", newline="\r\n")
    output = succeed(*EXAMPLE, tmp_path / "a text.txt", "--from-scratch", "--output", tmp_path, env=offline).stdout
    before, after = held_out_losses(output)
    losses = [record["loss"] for record in read_metrics(tmp_path / "metrics.jsonl")]
    assert after < before - 1
    assert losses[-1] < losses[0] - 1
