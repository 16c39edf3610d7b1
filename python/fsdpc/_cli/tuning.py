"""One rank's part in `fsdpc finetune`."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import gc
import json
import math
import signal
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from .._compile.options import mesh_text, parse_mesh
from .._frontends.signals import SIGNAL_STATUS
from .._native.runtime import NativeTrainer
from .._support.device import DeviceRequest
from ..errors import CaptureError, Error
from .batch_form import BatchForm, find_batch_form, packed_loss
from .long_work import long_work
from .lora import ALL_LINEAR, Lora, Merger, write_adapter
from .migration import version_1_fingerprint
from .pretrained import build_on_meta, changed_settings, find_model, fingerprint, load_tokenizer
from .progress import Progress, say
from .samples import Batch, held_out_count
from .tuning_data import TuningData
from .tuning_folder import TuningFolder
from .tuning_setup import OPTIMIZERS, Setup, Starter

# Of what a checkpoint's `extra` holds. docs/formats.md describes it.
STATE_VERSION = 2
_DEFAULT_LENGTH = 512
_DEFAULT_GLOBAL_BATCH = 8
_WARMUP_SHARE = 0.05
_LORA_RATE = 2e-4
# The flags that a run remembers, with their defaults.
_DEFAULT_RECIPE = {
    "epochs": 1.0,
    "steps": None,
    "lr": 5e-5,
    "warmup_steps": None,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "checkpoint_every": 100,
    "checkpoint_keep": 2,
}


def tune(options: argparse.Namespace) -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    # So that it cleans up, wherever no step is at stake.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(SIGNAL_STATUS + number))
    with contextlib.ExitStack() as stack:
        tuning = _Tuning(options, stack)
        tuning.resume()
        tuning.train(stack)
        tuning.finish()


def _choose_length(asked: int | None, config: Any) -> int:
    # A model without a limit has none, or -1.
    maximum = max(getattr(config.get_text_config(), "max_position_embeddings", None) or 0, 0) or math.inf
    length = asked or int(min(_DEFAULT_LENGTH, maximum))
    if not 2 <= length <= maximum:
        raise Error(f"--length must be from 2 to the model's {maximum} positions, not {length}")
    return length


def _choose_lora(options: argparse.Namespace) -> Lora | None:
    if not options.lora:
        return None
    names = ALL_LINEAR if options.lora_targets is None else options.lora_targets
    targets = ",".join(sorted({name.strip() for name in names.split(",")}))
    return Lora(options.lora, options.lora_alpha or 2 * options.lora, targets)


def rate_factor(steps_done: int, warmup_steps: int, last_step: int) -> float:
    if steps_done < warmup_steps:
        return (steps_done + 1) / (warmup_steps + 1)
    return (1 + math.cos(math.pi * (steps_done - warmup_steps) / (last_step - warmup_steps))) / 2


class _Tuning:
    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._options, self._folder = options, TuningFolder(options.output)
        self._job = NativeTrainer(DeviceRequest(torch.device("cpu"), "auto", False, False, False), options.timeout, 0)
        self._is_leader, lora = self._job.rank == 0, _choose_lora(options)
        # These decide which tensors a checkpoint has.
        adapter = {
            "--lora": lora and lora.rank,
            "--lora-alpha": lora and lora.alpha,
            "--lora-targets": lora and lora.targets,
            "--quantize-frozen": options.quantize_frozen,
        }
        with long_work(self._job, "finetune"):
            if options.ranks not in (None, self._job.size):
                raise Error(f"--ranks is {options.ranks}, but the launcher started {self._job.size}")
            try:
                self._mesh = parse_mesh(options.mesh or "")
                mesh_text(self._mesh, self._job.size)
            except ValueError as error:
                raise Error(f"--mesh: {error}") from None
            self._source = source = find_model(options.model)
            model, self._tokenizer = build_on_meta(source), load_tokenizer(source)
            weights_digest = fingerprint(source) if self._is_leader else None
            self._length, found, saved_optimizer = _choose_length(options.length, model.config), None, None
            if self._is_leader:
                stack.enter_context(self._folder.claim(source))
                saved_optimizer = self._folder.optimizer()
                if saved_optimizer in OPTIMIZERS and options.optimizer not in (None, saved_optimizer):
                    raise self._refusal(f"--optimizer {saved_optimizer}")
                self._check_flags(adapter, self._folder.identity() or adapter)
                if lora:
                    self._folder.check_results(options.merge)
                found = asdict(find_batch_form(model.config, self._length))
        name = options.optimizer or self._job.exchange_json(saved_optimizer)[0]
        self._setup = Setup(
            options.batch,
            self._length,
            name if name in OPTIMIZERS else "adamw",
            options.strategy,
            lora,
            options.quantize_frozen,
            tuple(options.offload_to or ()),
            options.memory_budget,
        )
        self._started = datetime.datetime.now()
        self._data = TuningData(options, self._job, model, self._tokenizer, stack)
        self._data.prepare(self._length, BatchForm(**self._job.exchange_json(found)[0]), self._started)
        self._say("\n".join(self._data.report))

        # What makes it the same run, besides the data.
        self._identity = {
            "model": self._job.exchange_json(weights_digest)[0],
            "--length": self._length,
            "--seed": options.seed,
            "--validation-share": options.validation_share,
            **adapter,
        }
        self._position = 0
        self._recipe = self._recipe_after(_DEFAULT_RECIPE | ({"lr": _LORA_RATE} if lora else {}))
        self._global_batch = options.global_batch or max(_DEFAULT_GLOBAL_BATCH, options.batch * self._job.size)
        try:
            self._start_trainer()
        except CaptureError:
            if not self._data.form.packs:
                raise
            # A model may branch on its positions, which is harmless only while they are not an input.
            padded = replace(self._data.form, why_padded="the model cannot be compiled for packed examples")
            self._data.prepare(self._length, padded, self._started)
            self._start_trainer()
            self._say(self._data.report[-1])

    def _recipe_after(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        given = vars(self._options)
        recipe = {name: default if given[name] is None else given[name] for name, default in defaults.items()}
        # --epochs replaces a remembered --steps.
        return recipe | {"steps": None} if given["epochs"] else recipe

    def _start_trainer(self) -> None:
        options = {name: vars(self._options)[name] for name in ("precision", "seed", "device", "timeout")}
        options["mesh"] = self._mesh
        busy_ranks = math.ceil(self._global_batch / self._options.batch)
        options["compiler_flags"] = [f"--busy-ranks={busy_ranks}"] * (busy_ranks < self._job.size)
        self._starter = Starter(
            self._source,
            lambda samples: self._data.samples.batch([0] * samples),
            packed_loss if self._data.form.packs else None,
            self._recipe["lr"],
            self._global_batch / self._job.size,
            options | {"max_grad_norm": self._recipe["max_grad_norm"] or None},
            self._say,
        )
        started = self._starter.start(self._setup)
        self._trainer, self._model, self._optimizer = started.trainer, started.model, started.optimizer

    def resume(self) -> None:
        options = self._options
        loaded = self._trainer.load(self._folder.checkpoints, missing_ok=True)
        if loaded.step:
            state = loaded.extra.get("finetune") if isinstance(loaded.extra, dict) else None
            if state is None:
                raise Error(f"{self._folder.checkpoints} is not from fsdpc finetune; choose another --output")
            if state["version"] > STATE_VERSION:
                raise Error(f"{options.output} has version {state['version']}, but this release reads {STATE_VERSION}")
            self._check_flags_and_model(state)
            (self._resume_version_1 if state["version"] == 1 else self._resume_data)(state)
            self._global_batch = options.global_batch or state["global_batch"]
            self._resume_recipe(state.get("recipe") or self._recipe_of_version_1(), loaded.step)
        left = self._recipe["epochs"] * self._data.samples.count - self._position
        self._last_step = self._recipe["steps"] or loaded.step + max(math.ceil(left / self._global_batch), 0)
        if loaded.step > self._last_step:
            raise Error(f"{options.output} is already at step {loaded.step}; --steps is the total")
        self._say(
            f"{'resuming after step ' + str(loaded.step) if loaded.step else 'starting'}: {self._last_step} steps on "
            f"{self._job.size} rank(s); {self._global_batch} of {self._data.samples.count} samples in a step, "
            f"each of {self._length} tokens"
        )
        if self._mesh == "auto":
            self._say(f"the mesh is {mesh_text(self._trainer.mesh, self._job.size) or 'data-parallel'}")

    def _refusal(self, what: str) -> Error:
        return Error(f"{self._options.output} holds a run with {what}; choose another --output")

    def _check_flags(self, present: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        for name, value in present.items():
            if (was := saved.get(name)) != value:
                raise self._refusal(
                    "another model" if name == "model" else f"no {name}" if was is None else f"{name} {was}"
                )

    def _check_flags_and_model(self, state: Mapping[str, Any]) -> None:
        identity = dict(self._identity)
        if state["version"] == 1:
            # It cut up examples that are now left out unless the samples grow.
            length = min(self._length, state["identity"]["--length"])
            identity |= {"model": version_1_fingerprint(self._source), "--length": length}
        self._check_flags(identity, state["identity"])
        changed = None
        with self._job.together("finetune"):
            if self._is_leader:
                saved = state.get("config") or self._folder.configuration(self._trainer.completed_steps)
                changed = changed_settings(self._model.config, saved)
        if changed := self._job.exchange_json(changed)[0]:
            raise self._refusal(f"another {', '.join(changed)} in the model's config.json")

    def _resume_recipe(self, saved: Mapping[str, Any], step: int) -> None:
        built_with, self._recipe = self._recipe, self._recipe_after(saved)
        if self._recipe["max_grad_norm"] != built_with["max_grad_norm"]:
            # A trainer's clipping is fixed, and the run's own is known only once a trainer has loaded it.
            del self._trainer, self._optimizer, self._model
            gc.collect()
            self._start_trainer()
            self._trainer.load(self._folder.checkpoints, step)

    def _recipe_of_version_1(self) -> dict[str, Any]:
        """Its checkpoints have only the optimizer's groups, with the decay and the last step's rate."""
        group = self._optimizer.param_groups[0]
        recipe = self._recipe_after(_DEFAULT_RECIPE | {"weight_decay": group["weight_decay"]})
        if self._options.lr is None and group["lr"] > recipe["lr"]:
            raise Error(
                f"{self._options.output} holds a run of version 1, which did not store its --lr, but has trained at "
                f"{group['lr']:g}, above the default. Repeat the flags that it was started with"
            )
        self._say(
            f"version 1 did not store the run's flags; it goes on with --lr {recipe['lr']:g} and "
            f"--max-grad-norm {recipe['max_grad_norm']:g}"
        )
        return recipe

    def _resume_data(self, state: Mapping[str, Any]) -> None:
        self._started = datetime.datetime.fromisoformat(state["started"])
        if self._data.digest != state["identity"]["data"]:
            # The chat template may write the date, which has to be that of the first start.
            self._data.prepare(self._length, self._data.form, self._started)
        if self._data.digest != state["identity"]["data"]:
            raise self._refusal("other data")
        self._position = state["position"]
        if state["samples"] != self._data.samples.count:
            self._move_position(state["samples"], "the run's examples are now packed differently")

    def _resume_version_1(self, state: Mapping[str, Any]) -> None:
        length = state["identity"]["--length"]
        found = self._data.as_in_version_1(length)
        if found is None or found[0] != state["identity"]["data"]:
            raise self._refusal("other data, or one that read these records as a text, as --format text does")
        self._position = state["position"]
        count = found[1] - held_out_count(found[1], self._options.validation_share)
        is_same_stream = self._data.is_one_document and self._options.special_tokens != "parse"
        if not (is_same_stream and length == self._length):
            self._move_position(count, "the run is from version 1, which cut its data into other samples")
        with long_work(self._job, "finetune"):
            if self._is_leader:
                self._folder.adopt_model(self._trainer.completed_steps)

    def _move_position(self, old_count: int, reason: str) -> None:
        passes = self._position / old_count
        self._position = -(-self._position * self._data.samples.count // old_count)
        self._say(
            f"{reason}. It goes on after {passes:.2f} passes over the data, in a new order: this pass may repeat some "
            "examples and skip others, and the held-out samples are not the same"
        )

    def train(self, stack: contextlib.ExitStack) -> None:
        trainer, self._progress = self._trainer, None
        with self._job.together("finetune"):
            if self._is_leader:
                self._progress = Progress(self._folder.path, trainer.completed_steps, self._last_step)
                stack.callback(self._progress.close)
        if trainer.completed_steps == 0:
            self._validate()
        with trainer.stop_signals() as signals:
            while trainer.completed_steps < self._last_step:
                self._step()
                step, is_stopping = trainer.completed_steps, signals.received()
                if is_stopping or step == self._last_step or step % self._recipe["checkpoint_every"] == 0:
                    self._save()
                    if is_stopping:
                        self._say(f"\nstopped by a signal after step {step}; the same command resumes")
                        break
                    self._validate()
        trainer.wait_for_save()

    def finish(self) -> None:
        options, has_adapter = self._options, self._setup.lora is not None
        trained = self._trainer.state_dict(rank0_only=True, trainable_only=True) if has_adapter else {}
        with long_work(self._job, "finetune"):
            if self._progress:
                self._progress.close()
                if has_adapter:
                    base = str(self._source.absolute()) if Path(options.model).is_dir() else options.model
                    with self._folder.new_adapter() as (folder, marks):
                        write_adapter(self._model, trained, base, folder, marks)
                else:
                    self._folder.write_model(self._last_step)
                for path in self._folder.write_tokenizer(self._tokenizer):
                    say(f"{path} differs from that of {options.model}, and is kept as it is")
        self._say(f"the trained {'adapter' if has_adapter else 'model'} is in {self._folder.path}")
        if options.merge:
            self._merge(trained)

    def _merge(self, trained: Mapping[str, torch.Tensor]) -> None:
        merger, read = Merger(self._starter.model(self._setup)), self._trainer._weights.parts().whole
        unread = iter(merger.names())
        with self._job.together("finetune"):
            try:
                if self._is_leader:
                    with self._folder.new_merged_model() as (folder, marks):
                        merger.write(trained, lambda _: read(next(unread)), folder, marks)
                        self._tokenizer.save_pretrained(folder)
            finally:
                # The other ranks send their parts, even if this one can no longer write them.
                for name in unread:
                    read(name)
        self._say(f"the merged model is in {self._folder.merged}")

    def _own(self, numbers: Sequence[int]) -> list[Batch]:
        # Each pool gets a batch before any gets its second.
        pool_size = self._trainer.mesh["tensor"] * self._trainer.mesh["context"]
        pool, member = divmod(self._job.rank, pool_size)
        position = member * (self._job.size // pool_size) + pool
        return self._data.samples.deal(numbers, self._options.batch, position, self._job.size)

    def _step(self) -> None:
        recipe, start, done = self._recipe, time.perf_counter(), self._trainer.completed_steps
        warmup = int(self._last_step * _WARMUP_SHARE) if recipe["warmup_steps"] is None else recipe["warmup_steps"]
        lr = recipe["lr"] * rate_factor(done, warmup, self._last_step)
        for group, decay in zip(self._optimizer.param_groups, (recipe["weight_decay"], 0.0), strict=True):
            group.update(lr=lr, weight_decay=decay)
        result = self._trainer.step(self._own(self._data.samples.from_position(self._position, self._global_batch)))
        self._position += self._global_batch
        numbers = {"loss": result.loss.item(), "grad_norm": result.grad_norm.item(), "lr": lr}
        seconds = time.perf_counter() - start
        if self._progress:
            speed = {
                "step_seconds": seconds,
                "tokens_per_second": self._global_batch * self._length / seconds,
            }
            self._progress.note_step(done + 1, numbers | speed)
        if not math.isfinite(numbers["grad_norm"]):
            raise Error(f"the gradient of step {done + 1} is not finite, and nothing more is saved; lower --lr")

    def _validate(self) -> None:
        if self._data.samples.held_out:
            loss = self._trainer.evaluate(self._own(self._data.samples.held_out)).loss.item()
            if self._progress:
                self._progress.note_validation(self._trainer.completed_steps, loss)

    def _save(self) -> None:
        state = {
            "version": STATE_VERSION,
            "identity": self._identity | {"data": self._data.digest},
            "position": self._position,
            "samples": self._data.samples.count,
            "global_batch": self._global_batch,
            "recipe": self._recipe,
            "started": self._started.isoformat(),
        }
        keep, omits_base = self._recipe["checkpoint_keep"], self._setup.lora is not None
        if omits_base:
            state["config"] = json.loads(self._model.config.to_json_string())
        self._trainer.save(self._folder.checkpoints, {"finetune": state}, keep, wait=False, trainable_only=omits_base)

    def _say(self, line: str) -> None:
        if self._is_leader:
            say(line)
