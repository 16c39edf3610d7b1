"""From documents to samples, and which models may have them packed."""

import tempfile

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from torch.nn import functional as F

import fsdpc
from fsdpc._cli.batch_form import BatchForm, find_batch_form, packed_loss
from fsdpc._cli.documents import Record, Text, document_of
from fsdpc._cli.examples import Examples
from fsdpc._cli.samples import Samples, shuffled, write_samples
from fsdpc._cli.stand_in import stand_in
from fsdpc._cli.tokenizing import STORED
from tiny_hub import assistant, learned_runs, make_tokenizer, tokenizing_for, user


def batch_of(examples, length, form):
    with tempfile.TemporaryFile() as file:
        write_samples([np.array(each, STORED) for each in examples], length, form.packs, file)
        file.flush()
        samples = Samples(file, length, form, 0, 0)
        return samples.batch(range(samples.count))


def test_examples_are_packed_whole_and_no_label_crosses_a_boundary():
    batch = batch_of([[~1, 2, 3], [4, 5, 6, 7], [8, 9]], 5, BatchForm())
    assert batch["input_ids"].tolist() == [[1, 2, 3, 8, 9], [4, 5, 6, 7, 0]]
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, 9], [-100, 5, 6, 7, -100]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0]]


def test_packing_loses_nothing_and_wastes_little():
    sizes = np.random.default_rng(0).integers(2, 40, 2000)
    batch = batch_of([[number + 1] * size for number, size in enumerate(sizes)], 64, BatchForm())
    assert batch["input_ids"].flatten().bincount()[1:].tolist() == sizes.tolist()
    assert sum(len(row[row > 0].unique()) for row in batch["input_ids"]) == len(sizes)
    assert sizes.sum() > 0.95 * batch["input_ids"].numel()


def test_what_is_too_long_is_counted_and_no_answer_is_parted_from_its_prompt():
    tokenizer, long = make_tokenizer(), "#" * 45
    records = [
        {"prompt": "Q?", "completion": "A</s>"},
        {"prompt": long, "completion": "lost"},
        {"messages": [user("1"), assistant("B"), user("2"), assistant(long)]},
        {"messages": [user("1"), assistant(long)]},
        {"messages": [user("1"), assistant("muted", weight=0)]},
        {"text": "#" * 79},
        {"text": ""},
        {"instruction": "1", "output": "C"},
    ]
    examples = Examples(tokenizing_for(tokenizer, special_tokens="text"), 40)
    made = list(examples.of(document_of(Record(each, "here"), None) for each in records))
    learned = ["A</s></s>", "B</s>", "#" * 40, "#" * 39 + "</s>", "C</s>"]
    assert [learned_runs(tokenizer, each) for each in made] == [[each] for each in learned]
    assert (made[0] == tokenizer.eos_token_id).sum() == 1
    needed = len(tokenizer.apply_chat_template(records[2]["messages"], return_dict=False))
    assert examples.report() == [
        "4 of 8 example(s) are longer than 40 tokens: 1 text(s) split into pieces, "
        f"1 chat(s) shortened to the turns that fit, 2 left out. --length {needed} would keep every answer",
        "2 example(s) have nothing to learn, and are left out",
    ]


def test_a_flag_chooses_what_a_special_token_in_a_text_is():
    tokenizer = make_tokenizer()
    text, end = Text("A</s>", prompt="Q</s>"), tokenizer.eos_token_id
    with pytest.raises(fsdpc.Error, match=r"special token </s>.*--special-tokens parse.*--special-tokens text"):
        tokenizing_for(tokenizer).of_text(text)
    question, answer = tokenizer.convert_tokens_to_ids(["Q", "A"])
    assert tokenizing_for(tokenizer, special_tokens="parse").of_text(text).tolist() == [~question, ~end, answer, end]


def test_without_a_chat_template_an_instruction_is_a_prompt():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    records = {"instruction": "Add.", "input": "1 2", "output": "3"}, {"instruction": "a", "output": "b", "text": "ab"}
    made = list(Examples(tokenizing_for(tokenizer), 40).of(document_of(Record(each, "here"), None) for each in records))
    assert [learned_runs(tokenizer, each) for each in made] == [["3</s>"], ["ab</s>"]]
    assert tokenizer.decode(~made[0][made[0] < 0]) == "Add.\n\n1 2\n\n"


def test_parts_give_the_tokens_of_the_whole_where_a_tokenizer_marks_each_start():
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "a": 1, "\n": 2}, []))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    examples = Examples(tokenizing_for(transformers.PreTrainedTokenizerFast(tokenizer_object=pieces)), 4)
    parts = Text("a\n", ends=False), Text("aaa", starts=False), Text("a", prompt="a\n")
    assert [tokens.tolist() for tokens in examples.of(parts)] == [[0, 1, 2, 1], [1, 1], [~0, ~1, ~2, 1]]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_shuffling_is_a_permutation(count):
    assert sorted(shuffled(position, count, "key") for position in range(count)) == list(range(count))


SIZES = {"vocab_size": 50, "hidden_size": 72, "num_hidden_layers": 3, "num_attention_heads": 2, "pad_token_id": 1}
GATED = {"intermediate_size": 80, "num_key_value_heads": 1, "head_dim": 36}
LLAMA4 = GATED | {"intermediate_size_mlp": 8, "num_local_experts": 2, "no_rope_layers": [1, 1, 0]}
LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
# Name -> the type, its settings, and whether it keeps packed examples apart in samples of 24 tokens.
MODELS = {
    "rotary": ("llama", GATED, True),
    "learned positions": ("gpt2", {}, True),
    "a sliding window": ("mistral", GATED | {"sliding_window": 4}, True),
    "experts": ("mixtral", GATED | {"num_local_experts": 3}, True),
    "chunked attention": ("llama4_text", LLAMA4 | {"attention_chunk_size": 16}, True),
    "a scale that grows late in the sample": ("llama4_text", LLAMA4 | {"floor_scale": 16}, False),
    "a state space": ("mamba", {"state_size": 2}, False),
    "linear attention": (
        "qwen3_5_text",
        GATED | LINEAR | {"layer_types": ["full_attention"] * 2 + ["linear_attention"]},
        False,
    ),
    "a convolution": ("lfm2", GATED | {"layer_types": ["full_attention", "conv", "full_attention"]}, False),
    "ALiBi": ("bloom", {}, False),
    "positions that start after the padding token": ("roberta", {"is_decoder": True, "intermediate_size": 8}, False),
    "labels that are not shifted": (
        "bart",
        {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8},
        False,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_model_gets_samples_with_the_loss_of_its_examples_alone(name):
    kind, settings, packs = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    form = find_batch_form(config, 24)
    assert form.packs == packs
    assert not form.is_changed_by_padding
    assert "failed" not in (form.why_padded or "")

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    examples = [torch.randint(2, 50, (size,)) for size in (5, 19, 9, 2, 11)]
    losses = [F.cross_entropy(model(each[None]).logits[0, :-1], each[1:], reduction="none") for each in examples]
    batch = batch_of([each.tolist() for each in examples], 24, form)
    assert len(batch["labels"]) == (2 if packs else 5)
    loss = packed_loss(model, batch) if packs else model(**batch).loss
    assert loss.item() == pytest.approx(torch.cat(losses).mean().item(), rel=2e-6)


def test_a_model_whose_trial_fails_is_padded(monkeypatch):
    forward = transformers.LlamaForCausalLM.forward

    def without_positions(self, input_ids, labels=None, use_cache=None):
        return forward(self, input_ids, labels=labels)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", without_positions)
    assert "position_ids" in find_batch_form(transformers.LlamaConfig(**SIZES, **GATED), 24).why_padded


def test_a_model_that_sees_its_padding_is_refused():
    config = transformers.XLNetConfig(vocab_size=50, d_model=8, n_layer=1, n_head=2, d_inner=8)
    with pytest.raises(fsdpc.Error, match="sees later tokens"):
        find_batch_form(config, 24)


def test_the_trial_does_not_hold_the_model():
    with stand_in(transformers.LlamaConfig(num_hidden_layers=2)) as model:
        held = sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())
        assert held < sum(parameter.numel() for parameter in model.parameters()) / 100
