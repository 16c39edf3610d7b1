"""Quantised frozen weights have bitsandbytes' values, and train as PyTorch does on those."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fsdpc
from models import (
    BATCH,
    FrozenWeights,
    assert_identical,
    dealt,
    llama,
    numbers,
    oracle_on_ranks,
    tokens,
)
from places import PLACES
from plans import plan_of
from programs import BIN, fail, succeed
from ranks import run_ranks
from runs import assert_same_run, run_executable, train
from zoo import ZOO

STEPS = 3
LORA = ZOO["lora"]


def from_bitsandbytes(weight, form):
    from bitsandbytes import functional

    if form == "int8":
        codes, scales, _ = functional.int8_vectorwise_quant(weight)
        return functional.int8_vectorwise_dequant(codes, scales).to(weight.dtype)
    codes, state = functional.quantize_4bit(weight, compress_statistics=form == "nf4", quant_type="nf4")
    return functional.dequantize_4bit(codes, state).view_as(weight)


@torch.no_grad()
def dequantized(model, form):
    for name, weight in model.named_parameters():
        if ".layers." in name and weight.dim() == 2 and not weight.requires_grad:
            weight.copy_(from_bitsandbytes(weight, form))
    return model


def read_values(_rank, _size, form, dtype, options):
    torch.manual_seed(0)
    model, batch = FrozenWeights(dtype), {"x": torch.ones(1)}
    given = copy.deepcopy(list(model.layers))
    optimizer = torch.optim.SGD([model.scale])
    trainer = fsdpc.Trainer(model, optimizer, batch, model.loss, quantize_frozen={"layers": form}, **options)
    stored = [tensor for key, tensor in trainer.state_dict().items() if key != "scale"]
    return given, stored, [tensor.cpu() for tensor in trainer.predict(batch)]


@pytest.mark.parametrize(("size", "where"), [(1, "stress"), (3, "stress"), (1, "standin")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["nf4", "nf4-single", "int8"])
@pytest.mark.soak(but="nf4-torch.bfloat16-3|int8-torch.float32-1-stress")
def test_the_values_are_those_of_bitsandbytes(form, dtype, size, where):
    place = PLACES[where]
    place.require(size)
    given, stored, computed = run_ranks(size, read_values, form, dtype, place.options, variables=place.variables)[-1]
    assert_identical(stored, [from_bitsandbytes(weight.detach(), form) for weight in given])
    assert_identical(computed, stored)


def train_adapter(rank, size, folder, options):
    steps = dealt(LORA.data(STEPS * size * BATCH), STEPS, size)
    trainer, curve = train(rank, LORA, steps[:-1], **options)
    trainer.save(folder, trainable_only=size > 1)
    last, weights = numbers(trainer.step(steps[-1][rank])), trainer.state_dict()
    trainer.load(folder)
    assert numbers(trainer.step(steps[-1][rank])) == last
    trainer.load_state_dict(weights)
    assert_identical(trainer.state_dict(), weights)
    return [*curve, last], weights


@pytest.mark.parametrize(
    ("size", "form", "where", "options"),
    [
        (1, "nf4", "stress", {}),
        (2, "nf4", "stress", {"layout": "per_param"}),
        (3, "nf4", "stress", {"max_grad_norm": 0.1}),
        (2, "int8", "stress", {"strategy": "no_shard"}),
        (3, "int8", "stress", {"pins": {"*": {"weights": "disk", "recompute": "all"}}}),
        (2, "nf4", "standin", {}),
        (1, "nf4", "cuda", {}),
    ],
)
@pytest.mark.soak(but="3-nf4|cuda")
def test_qlora_matches_pytorch_on_the_dequantised_weights(size, form, where, options, tmp_path):
    place = PLACES[where]
    place.require(size)
    model, optimizer = LORA.build()
    steps = dealt(LORA.data(STEPS * size * BATCH), STEPS, size)
    curve = oracle_on_ranks(LORA, dequantized(model, form), optimizer, steps, options.get("max_grad_norm"))
    options = (
        options | place.options | {"quantize_frozen": form} | ({"offload_to": tmp_path} if "pins" in options else {})
    )
    assert_same_run(run_ranks(size, train_adapter, tmp_path, options, variables=place.variables)[-1], curve, model)


@pytest.mark.soak
def test_an_executable_quantises_while_it_loads(tmp_path):
    model, optimizer = LORA.build()
    fsdpc.export(model, optimizer, LORA.data(BATCH), tmp_path, precision="fp32")
    data, run = LORA.data(STEPS * 2 * BATCH), tmp_path / "run"
    curve = oracle_on_ranks(LORA, dequantized(model, "nf4"), optimizer, dealt(data, STEPS, 2))
    result = run_executable(tmp_path, data, 2, STEPS, "--checkpoint-dir", run, compiler_flags=["--quantize-frozen=nf4"])
    assert_same_run(result, curve, model)
    succeed(BIN / "fsdp-ckpt", "export", run, "-o", tmp_path / "exported")
    assert_identical(load_file(tmp_path / "exported" / "model.safetensors"), result[1])


def wide_lora():
    import peft
    import transformers

    sizes = {"vocab_size": 128, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 1}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16()
    return peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules=["q_proj"]))


def test_nf4_takes_under_three_tenths_of_bf16_in_shards_and_gathers(tmp_path):
    with torch.device("meta"):
        model = wide_lora()
    fsdpc.export(model, torch.optim.AdamW(model.parameters()), tokens(1), tmp_path, precision="bf16")
    plain, quantized = (plan_of(tmp_path, 3, *flags)["memory"]["parts"] for flags in ([], ["--quantize-frozen=nf4"]))
    assert all(quantized[part] <= 0.3 * plain[part] for part in ("weights", "gathered weights"))


@pytest.mark.parametrize("form", ["nf4", "nf4-single", "fp4", "int8"])
@pytest.mark.soak(but="^nf4$")
def test_what_bitsandbytes_has_quantised_loads_directly(form, tmp_path):
    import transformers

    torch.manual_seed(0)
    llama(1).save_pretrained(tmp_path / "plain")
    four_bits = {"bnb_4bit_quant_type": form[:3], "bnb_4bit_use_double_quant": form != "nf4-single"}
    settings = {"load_in_8bit": True} if form == "int8" else {"load_in_4bit": True, **four_bits}
    theirs = transformers.LlamaForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=transformers.BitsAndBytesConfig(**settings), device_map="cpu"
    )
    theirs.save_pretrained(tmp_path / "quantized")
    expected = theirs.dequantize(torch.float32).state_dict()

    def start(form):
        with torch.device("meta"):
            model = llama(1).requires_grad_(False)
        optimizer = torch.optim.SGD(model.model.norm.requires_grad_().parameters())
        return fsdpc.Trainer(model, optimizer, tokens(1), weights=tmp_path / "quantized", quantize_frozen=form)

    for held_as in (form.replace("fp4", "nf4"), None):
        assert_identical(start(held_as).state_dict(), expected)
    with pytest.raises(fsdpc.Error, match=r"is quantised already, to \S+; ask for that format"):
        start("nf4" if form == "int8" else "int8")


def test_what_cannot_be_quantised_or_unfrozen_is_refused(tmp_path):
    def start(form, frozen=True):
        model = nn.Sequential(nn.Linear(8, 8).requires_grad_(not frozen), nn.Linear(8, 1))
        loss = lambda model, batch: model(batch["x"]).mean()  # noqa: E731
        return model, fsdpc.Trainer(model, torch.optim.SGD(model.parameters()), batch, loss, quantize_frozen=form)

    batch = {"x": torch.ones(2, 8)}
    model, trainer = start("nf4")
    model[0].requires_grad_()
    with pytest.raises(fsdpc.StepError, match=r"cannot unfreeze '0.weight': it is quantised to nf4"):
        trainer.step(batch)
    model[0].weight.requires_grad_(False)
    assert trainer.step(batch).loss.isfinite()
    with pytest.raises(fsdpc.Error, match=r"'0.weight' has values that are not finite"):
        trainer.load_state_dict({"0.weight": torch.full((8, 8), torch.nan)}, strict=False)
    trainer.save(tmp_path, trainable_only=True)
    assert "holds only what was trained" in fail(BIN / "fsdp-ckpt", "export", tmp_path, "-o", tmp_path / "out")
    with pytest.raises(fsdpc.StateError, match=r"'0.weight' is quantised to nf4 .* but the model's is not quantised"):
        start(None)[1].load(tmp_path)
    with pytest.raises(fsdpc.CompileError, match="no linear layer is frozen from the start"):
        start("nf4", frozen=False)
    with pytest.raises(fsdpc.CompileError, match="'typo' matches no frozen matrix"):
        start({"typo": "int8"})
    with pytest.raises(ValueError, match="quantize_frozen must be one of"):
        start("int4")
