"""Work that may take longer than the timeout, such as a download."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from .._native.runtime import NativeTrainer

_BEAT_SECONDS = 0.1


@contextlib.contextmanager
def long_work(job: NativeTrainer, call: str) -> Iterator[None]:
    """As `job.together`. Until all ranks are through the block, a thread tells the others that this one is alive."""
    is_done, is_leaving = threading.Event(), threading.Event()
    failures: list[Exception] = []

    def beat() -> None:
        try:
            while not all(job.exchange_json(is_done.is_set())) and not is_leaving.wait(_BEAT_SECONDS):
                pass
        except Exception as error:
            failures.append(error)

    beating = threading.Thread(target=beat)
    beating.start()
    with job.together(call):
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            is_leaving.set()
            raise
        finally:
            is_done.set()
            beating.join()
        if failures:
            raise failures[0]
