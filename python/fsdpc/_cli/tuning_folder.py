"""The output folder of `fsdpc finetune`. Only rank 0 writes it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors

from .._state.checkpoints import peek_at_extra
from .._support import install
from .._support.children import ending_with_parent, run_program
from ..errors import Error
from .explaining import explaining
from .lora import ADAPTER_FILE

_MODEL_FILES = ("model*.safetensors", ADAPTER_FILE, "*config.json", "tokenizer*", "chat_template*")
# The metadata of the weights files that a run with an adapter writes, by which it knows those that it may replace.
_MARKS = {"format": "pt", "writer": "fsdpc finetune"}


def _is_own(path: Path) -> bool:
    with contextlib.suppress(safetensors.SafetensorError, OSError), safetensors.safe_open(path, "pt") as file:
        return bool(file.metadata() == _MARKS)
    return False


def _sync(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())


class TuningFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        # Beside an adapter, `from_pretrained` would add that to the merged weights again.
        self.merged = path / "merged"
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

    def identity(self) -> dict[str, Any] | None:
        """That of the latest checkpoint in which it can be read, before a trainer has checked any."""
        for folder in sorted(self.checkpoints.glob("step-*"), reverse=True):
            with contextlib.suppress(Exception):
                return dict(peek_at_extra(folder)["finetune"]["identity"])
        return None

    def check_results(self, merges: bool) -> None:
        """Refuses to replace an adapter or a merged model from elsewhere."""
        adapter, weights = self.path / ADAPTER_FILE, list(self.merged.glob("*.safetensors"))
        if adapter.exists() and not _is_own(adapter):
            raise Error(f"{adapter} is not from fsdpc finetune, and the result would overwrite it; move it away")
        if merges and self.merged.exists() and not (weights and all(map(_is_own, weights))):
            raise Error(f"{self.merged} is not from fsdpc finetune, and the result would overwrite it; move it away")

    @contextlib.contextmanager
    def _new_files(self, what: str) -> Iterator[Path]:
        folder = self.scratch / what
        with explaining(f"the {what} was not written, but the same command writes it from the checkpoint"):
            folder.mkdir()
            yield folder
            _sync(folder)

    @contextlib.contextmanager
    def new_adapter(self) -> Iterator[tuple[Path, dict[str, str]]]:
        """Yields a folder to write into, and the metadata for the weights. Each file appears whole or not at all."""
        with self._new_files("adapter") as folder:
            yield folder, _MARKS
        self.check_results(merges=False)
        for file in sorted(folder.iterdir()):
            file.replace(self.path / file.name)

    @contextlib.contextmanager
    def new_merged_model(self) -> Iterator[tuple[Path, dict[str, str]]]:
        """The same for a folder that appears as a whole. It takes over what the user has added to an earlier one."""
        with self._new_files("merged model") as folder:
            yield folder, _MARKS
        self.check_results(merges=True)
        if self.merged.exists():
            is_weights = shutil.ignore_patterns("model*.safetensors", "model.safetensors.index.json")
            shutil.copytree(self.merged, folder, symlinks=True, ignore=is_weights, dirs_exist_ok=True)
            self.merged.rename(self.scratch / "replaced")
        folder.rename(self.merged)

    def write_model(self, step: int) -> None:
        """From the checkpoint, tensor by tensor, so that no rank ever holds the whole model."""
        if failure := self._export(step):
            command = shlex.join(["fsdp-ckpt", "export", str(self.checkpoints), "-o"])
            raise Error(f"the model was not written, but `{command} DIR` gets it from the checkpoint: {failure}")

    def write_tokenizer(self, tokenizer: Any) -> list[str]:
        """Returns its files that were there with other contents. They may be the user's edits, and stay."""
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
