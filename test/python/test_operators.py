"""Recurrent layers, attention layers, mixed dtypes, and the layers that need the whole global batch."""

import copy
import inspect
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fsdpc
from programs import BIN, succeed
from ranks import join_process_group, run_ranks
from test_cuda_target import runs_on_cuda

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def mean_square(outputs):
    return sum(each.float().square().mean() for each in tree_leaves(outputs) if each is not None)


def assert_trains_like_pytorch(model, loss_fn, batches, tolerance=1e-5, **options):
    reference = copy.deepcopy(model)
    trainer, optimizer = fsdpc.Trainer(model, sgd(model), batches[0], loss_fn, **options), sgd(reference)
    for batch in batches:
        optimizer.zero_grad()
        # oneDNN's LSTM has no bfloat16 on some processors.
        with torch.autocast("cpu", enabled="precision" in options), torch.backends.mkldnn.flags(False, allow_tf32=None):
            expected = loss_fn(reference, batch)
        expected.backward()
        optimizer.step()
        torch.testing.assert_close(trainer.step(batch).loss, expected.detach().float(), rtol=tolerance, atol=0)
    torch.testing.assert_close(trainer.state_dict(), reference.state_dict(), rtol=tolerance, atol=tolerance / 8)
    return trainer, reference


def sequences(*shapes):
    return [{"x": torch.randn(*shape, 4)} for shape in shapes]


def operators_for_cuda(model, loss_fn, batch, folder):
    fsdpc.export(model, sgd(model), batch, folder, loss_fn, precision="fp32")
    program = succeed(BIN / "fsdp-opt", folder / "model.mlir", "--fsdp-pipeline=world-size=1 target=cuda").stdout
    callees = set(re.findall(r'compute\.call "([^"]+)"', program + (folder / "model.mlir").read_text()))
    if torch.backends.cuda.is_built():
        assert [callee for callee in callees if callee.startswith("aten.") and not runs_on_cuda(callee)] == []
    return callees


def recurrent_layers():
    return nn.ModuleList(
        [
            nn.LSTM(4, 5),
            nn.LSTM(4, 5, num_layers=2, bidirectional=True, proj_size=3, bias=False),
            nn.GRU(4, 5, bidirectional=True),
            nn.RNN(4, 5, num_layers=2),
            nn.RNN(4, 5, nonlinearity="relu", batch_first=True),
            nn.LSTMCell(4, 5),
            nn.GRUCell(4, 5, bias=False),
            nn.RNNCell(4, 5),
        ]
    )


def run_recurrent_layers(layers, batch):
    x = batch["x"]
    outputs = [layer(x if layer.batch_first else x.transpose(0, 1)) for layer in layers[:5]]
    state = outputs[0][1]
    outputs += [layers[0](x.transpose(0, 1), state), layers[5](x[:, 0], (state[0][0], state[1][0]))]
    return mean_square([*outputs, layers[6](x[:, 1], state[0][0]), layers[7](x[:, 0])])


def test_recurrent_layers_and_cells_train_at_any_batch_size():
    assert_trains_like_pytorch(recurrent_layers(), run_recurrent_layers, sequences((3, 2), (1, 2), (2, 2)))


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"precision": "bf16", "tolerance": 2**-6}, marks=pytest.mark.soak)],
    ids=["fp32", "bf16"],
)
def test_recurrent_layers_train_and_evaluate_at_any_length(options):
    def loss_fn(layers, batch):
        return mean_square([layer(batch["x"]) for layer in layers])

    layers = nn.ModuleList([nn.LSTM(4, 5, batch_first=True, bidirectional=True), nn.GRU(4, 5, batch_first=True)])
    batches = sequences((2, 2), (1, 1), (2, 3), (1, 3))
    trainer, reference = assert_trains_like_pytorch(layers, loss_fn, batches, max_shapes={"x": (2, 3, 4)}, **options)
    if not options:
        torch.testing.assert_close(trainer.evaluate(batches[0]).loss, loss_fn(reference, batches[0]).detach())


def test_recurrent_layers_drop_out_between_layers_and_only_in_training(tmp_path):
    def loss_fn(model, batch):
        return model(batch["x"])[0].mean()

    # The second layer passes on what the first gives, which is 1 or, after dropout, 0 or 4.
    model, batch = nn.RNN(64, 64, 2, nonlinearity="relu", bias=False, dropout=0.75), {"x": torch.ones(1, 64, 64)}
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(torch.eye(64) * ("_ih_" in name))
    trainer = fsdpc.Trainer(model, torch.optim.SGD(model.parameters(), lr=0), batch, loss_fn)
    losses = [trainer.step(batch).loss.item() for _ in range(3)]
    assert len(set(losses)) > 1
    assert losses == pytest.approx([1] * 3, abs=0.15)
    assert trainer.evaluate(batch).loss == 1
    lstm = nn.LSTM(4, 4, 2, dropout=0.5)
    assert "aten.native_dropout" in operators_for_cuda(lstm, loss_fn, sequences((1, 2))[0], tmp_path)


def padded(*shapes):
    lengths = [torch.randint(1, length + 1, (rows, 1)) for rows, length in shapes]
    return [
        {**batch, "padding": torch.arange(shape[1]) >= each}
        for batch, shape, each in zip(sequences(*shapes), shapes, lengths, strict=True)
    ]


def translate(model, batch):
    x, padding = batch["x"], batch["padding"]
    causal = model.generate_square_subsequent_mask(x.shape[1])
    return mean_square(model(x, x, tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding) - x)


@pytest.mark.soak
def test_pytorchs_transformer_trains_and_evaluates_on_padded_batches():
    model, batches = nn.Transformer(4, 2, 1, 1, 8, dropout=0, batch_first=True), padded((3, 5), (1, 2), (2, 7))
    trainer, reference = assert_trains_like_pytorch(model, translate, batches, max_shapes={"x": (3, 7, 4)})
    with torch.no_grad():
        torch.testing.assert_close(trainer.evaluate(batches[0]).loss, translate(reference.eval(), batches[0]))


def test_a_frozen_encoder_leaves_at_padding_what_its_nested_tensors_do():
    def loss_fn(model, batch):
        return mean_square(model[1](model[0](batch["x"], src_key_padding_mask=batch["padding"])))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1, nn.LayerNorm(4))
    nn.init.normal_(encoder.norm.bias)
    batches = padded((3, 5), (3, 5))
    batches[1]["padding"] = batches[1]["padding"].flip(1)
    assert_trains_like_pytorch(nn.Sequential(encoder.eval().requires_grad_(False), nn.Linear(4, 1)), loss_fn, batches)


@pytest.mark.parametrize("dropout", [0.0, pytest.param(0.1, marks=pytest.mark.soak)])
def test_pytorchs_attention_layers_become_the_devices_attention(dropout, tmp_path):
    def loss_fn(layer, batch):
        return mean_square(checkpoint(layer, batch["x"].requires_grad_(), use_reentrant=False))

    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout)
    callees = operators_for_cuda(layer, loss_fn, sequences((1, 2))[0], tmp_path)
    assert {"fsdpc.cuda_attention", "fsdpc.cuda_attention_backward"} <= callees
    assert not any("softmax" in callee for callee in callees)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="PyTorch 2.11's own backward refuses some of these mixes")
def test_kernels_that_mix_dtypes_yield_what_was_traced():
    def loss_fn(model, batch):
        x = model[0](batch["x"])
        with torch.autocast("cpu", enabled=False):
            functions = F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.soft_margin_loss
            losses = [function(x, batch["x"].sigmoid()) for function in functions]
            losses.append(F.embedding_bag((batch["x"][0] > 0).long(), model[0].weight.bfloat16(), mode="sum").mean())
        return mean_square([norm(x) for norm in model[1:]]) + sum(losses)

    model = nn.Sequential(nn.Linear(4, 4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4).eval(), nn.LayerNorm(4))
    assert_trains_like_pytorch(model, loss_fn, sequences((3, 4)), 2**-6, precision="bf16")


def embed(model, batch):
    return mean_square(model((batch["x"].flatten(1) > 0).long()))


def embed_outputs(model, batch):
    return mean_square(model((batch["x"].flatten(1) > model.weight[0, 0]).long()))


OF_THE_GLOBAL_BATCH = [
    ("scale_grad_by_freq", lambda: nn.Embedding(2, 3, scale_grad_by_freq=True), embed_outputs),
    ("scale_grad_by_freq", lambda: nn.EmbeddingBag(2, 3, scale_grad_by_freq=True), embed),
]


def refuse_to_divide_the_batch(rank, size, store):
    if store:
        join_process_group(rank, size, store)
    batch = sequences((3, 2))[0]
    for name, make, loss_fn in OF_THE_GLOBAL_BATCH:
        model, line = make(), inspect.getsourcelines(loss_fn)[1] + 1
        with pytest.raises(fsdpc.Error, match=rf"test_operators.py:{line}: {name}"):
            fsdpc.Trainer(model, sgd(model), batch, loss_fn)
    model = nn.Embedding(2, 3)
    return fsdpc.Trainer(model, sgd(model), batch, embed).step(batch).loss.isfinite().item()


@pytest.mark.parametrize("has_process_group", [False, True])
def test_what_needs_the_global_batch_is_refused_on_several_ranks(has_process_group, tmp_path):
    assert all(run_ranks(2, refuse_to_divide_the_batch, has_process_group and tmp_path / "store"))


@pytest.mark.parametrize(("name", "make", "loss_fn"), OF_THE_GLOBAL_BATCH[:1])
def test_what_needs_the_global_batch_trains_as_one_micro_batch(name, make, loss_fn):
    batches = sequences((3, 2), (2, 2))
    trainer, _ = assert_trains_like_pytorch(make(), loss_fn, batches)
    with pytest.raises(fsdpc.StepError, match=name):
        trainer.step(batches)
