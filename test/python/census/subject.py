"""What the census examines, and what it finds."""

import re
from collections.abc import Callable
from dataclasses import dataclass

KINDS = ("causal", "masked", "seq2seq", "image-text", "speech", "vision", "timm", "diffusers")
HOLDS, REFUSED, CRASHED, WRONG, NOT_BUILT = OUTCOMES = ("holds", "refused", "crashed", "wrong", "not built")


@dataclass(frozen=True)
class Workload:
    model: object
    # Maps 0 to the example batch, and 1 to a batch of the same shapes with other values.
    batch: Callable
    loss_fn: Callable | None = None

    def loss(self, model, batch):
        return self.loss_fn(model, batch) if self.loss_fn else model(**batch).loss


@dataclass(frozen=True)
class Subject:
    kind: str
    # The model type. A kind with several tasks appends the task, as in "hubert:ctc".
    name: str
    build: Callable[[], Workload]


@dataclass(frozen=True)
class Finding:
    kind: str
    name: str
    outcome: str
    message: str = ""
    traceback: str = ""
    seconds: float = 0.0

    @property
    def names_line(self):
        return bool(re.search(r"\.py:\d+", self.message))

    @property
    def names_remedy(self):
        """A refusal gives its remedy after a semicolon. Only a reader can tell whether the remedy works."""
        return "; " in self.message
