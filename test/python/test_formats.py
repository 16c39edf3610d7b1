"""What an earlier release stored still opens. The samples under test/formats are never written again."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, load_model, save_file
from torch import nn
from torch.nn import functional as F

import fsdpc
from bounds import ROUNDING, with_bf16_params
from models import (
    Case,
    assert_identical,
    assert_same_curve,
    assert_same_optimizer_state,
    assert_same_weights,
    numbers,
    optimizer_state_of,
    oracle_on_ranks,
    oracle_step,
    points,
    rows,
    squared_error,
)
from programs import BIN, ROOT, compile_executable, fail, read_curve, succeed
from runs import run_executable
from test_declared_state import Factored

FORMATS = ROOT / "test" / "formats"


class Sample(nn.Module):
    """The model in the samples. It has one of each thing that a format must hold."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 4)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.head = nn.Linear(4, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks[0].bias.requires_grad_(False)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("positions", torch.linspace(-1, 1, 20).view(5, 4), persistent=False)

    def forward(self, ids):
        self.calls += 1
        x = (self.embed(ids) + self.positions * torch.tensor([1.0, 2, 3, 4]))[:, None]
        for block in self.blocks:
            x = x + F.scaled_dot_product_attention(block(x), x, x, is_causal=True)
        return self.head(x[:, 0])


def sample_loss(model, batch):
    return F.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten())


def sample_optimizer(model):
    groups = [{"params": model.embed.parameters()}, {"params": model.blocks.parameters(), "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-4)


def sample_data():
    ids = torch.arange(120).view(24, 5) ** 2 % 11
    return {"ids": ids, "labels": ids.roll(-1, 1)}


def start_sample():
    model = Sample()
    load_model(model, FORMATS / "model-v1" / "weights.safetensors")
    return model, sample_optimizer(model)


def in_fp32(tensors):
    return {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def test_a_model_of_version_1_compiles_and_trains(tmp_path):
    shutil.copytree(FORMATS / "model-v1", tmp_path, dirs_exist_ok=True)
    save_file(sample_data(), tmp_path / "data")
    succeed(
        *(compile_executable(tmp_path, 2), "--weights", tmp_path / "weights.safetensors", "--data", tmp_path / "data"),
        *("--steps", 4, "--no-shuffle", "--metrics", tmp_path / "metrics", "--save-weights", tmp_path / "out"),
    )
    model, optimizer = start_sample()
    curve = [oracle_step(model, optimizer, sample_loss(model, rows(sample_data(), 6 * step, 6))) for step in range(4)]
    assert_same_curve(read_curve(tmp_path / "metrics"), curve)
    saved = load_file(tmp_path / "out")
    assert set(model.state_dict()) - set(saved) == {"head.weight"}
    assert_same_weights(saved, {key: model.state_dict()[key] for key in saved})


def loss_with_counts(model, batch):
    scores = model(batch["ids"]).flatten(0, 1)
    labels = batch["labels"].flatten()
    return F.cross_entropy(scores, labels, ignore_index=0) + F.cross_entropy(scores, labels, ignore_index=1)


def test_a_model_of_version_2_sums_its_counts(tmp_path):
    shutil.copytree(FORMATS / "model-v2", tmp_path, dirs_exist_ok=True)
    curve, _ = run_executable(tmp_path, sample_data(), 2, 4)
    model, optimizer = start_sample()
    losses = (loss_with_counts(model, rows(sample_data(), 6 * step, 6)) for step in range(4))
    assert_same_curve(curve, [oracle_step(model, optimizer, loss) for loss in losses])


def normed_error(model, batch):
    return F.mse_loss(model(batch["x"]).float(), batch["y"])


NORMED = Case(lambda: nn.Sequential(nn.Linear(7, 5), nn.RMSNorm(5), nn.Linear(5, 1)), points, normed_error)


def test_a_model_of_version_3_runs_on_bf16_parameters(tmp_path):
    shutil.copytree(FORMATS / "model-v3", tmp_path, dirs_exist_ok=True)
    data, (model, optimizer) = NORMED.data(16), NORMED.build()
    curve, _ = run_executable(tmp_path, data, 2, 4)
    load_model(model, tmp_path / "weights.safetensors")
    losses = (with_bf16_params(NORMED).loss(model, rows(data, 4 * step, 4)) for step in range(4))
    expected = [oracle_step(model, optimizer, loss) for loss in losses]
    torch.testing.assert_close(torch.tensor(curve), torch.tensor(expected), rtol=4 * ROUNDING, atol=0)


def test_a_newer_model_is_refused_with_both_versions(tmp_path):
    text = (FORMATS / "model-v1" / "model.mlir").read_text()
    (tmp_path / "model.mlir").write_text(text.replace("fsdp.format version 1", "fsdp.format version 7"))
    message = fail(BIN / "fsdp-compile", tmp_path / "model.mlir", "-o", tmp_path / "train")
    assert "format version 7, but this release of fsdpc reads versions 1 to 4" in message


@pytest.mark.parametrize("writer", ["trainer", "executable"])
def test_a_checkpoint_of_version_1_resumes(writer, tmp_path):
    """Both samples are of two ranks, after two steps of six samples."""
    run, batches = FORMATS / "checkpoint-v1" / writer, [rows(sample_data(), 6 * step, 6) for step in range(4)]
    succeed(BIN / "fsdp-ckpt", "verify", run)
    # In fp32, the oracle's own rounding in this model exceeds the tolerance on some processors.
    model, optimizer = start_sample()
    model.double()
    blank = Sample()
    trainer = fsdpc.Trainer(blank, sample_optimizer(blank), batches[0], sample_loss)

    def assert_same_state():
        assert_same_weights(trainer.state_dict(), in_fp32(model.state_dict()))
        expected = {name: in_fp32(state) for name, state in optimizer_state_of(model, optimizer).items()}
        assert_same_optimizer_state(trainer.optimizer_state_dict()["state"], expected)

    assert trainer.load(run) == fsdpc.Checkpoint(2, {"epoch": 7} if writer == "trainer" else None)
    for batch in batches[:2]:
        oracle_step(model, optimizer, sample_loss(model, batch))
    assert_same_state()

    # Both go on from the stored bits, which hold the rounding of the machine that wrote them.
    model.load_state_dict(trainer.state_dict())
    for name, state in trainer.optimizer_state_dict()["state"].items():
        for key, value in state.items():
            optimizer.state[model.get_parameter(name)][key].copy_(value)
    curve = [oracle_step(model, optimizer, sample_loss(model, batch)) for batch in batches[2:]]
    assert_same_curve([numbers(trainer.step(batch)) for batch in batches[2:]], curve)
    assert_same_state()

    if writer == "executable":
        shutil.copytree(FORMATS / "model-v1", tmp_path, dirs_exist_ok=True)
        save_file(sample_data(), tmp_path / "data")
        resumed = "--checkpoint-dir", shutil.copytree(run, tmp_path / "run"), "--metrics", tmp_path / "metrics"
        succeed(compile_executable(tmp_path, 3), "--data", tmp_path / "data", "--steps", 4, *resumed)
        assert_same_curve(read_curve(tmp_path / "metrics"), curve)


def mixed_parts():
    """The model, optimizers, loss and teacher of the samples that hold what the first ones do not."""
    model, teacher = start_sample()[0], start_sample()[0]
    model.gain = nn.Parameter(torch.ones((), dtype=torch.bfloat16))

    def loss_fn(model, batch):
        distance = (model.embed(batch["ids"]) * model.gain - 2 * teacher.embed(batch["ids"])).square().mean()
        return {"loss": sample_loss(model, batch) + distance, "distance": distance}

    matrices = [block.weight for block in model.blocks]
    optimizers = [
        torch.optim.Muon(matrices, lr=0.01),
        torch.optim.SGD([model.gain, model.embed.weight], lr=0.01, momentum=0.9),
        torch.optim.Adam([model.blocks[1].bias], lr=0.01, eps=1e-4),
    ]
    return model, optimizers, loss_fn, teacher


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_every_variant_optimizer_and_state_of_version_1_opens(precision, tmp_path):
    """The checkpoint is of two ranks in fp32, after two steps of a linear schedule of four."""
    shutil.copytree(FORMATS / "model-v1-mixed", tmp_path, dirs_exist_ok=True)
    run = shutil.copytree(FORMATS / "checkpoint-v1" / "mixed", tmp_path / "run")
    options = {"compiler_flags": [f"--precision={precision}"]}
    validation = "--validation-data", tmp_path / "data"
    first_loss = run_executable(tmp_path, sample_data(), 2, 1, *validation, **options)[0][0][0]
    # The run that the checkpoint came from.
    curve, weights = run_executable(tmp_path, sample_data(), 2, 4, "--schedule", "linear", *validation)
    resumed = run_executable(tmp_path, sample_data(), 2, 4, "--checkpoint-dir", run, *validation, **options)
    model, _, loss_fn, _ = mixed_parts()
    # Muon works in bfloat16 in either precision.
    tolerance = {"rtol": 2**-6 if precision == "bf16" else 2**-8, "atol": 1e-3}
    torch.testing.assert_close(first_loss, loss_fn(model, rows(sample_data(), 0, 6))["loss"].item(), **tolerance)
    torch.testing.assert_close(resumed, (curve[2:], weights), **tolerance)


def start_traced_sample():
    """The model and the optimizers of the samples whose update is traced."""
    model = start_sample()[0]
    return model, [Factored(model.blocks.parameters()), torch.optim.RMSprop([model.embed.weight], eps=1e-3)]


def test_a_model_of_version_4_and_a_checkpoint_of_version_2_open(tmp_path):
    """The checkpoint is of two ranks, after two steps of six samples."""
    shutil.copytree(FORMATS / "model-v4", tmp_path, dirs_exist_ok=True)
    run = shutil.copytree(FORMATS / "checkpoint-v2", tmp_path / "run")
    steps = [[[rows(sample_data(), 6 * step, 6)]] for step in range(4)]
    model, optimizers = start_traced_sample()
    curve = oracle_on_ranks(Case(Sample, None, sample_loss), model.double(), optimizers, steps)
    assert_same_curve(run_executable(tmp_path, sample_data(), 3, 4, "--global-batch", 6)[0], curve)

    trainer = fsdpc.Trainer(*start_traced_sample(), steps[0][0][0], sample_loss)
    assert trainer.load(run).step == 2
    assert_same_curve([numbers(trainer.step(step[0])) for step in steps[2:]], curve[2:])
    assert_same_weights(trainer.state_dict(), in_fp32(model.state_dict()))
    assert_same_curve(run_executable(tmp_path, sample_data(), 3, 4, "--checkpoint-dir", run)[0], curve[2:])


def start_quantized_sample():
    """Its frozen weights are those of the sample "whole" only once it has loaded that."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(7, 7).requires_grad_(False) for _ in range(3)), nn.Linear(7, 1))
    formats = {"0": "nf4", "1": "nf4-single", "2": "int8"}
    optimizer = torch.optim.SGD(model[3].parameters(), lr=0.1)
    return fsdpc.Trainer(model, optimizer, points(2), squared_error, quantize_frozen=formats)


def test_quantised_and_omitted_weights_of_version_2_open():
    folder, trainer = FORMATS / "checkpoint-v2-quantized", start_quantized_sample()
    trainer.load_state_dict({key: tensor + 1 for key, tensor in trainer.state_dict().items()})
    for name, step in (("whole", 1), ("trained", 2)):
        assert trainer.load(folder / name).step == step
        assert_identical(trainer.state_dict(), load_file(folder / f"{name}.safetensors"))
