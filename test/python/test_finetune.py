"""`fsdpc finetune`, run as a user runs it."""

import argparse
import contextlib
import io
import json
import re
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

import fsdpc
from fsdpc._cli import finetune, tuning, tuning_setup
from fsdpc._cli.batch_form import BatchForm, find_batch_form
from fsdpc._cli.long_work import long_work
from fsdpc._cli.samples import Samples, write_samples
from fsdpc._cli.tokenizing import STORED
from fsdpc._native.runtime import NativeTrainer
from fsdpc._support.device import DeviceRequest
from jobs import Job
from models import assert_identical
from places import PLACES
from programs import BIN, ROOT, fail, read_metrics, run, succeed, torchrun
from ranks import run_ranks
from tiny_hub import TEXT, assistant, make_tokenizer, user, write_model

FINETUNE = sys.executable, "-m", "fsdpc", "finetune"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune") / "mes données"
    write_model(folder / "model")
    (folder / "a text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    return folder / "model", "--data", folder / "a text.txt"


def losses_in(folder, key="loss"):
    return [record[key] for record in read_metrics(folder / "metrics.jsonl") if key in record]


def write_chats(path, count):
    """Returns each chat's tokens and labels, spelled out for the template of `tiny_hub`."""
    tokenizer, chats, examples = make_tokenizer(), [], []
    for number in range(count):
        turns = [(f"{number}?", "#" * (1 + number % 4) + str(turn)) for turn in range(1 + number % 2)]
        chats.append([message for question, answer in turns for message in (user(question), assistant(answer))])
        ids, labels = [], []
        for question, answer in turns:
            read, learned = (tokenizer.encode(text) for text in (f"user: {question}</s>assistant: ", f"{answer}</s>"))
            ids, labels = ids + read + learned, labels + [-100] * len(read) + learned
        assert ids == tokenizer.apply_chat_template(chats[-1], return_dict=False)
        examples.append((ids, labels))
    path.write_text(json.dumps([{"messages": chat} for chat in chats]))
    return examples


def loss_alone(model, examples):
    """The mean over the labels of all the examples, each of which is run by itself."""
    logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids, _ in examples])
    return F.cross_entropy(logits, torch.tensor([label for _, labels in examples for label in labels[1:]]))


@pytest.mark.parametrize("flags", [(), ("--lora", 4, "--quantize-frozen", "nf4")], ids=["whole", "qlora"])
@pytest.mark.parametrize("where", ["cuda"])
def test_a_gpu_trains_as_the_cpu_does(where, flags, tmp_path):
    PLACES[where].require(1)
    write_chats(tmp_path / "chats.json", 50)
    flags += "--data", tmp_path / "chats.json", "--ranks", 1, "--steps", 6, "--global-batch", 4, "--precision", "fp32"
    source = write_model(tmp_path / "model", 64)
    for device in ("cpu", where):
        succeed(*FINETUNE, source, *flags, "--device", device, "-o", tmp_path / device, env=PLACES[where].environment)
    for key in ("loss", "validation_loss"):
        assert losses_in(tmp_path / where, key) == pytest.approx(losses_in(tmp_path / "cpu", key), rel=2e-5)


@pytest.mark.parametrize(("size", "mesh"), [(2, ""), (3, ""), (2, "auto"), (4, "tensor=2,context=2"), (6, "context=3")])
@pytest.mark.soak(but="^2-$")
def test_it_trains_as_pytorch_does_on_each_chat_alone_and_tensorboard_reads_it(size, mesh, tmp_path):
    source, examples = write_model(tmp_path / "model", 64), write_chats(tmp_path / "chats.json", 50)
    flags = "--ranks", size, "--steps", 3, "--global-batch", 7, "--batch", 2, "--lr", 1e-3, "--warmup-steps", 1
    flags += ("--mesh", mesh) if mesh else ()
    output = succeed(*FINETUNE, source, "--data", tmp_path / "chats.json", *flags, "-o", tmp_path).stdout
    assert "0 of 50 example(s) are longer than 64 tokens\nstarting" in output

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    optimizer, expected = torch.optim.AdamW(model.parameters(), weight_decay=0), []
    with tempfile.TemporaryFile() as file:
        write_samples([np.array(ids, STORED) for ids, _ in examples], 64, True, file)
        file.flush()
        samples = Samples(file, 64, BatchForm(), 0.05, 0)
        assert samples.held_out.stop < 40

        def examples_in(numbers):
            rows = str(samples.batch(numbers)["input_ids"].tolist())
            return [(ids, labels) for ids, labels in examples if str(ids)[1:-1] in rows]

        for step, lr in enumerate((5e-4, 1e-3, 5e-4)):
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            loss = loss_alone(model, examples_in(samples.from_position(7 * step, 7)))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            expected.append(loss.item())
        held_out = examples_in(samples.held_out)
    assert losses_in(tmp_path) == pytest.approx(expected, rel=2e-6)
    for each in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert losses_in(tmp_path, "validation_loss")[-1] == pytest.approx(loss_alone(each, held_out).item(), rel=2e-6)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("loss")] == list(enumerate(losses_in(tmp_path), 1))


@pytest.mark.soak
def test_after_ctrl_c_it_ends_at_the_same_bits(inputs, tmp_path):
    flags = *inputs, "--steps", 300, "--global-batch", 1, "--validation-share", 0
    with Job((*FINETUNE, *flags, "--ranks", 1, "-o", tmp_path / "a")) as job:
        job.wait_for("step 3/").press_ctrl_c()
        assert job.end() == 130, job.output
        step = int(re.search(r"stopped by a signal after step (\d+)", job.output)[1])
    assert f"resuming after step {step}:" in finetune_here(*flags, "-o", tmp_path / "a")
    finetune_here(*flags, "-o", tmp_path / "b")
    assert_identical(*(load_file(tmp_path / name / "model.safetensors") for name in "ab"))


@pytest.mark.soak
def test_after_ctrl_c_and_a_kill_it_ends_at_the_same_bits(inputs, tmp_path):
    flags = *inputs, "--steps", 300, "--global-batch", 2, "--checkpoint-every", 20, "--validation-share", 0
    command = *FINETUNE, *flags, "--ranks", 2, "-o", tmp_path / "a"
    with Job(command) as job:
        job.wait_for("step 3/").press_ctrl_c()
        assert job.end() == 130, job.output
        step = int(re.search(r"stopped by a signal after step (\d+)", job.output)[1])
    with Job(command) as job:
        job.wait_for(f"resuming after step {step}:").wait_for(f"step {step + 45}/").ranks()
        job.launcher.kill()
        job.end()
    succeed(*command)
    succeed(*torchrun(2), *FINETUNE[1:], *flags, "-o", tmp_path / "b")
    assert_identical(*(load_file(tmp_path / name / "model.safetensors") for name in "ab"))


def finetune_here(*flags):
    """Runs one rank in this process, which saves the seconds that a start takes."""
    parser, handler = argparse.ArgumentParser(), signal.getsignal(signal.SIGTERM)
    finetune.declare(parser)
    options = parser.parse_args([*map(str, flags), "--device=cpu", "--precision=fp32"])
    try:
        with mock.patch("warnings.formatwarning"), contextlib.redirect_stdout(io.StringIO()) as output:
            tuning.tune(options)
    finally:
        signal.signal(signal.SIGTERM, handler)
    return output.getvalue()


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("bloom", {}, "the model lets the examples of a sample affect each other"),
        ("mistral", {"intermediate_size": 8, "num_key_value_heads": 1, "sliding_window": 5}, None),
    ],
)
def test_other_layers_give_the_loss_of_each_chat_alone(kind, settings, reason, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 301, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.5, **sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for each in (model, make_tokenizer()):
        each.save_pretrained(tmp_path / "model")
    examples = write_chats(tmp_path / "a.json", 3)
    flags = "--length", 100, "--steps", 1, "--global-batch", 3, "-o", tmp_path / "out"
    output = finetune_here(tmp_path / "model", "--data", tmp_path / "a.json", *flags)
    assert f"padded to a sample of its own, because {reason}" in output if reason else "3 of 1 samples" in output
    assert losses_in(tmp_path / "out") == pytest.approx([loss_alone(model, examples).item()], rel=2e-6)


def test_a_model_that_branches_on_its_positions_is_padded(tmp_path, monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def checking(self, input_ids, position_ids=None, **others):
        assert position_ids is None or position_ids.min() == 0
        return forward(self, input_ids, position_ids=position_ids, **others)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", checking)
    source, examples = write_model(tmp_path / "model", 64), write_chats(tmp_path / "a.json", 3)
    output = finetune_here(source, "--data", tmp_path / "a.json", "--steps", 1, "--global-batch", 3, "-o", tmp_path)
    assert "because the model cannot be compiled for packed examples" in output
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert losses_in(tmp_path) == pytest.approx([loss_alone(model, examples).item()], rel=2e-6)


def test_a_length_at_which_padding_changes_an_example_is_refused(tmp_path):
    scaling = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [1.0, 4.0], "rope_theta": 1e4}
    sizes = {"vocab_size": 301, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "pad_token_id": 0}
    config = transformers.Phi3Config(
        intermediate_size=4, original_max_position_embeddings=64, rope_parameters=scaling, **sizes
    )
    for each in (transformers.Phi3ForCausalLM(config), make_tokenizer()):
        each.save_pretrained(tmp_path / "model")
    write_chats(tmp_path / "a.json", 3)
    with pytest.raises(fsdpc.Error, match=r"other results than it does alone.*lower --length"):
        finetune_here(tmp_path / "model", "--data", tmp_path / "a.json", "--length", 80, "-o", tmp_path / "out")
    assert find_batch_form(config, 64).packs


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    """Copies a sample of test/formats, and goes there."""
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.copytree(ROOT / "test" / "formats" / name, tmp_path, dirs_exist_ok=True)


def test_a_run_of_version_1_on_a_text_goes_on_where_it_was(stored_run):
    stored_run("finetune-v1")
    Path("other.txt").write_text("Other words than those.")
    with pytest.raises(fsdpc.Error, match="finetuned holds a run with other data"):
        finetune_here("model", "--data", "other.txt", "--steps", 3)
    output = finetune_here("model", "--data", "data.txt", "--steps", 3)
    assert "resuming after step 2: 3 steps on 1 rank(s); 3 of" in output
    assert "new order" not in output
    # Version 1 itself gave this loss for the step.
    assert losses_in(Path("finetuned")) == pytest.approx([2.2142658], rel=2e-6)


def test_a_run_of_version_1_on_chats_keeps_its_share_of_a_pass(stored_run):
    stored_run("finetune-v1-chats")
    # The model as version 1 left it, whose checkpoint is deleted before the new model is written.
    succeed(BIN / "fsdp-ckpt", "export", "finetuned/checkpoints", "-o", "finetuned")
    Path("finetuned/.fsdpc-export").unlink(missing_ok=True)
    before = Path("finetuned/model.safetensors").read_bytes()
    # The sample's last rate shows that its --lr was not this default.
    with mock.patch.dict(tuning._DEFAULT_RECIPE, lr=1e-5), pytest.raises(fsdpc.Error, match="did not store its --lr"):
        finetune_here("model", "--data", "data.jsonl", "--steps", 3)
    output = finetune_here("model", "--data", "data.jsonl", "--steps", 3, "--checkpoint-keep", 1)
    assert Path("finetuned/model.safetensors").read_bytes() != before
    assert "from version 1, which cut its data into other samples. It goes on after 0.75 passes" in output
    assert "it goes on with --lr 5e-05 and --max-grad-norm 1\n" in output
    assert "resuming after step 2: 3 steps" in output


def test_a_run_of_version_2_resumes_on_another_day_but_not_with_other_data_or_another_model(stored_run):
    """The sample was started in 2001, and its chat template writes something else in any other year."""
    stored_run("finetune-v2")
    Path("other.jsonl").write_text(Path("data.jsonl").read_text().replace('"weight": 0', '"weight": 1'))
    with pytest.raises(fsdpc.Error, match="finetuned holds a run with other data"):
        finetune_here("model", "--data", "other.jsonl", "--steps", 3)
    shutil.copytree("model", "other")
    save_file(
        {name: each + 1 for name, each in load_file("model/model.safetensors").items()}, "other/model.safetensors"
    )
    with pytest.raises(fsdpc.Error, match="finetuned holds a run with another model"):
        finetune_here("other", "--data", "data.jsonl", "--steps", 3)
    shutil.copy("model/model.safetensors", "other")
    Path("other/config.json").write_text(Path("model/config.json").read_text().replace("silu", "relu"))
    with pytest.raises(fsdpc.Error, match="finetuned holds a run with another hidden_act in"):
        finetune_here("other", "--data", "data.jsonl", "--steps", 3)
    Path("finetuned/chat_template.jinja").write_text("edited")
    with mock.patch.object(tuning_setup, "_CheckedTrainer", wraps=tuning_setup._CheckedTrainer) as trainer:
        output = finetune_here("model", "--data", "data.jsonl", "--steps", 3)
    assert "resuming after step 2: 3 steps on 1 rank(s); 3 of" in output
    assert "new order" not in output
    # The sample was started with --lr 0.01 --warmup-steps 3 --weight-decay 0.1 --max-grad-norm 0.5
    # --checkpoint-keep 1.
    assert [path.name for path in Path("finetuned/checkpoints").glob("step-*")] == ["step-00000003"]
    assert losses_in(Path("finetuned"), "lr") == pytest.approx([0.01 * 3 / 4])
    assert trainer.call_args.args[1].param_groups[0]["weight_decay"] == 0.1
    assert trainer.call_args.kwargs["max_grad_norm"] == 0.5
    assert Path("finetuned/chat_template.jinja").read_text() == "edited"
    assert Path("finetuned/tokenizer.json").exists()


def test_a_resume_keeps_the_duration_and_a_flag_ignores_a_key(stored_run):
    stored_run("finetune-v2")
    records = [json.loads(line) | {"system": 1} for line in Path("data.jsonl").read_text().splitlines()]
    Path("other.json").write_text(json.dumps(records))
    assert "resuming after step 2: 2 steps" in finetune_here("model", "--data", "other.json", "--ignore-key", "system")


def test_a_run_keeps_its_optimizer(inputs, tmp_path):
    flags = *inputs, "-o", tmp_path, "--length", 16, "--global-batch", 1
    finetune_here(*flags, "--steps", 1, "--optimizer", "adamw8bit")
    assert "resuming after step 1" in finetune_here(*flags, "--steps", 2)
    assert "adamw8bit group" in succeed(BIN / "fsdp-ckpt", "inspect", tmp_path / "checkpoints").stdout
    with pytest.raises(fsdpc.Error, match="holds a run with --optimizer adamw8bit"):
        finetune_here(*flags, "--steps", 3, "--optimizer", "adamw")


def work_for_long(rank, _size):
    job = NativeTrainer(DeviceRequest(torch.device("cpu"), "auto", False, False, False), 2, 0)
    with long_work(job, "a test"):
        time.sleep(3 * rank)
    return job.exchange_json(rank)


def test_long_work_on_one_rank_is_no_timeout():
    assert run_ranks(2, work_for_long) == [[0, 1]] * 2


@pytest.mark.soak
def test_a_bad_line_is_reported_once(inputs, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a"}) + "\nnonsense\n")
    message = fail(*FINETUNE, inputs[0], "--data", tmp_path / "a.jsonl", "--ranks", 2, "-o", tmp_path / "out")
    assert re.fullmatch(r"fsdpc: error: \S+a.jsonl, line 2 is not JSON: [^\n]*\n", message)


def test_it_never_overwrites_a_model(inputs, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(fsdpc.Error, match="holds a model, which the result would overwrite"):
        finetune_here(*inputs, "-o", tmp_path)


@pytest.mark.soak
def test_a_model_from_the_hub(inputs, tmp_path):
    flags = "--steps", 3, "--length", 32, "--global-batch", 2, "-o", tmp_path
    result = run(*FINETUNE, "distilbert/distilgpt2", *inputs[1:], *flags)
    if "from the Hugging Face hub" in result.stderr:
        pytest.skip("the Hugging Face hub cannot be reached")
    assert result.returncode == 0, result.stderr
    before, after = losses_in(tmp_path, "validation_loss")
    assert after < before < 7
    shutil.rmtree(tmp_path)
