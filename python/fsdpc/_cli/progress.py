"""Shows a fine-tuning run, and records it as JSON lines and for TensorBoard."""

from __future__ import annotations

import contextlib
import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

_FLUSH_SECONDS = 10


def say(line: str) -> None:
    # A reader that has gone is no reason to stop training, or saving.
    with contextlib.suppress(OSError):
        tqdm.write(line, file=sys.stdout)
        sys.stdout.flush()


class Progress:
    """A bar on a terminal, and plain lines elsewhere."""

    def __init__(self, output: Path, step: int, last_step: int) -> None:
        self._last_step = last_step
        self._metrics: Path | None = output / "metrics.jsonl"
        # TensorBoard then forgets the steps that a crash undid.
        self._board = SummaryWriter(str(output / "tensorboard"), purge_step=step + 1, flush_secs=_FLUSH_SECONDS)
        self._bar = tqdm(initial=step, total=last_step, unit="step", file=sys.stdout, disable=None)

    def note_step(self, step: int, numbers: Mapping[str, float]) -> None:
        summary = f"loss {numbers['loss']:.4f}  {numbers['tokens_per_second']:.0f} tokens/s"
        if self._bar.disable:
            say(f"step {step}/{self._last_step}  {summary}")
        self._bar.set_postfix_str(summary, refresh=False)
        self._bar.update()
        self._record(step, numbers)

    def note_validation(self, step: int, loss: float) -> None:
        say(f"validation after step {step}  loss {loss:.4f}")
        self._record(step, {"validation_loss": loss})

    def _record(self, step: int, numbers: Mapping[str, float]) -> None:
        if self._metrics is None:
            return
        finite = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
        try:
            with self._metrics.open("a") as file:
                file.write(json.dumps({"step": step, **finite}) + "\n")
            for name, value in numbers.items():
                self._board.add_scalar(name, value, step)
        except OSError as error:
            self._metrics = None
            print(f"warning: training goes on without metrics: {error}", file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
        with contextlib.suppress(OSError):
            self._board.close()
