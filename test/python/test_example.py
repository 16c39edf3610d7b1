"""The examples, run as their docstrings say."""

import os
import re
import sys

import pytest
import transformers

from programs import ROOT, fail, read_metrics, run, succeed, torchrun
from tiny_hub import write_model

EXAMPLE = sys.executable, ROOT / "examples" / "finetune.py"
NO_HUB = "cannot load distilbert/distilgpt2 from the Hugging Face hub"


def held_out_losses(output):
    return tuple(map(float, re.search(r"transformers: (\S+) before, (\S+) after", output).groups()))


@pytest.mark.soak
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


def on_two_ranks(name, *arguments):
    result = run(*torchrun(2), ROOT / "examples" / name, *arguments)
    if "from the Hugging Face hub" in result.stderr:
        pytest.skip("the Hugging Face hub cannot be reached")
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.soak
def test_pretrains_a_llama_and_resumes_on_other_ranks(tmp_path):
    example = sys.executable, ROOT / "examples" / "pretrain.py", "--length", 32, "--output", tmp_path
    succeed(*example, "--steps", 15)
    assert "resuming after step 15" in succeed(*example, "--steps", 30, "--ranks", 3, "--precision", "bf16").stdout
    records = read_metrics(tmp_path / "metrics.jsonl")
    assert records[-1]["validation_loss"] < records[14]["validation_loss"] < records[0]["loss"] - 1
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.num_hidden_layers == 4


@pytest.mark.soak
def test_peft_loads_the_adapter(tmp_path):
    output = on_two_ranks(
        "lora.py", "--model", "distilbert/distilgpt2", "--steps", 4, "--length", 48, "--output", tmp_path
    )
    before, after, in_peft = map(float, re.search(r"(\S+) before, (\S+) after, (\S+) in PEFT", output).groups())
    assert after < before
    assert in_peft == pytest.approx(after, abs=2e-4)
    assert len(set(re.findall(r"shape (.*)", output))) > 1


@pytest.mark.soak
def test_the_classifier_gains_from_its_unfrozen_backbone(tmp_path):
    output = on_two_ranks("classify.py", "--steps", 40, "--unfreeze-after", 5, "--output", tmp_path)
    accuracies = list(map(float, re.findall(r"accuracy (\S+)", output)))
    assert accuracies[-1] > max(accuracies[0], 0.5)


@pytest.mark.soak
def test_the_student_nears_its_teacher(tmp_path):
    output = on_two_ranks("distill.py", "--steps", 3, "--length", 16, "--layers", 1, "--output", tmp_path)
    before, after = map(float, re.search(r"(\S+) before, (\S+) after", output).groups())
    assert after < before
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).config.num_hidden_layers == 1


@pytest.mark.parametrize("is_full_size", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_fine_tunes_and_then_tunes_to_preferences_with_trl(is_full_size, tmp_path):
    small = ["--model", write_model(tmp_path / "tiny", positions=64), "--steps", 2]
    output = on_two_ranks("preferences.py", "--output", tmp_path / "out", *([] if is_full_size else small))
    losses = [tuple(map(float, pair)) for pair in re.findall(r"held-out loss (\S+) before, (\S+) after", output)]
    assert len(losses) == 2
    assert all(after < before for before, after in losses[: 1 + is_full_size])
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "llama"
