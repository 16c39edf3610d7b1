"""`fsdpc finetune` with an adapter, a quantised base, and little memory."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fsdpc
from fsdpc._native.runtime import NativeTrainer
from models import gpt2
from programs import fail, succeed
from test_finetune import FINETUNE, finetune_here, loss_alone, losses_in, write_chats
from tiny_hub import make_tokenizer, write_model

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def load(folder, **quantizing):
    settings = {"quantization_config": transformers.BitsAndBytesConfig(**quantizing)} if quantizing else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **settings)


def start(folder, make_model=lambda folder: write_model(folder, 64)):
    """The flags of a run in which each step takes all of the data, and that data."""
    make_model(folder / "model")
    examples = write_chats(folder / "chats.json", 2)
    data = "--data", folder / "chats.json", "--length", 64, "--global-batch", 2, "--lr", 0.03, "--warmup-steps", 0
    return (folder / "model", *data, "-o", folder / "out"), examples


def next_loss(folder, flags):
    """That of the step after the last, which is the trained model's."""
    finetune_here(*flags, "--steps", len(losses_in(folder / "out")) + 1)
    return losses_in(folder / "out")[-1]


@pytest.mark.parametrize("ranks", [None, pytest.param(3, marks=pytest.mark.soak)])
def test_peft_loads_the_adapter_and_the_merged_model_gives_the_same_loss(ranks, tmp_path):
    flags, examples = start(tmp_path)
    flags = *flags, "--lora", 3, "--quantize-frozen", "nf4"
    if ranks:
        succeed(*FINETUNE, *flags, "--steps", 3, "--merge", "--ranks", ranks)
    else:
        finetune_here(*flags, "--steps", 3, "--merge")
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "model", **NF4), tmp_path / "out")
    theirs = [loss_alone(model, examples).item() for model in (adapted, load(tmp_path / "out" / "merged"))]
    (checkpoint, *_) = (tmp_path / "out" / "checkpoints").glob("step-*/rank-00000.safetensors")
    assert all("lora_" in key for key in load_file(checkpoint) if "weight" in key)
    assert theirs == pytest.approx([next_loss(tmp_path, flags)] * 2, rel=2e-6)
    assert theirs[0] < losses_in(tmp_path / "out")[0] - 0.05

    for other, reason in (
        (flags[:-4], "--lora 3"),
        (flags[:-2], "--quantize-frozen nf4"),
        ((*flags, "--lora-alpha", 1), "--lora-alpha 6"),
        ((*flags, "--lora-targets", "q_proj"), "--lora-targets all-linear"),
    ):
        with pytest.raises(fsdpc.Error, match=f"holds a run with {reason}"):
            finetune_here(*other)
    save_file({"mine": torch.ones(1)}, tmp_path / "out" / "adapter_model.safetensors")
    with pytest.raises(fsdpc.Error, match=r"adapter_model.safetensors is not from fsdpc finetune"):
        finetune_here(*flags)


def write_gpt2(folder):
    torch.manual_seed(0)
    model = gpt2(layers=1)
    model.resize_token_embeddings(301)
    model.transformer.wpe, model.config.n_positions = torch.nn.Embedding(64, 35), 64
    for each in (model, make_tokenizer()):
        each.save_pretrained(folder)


@pytest.mark.soak
@pytest.mark.parametrize("targets", ["all-linear", "c_attn, lm_head", "wte"])
def test_transposed_and_tied_layers_merge(targets, tmp_path):
    flags, examples = start(tmp_path, write_gpt2)
    flags = *flags, "--lora", 2, "--lora-targets", targets
    finetune_here(*flags, "--steps", 2)
    finetune_here(*flags, "--merge")
    (tmp_path / "out" / "merged" / "README.md").write_text("mine")
    finetune_here(*flags, "--merge")
    assert (tmp_path / "out" / "merged" / "README.md").read_text() == "mine"
    models = peft.PeftModel.from_pretrained(load(tmp_path / "model"), tmp_path / "out"), load(tmp_path / "out/merged")
    theirs = [loss_alone(model, examples).item() for model in models]
    assert theirs == pytest.approx([next_loss(tmp_path, flags)] * 2, rel=2e-6)


@pytest.mark.soak
def test_a_base_that_comes_quantised_stays_as_it_is(tmp_path):
    flags, examples = start(tmp_path)
    quantized = load(tmp_path / "model", **NF4, llm_int8_skip_modules=["lm_head", "model.layers.0.mlp"])
    for each in (quantized, make_tokenizer()):
        each.save_pretrained(tmp_path / "nf4")
    flags = tmp_path / "nf4", *flags[1:], "--steps", 1
    for more in (["--lora", 2], []):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        finetune_here(*flags, *more)
        assert losses_in(tmp_path / "out") == pytest.approx([loss_alone(quantized, examples).item()], rel=2e-6)
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())
    with pytest.raises(fsdpc.Error, match="is quantised already, to nf4; leave --quantize-frozen out"):
        finetune_here(*flags, "-o", tmp_path / "other", "--lora", 2, "--quantize-frozen", "int8")


def write_mixtral(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=301, num_hidden_layers=1, num_local_experts=3, **sizes)
    for each in (transformers.MixtralForCausalLM(config), make_tokenizer()):
        each.save_pretrained(folder)


@pytest.mark.soak
def test_experts_are_quantised_and_merge(tmp_path):
    flags, examples = start(tmp_path, write_mixtral)
    flags = *flags, "--lora", 2, "--quantize-frozen", "nf4"
    finetune_here(*flags, "--steps", 2, "--merge")
    manifest = json.loads((tmp_path / "out/checkpoints/step-00000002/manifest.json").read_text())
    assert sum(len(each["quantized"]["shape"]) == 3 for each in manifest["parameters"] if "quantized" in each) == 2
    merged = loss_alone(load(tmp_path / "out" / "merged"), examples).item()
    assert merged == pytest.approx(next_loss(tmp_path, flags), rel=2e-6)


@pytest.mark.soak
def test_a_run_goes_on_in_another_precision_and_on_other_ranks(tmp_path):
    flags, examples = start(tmp_path)
    flags = *flags, "--lora", 2, "--quantize-frozen", "int8"
    finetune_here(*flags, "--steps", 2)
    more = "--precision", "bf16", "--ranks", 2, "--offload-to", tmp_path, "--merge"
    assert "resuming after step 2" in succeed(*FINETUNE, *flags, "--steps", 3, *more).stdout
    merged = loss_alone(load(tmp_path / "out" / "merged"), examples).item()
    assert merged == pytest.approx(next_loss(tmp_path, flags), rel=2**-8)


def write_wide_model(folder):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    for each in (transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=301, **sizes)), make_tokenizer()):
        each.save_pretrained(folder)


@pytest.mark.soak
def test_a_job_that_does_not_fit_names_flags_with_which_it_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(NativeTrainer, "spare_bytes", lambda *_, **__: 150 << 20)
    flags = *start(tmp_path, write_wide_model)[0], "--steps", 1
    with pytest.raises(fsdpc.Error, match=r"a memory budget of 150.0 MiB cannot be met") as refusal:
        finetune_here(*flags)
    remedies = str(refusal.value).partition("It fits with any one of these:\n")[2].splitlines()
    assert {"  --offload-to DIR", "  --lora 16 --quantize-frozen nf4"} <= set(remedies)
    for number, remedy in enumerate(remedies):
        finetune_here(*flags, *remedy.replace("DIR", str(tmp_path)).split(), "-o", tmp_path / str(number))
    assert "No flag makes it fit" in fail(*FINETUNE, *flags, "--memory-budget", "1MiB", "--lora", 1, "--ranks", 2)


def test_flags_that_do_nothing_or_match_nothing_are_refused(tmp_path):
    flags, _ = start(tmp_path)
    with pytest.raises(fsdpc.Error, match="the model has no layer named 'v_prjo'"):
        finetune_here(*flags, "--lora", 2, "--lora-targets", "q_proj,v_prjo")
    assert "--quantize-frozen needs --lora" in fail(*FINETUNE, *flags, "--quantize-frozen", "nf4")
