"""How a token file fills the labels follows from the traced step."""

import re

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import fsdpc
from fsdpc._capture.label_means import _against_probabilities
from models import LENGTH, VOCABULARY, gpt2, llama, tokens

WIDTH = 6


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return {"loss": self.inner(**batch).loss}


class Mixing(nn.Module):
    """A language model with no residual path around what mixes its tokens."""

    def __init__(self, mix=lambda _, x: x):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.convolution, self.cell, self.mix = nn.Conv1d(WIDTH, WIDTH, 3), nn.GRUCell(WIDTH, WIDTH), mix
        self.register_buffer("past", torch.ones(LENGTH, LENGTH).tril())

    def forward(self, ids):
        return self.head(self.mix(self, self.embedding(ids)))


def entropy(logits, labels):
    return F.cross_entropy(logits.reshape(-1, VOCABULARY), labels.reshape(-1))


def aligned(model, ids, labels):
    return entropy(model(ids), labels)


def written_in_place(model, ids, labels):
    targets = torch.full_like(labels, -100)
    targets[:, :-1] = labels[:, 1:]
    return entropy(model(ids), targets)


def two_heads(model, ids, labels):
    logits = model(ids)
    return entropy(logits, labels) + entropy(logits[:, :-1], labels[:, 1:])


def recurrent(model, x):
    states = [None]
    for column in x.unbind(1):
        states.append(model.cell(column, states[-1]))
    return torch.stack(states[1:], 1)


def convolving(before, after):
    return lambda model, x: model.convolution(F.pad(x.mT, (before, after))).mT


def attending(is_causal):
    return lambda _, x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=is_causal)[:, 0]


def masking_by_buffer(model, x):
    return (x @ x.mT).masked_fill(model.past == 0, float("-inf")).softmax(-1) @ x


def role_of(folder, model, loss_fn=None, batch=None, **options):
    """How the exported program fills "labels"; None if it refuses token files."""
    optimizer = torch.optim.SGD(model.parameters())
    fsdpc.export(model, optimizer, batch or tokens(1), folder, loss_fn, precision="fp32", overwrite=True, **options)
    return re.search(r'fsdp.input "labels" .*?(?: from (\w+))?\n', (folder / "model.mlir").read_text())[1]


def on_batch(loss):
    return lambda model, batch: loss(model, batch["input_ids"], batch["labels"])


LOSSES = {
    "aligned": (aligned, "next_tokens"),
    "sliced logits": (lambda m, x, y: entropy(m(x)[:, :-1], y[:, 1:]), "tokens"),
    "sliced tokens": (lambda m, x, y: entropy(m(x[:, :-1]), y[:, 1:]), "tokens"),
    "both cut alike": (lambda m, x, y: entropy(m(x)[:, 1:], y[:, 1:]), "next_tokens"),
    "padded tokens": (lambda m, x, y: entropy(m(F.pad(x, (1, -1))), y), "tokens"),
    "rolled": (lambda m, x, y: entropy(m(x), y.roll(-1, 1).masked_fill(torch.arange(LENGTH) == 12, -100)), "tokens"),
    "joined": (lambda m, x, y: entropy(m(x), torch.cat([y[:, 1:], torch.full_like(y[:, :1], -100)], 1)), "tokens"),
    "written in place": (written_in_place, "tokens"),
    "classes second": (lambda m, x, y: F.cross_entropy(m(x).mT[..., :-1], y[:, 1:]), "tokens"),
    "length first": (lambda m, x, y: entropy(m(x.T)[:-1], y.T[1:]), "tokens"),
    "gathered": (lambda m, x, y: -m(x).log_softmax(-1)[:, :-1].gather(-1, y[:, 1:, None]).mean(), "tokens"),
    "two heads": (two_heads, "next_tokens"),
    "shifted twice": (lambda m, x, y: entropy(m(x)[:, :-2], y[:, 2:]), None),
    "reversed": (lambda m, x, y: entropy(m(x), y.flip(1)), None),
    "no labels at all": (lambda m, x, y: entropy((m(x) * y[..., None])[:, :-1], x[:, 1:]), None),
}
MIXERS = {
    "recurrent": (recurrent, "next_tokens"),
    "causal convolution": (convolving(2, 0), "next_tokens"),
    "centred convolution": (convolving(1, 1), None),
    "causal attention": (attending(is_causal=True), "next_tokens"),
    "bidirectional attention": (attending(is_causal=False), None),
    "masked by a buffer": (masking_by_buffer, "next_tokens"),
    "unmasked": (lambda _, x: (x @ x.mT).softmax(-1) @ x, None),
}
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert(**options):
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, intermediate_size=8, **options))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes))


@pytest.mark.parametrize("name", LOSSES)
def test_the_shift_follows_from_the_loss(name, tmp_path):
    loss, role = LOSSES[name]
    assert role_of(tmp_path, Mixing(), on_batch(loss), tokens(2)) == role


@pytest.mark.parametrize("name", MIXERS)
def test_a_model_that_sees_the_next_token_is_not_given_it_as_its_label(name, tmp_path):
    mix, role = MIXERS[name]
    assert role_of(tmp_path, Mixing(mix), on_batch(aligned)) == role


@pytest.mark.parametrize(
    ("make", "role"),
    [
        (lambda: llama(layers=1), "tokens"),
        (bert, None),
        pytest.param(lambda: bert(attn_implementation="eager"), None, marks=pytest.mark.soak),
        pytest.param(t5, None, marks=pytest.mark.soak),
    ],
)
def test_a_wrapper_hides_nothing(make, role, tmp_path):
    batch = {**tokens(1), "attention_mask": torch.ones(1, LENGTH, dtype=torch.int64)}
    assert role_of(tmp_path, Wrapper(make()), batch=batch) == role


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=pytest.mark.soak)])
def test_a_models_own_loss_does_not_count_if_it_is_not_used(attention, tmp_path):
    def loss_fn(model, batch):
        return entropy(model(**batch).logits, batch["labels"])

    assert role_of(tmp_path, gpt2(layers=1, attn_implementation=attention), loss_fn) == "next_tokens"


def test_labels_decides_what_the_step_leaves_open_and_cannot_contradict_it(tmp_path):
    assert role_of(tmp_path, Mixing(attending(is_causal=False)), on_batch(aligned), labels="unshifted") == "tokens"
    for loss, labels, finding in (aligned, "unshifted", "does not shift"), (written_in_place, "shifted", "shifts"):
        with pytest.raises(fsdpc.CaptureError, match=rf"test_labels.py:\d+: labels='{labels}'.* and {finding} them"):
            role_of(tmp_path, Mixing(), on_batch(loss), labels=labels)


@pytest.mark.parametrize("shape", [(5,), (3, 5), (3, 5, 2)])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_cross_entropy_with_probabilities_is_spelled_out_as_pytorch_has_it(shape, reduction):
    scores, target = torch.randn(shape), torch.rand(shape)
    for weight, smoothing in (None, 0.0), (torch.rand(5), 0.2):
        options = {"weight": weight, "ignore_index": -100, "reduction": reduction, "label_smoothing": smoothing}
        expected = torch.nn.functional.cross_entropy(scores, target, **options)
        torch.testing.assert_close(_against_probabilities(scores, target, **options), expected)
