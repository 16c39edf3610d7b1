"""Lets a training loop end at a step's end when SIGTERM or Ctrl-C comes."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from .._native.runtime import NativeTrainer

# A shell's exit status for a process that a signal ended is this plus the signal.
SIGNAL_STATUS = 128


class SignalNote:
    """`first` is the first signal that has come, or 0."""

    def __init__(self) -> None:
        self.first = 0

    def __call__(self, number: int, _: FrameType | None) -> None:
        self.first = self.first or number
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def noting_signals() -> Iterator[SignalNote]:
    """In the block, SIGTERM and the first SIGINT are only noted. A second SIGINT ends the process."""
    note = SignalNote()
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT):
            # A shell has its background jobs ignore Ctrl-C.
            if (before := signal.getsignal(number)) != signal.SIG_IGN:
                signal.signal(number, note)
                stack.callback(signal.signal, number, before or signal.SIG_DFL)
        yield note


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    # PyTorch ends a worker by itself when its rank is gone.
    os.setpgid(0, 0)
    if users_own is not None:
        users_own(number)


def _shield_workers(loader: DataLoader[Any], stack: contextlib.ExitStack) -> None:
    """A terminal and `torchrun` signal a rank's whole process group, and a worker that dies fails the loop."""
    stack.callback(setattr, loader, "worker_init_fn", loader.worker_init_fn)
    loader.worker_init_fn = functools.partial(_start_worker, loader.worker_init_fn)


class StopSignals:
    """What `Trainer.stop_signals` yields."""

    def __init__(self, native: NativeTrainer, note: SignalNote) -> None:
        self._native = native
        self._note = note
        self._agreed = 0

    def received(self) -> bool:
        """Whether any rank has had a signal. All ranks ask at the same point, and get the same answer."""
        self._agreed = max(self._native.exchange_json(self._note.first))
        return bool(self._agreed)


@contextlib.contextmanager
def stop_signals(native: NativeTrainer, loaders: Sequence[DataLoader[Any]]) -> Iterator[StopSignals]:
    with noting_signals() as note, contextlib.ExitStack() as stack:
        for loader in loaders:
            _shield_workers(loader, stack)
        signals = StopSignals(native, note)
        yield signals
        if signals.received():
            native.finish_save()
            raise SystemExit(SIGNAL_STATUS + signals._agreed)
