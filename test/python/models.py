"""Small models whose sizes divide by neither 2 nor 3, their data, and the single-process oracle."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY = 101
LENGTH = 13
BATCH = 2
# What the oracle appends to a sequence that is shorter than another in its global batch.
PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def gpt2(dropout=0.0, layers=3, **options):
    import transformers  # Here, because the GPU bundle uses this module on hosts that lack it.

    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=2 * LENGTH,
        n_embd=35,
        n_layer=layers,
        n_head=5,
        bos_token_id=0,
        eos_token_id=0,
        attn_pdrop=dropout,
        embd_pdrop=dropout,
        resid_pdrop=dropout,
        **options,
    )
    return transformers.GPT2LMHeadModel(config)


def llama(layers=3, **options):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=40,
        intermediate_size=53,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        **options,
    )
    return transformers.LlamaForCausalLM(config)


def mlp():
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 11), nn.LayerNorm(11), nn.GELU(), nn.Linear(11, 1))


class Attender(nn.Module):
    """Causal attention over grouped heads and without a mask, as flash attention takes it."""

    def __init__(self, dropout=0.0, layers=2):
        super().__init__()
        self.dropout = dropout
        self.embedding = nn.Embedding(VOCABULARY, 28)
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(28), nn.Linear(28, 56)) for _ in range(layers))
        self.head = nn.Linear(28, VOCABULARY)

    def forward(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            heads = layer(x).unflatten(2, (8, 7)).transpose(1, 2).split([4, 2, 2], dim=1)
            mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True, enable_gqa=True)
            x = x + F.dropout(mixed.transpose(1, 2).flatten(2), self.dropout)
        return self.head(x)


class Gated(nn.Module):
    """On `clouds`, the gradient of each of its matrices has full rank, as a test of Muon needs.

    Newton-Schulz magnifies the rounding errors in a null space several hundred times, in PyTorch as here.
    """

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 5), nn.GELU(), nn.Linear(5, 11))
        self.gate = nn.Linear(7, 1)

    def forward(self, x):
        return self.layers(x) * self.gate(x).sigmoid()


class FrozenWeights(nn.Module):
    """Its outputs are its frozen weights, as the generated kernels give them."""

    def __init__(self, dtype):
        super().__init__()
        shapes = (64, 64), (3, 5), (53, 40), (300, 257), (1024, 1024), (7, 2)
        self.layers = nn.ParameterList(torch.randn(shape).mul(torch.rand(shape[0], 1)).to(dtype) for shape in shapes)
        self.layers.requires_grad_(False)
        self.layers[0][5:7], self.layers[2][0, 0] = 0, 1e4
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return [weight * x[0].to(weight.dtype) for weight in self.layers]

    @staticmethod
    def loss(model, batch):
        return (model.scale * model.layers[0].sum() * batch["x"]).mean()


def predict_tokens(model, batch):
    return F.cross_entropy(model(batch["input_ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def tokens(samples, length=LENGTH):
    ids = torch.randint(VOCABULARY, (samples, length))
    return {"input_ids": ids, "labels": ids.clone()}


def points(samples):
    x = torch.randn(samples, 7)
    return {"x": x, "y": x.sum(1, keepdim=True).sin()}


def clouds(samples):
    return {"x": 2 * torch.randn(samples, 8, 7), "y": 12 * torch.randn(samples, 8, 11)}


def squared_error(model, batch):
    return F.mse_loss(model(batch["x"]), batch["y"])


def adamw(model):
    # With AdamW's default eps, a gradient that is zero but for rounding (that of attention's key
    # bias) takes full steps in directions that differ even between two runs of PyTorch.
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0, "lr": 2e-3}]
    return torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.95), eps=1e-5)


@dataclass(frozen=True)
class Case:
    make_model: Callable
    make_data: Callable
    loss_fn: Callable | None = None
    make_optimizer: Callable = adamw
    # Whether the step depends on how the global batch is split, by one of the README's exceptions: the samples
    # of a micro-batch interact (BatchNorm, in-batch negatives, a router's balance loss), or a step updates buffers.
    per_micro_batch: bool = False
    # What a micro-batch weighs in the loss of such a case. The oracle of the global batch never reads it.
    count: Callable = lambda batch: len(next(iter(batch.values())))

    def build(self):
        torch.manual_seed(0)
        model = self.make_model().train()
        return model, self.make_optimizer(model)

    def data(self, samples):
        torch.manual_seed(1)
        return self.make_data(samples)

    def loss(self, model, batch):
        return self.loss_fn(model, batch) if self.loss_fn else model(**batch).loss


CASES = {"gpt2": Case(gpt2, tokens), "llama": Case(llama, tokens), "mlp": Case(mlp, points, squared_error)}


def rows(data, first, count):
    return {key: tensor[first : first + count] for key, tensor in data.items()}


def oracle_step(model, optimizer, loss):
    """One step of plain PyTorch. Returns the loss and the gradient's norm."""
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
    optimizer.step()
    return loss.item(), norm.item()


def oracle(case, data, steps, global_batch):
    """Each step's (loss, gradient norm), and the final state dict."""
    model, optimizer = case.build()
    batches = [rows(data, step * global_batch, global_batch) for step in range(steps)]
    return [oracle_step(model, optimizer, case.loss(model, batch)) for batch in batches], model.state_dict()


def global_batch_of(step):
    """All ranks' micro-batches as one batch. Shorter sequences are padded on the right, and the padding is ignored."""
    batches = [batch for batches in step for batch in batches]

    def joined(key):
        tensors = [batch[key] for batch in batches]
        if len({tensor.shape[1:] for tensor in tensors}) == 1:
            return torch.cat(tensors)
        assert key in PADDING, f"the shape of {key!r} varies, and the oracle does not know how to pad it"
        return nn.utils.rnn.pad_sequence([*itertools.chain(*tensors)], batch_first=True, padding_value=PADDING[key])

    return batches[0] if len(batches) == 1 else {key: joined(key) for key in batches[0]}


def _clip_and_update(model, optimizers, max_grad_norm):
    """Returns the gradient's norm before clipping."""
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or math.inf).item()
    for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
        optimizer.step()
    return norm


def oracle_on_global_batches(case, model, optimizers, steps, max_grad_norm=None, autocast=False):
    """Each step is one forward and one backward pass over its global batch, so nothing here weighs a loss."""
    curve = []
    for step in steps:
        model.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            loss = case.loss(model, global_batch_of(step))
        loss.backward()
        curve.append((loss.item(), _clip_and_update(model, optimizers, max_grad_norm)))
    return curve


def oracle_per_micro_batch(case, model, optimizers, steps, max_grad_norm=None, autocast=False):
    """DDP with gradient accumulation: each micro-batch has a pass of its own, and weighs `case.count(batch)`.

    Each rank has its own buffers, and the model is left with rank 0's.
    """
    buffers = [[buffer.clone() for buffer in model.buffers()] for _ in steps[0]]
    curve = []
    for step in steps:
        model.zero_grad()
        total, mean = sum(case.count(batch) for batches in step for batch in batches), 0.0
        for batches, own in reversed(list(zip(step, buffers, strict=True))):
            for buffer, value in zip(model.buffers(), own, strict=True):
                buffer.copy_(value)
            for batch in batches:
                with torch.autocast("cpu", enabled=autocast):
                    loss = case.loss(model, batch) * (case.count(batch) / total)
                loss.backward()
                mean += loss.item()
            own[:] = [buffer.clone() for buffer in model.buffers()]
        curve.append((mean, _clip_and_update(model, optimizers, max_grad_norm)))
    return curve


def oracle_on_ranks(case, model, optimizers, steps, max_grad_norm=None, autocast=False):
    """`steps` has, for each step and rank, a list of batches. Returns each step's (loss, gradient norm)."""
    run = oracle_per_micro_batch if case.per_micro_batch else oracle_on_global_batches
    return run(case, model, optimizers, steps, max_grad_norm, autocast)


def dealt(data, steps, size):
    """For each step and rank, a list of one batch."""
    return [[[rows(data, (step * size + rank) * BATCH, BATCH)] for rank in range(size)] for step in range(steps)]


def numbers(result):
    return result.loss.item(), result.grad_norm.item()


def assert_same_curve(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), rtol=2e-5, atol=1e-6)


def assert_same_weights(actual, expected):
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=5e-6)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def optimizer_state_of(model, optimizer):
    """A plain optimizer's state, by parameter name."""
    return {name: optimizer.state[p] for name, p in model.named_parameters() if optimizer.state.get(p)}


def assert_same_optimizer_state(actual, expected):
    assert list(actual) == list(expected)
    # Gradients agree to rounding at the scale of a tensor's largest, so small entries cannot be relative.
    for key, floor in (("step", 0), ("exp_avg", 1e-7), ("exp_avg_sq", 1e-9)):
        picked = [{name: state[key] for name, state in states.items()} for states in (actual, expected)]
        torch.testing.assert_close(*picked, rtol=1e-4, atol=floor)
