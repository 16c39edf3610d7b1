"""Python's side of a checkpoint. The runtime writes and reads the files."""

from __future__ import annotations

import io
import json
import os
import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from .._capture.program import Capture
from .._native.runtime import NativeTrainer
from .._support.device import raw_bytes
from .._support.files import PathLike
from ..errors import StateError
from .weights import Weights, refuse

# The name of a blob with a module's extra state is this and its key.
_EXTRA_STATE = "extra_state/"


def _numpy_globals() -> list[Any]:
    """What NumPy's arrays and numbers need to be read back. None of it runs code from the file."""
    try:
        import numpy as np
    except ImportError:
        return []
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    return [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0], *dtypes]


@dataclass(frozen=True)
class Checkpoint:
    """What `Trainer.load` found: the steps completed, and the `extra` that was saved."""

    step: int
    extra: Any


def _decode(data: bytes, what: str) -> Any:
    try:
        with torch.serialization.safe_globals(_numpy_globals()):
            return torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError as error:
        raise StateError(
            f"{what} holds an object that cannot be loaded without running code; use tensors, arrays, "
            "numbers, strings and containers of those, as a state_dict() does"
        ) from error


def _encode(value: object, what: str) -> torch.Tensor:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise StateError(f"{what} cannot be saved: {error}") from error
    # Better an error now than a checkpoint that does not load.
    _decode(buffer.getvalue(), what)
    return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)


def peek_at_extra(checkpoint: Path) -> Any:
    """Rank 0's `extra` in one step's folder, of which nothing is checked."""
    with safetensors.safe_open(checkpoint / "rank-00000.safetensors", "pt") as file:
        return _decode(raw_bytes(file.get_tensor("blob/extra")), "the checkpoint's extra")


class Checkpoints:
    """`follow_update` is as for `OptimizerState`."""

    def __init__(
        self, native: NativeTrainer, capture: Capture, follow_update: Callable[[], None], weights: Weights
    ) -> None:
        self._native, self._follow_update = native, follow_update
        self._optimizer, self._tracer = capture.optimizer, capture.update
        self._weights = weights

    def _groups(self) -> str:
        pairs = zip(self._tracer.current().settings(), self._optimizer.members(), strict=True)
        return json.dumps([{**settings, "params": names} for settings, names in pairs])

    def save(self, run_dir: PathLike, extra: Any, keep: int | None, wait: bool, trainable_only: bool) -> None:
        with self._native.together("save"):
            if keep is not None and (not isinstance(keep, int) or keep < 1):
                raise ValueError(f"keep must be None or at least 1, not {keep!r}")
            self._weights.share_buffers()
            folder, groups = os.fsencode(run_dir), self._groups()
            # Schedulers keep entries of their own in the groups.
            blobs = {"param_groups": _encode(self._tracer.described_groups(), "a group of the optimizer")}
            blobs["extra"] = _encode(extra, "extra")
            for key, value in self._weights.extra_state().items():
                blobs[_EXTRA_STATE + key] = _encode(value, f"the extra state '{key}'")
            if digests := self._weights.unstored.digests:
                blobs["unstored_buffers"] = _encode(digests, "the digests of the buffers")
        self._native.save(folder, groups, blobs, keep or 0, wait, trainable_only)

    def load(self, run_dir: PathLike, step: int | None, missing_ok: bool) -> Checkpoint:
        with self._native.together("load"):
            if step is not None and (not isinstance(step, int) or step < 0):
                raise ValueError(f"step must be None or at least 0, not {step!r}")
            self._weights.share_buffers()
            folder, own_groups = os.fsencode(run_dir), self._groups()
        received = self._native.find_checkpoint(folder, -1 if step is None else step, own_groups)
        found = dict(received)
        if "step" not in found:
            if missing_ok:
                return Checkpoint(0, None)
            raise StateError(f"{os.fspath(run_dir)} has no checkpoint" + ("" if step is None else f" of step {step}"))

        with self._tracer.undoing_on_error():
            extra, repairs, extra_state = self._prepare(received)
            self._native.restore()
        self._weights.finish_load("load", None, repairs, extra_state)
        return Checkpoint(int(found["step"]), extra)

    def _prepare(self, received: Sequence[tuple[str, bytes]]) -> tuple[Any, Any, dict[str, Any]]:
        """Gives the optimizers the saved settings, and the runtime a program that declares the state for them."""
        found = dict(received)
        with self._native.together("load"):
            for name, text in received:
                if name == "warning":
                    warnings.warn(text.decode(errors="replace"), stacklevel=4)
            # An executable's checkpoint has neither of these blobs.
            extra = _decode(found["blob/extra"], "the checkpoint's extra") if "blob/extra" in found else None
            if "blob/param_groups" in found:
                self._tracer.load_groups(_decode(found["blob/param_groups"], "the checkpoint's optimizer groups"))
            else:
                self._tracer.load_settings(json.loads(found["groups"]), only_counters=False)
            self._follow_update()
            extra_state = self._extra_state(found)
            digests = found.get("blob/unstored_buffers")
            repairs = self._weights.unstored.before_load(_decode(digests, "the checkpoint") if digests else {})
        return extra, repairs, extra_state

    def _extra_state(self, found: Mapping[str, bytes]) -> dict[str, Any]:
        prefix = f"blob/{_EXTRA_STATE}"
        saved = {name.removeprefix(prefix): data for name, data in found.items() if name.startswith(prefix)}
        problems = self._weights.extra_state_problems(saved)
        if "blob/extra" in found:
            refuse("the checkpoint's extra state", problems)
        elif problems:
            warnings.warn("an executable saves no extra state, so the modules keep the one they have", stacklevel=5)
        return {key: _decode(data, f"the checkpoint's '{key}'") for key, data in saved.items()}
