"""Adapters start where PEFT starts them, on a base whose values come later."""

import copy
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import fsdpc
import test_first_values
from models import adamw, assert_identical
from programs import fail, succeed
from ranks import run_ranks
from runs import command_for
from test_first_values import X, emptied, llama, on_meta, start, sum_of_tensors, tied_llama

pretrained = test_first_values.pretrained

LORA = {"r": 4, "target_modules": ["q_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
ADAPTERS = {
    "dora": lambda: peft.LoraConfig(r=4, target_modules=["q_proj", "embed_tokens"], use_dora=True),
    "copies": lambda: peft.LoraConfig(**LORA, modules_to_save=["lm_head", "norm"]),
    "tokens": lambda: peft.LoraConfig(**LORA, trainable_token_indices=[5, 2]),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "loha": lambda: peft.LoHaConfig(**LORA),
    "norms": lambda: peft.LNTuningConfig(target_modules=["norm"]),
    "prompt": lambda: peft.PromptTuningConfig(**PROMPT),
}


def adapted(base, config):
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(base, config, adapter_name="tuned")


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_starts_where_peft_starts_it_on_the_loaded_base(kind, pretrained):
    folder, base = pretrained
    reference, other = (adapted(copy.deepcopy(base), ADAPTERS[kind]()) for _ in range(2))
    expected, drawn_again = reference.state_dict(), other.state_dict()
    for blank in (on_meta(tied_llama), tied_llama()):
        model = adapted(blank, ADAPTERS[kind]())
        with warnings.catch_warnings(action="error", category=UserWarning):
            state = start(model, weights=folder).state_dict()
        assert list(state) == list(expected)
        for key, tensor in expected.items():
            if torch.equal(tensor, drawn_again[key]):
                torch.testing.assert_close(state[key], tensor, msg=key)
            else:
                assert state[key].std().item() == pytest.approx(tensor.std().item(), rel=0.4), key
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


def start_dora(_rank, _size, folder):
    return start(adapted(on_meta(tied_llama), ADAPTERS["dora"]()), weights=folder, layout="per_param").state_dict()


def test_dora_reads_a_base_that_is_sharded(pretrained):
    expected = adapted(copy.deepcopy(pretrained[1]), ADAPTERS["dora"]()).state_dict()
    keys = [key for key in expected if "magnitude" in key]
    state = run_ranks(3, start_dora, pretrained[0])[0]
    assert len(keys) == 2
    torch.testing.assert_close([state[key] for key in keys], [expected[key] for key in keys])


def test_an_adapter_that_cannot_start_rightly_is_refused(pretrained, tmp_path):
    folder, base = pretrained
    for config in (
        peft.LoraConfig(**LORA, init_lora_weights="pissa"),
        peft.PromptTuningConfig(**PROMPT, prompt_tuning_init="SAMPLE_VOCAB"),
    ):
        with pytest.raises(fsdpc.CaptureError, match="PEFT computes it from the base's weights"):
            start(adapted(tied_llama(), config), weights=folder)
    with pytest.raises(fsdpc.CaptureError, match=r"\(ADALORA\).*it is on meta"):
        start(adapted(on_meta(tied_llama), peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9)), init=True)

    model = emptied(adapted(on_meta(tied_llama), peft.LoraConfig(**LORA)))
    model.base_model.model.tie_weights()
    with pytest.raises(fsdpc.CaptureError, match="to_empty may have left the adapter's"):
        start(model, weights=folder)

    # The files have an adapter, but under another name than the model's.
    trained = adapted(copy.deepcopy(base), peft.LoraConfig(**LORA)).state_dict()
    save_file({key.replace("tuned", "other"): t.clone() for key, t in trained.items()}, tmp_path / "renamed")
    with pytest.raises(fsdpc.StateError, match=r"no place for .*lora_A\.other"):
        start(adapted(tied_llama(), peft.LoraConfig(**LORA)), weights=tmp_path / "renamed")

    save_file({key: tensor for key, tensor in trained.items() if "lora_" in key}, tmp_path / "adapter")
    model = adapted(copy.deepcopy(base), peft.LoraConfig(**LORA))
    with pytest.raises(fsdpc.StateError, match="must hold the whole model"):
        start(model, weights=tmp_path / "adapter")
    assert_identical(start(model, weights=tmp_path / "adapter", new_weights=["*"]).state_dict(), trained)


def test_a_copy_starts_from_its_original_under_init_too(tmp_path):
    model = adapted(on_meta(llama), ADAPTERS["copies"]())
    fsdpc.export(model, adamw(model), X, tmp_path, sum_of_tensors, init=True, precision="fp32")
    state = {key.removeprefix("base_model.model."): t for key, t in load_file(tmp_path / "weights.safetensors").items()}
    assert_identical(state["lm_head.modules_to_save.tuned.weight"], state["lm_head.original_module.weight"])


def test_an_executable_starts_adapters_by_the_same_rules(pretrained, tmp_path):
    def command(kind, **options):
        model = adapted(on_meta(tied_llama), ADAPTERS[kind]())
        fsdpc.export(model, adamw(model), X, tmp_path / kind, sum_of_tensors, precision="fp32", **options)
        return *command_for(tmp_path / kind, X, 1), "--steps", 1, "--lr", 0, "--weights"

    folder, base = pretrained
    copies = command("copies")
    succeed(*copies, folder, "--save-weights", tmp_path / "out")
    state = {key.removeprefix("base_model.model."): t for key, t in load_file(tmp_path / "out").items()}
    assert_identical(state["lm_head.modules_to_save.tuned.weight"], base.lm_head.weight.detach())
    assert [bool(state[f"model.layers.0.self_attn.q_proj.lora_{f}.tuned.weight"].any()) for f in "AB"] == [True, False]

    save_file({"kernel": torch.ones(1)}, tmp_path / "foreign")
    assert "matches nothing" in fail(*copies, folder, "--weights", tmp_path / "foreign", "--allow-unused-weights")
    assert "that a later file replaces" in fail(*command("dora", init=True), folder)
