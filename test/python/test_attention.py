"""Attention over packed documents, padding and windows."""

import copy
import json
import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fsdpc
from fsdpc._capture.attention import scaled_dot_product_attention
from masks import DENSE, STRUCTURED, Masked, call_masked, documents, packed, padded
from models import BATCH, VOCABULARY, Case, assert_same_curve, assert_same_weights, dealt, numbers, oracle_on_ranks
from places import PLACES
from programs import BIN, succeed
from ranks import run_ranks
from test_operators import assert_trains_like_pytorch, mean_square, sgd

# More than a block of the CPU's kernel.
LENGTH = 61
MAX_LENGTH = 1 << 16
STEPS = 4
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 19, "num_attention_heads": 2}
DECODER = {"num_key_value_heads": 1, "head_dim": 8, "use_cache": False}
# The model's class, and its options.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", {**DECODER, "sliding_window": 7}),
    "gemma2": ("Gemma2ForCausalLM", {**DECODER, "sliding_window": 7, "num_hidden_layers": 2}),
    "gemma3": (
        "Gemma3ForCausalLM",
        {**DECODER, "sliding_window": 7, "num_hidden_layers": 2, "sliding_window_pattern": 2},
    ),
    "llama4": (
        "Llama4ForCausalLM",
        {**DECODER, "attention_chunk_size": 7, "intermediate_size_mlp": 19, "moe_layers": []},
    ),
    "bert": (
        "BertForMaskedLM",
        {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "max_position_embeddings": MAX_LENGTH},
    ),
    "modernbert": ("ModernBertForMaskedLM", {"local_attention": 8, "num_hidden_layers": 2, "pad_token_id": 0}),
    "bart": ("BartForConditionalGeneration", {"decoder_layers": 1, "dropout": 0.0, "use_cache": False}),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def heads_of(model, x):
    return model(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)


def test_groups_keep_tokens_apart_in_the_kernel_and_without_it():
    def loss_fn(model, batch):
        heads, bias = heads_of(model, batch["x"]), batch["x"][:, None, None, :, 0]
        outputs = [scaled_dot_product_attention(*heads, groups=batch["groups"])]
        outputs.append(scaled_dot_product_attention(*heads, bias, is_causal=True, groups=batch["groups"][:1]))
        with sdpa_kernel(SDPBackend.MATH):
            outputs.append(scaled_dot_product_attention(*heads, bias, is_causal=True, groups=batch["groups"][:1]))
        return mean_square(outputs)

    def expected_loss(model, batch):
        heads, bias = heads_of(model, batch["x"]), batch["x"][:, None, None, :, 0]
        same = batch["groups"][:, None, :, None] == batch["groups"][:, None, None, :]
        causal = F.scaled_dot_product_attention(*heads, torch.where(same[:1].tril(), bias, -math.inf))
        return mean_square([F.scaled_dot_product_attention(*heads, same), causal, causal])

    model = nn.Linear(4, 24)
    reference = copy.deepcopy(model)
    batches = [{"x": torch.randn(2, n, 4), "groups": torch.randint(-2, 2, (2, n))} for n in (9, 70)]
    limits = {"x": (2, 70, 4), "groups": (2, 70)}
    trainer, optimizer = fsdpc.Trainer(model, sgd(model), batches[0], loss_fn, max_shapes=limits), sgd(reference)
    for batch in batches:
        optimizer.zero_grad()
        expected_loss(reference, batch).backward()
        optimizer.step()
        trainer.step(batch)
    torch.testing.assert_close(trainer.state_dict(), reference.state_dict())


def program_of(model, batch, folder, loss_fn=None, length=None):
    """The scheduled program, in which the number of tokens is `s1`."""
    key, example = next(iter(batch.items()))
    limits = {key: (len(example), length or 2 * example.shape[1], *example.shape[2:])}
    fsdpc.export(model, sgd(model), batch, folder, loss_fn, precision="fp32", max_shapes=limits)
    return succeed(BIN / "fsdp-opt", folder / "model.mlir", "--fsdp-pipeline").stdout


def squares_in(program):
    """The calls that yield a tensor with two dimensions of tokens."""
    return re.findall(r"compute\.call .*-> .*\[[^\]]*s1, s1\].*", program)


def test_hand_written_masks_give_what_pytorch_gives():
    batches = [documents(BATCH, length) for length in (13, LENGTH)]
    limits = {"x": (BATCH, LENGTH, 4)}
    assert_trains_like_pytorch(Masked(STRUCTURED | DENSE), call_masked, batches, max_shapes=limits)


@pytest.mark.soak
@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (3, 3), (1, 9)], ids=str)
def test_hand_written_masks_of_a_fixed_length_give_what_pytorch_gives(shape):
    assert_trains_like_pytorch(Masked(STRUCTURED | DENSE), call_masked, [documents(*shape, mean=2) for _ in range(3)])


def test_hand_written_masks_leave_no_dense_tensor(tmp_path):
    assert squares_in(program_of(Masked(STRUCTURED), documents(BATCH, 13), tmp_path / "all", call_masked)) == []
    assert squares_in(program_of(Masked({"one": DENSE["prefix"]}), documents(BATCH, 13), tmp_path / "one", call_masked))


def hugging_face(name, make_batch):
    def make_model():
        import transformers

        model_class = getattr(transformers, MODELS[name][0])
        return model_class(model_class.config_class(**{**SIZES, "num_hidden_layers": 1, **MODELS[name][1]}))

    return Case(make_model, lambda samples: make_batch(samples, LENGTH))


JOBS = {
    f"{name}-{make_batch.__name__}": hugging_face(name, make_batch)
    for name in MODELS
    for make_batch in ((packed, padded) if "CausalLM" in MODELS[name][0] else (padded,))
}


def train_job(rank, size, job):
    case = JOBS[job]
    trainer = fsdpc.Trainer(*case.build(), case.data(BATCH))
    steps = dealt(case.data(STEPS * size * BATCH), STEPS, size)
    return [numbers(trainer.step(step[rank])) for step in steps], trainer.state_dict()


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.soak(but="llama-packed-3|gemma3-padded-2|^bert-padded-1")
def test_hugging_faces_masks_give_what_pytorch_gives(job, size):
    case = JOBS[job]
    model, optimizer = case.build()
    expected = oracle_on_ranks(case, model, optimizer, dealt(case.data(STEPS * size * BATCH), STEPS, size))
    curve, weights = run_ranks(size, train_job, job)[-1]
    assert_same_curve(curve, expected)
    assert_same_weights(weights, model.state_dict())


# Gemma 2 writes its own softmax.
@pytest.mark.parametrize("job", [job for job in JOBS if not job.startswith("gemma2")])
@pytest.mark.soak(but="mistral-packed")
def test_memory_grows_linearly_with_the_length(job, tmp_path):
    sizes = []
    for length in (MAX_LENGTH // 2, MAX_LENGTH):
        folder = tmp_path / str(length)
        assert squares_in(program_of(JOBS[job].build()[0], JOBS[job].data(BATCH), folder, length=length)) == []
        command = BIN / "fsdp-compile", folder / "model.mlir", "--world-size=1", "--plan-only", "--json=-"
        plans = [json.loads(succeed(*command, f"--target={target}").stdout)["memory"] for target in ("cpu", "cuda")]
        sizes.append([size for plan in plans for size in (plan["arena_bytes"], plan["parts"]["workspace"])])
    assert all(longer <= 2 * shorter for shorter, longer in zip(*sizes, strict=True)), sizes


# A GPU gets more than a tile of tokens. Each mask comes with whether it lets a step be a CUDA graph.
GPU_LENGTH = 530
GPU_MASKS = {
    "documents": (
        {"plain": STRUCTURED["documents"], "window": lambda t: STRUCTURED["band"](t) & (t.of_query == t.of_key)},
        False,
    ),
    "padding": (
        {
            "plain": lambda t: (t.key <= t.query) & (t.of_key > 0),
            "window": STRUCTURED["band"],
            "both": lambda t: STRUCTURED["band"](t) & (t.of_key > 0),
        },
        True,
    ),
}
ON_GPUS = [
    pytest.param(where, precision, id=f"{where}-{precision}")
    for where in ("cuda", "standin")
    for precision in ("fp32", "bf16")
]


def gpu_case(masks):
    return Case(
        lambda: Masked(GPU_MASKS[masks][0]), lambda samples: documents(samples, GPU_LENGTH, 90, 99), call_masked
    )


def train_on_a_gpu(_rank, _size, place, masks, precision):
    case = gpu_case(masks)
    trainer = fsdpc.Trainer(*case.build(), case.data(BATCH), call_masked, precision=precision, **place.options)
    return [
        numbers(trainer.step(step[0])) for step in dealt(case.data(STEPS * BATCH), STEPS, 1)
    ], trainer.replayed_steps


@pytest.mark.parametrize("masks", GPU_MASKS)
@pytest.mark.parametrize(("where", "precision"), ON_GPUS)
@pytest.mark.soak(but="standin-bf16-documents|cuda")
def test_a_gpu_gives_what_pytorch_gives(where, precision, masks):
    place, case = PLACES[where], gpu_case(masks)
    place.require(1)
    steps = dealt(case.data(STEPS * BATCH), STEPS, 1)
    expected = oracle_on_ranks(case, *case.build(), steps, autocast=precision == "bf16")
    curve, replayed = run_ranks(1, train_on_a_gpu, place, masks, precision, variables=place.variables)[0]
    tolerance = 2**-7 if precision == "bf16" else 2e-5
    torch.testing.assert_close(torch.tensor(curve), torch.tensor(expected), rtol=tolerance, atol=0)
    assert (replayed > 0) == GPU_MASKS[masks][1]


def drop_within_a_window(_rank, _size, place, precision):
    """The loss is linear in the values, so with one dropout mask it is their dot product with their gradient."""

    def loss_fn(model, batch):
        x, index = batch["x"], torch.arange(GPU_LENGTH)
        window = (index <= index[:, None]) & (index > index[:, None] - 2)
        return (F.scaled_dot_product_attention(x, x, model["v"], window, dropout_p=0.5).float() * x).mean()

    torch.manual_seed(0)
    batch = {"x": torch.randn(1, 1, GPU_LENGTH, 8)}
    model = nn.ParameterDict({"v": batch["x"].clone()})
    trainer = fsdpc.Trainer(
        model, torch.optim.SGD(model.parameters(), lr=100), batch, loss_fn, precision=precision, **place.options
    )
    results = []
    for _ in range(STEPS):
        before = trainer.state_dict()["v"].clone()
        loss = trainer.step(batch).loss.item()
        results.append((loss, ((before - trainer.state_dict()["v"]) * before).sum().item() / 100))
    return results, trainer.replayed_steps


@pytest.mark.parametrize(("where", "precision"), ON_GPUS)
@pytest.mark.soak(but="standin-fp32|cuda")
def test_a_gpus_backward_drops_what_its_forward_did(where, precision):
    PLACES[where].require(1)
    results, replayed = run_ranks(1, drop_within_a_window, PLACES[where], precision, variables=PLACES[where].variables)[
        0
    ]
    torch.testing.assert_close(*torch.tensor(results).T, rtol=2**-8 if precision == "bf16" else 2e-5, atol=0)
    assert replayed > 0
