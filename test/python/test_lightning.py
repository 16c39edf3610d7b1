"""`fsdpc.lightning.Strategy` gives the numbers and the checkpoints of DDP, under Lightning's Trainer and Fabric."""

import os

import lightning
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import fsdpc
from drop_in import Net, counting, ids_of, run_in_group, token_loss
from fsdpc.lightning import Strategy


class Module(lightning.LightningModule):
    """Its step uses a parameter of its own, and a layer of its model, directly."""

    def __init__(self):
        super().__init__()
        self.net, self.temperature, self.seen = Net(), nn.Parameter(torch.tensor(1.5)), []

    def loss(self, ids):
        return token_loss(self.net(ids) / self.temperature, ids) + self.net.head.bias.square().mean()

    def training_step(self, ids):
        loss = self.loss(ids)
        self.seen.append(loss.item())
        return loss

    def validation_step(self, ids):
        self.log("validation", self.loss(ids), sync_dist=True, batch_size=len(ids))

    def on_validation_end(self):
        self.seen.append(self.trainer.callback_metrics["validation"].item())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def placement(rank, size):
    os.environ["LOCAL_RANK"] = str(rank)
    return {"accelerator": "cpu", "devices": size, "plugins": [LightningEnvironment()]}


def fit(rank, size, folder, epochs):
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
            **placement(rank, size),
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
