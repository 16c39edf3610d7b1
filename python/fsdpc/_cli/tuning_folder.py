"""The output folder of `fsdpc finetune`. Only rank 0 writes it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._support import install
from .._support.children import ending_with_parent, run_program
from ..errors import Error

_MODEL_FILES = ("model*.safetensors", "*config.json", "tokenizer*", "chat_template*")


class TuningFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        # It holds data while that is unpacked and tokenized, and goes when the job ends or the next one starts.
        self.scratch = path / ".fsdpc-scratch"
        # Made anew at each start, and removed as soon as all ranks have opened it.
        self.tokens = self.scratch / "tokens"

    @contextlib.contextmanager
    def claim(self, model: Path) -> Iterator[None]:
        """Refuses a folder in which a model would be overwritten, or another job is at work."""
        is_model = self.path.exists() and self.path.samefile(model)
        has_files = any(any(self.path.glob(pattern)) for pattern in _MODEL_FILES)
        if is_model or (has_files and not any(self.checkpoints.glob("step-*"))):
            raise Error(f"{self.path} holds a model, which the result would overwrite; choose another --output")
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"another job is using {self.path}; end it, or choose another --output") from None
            except OSError:
                pass  # The file system has no locks.
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(mode=0o700, exist_ok=True)
            try:
                yield
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

    def configuration(self, step: int) -> dict[str, Any]:
        """The model's configuration, as the checkpoint of a step has it."""
        manifest = json.loads((self.checkpoints / f"step-{step:08d}" / "manifest.json").read_bytes())
        return dict(json.loads(manifest["attachments"]["config.json"]))

    def optimizer(self) -> str | None:
        """The name of the optimizer in the latest checkpoint whose manifest can be read."""
        for manifest in sorted(self.checkpoints.glob("step-*/manifest.json"), reverse=True):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                # Version 1 had only AdamW, and did not name it.
                return str(json.loads(manifest.read_bytes())["groups"][0].get("algorithm", "adamw"))
        return None

    def write_model(self, step: int, tokenizer: Any) -> list[str]:
        """From the checkpoint, tensor by tensor, so that no rank ever holds the whole model.

        Returns the tokenizer's files that were there with other contents. They may be the user's edits, and stay.
        """
        if failure := self._export(step):
            command = shlex.join(["fsdp-ckpt", "export", str(self.checkpoints), "-o"])
            raise Error(f"the model was not written, but `{command} DIR` gets it from the checkpoint: {failure}")
        saved, kept = self.scratch / "tokenizer", []
        tokenizer.save_pretrained(saved)
        for file in sorted(filter(Path.is_file, saved.rglob("*"))):
            target = self.path / file.relative_to(saved)
            if not target.exists():
                target.parent.mkdir(exist_ok=True)
                file.replace(target)
            elif target.read_bytes() != file.read_bytes():
                kept.append(str(target))
        return kept

    def adopt_model(self, step: int) -> None:
        """Exports again a model that version 1 wrote, while the checkpoint that shows it to be this run's is there.

        Version 1 left no record of an export, without which a later one may not replace it.
        """
        if (self.path / "model.safetensors").exists():
            # A model from elsewhere stays, and `write_model` reports it.
            self._export(step)

    def _export(self, step: int) -> str | None:
        """Returns the reason if it fails."""
        paths = self.checkpoints.absolute(), self.path.absolute()
        command = [str(install.program("fsdp-ckpt")), "export", f"--step={step}", *map(str, paths)]
        result = run_program(command, ending_with_parent())
        return None if result.returncode == 0 else result.stderr.strip() or f"exit status {result.returncode}"
