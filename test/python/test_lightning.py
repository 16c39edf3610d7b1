"""`fsdpc.lightning.Strategy` gives the numbers and the checkpoints of DDP, under Lightning's Trainer and Fabric."""

import copy
import os

import lightning
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import fsdpc
from drop_in import Block, Net, counting, ids_of, run_in_group, token_loss
from fsdpc.lightning import Strategy
from places import PLACES
from ranks import run_ranks


class Module(lightning.LightningModule):
    """Its step uses a parameter of its own, and a layer of its model, directly."""

    def __init__(self):
        super().__init__()
        self.net, self.temperature, self.seen = Net([Block(), nn.BatchNorm1d(6)]), nn.Parameter(torch.tensor(1.5)), []

    def loss(self, ids):
        return token_loss(self.net(ids) / self.temperature, ids) + self.net.head.bias.square().mean()

    def training_step(self, ids):
        loss = self.loss(ids)
        self.seen.append(loss.item())
        self.log("temperature", self.temperature, sync_dist=True)
        return loss

    def validation_step(self, ids):
        self.log("validation", self.loss(ids), sync_dist=True, batch_size=len(ids))

    def on_validation_end(self):
        self.seen.append(self.trainer.callback_metrics["validation"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def placement(rank, size, accelerator="cpu"):
    os.environ["LOCAL_RANK"] = str(rank)
    return {"accelerator": accelerator, "devices": size, "plugins": [LightningEnvironment()]}


def fit(rank, size, folder, epochs, accelerator="cpu"):
    results = []
    for name, strategy in (("ddp", "ddp"), ("fsdpc", Strategy())):
        torch.manual_seed(rank)
        module, checkpoint = Module(), folder / f"{name}.ckpt"
        trainer = lightning.Trainer(
            strategy=strategy,
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=0.1,
            num_sanity_val_steps=0,
            callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, name, enable_version_counter=False)],
            logger=False,
            enable_progress_bar=False,
            **placement(rank, size, accelerator),
        )
        loaders = [DataLoader(ids_of(seed, 0, samples=24), batch_size=6 // size) for seed in range(2)]
        with counting() as counts:
            trainer.fit(module, *loaders, ckpt_path=checkpoint if epochs > 1 else None)
        assert (counts["forwards"], counts.warnings) == (8 * (name == "fsdpc"), []), (counts, counts.warnings)
        assert not any(isinstance(each, DTensor) for each in module.parameters())
        trainer.validate(module, loaders[1], verbose=False)
        saved = torch.load(checkpoint)
        results.append([module.seen, module.state_dict(), saved["state_dict"], saved["optimizer_states"][0]["state"]])
    return results


def test_trainer_across_a_resume_on_another_number_of_ranks(tmp_path):
    for size, epochs in ((2, 1), (3, 2)):
        for expected, actual in run_in_group(size, tmp_path, fit, tmp_path, epochs):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def fit_on_a_gpu(rank, size, folder, epochs):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_network_port()))
    expected, actual = fit(rank, size, folder, epochs, "cuda")
    # DDP's checkpoint holds tensors on the GPU, and ours on the CPU.
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6, check_device=False)


@pytest.mark.parametrize("where", ["cuda"])
def test_trainer_across_a_resume_on_a_gpu(where, tmp_path):
    PLACES[where].require(1)
    for epochs in (1, 2):
        run_ranks(1, fit_on_a_gpu, tmp_path, epochs, variables=PLACES[where].variables)


class Averaging(nn.Linear):
    """Its forward writes a parameter."""

    def forward(self, x):
        self.bias.data.mul_(0.9)
        return super().forward(x)


class Habits(lightning.LightningModule):
    """It does to its parameters what scripts for DDP do."""

    def __init__(self, folder):
        super().__init__()
        self.automatic_optimization, self.folder, self.seen = False, folder, []
        self.generator = nn.Sequential(Averaging(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 4))
        self.critic = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
        self.teacher = copy.deepcopy(self.critic).requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def configure_optimizers(self):
        groups = [*self.generator.parameters(), self.scale], self.critic.parameters()
        return [torch.optim.SGD(group, lr=0.1) for group in groups]

    def training_step(self, x):
        self.scale.data.clamp_(0.99, 1.01)
        for own, other in zip(self.teacher.parameters(), self.critic.parameters(), strict=True):
            own.data = 0.5 * own.data + 0.5 * other.data
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.zero_grad()
            made = self.generator(x) * self.scale
            penalty = sum(each.square().sum() for each in self.critic.parameters())
            self.manual_backward((self.critic(made) - self.teacher(x)).square().mean() + 0.1 * penalty)
            self.seen += [each.grad.norm().item() for each in self.parameters() if each.grad is not None]
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.seen.append(self.teacher(torch.ones(4)).item())
        self.trainer.strategy.barrier()

    def on_train_end(self):
        if self.global_rank == 0:
            torch.save(self.state_dict(), self.folder / "end.pt")


def small_trainer(rank, size, strategy):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    return lightning.Trainer(strategy=strategy, max_epochs=1, **quiet, **placement(rank, size))


def indulge(rank, size, folder):
    results = []
    for strategy in ("ddp_find_unused_parameters_true", Strategy()):
        torch.manual_seed(0)
        module, loader = Habits(folder), DataLoader(torch.randn(18, 4), batch_size=3)
        small_trainer(rank, size, strategy).fit(module, loader)
        results.append([module.seen, torch.load(folder / "end.pt") if rank == 0 else None])
    return results


def test_parameters_stand_for_whole_tensors(tmp_path):
    for expected, actual in run_in_group(2, tmp_path, indulge, tmp_path):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def refuse(rank, size, folder):
    class WithModule(Module):
        def __init__(self, net):
            super().__init__()
            self.save_hyperparameters()

    with pytest.raises(fsdpc.CaptureError, match=r"save_hyperparameters\(ignore=\['net'\]\)"):
        small_trainer(rank, size, Strategy()).fit(WithModule(Net()), DataLoader(ids_of(0, 0)))

    fabric = lightning.Fabric(strategy=Strategy(), **placement(rank, size))
    fabric.launch()
    plain = Net()
    model, shape = fabric.setup(plain), plain.head.weight.shape
    with pytest.raises(fsdpc.StateError, match="this would save one rank's shard"):
        torch.save(model.state_dict(), folder / f"{rank}.pt")
    with pytest.raises(fsdpc.StepError, match="does not reach sharded parameters"):
        fabric.backward(model(ids_of(0, rank)).sum(), inputs=list(model.parameters()))
    if rank == 0:
        with pytest.raises(fsdpc.StepError, match="only some ranks use the values"):
            plain.head.weight.norm()
    fabric.barrier()
    fabric.save(folder / "whole.pt", {"weights": model.state_dict()})
    saved = torch.load(folder / "whole.pt")["weights"]["head.weight"]
    assert (type(saved), saved.shape) == (torch.Tensor, shape)


def test_what_would_lose_something_or_hang_is_refused(tmp_path):
    run_in_group(2, tmp_path, refuse, tmp_path)


def loop(rank, size, folder, resumes):
    results = []
    for name, strategy in (("ddp", "ddp"), ("fsdpc", Strategy())):
        fabric = lightning.Fabric(strategy=strategy, **placement(rank, size))
        fabric.launch()
        torch.manual_seed(rank)
        plain = Net()
        forgotten = torch.optim.SGD(plain.parameters())
        model, optimizer = fabric.setup(plain, torch.optim.AdamW(plain.parameters(), lr=1e-2, eps=1e-3))
        state, path, seen = {"model": model, "optimizer": optimizer, "step": 0}, folder / f"{name}.ckpt", []
        if resumes:
            fabric.load(path, state)
        with counting() as counts:
            for step in range(state["step"], state["step"] + 4):
                with fabric.no_backward_sync(model, enabled=step % 2 == 0):
                    seen.append(token_loss(model(ids_of(step, rank)), ids_of(step, rank)))
                    fabric.backward(seen[-1])
                if step % 2:
                    seen.append(fabric.clip_gradients(model, optimizer, max_norm=0.1))
                    optimizer.step()
                    optimizer.zero_grad()
        assert (counts["forwards"], counts.warnings) == (4 * (name == "fsdpc"), []), (counts, counts.warnings)
        fabric.save(path, state | {"step": step + 1})
        saved = torch.load(path)
        results.append([torch.stack(seen).detach(), saved["model"], saved["optimizer"]["state"]])
    with pytest.raises(fsdpc.Error, match="hand each optimizer to the framework"):
        forgotten.step()
    return results


def test_fabric_across_a_resume_on_another_number_of_ranks(tmp_path):
    for size, resumes in ((2, False), (3, True)):
        for expected, actual in run_in_group(size, tmp_path, loop, tmp_path, resumes):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def test_a_missing_hook_is_named(monkeypatch):
    monkeypatch.delattr(lightning.pytorch.strategies.DDPStrategy, "configure_ddp")
    with pytest.raises(NotImplementedError, match=r"lightning [\d.]+ has no DDPStrategy.configure_ddp.*tested with"):
        Strategy()
