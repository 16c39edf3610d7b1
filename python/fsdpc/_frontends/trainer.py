"""`fsdpc.Trainer`: sharded training from Python, on the same compiled code as executables."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import torch
from torch import nn
from torch.utils.data import DataLoader

from .._capture.batches import Flat
from .._capture.dims import MaxShapes
from .._capture.loss import LossFn
from .._capture.optimizer import Optimizers
from .._capture.program import Capture
from .._capture.settings import Guard
from .._compile.batch_forms import BatchForms
from .._compile.options import MESH_AXES, CompileOptions, Mesh, OffloadTo, QuantizeFrozen
from .._compile.options import STRATEGIES as STRATEGIES
from .._compile.plan import Plan
from .._compile.planning import Pins, shared_machine
from .._compile.programs import Options, Programs
from .._model.inventory import Inventory
from .._model.released import release
from .._native.runtime import NativeTrainer, return_freed_memory
from .._state.checkpoints import Checkpoint, Checkpoints
from .._state.first_values import FirstValues, WeightFiles, files_by_model
from .._state.meta.initialise import Init, check_init
from .._state.optimizer_state import OptimizerState
from .._state.placement import Placement
from .._state.weight_files import Exemptions
from .._state.weights import IncompatibleKeys, Shard, Weights
from .._support.device import Device, DeviceRequest, choose_device
from .._support.files import PathLike
from ..errors import CaptureError, StepError
from .prediction import PredictFn, Prediction
from .profile import Profile
from .signals import StopSignals, stop_signals
from .steps import Batch, StepResult, Steps, own_threads


class Trainer:
    """Trains a model with its parameters, gradients and optimizer state sharded over the ranks.

    All ranks create it, with the same model, and make the same calls. It runs under `torchrun`,
    with or without a process group, and alone as one rank. It takes the parameters' values from
    rank 0's model, after which only its state dicts and `gathered` give them.

    Args:
        model: Any module, on the CPU, a GPU or meta.
        optimizer: Any that steps without a closure, or a list of them. The trainer traces its `step()`, and takes
            over its state.
        example_batch: Tensors and other values, in any containers. It gives the dtypes and the shapes, of which
            dimension 0 may later be smaller.
        loss_fn: `(model, batch) -> loss`; by default `model(**batch).loss`. A loss is a mean, a
            `(sum, count)`, or a dict of those whose "loss" is trained.
        strategy: What is sharded; one of `STRATEGIES`.
        shard_size: For "hybrid_shard": how many consecutive ranks share one replica.
        mesh: The ranks along the axes "tensor", "context" and "expert", as in `{"tensor": 2}`; the remaining ones are
            data-parallel. Each rank still passes its own batches. "auto" chooses the axes, and with "full_shard" the
            replicas too, for the budget or else for the memory that the machine has to spare.
        layout: "flat" packs a block's parameters; "per_param" splits each along dimension 0.
        precision: "fp32" computes in the model's own dtypes. "bf16" gathers weights as bfloat16 and
            computes as autocast does. "bf16-params" runs the model on bfloat16 parameters and inputs, as FSDP2's
            `param_dtype` does. Shards keep their dtype, and gradients and optimizer state are at least float32.
        max_grad_norm: Clips the gradient to this norm over the whole model.
        skip_nonfinite: Skips, on all ranks, a step whose loss or gradient is not finite.
        max_shapes: Key -> the largest shape, for dimensions that vary besides the first.
        memory_budget: For each rank: bytes, or a size such as "6GiB". The step is the fastest that fits.
        machine: What the planner takes the machine to be: "cpu", "a100", "h100", "rtx4090", "local" or a file, as
            rank 0 has it. By default, what `fsdpc calibrate` has measured, or else a built-in one.
        micro_batches: How many a step is planned for. One that has more plans anew.
        pins: Module pattern -> choices that the planner must keep, as in `{"layers.*": {"recompute": "all"}}`.
        offload_to: "host", a folder on a disk, or a list of both. The planner moves there what the budget has no room
            for. Without a budget or pins, it plans for the memory that the machine has to spare.
        quantize_frozen: "nf4", "nf4-single" or "int8", for the linear layers that start frozen, apart from the output
            head. Or module pattern -> the format of all frozen matrices in those modules, or None.
        frozen: Further models that `loss_fn` calls, by name. They are sharded too, and never saved.
        weights: Safetensors to start from: a file, an index or a folder. Or a mapping of such, for
            "model" and for frozen models. They must hold the whole model, apart from its adapters.
        new_weights: Modules or glob patterns, such as "classifier", for the tensors that `weights` may lack.
        unused_weights: The same for keys of `weights` that the model drops on purpose, such as further layers.
        init: Called on each module, children first, to fill what is on meta and not in `weights`.
            True calls each module's own initialiser.
        seed: Seeds `init`, and dropout together with the step and the rank.
        device: "cpu", "cuda" for the GPU that the rank's place on its host gives, or "cuda:N". By
            default, the GPU that the model is on, or the CPU.
        cuda_graphs: Replays a step whose shapes repeat as CUDA graphs.
        share_gpus: Lets ranks share a GPU. It is slow, and meant for tests.
        stress: Makes the CPU as unforgiving as a GPU. It is slow, and meant for tests.
        threads: For each rank. By default OMP_NUM_THREADS, or the cores divided among the ranks.
        bucket_bytes: The most bytes of small segments that travel in one collective.
        timeout: Seconds to wait for a rank that is alive but does not answer.
        gemm: On the CPU: "auto" for fsdpc's own matmuls, "onednn", or "aten" for the library that PyTorch has.
        compiler_flags: Further flags for `fsdp-compile`, such as "--prefetch=2".
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        example_batch: Batch,
        loss_fn: LossFn | None = None,
        *,
        strategy: str = "full_shard",
        shard_size: int | None = None,
        mesh: Mesh | None = None,
        layout: str = "flat",
        precision: str = "fp32",
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        max_shapes: MaxShapes | None = None,
        memory_budget: int | str | None = None,
        machine: PathLike | None = None,
        micro_batches: int = 1,
        pins: Pins | None = None,
        offload_to: OffloadTo | None = None,
        quantize_frozen: QuantizeFrozen | None = None,
        frozen: Mapping[str, nn.Module] | None = None,
        weights: WeightFiles | None = None,
        new_weights: Sequence[str] = (),
        unused_weights: Sequence[str] = (),
        init: Init | None = None,
        seed: int = 0,
        device: Device | None = None,
        cuda_graphs: bool = True,
        share_gpus: bool = False,
        stress: bool = False,
        threads: int | None = None,
        bucket_bytes: int | None = None,
        timeout: float = 1800,
        gemm: str = "auto",
        compiler_flags: Sequence[str] = (),
    ) -> None:
        if not timeout > 0 or (threads is not None and threads < 1):
            raise ValueError(f"timeout and threads must be positive, not {timeout} and {threads}")
        chosen = choose_device(device, [model, *(frozen.values() if isinstance(frozen, Mapping) else ())])
        self._native = NativeTrainer(DeviceRequest(chosen, gemm, share_gpus, cuda_graphs, stress), timeout, seed)
        self._threads = threads or self._native.threads
        # It is kept in Python, where a loss function that reads it is guarded.
        self._completed_steps = 0

        with self._native.together("Trainer()", CaptureError):
            compiling = CompileOptions(
                world_size=self.world_size,
                target=chosen.type,
                strategy=strategy,
                shard_size=shard_size,
                mesh=mesh,
                layout=layout,
                precision=precision,
                bucket_bytes=bucket_bytes,
                compiler_flags=compiler_flags,
                memory_budget=memory_budget,
                micro_batches=micro_batches,
                pins=pins,
                offload_to=offload_to,
                quantize_frozen=quantize_frozen,
            )
            flags = compiling.flags()
            if compiling.offload_folder is not None:
                self._native.call("offload_to", os.path.abspath(os.fsencode(compiling.offload_folder)))
            guard = Guard.checked(max_grad_norm, skip_nonfinite)
            inventory = Inventory(model, frozen, loads_files=weights is not None)
            files, flat = files_by_model(weights, inventory), Flat.of(example_batch, "the example batch")
            nesting = flat.nesting()
            exemptions = Exemptions.checked(new_weights, unused_weights, inventory)
            check_init(init)
            options = {
                **compiling.facts(),
                "seed": seed,
                **asdict(guard),
                "max_shapes": {key: list(bounds) for key, bounds in sorted((max_shapes or {}).items())},
                "frozen": list(frozen or ()),
                "weights": f"files for {[name or 'model' for name in files]}",
                "new_weights": exemptions.new,
                "unused_weights": exemptions.unused,
                "init": "none" if init is None else "one",
            }
        self._native.agree("Trainer()", {f"the option {name}": value for name, value in options.items()}, CaptureError)
        forms = BatchForms(self._native)
        try:
            example = forms.example([flat], forms.outlines([flat], set()))
        except StepError as error:
            raise CaptureError(str(error)) from None
        # A step that clips or may be skipped keeps its gradients, and the plan has to know.
        plan_flags = [] if guard == Guard() else ["--disable=update-early"]
        needs_budget = mesh == "auto" or (compiling.offloads and not compiling.planning().changes_program)
        if needs_budget and memory_budget is None:
            compiling = replace(compiling, memory_budget=self._native.spare_bytes())
        if compiling.offloads and chosen.type != "cpu" and not any("--host-memory" in each for each in flags):
            plan_flags += [f"--host-memory={self._native.spare_bytes(of_host=True)}"]
        planning = compiling.planning()
        is_planned = planning.changes_program
        plan_flags += [
            f"--rank-threads={max(self._native.exchange_json(self._threads)) if is_planned else self._threads}"
        ]
        described = (
            shared_machine(self._native, machine) if is_planned else None if machine is None else os.fspath(machine)
        )
        with self._native.together("Trainer()", CaptureError):
            capture = Capture(inventory, optimizer, example, loss_fn, max_shapes)
            self._optimizer, self._update = capture.optimizer, capture.update
            self._programs = Programs(self._native, forms, capture, Options(compiling, plan_flags, described, planning))
            self._programs.find()
        compiling = self._programs.compiling
        self._before_allocating()
        with self._native.together("Trainer()", CaptureError):
            self._programs.follow_model()

        is_split, shards = compiling.splits_weights, compiling.shard_size or self.world_size
        unstored = FirstValues(self._native, inventory, is_split).fill(files, init, seed, exemptions)
        placement = Placement(self._native, shards, is_split, layout == "per_param", chosen.type, share_gpus)
        self._weights = Weights(self._native, inventory, placement, unstored)
        self._weights.share_buffers()
        self._optimizer_state = OptimizerState(self._native, capture, self._programs.follow_update)
        self._checkpoints = Checkpoints(self._native, capture, self._programs.follow_update, self._weights)
        self._prediction = Prediction(self._native, capture, precision, compiling.call_flags())
        self._steps = Steps(
            self._native, capture, self._programs, self._weights, self._prediction, nesting, guard, self._threads
        )
        self._optimizer_state.take_from_optimizer()
        for entry in inventory.parameters:
            release(entry.tensor, self.device)
        self._optimizer.hand_over()
        return_freed_memory()

    def _before_allocating(self) -> None:
        """A subclass may look at the `plan` here, and raise on all ranks."""

    @property
    def rank(self) -> int:
        return self._native.rank

    @property
    def world_size(self) -> int:
        return self._native.size

    @property
    def mesh(self) -> dict[str, int]:
        """The ranks along "tensor", "context" and "expert", as they were given or chosen."""
        return dict.fromkeys(MESH_AXES, 1) | dict(cast(Mapping[str, int], self._programs.compiling.mesh or {}))

    @property
    def device(self) -> torch.device:
        return self._native.device

    @property
    def replayed_steps(self) -> int:
        """How many steps have run as CUDA graphs."""
        return self._native.counters()["replayed_steps"]

    @property
    def completed_steps(self) -> int:
        """Those before a load included."""
        return self._completed_steps

    def counters(self) -> dict[str, int]:
        """The collectives issued so far, a bucket counting once: all_gather, reduce_scatter and all_reduce.

        With a mesh, shuffle counts those on activations.
        """
        return {
            name: count for name, count in self._native.counters().items() if name not in ("step", "replayed_steps")
        }

    def plan(self) -> Plan:
        """The memory and the simulated time of the program that trains. No other rank is involved."""
        return self._programs.plan()

    @contextlib.contextmanager
    def profile(self) -> Iterator[Profile]:
        """Times each operator and collective of the steps in the block. All ranks enter it."""
        with self._native.profiling() as results:
            yield Profile(results)

    def step(self, batch: Batch | Sequence[Batch]) -> StepResult:
        """Trains on this rank's batch, or accumulates over a list of them, which may be empty.

        It follows the optimizer's groups, each `requires_grad`, each module's mode, and the Python state that
        the step reads. On a GPU it returns once the work is queued, and a warning about this step comes with the next.

        Raises:
            StepError: On all ranks, if any has a bad batch. No weight or buffer has changed.
            CommunicationError: Another rank died or does not answer.
        """
        failure = None
        try:
            self._update.run_hooks(is_pre=True, watch_model=self._programs.watch_model)
        except Exception as error:
            failure = error
        numbers = self._steps.run(batch, evaluation=False, hook_failure=failure)
        self._completed_steps += 1
        self._optimizer.mark_stepped()
        self._programs.note_step()
        if self._update.has_counters():
            self._update.load_settings(self._native.settings(), only_counters=True)
        self._update.run_hooks(is_pre=False)
        for warning in self._native.take_warnings():
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        return StepResult._of(numbers)

    def evaluate(self, batch: Batch | Sequence[Batch]) -> StepResult:
        """The loss and the metrics in eval mode, over all ranks' batches. It takes and raises what `step` does.

        The modules' own modes are left as they are. The first call compiles.
        """
        return StepResult._of(self._steps.run(batch, evaluation=True))

    def predict(self, batch: Any, fn: PredictFn | None = None) -> Any:
        """This rank's outputs in eval mode and without gradients, computed on the shards. All ranks call it.

        What cannot be compiled, such as `generate`, runs in PyTorch as inside `gathered`, with a warning.

        Args:
            batch: Tensors in any containers, of any shapes. A rank that has none passes None, and gets None.
            fn: `(model, batch) -> outputs`; by default `model(**batch)`. What it does not return is not computed.
        """
        with own_threads(self._threads):
            return self._prediction.predict(batch, fn)

    def gathered(self) -> contextlib.AbstractContextManager[None]:
        """In the block, the model itself has its whole weights, as for `generate` or `save_pretrained`.

        All ranks enter it, and need not do the same inside. The weights are copies for reading, and no step can run.
        """
        return self._prediction.gathered()

    def state_dict(self, *, rank0_only: bool = False, trainable_only: bool = False) -> dict[str, Any]:
        """Whole tensors under the model's keys, as copies on the CPU. Tied keys share one, and buffers are rank 0's.

        A module's extra state is a copy of this rank's.

        Args:
            rank0_only: The other ranks take part, but get an empty dict and never hold the model.
            trainable_only: Only the parameters that now require a gradient.
        """
        return self._weights.gather(rank0_only, trainable_only)

    def sharded_state_dict(self) -> dict[str, Any]:
        """Live views of this rank's part of each parameter, and this rank's buffers.

        They alias the training storage for the trainer's life. With "flat", a part is one-dimensional,
        unless every rank keeps the weights whole. With "per_param", it is a DTensor, for which the
        first call starts a process group if there is none.

        A quantised parameter appears as a vector of its bytes, and an offloaded one on the CPU. While any view is
        alive, no new plan may move weights, and each step in a bf16 precision rounds them anew, in case they were
        written.
        """
        return self._weights.live_views()

    def shard_layout(self) -> dict[str, Shard]:
        """Where the tensors of `sharded_state_dict` lie in the originals."""
        return self._weights.layout()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copies whole tensors, DTensors or this rank's parts into the storage, in place.

        Raises:
            StateError: Listing each misshapen key and, if `strict`, each missing or extra one.
        """
        return self._weights.load(state, strict)

    def optimizer_state_dict(self, *, rank0_only: bool = False, fill_missing: bool = False) -> dict[str, Any]:
        """The optimizer's whole state by parameter name, as `torch.distributed.checkpoint` has it.

        A parameter that has never been updated has no entry or, with `fill_missing` and if it is
        trainable, one of zeros at step 0. `torch.distributed.checkpoint.load` needs those to load into.
        """
        return self._optimizer_state.gather(rank0_only, fill_missing)

    def load_optimizer_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the optimizer's state and its groups' settings.

        It takes the form of `optimizer_state_dict`, with whole tensors or DTensors, and that of a
        plain optimizer's `state_dict`.
        """
        self._optimizer_state.load(state)
        self._optimizer.mark_loaded(has_state=bool(state["state"]))

    def save(
        self,
        run_dir: PathLike,
        extra: Any = None,
        keep: int | None = None,
        wait: bool = True,
        *,
        trainable_only: bool = False,
    ) -> None:
        """Writes a checkpoint of this step into `run_dir`. It appears whole or not at all.

        Args:
            extra: This rank's own, such as a scheduler's and a loader's state: tensors, NumPy arrays,
                numbers, strings and containers of those.
            keep: Deletes all but the last so many checkpoints. None deletes nothing.
            wait: If false, it returns once it has copied the state, and writes in the background.
                A failure is then raised by the next `save`, `load` or `wait_for_save`.
            trainable_only: Leaves out the frozen weights that no step has changed. A trainer that loads the checkpoint
                keeps its own, and so must have started from the same.
        """
        self._checkpoints.save(run_dir, extra, keep, wait, trainable_only)

    def stop_signals(self, *loaders: DataLoader[Any]) -> contextlib.AbstractContextManager[StopSignals]:
        """Holds back SIGTERM and Ctrl-C, so that the loop in the block can finish its step and save.

        All ranks enter it, on the main thread. If a signal has come, the end of the block waits for any
        save, and exits with 128 plus the signal. The workers that `loaders` start in the block are shielded too.
        """
        return stop_signals(self._native, loaders)

    def wait_for_save(self) -> None:
        """Returns once a save in the background is on disk."""
        self._native.finish_save()

    def load(self, run_dir: PathLike, step: int | None = None, missing_ok: bool = False) -> Checkpoint:
        """Loads the checkpoint of a step, or the newest whole one, from any world size, strategy and layout.

        With `missing_ok`, a run without checkpoints gives step 0. Damaged ones are never passed
        over in silence: there is a warning or, if none is whole, an error.
        """
        checkpoint = self._checkpoints.load(run_dir, step, missing_ok)
        self._completed_steps = self._native.counters()["step"]
        self._optimizer.mark_loaded(has_state=self._completed_steps > 0)
        return checkpoint
