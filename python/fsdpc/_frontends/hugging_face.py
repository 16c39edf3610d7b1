"""`fsdpc.prepare`: shards and compiles the model of a `transformers.Trainer` while it trains."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from .._sharded.optimizers import whole_optimizer_state
from .in_place_of_ddp import ShardedModel, check_options

HfTrainer = TypeVar("HfTrainer")

# Neither Trainer nor Accelerate takes another engine, so these methods are wrapped on the instances.
_TRAINER_HOOKS = (
    "_inner_training_loop",
    "_load_optimizer_and_scheduler",
    "_save_optimizer_and_scheduler",
    "save_model",
)
_ACCELERATOR_HOOKS = ("prepare_model", "prepare_optimizer")
_TESTED = {"transformers": "5.27", "accelerate": "1.16"}
_PREPARED = "_fsdpc_prepared"


def _check(trainer: Any) -> None:
    import transformers

    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"prepare takes a transformers.Trainer or a subclass, not a {type(trainer).__name__}")
    needs = (("transformers", trainer, _TRAINER_HOOKS), ("accelerate", trainer.accelerator, _ACCELERATOR_HOOKS))
    for package, owner, names in needs:
        for name in (name for name in names if not hasattr(owner, name)):
            raise NotImplementedError(
                f"{package} {importlib.metadata.version(package)} has no {type(owner).__name__}.{name}, which fsdpc "
                f"needs; it is tested with {package} {_TESTED[package]}"
            )
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    if (
        trainer.is_deepspeed_enabled
        or trainer.is_fsdp_enabled
        or (parallelism and parallelism.non_data_parallel_size > 1)
    ):
        raise ValueError(
            "fsdpc shards the model itself; take FSDP, DeepSpeed and other parallelism out of the configuration"
        )
    if trainer.args.n_gpu > 1 or trainer.args.device.type not in ("cpu", "cuda"):
        raise ValueError(
            "fsdpc needs a process for each CPU rank or CUDA GPU; start the script with torchrun or accelerate launch"
        )
    if vars(trainer).get(_PREPARED):
        raise ValueError("this trainer is prepared already")


@contextlib.contextmanager
def _wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """In the block, `wrapper` gets the method and then its arguments."""
    method = getattr(owner, name)
    own = vars(owner).get(name)

    @functools.wraps(getattr(method, "__func__", method))
    def wrapped(_: object, *args: Any, **kwargs: Any) -> Any:
        return wrapper(method, *args, **kwargs)

    vars(owner)[name] = types.MethodType(wrapped, owner)
    try:
        yield
    finally:
        vars(owner).pop(name) if own is None else vars(owner).update({name: own})


def _hook_embedding_once(model: nn.Module, add_hook: Callable[[], None]) -> None:
    """TRL switches activation checkpointing on in each step. Each would add the same hook, and need a new trace."""
    if not vars(model).get("_require_grads_hooks"):
        add_hook()


class _Training:
    """The hooks of one call of `train`. They stay if it fails, so that the model can still be saved."""

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        self._trainer, self._hooks = trainer, contextlib.ExitStack()
        self.has_ended = False
        trainer.model_wrapped = trainer.model
        self.model = ShardedModel(trainer.model, trainer.args.device, options)
        self._was_prepared = vars(trainer.model).get("_is_accelerate_prepared")
        # TRL's trainers keep a frozen copy there.
        reference = getattr(trainer, "ref_model", None)
        self._others = (
            [ShardedModel(reference, trainer.args.device, options)] if isinstance(reference, nn.Module) else []
        )
        if trainer.optimizer is not None:
            self.model.take_on(getattr(trainer.optimizer, "optimizer", trainer.optimizer))
        self._wrap(trainer.accelerator, "prepare_model", self._prepare_model)
        self._wrap(trainer.accelerator, "prepare_optimizer", self._prepare_optimizer)
        self._wrap(trainer.callback_handler, "on_train_end", self._end_before_callbacks)
        self._wrap(trainer, "save_model", self._save_model)
        self._wrap(trainer, "_save_optimizer_and_scheduler", self._save_optimizer)
        self._wrap(trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
        for module in trainer.model.modules():
            if hasattr(type(module), "enable_input_require_grads"):
                self._wrap(module, "enable_input_require_grads", functools.partial(_hook_embedding_once, module))
        if hasattr(trainer.model, "generate"):
            self._wrap(trainer.model, "generate", self._generate)

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._hooks.enter_context(_wrapping(owner, name, wrapper))

    def _end_before_callbacks(self, notify: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Those that upload or save the model at the end do so on one rank."""
        self.end()
        return notify(*args, **kwargs)

    def end(self) -> None:
        """Collective, the first time."""
        if self.has_ended:
            return
        self.has_ended = True
        self._hooks.close()
        for each in (self.model, *self._others):
            each.unshard_for_good()
        # With this mark, Accelerate would not wrap the model in DDP for another trainer.
        if not self._was_prepared:
            vars(self.model.model).pop("_is_accelerate_prepared", None)

    def _prepare_model(self, prepare: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if model is not self.model.model:
            return prepare(model, *args, **kwargs)
        # For evaluation, Accelerate adds its autocast and no DDP.
        return prepare(model, device_placement=False, evaluation_mode=True)

    def _prepare_optimizer(self, prepare: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.model.take_on(getattr(optimizer, "optimizer", optimizer))
        return prepare(optimizer, *args, **kwargs)

    def _save_model(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.model.whole_for_saving(self._trainer.args.should_save):
            return save(*args, **kwargs)

    def _save_optimizer(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = whole_optimizer_state(self._trainer.optimizer, self._trainer.args.should_save)
        with _wrapping(self._trainer.optimizer, "state_dict", lambda _: state):
            return save(*args, **kwargs)

    def _load_optimizer(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def mapped(read: Callable[..., Any], *given: Any, **options: Any) -> Any:
            return read(*given, **{**options, "map_location": "cpu", "mmap": True})

        # The trainer would read the whole state into each GPU.
        with _wrapping(torch, "load", mapped):
            return load(*args, **kwargs)

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        root = self.model.root
        if not getattr(self._trainer.args, "ds3_gather_for_generation", True):
            return generate(*args, **kwargs)
        with torch.no_grad(), root.session.all_gathered(root):
            return generate(*args, **{**kwargs, "synced_gpus": False})


def prepare(trainer: HfTrainer, **options: Any) -> HfTrainer:
    """Has a `transformers.Trainer`, or a subclass such as TRL's, train sharded and compiled where it would use DDP.

    Call it on all ranks, before `train()`. The model is sharded only while `train()` runs, and checkpoints are those
    that DDP would write.

    Args:
        options: `compile`, `mesh`, `mp_policy`, `reshard_after_forward` and the root's options, as for `fully_shard`.
    """
    _check(trainer)
    check_options(options)
    loop = getattr(trainer, "_inner_training_loop")  # noqa: B009
    unfinished: list[_Training] = []

    @functools.wraps(loop)
    def sharded_loop(*args: Any, **kwargs: Any) -> Any:
        # After a failure, as when the trainer searches for a batch size, the model is still sharded.
        if unfinished and (unfinished[0].has_ended or unfinished[0].model.model is not getattr(trainer, "model")):  # noqa: B009
            unfinished.pop().end()
        unfinished[:] = unfinished or [_Training(trainer, options)]
        result = loop(*args, **kwargs)
        unfinished.pop().end()
        return result

    vars(trainer).update({"_inner_training_loop": sharded_loop, _PREPARED: True})
    return trainer
