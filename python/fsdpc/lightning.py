"""A strategy for Lightning's Trainer and for Fabric, in the place of DDP."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ._frontends.in_place_of_ddp import ShardedModel, check_options
from ._sharded.mixing import as_whole
from ._sharded.optimizers import whole_optimizer_state
from ._sharded.tensors import copies_to_save
from .errors import CaptureError, StepError

try:
    import lightning
    from lightning.fabric.strategies import ddp as of_fabric
    from lightning.fabric.strategies.strategy import Strategy as FabricStrategy
    from lightning.fabric.strategies.strategy import _BackwardSyncControl
    from lightning.pytorch import strategies as of_trainer
except ModuleNotFoundError as error:
    raise ImportError(f"fsdpc.lightning needs Lightning; install fsdpc[lightning] ({error})") from error

__all__ = ["Strategy"]

_TESTED = "2.6"
_HOOKS = {
    of_trainer.DDPStrategy: ("configure_ddp", "lightning_module_state_dict", "optimizer_state", "setup_optimizers"),
    of_fabric.DDPStrategy: ("get_module_state_dict", "get_optimizer_state", "setup_module", "setup_optimizer"),
}


class _AlwaysReduced(_BackwardSyncControl):
    """Each backward reduces, since gradients that add up unreduced would be whole."""

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class _UnshardFirst(lightning.Callback):
    """The other hooks at the end of training get a plain model, which they may save or call on one rank."""

    def on_train_end(self, trainer: Any, _module: object) -> None:
        trainer.strategy._unshard()


def _after_other_ranks(name: str) -> Any:
    def collective(self: _Shared, *args: Any, **kwargs: Any) -> Any:
        for each in itertools.islice(self._models_in_use(), 1):
            each.root.session.wait_for_ranks(each.root)
        args = tuple(as_whole(each) if isinstance(each, DTensor) else each for each in args)
        return getattr(super(_Shared, self), name)(*args, **kwargs)

    return collective


class _Shared:
    """What both strategies do before the methods of their DDP."""

    def _models_in_use(self) -> Iterable[ShardedModel]:
        raise NotImplementedError

    # A rank that waited in one of these could not serve another that calls the model by itself, as for a sample.
    all_gather, all_reduce, barrier, broadcast, reduce = map(
        _after_other_ranks, ("all_gather", "all_reduce", "barrier", "broadcast", "reduce")
    )

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inputs") is not None:
            raise StepError("backward(inputs=...) does not reach sharded parameters; freeze the others instead")
        return super().backward(*args, **kwargs)  # type: ignore[misc]


class _FabricStrategy(_Shared, of_fabric.DDPStrategy):
    """Its models stay sharded."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._options, self._backward_sync_control = options, _AlwaysReduced()
        self._models: dict[nn.Module, ShardedModel] = {}
        self._optimizers: list[Optimizer] = []

    def setup_module(self, module: nn.Module) -> Any:
        self._models[module] = ShardedModel(module, self.root_device, self._options)
        for optimizer in self._optimizers:
            self._models[module].take_on(optimizer)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._optimizers.append(optimizer)
        for each in self._models.values():
            each.take_on(optimizer)
        return optimizer

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            held = set(module.parameters())
            for each in (each for model, each in self._models.items() if not held.isdisjoint(model.parameters())):
                stack.enter_context(each.whole_for_saving(self.is_global_zero))
            return module.state_dict()

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return whole_optimizer_state(optimizer, self.is_global_zero)

    def save_checkpoint(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(path, copies_to_save(state, self.is_global_zero), *args, **kwargs)

    def _models_in_use(self) -> Iterable[ShardedModel]:
        return self._models.values()


class Strategy(_Shared, of_trainer.DDPStrategy):
    """Pass it as `strategy=` to `lightning.Trainer` or to `lightning.Fabric`. Checkpoints are those of DDP.

    Under the Trainer, the model is sharded only while `fit` runs.

    Args:
        options: `compile`, `mesh`, `mp_policy`, `reshard_after_forward` and the root's options, as for `fully_shard`.
    """

    # Fabric looks for this before it hands over its precision.
    _precision = None

    def __init__(self, **options: Any) -> None:
        for base, names in _HOOKS.items():
            for name in (name for name in names if not hasattr(base, name)):
                raise NotImplementedError(
                    f"lightning {lightning.__version__} has no DDPStrategy.{name}, which fsdpc needs; it is tested "
                    f"with lightning {_TESTED}"
                )
        check_options(options)
        super().__init__()
        self._options = options
        self._sharded: ShardedModel | None = None
        self._has_failed = False

    def _become_fabrics(self, precision: object) -> None:
        """The two kinds of strategy give different meanings to the same names. Only Fabric sets `precision`."""
        options, accelerator = self._options, self.accelerator
        self.__dict__.clear()
        fabrics: Any = self
        fabrics.__class__ = _FabricStrategy
        fabrics.__init__(options)
        fabrics.accelerator, fabrics.precision = accelerator, precision

    precision = property(fset=_become_fabrics)

    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        self._has_failed = False
        for name in (name for name, each in self.lightning_module.hparams.items() if isinstance(each, nn.Module)):
            raise CaptureError(
                f"the hyperparameter '{name}' is a module, and no checkpoint could hold it while it is sharded; "
                f"call save_hyperparameters(ignore=['{name}'])"
            )
        callbacks = self.lightning_module.trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(each, _UnshardFirst) for each in callbacks):
            callbacks.insert(0, _UnshardFirst())
        if self._sharded is None or self._sharded.model is not self.lightning_module:
            self._sharded = ShardedModel(self.lightning_module, self.root_device, self._options)
            self._sharded.compile_children()

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        assert self._sharded is not None
        for optimizer in self.optimizers:
            self._sharded.take_on(optimizer)

    def _models_in_use(self) -> Iterable[ShardedModel]:
        return [] if self._sharded is None else [self._sharded]

    def on_validation_start(self) -> None:
        for each in self._models_in_use():
            each.share_buffers()
        super().on_validation_start()

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(copies_to_save(checkpoint, self.is_global_zero), *args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._sharded is None:
            return super().lightning_module_state_dict()
        with self._sharded.whole_for_saving(self.is_global_zero):
            return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return whole_optimizer_state(optimizer, self.is_global_zero)

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True
        super().on_exception(exception)

    def teardown(self) -> None:
        # After a failure the other ranks may be gone, and a gather would wait for them.
        if not self._has_failed:
            self._unshard()
        super().teardown()

    def _unshard(self) -> None:
        if self._sharded is not None:
            self._sharded.unshard_for_good()
            self._sharded = None


FabricStrategy.register(Strategy)
