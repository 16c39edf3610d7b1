"""The samples of a fine-tuning run. Rank 0 reads and packs the data, and all ranks read the result."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._native.runtime import NativeTrainer
from ..errors import Error
from .batch_form import BatchForm
from .documents import Record, document_of
from .examples import Examples
from .long_work import long_work
from .migration import version_1_samples
from .pretrained import stop_token_ids
from .samples import Samples, write_samples
from .tokenizing import Tokenizing, Tokens
from .tuning_folder import TuningFolder

if TYPE_CHECKING:
    from .data_sources import DataSource

_MAX_LISTED = 10


class TuningData:
    """All ranks make the same calls. The attributes below are those of the last `prepare`."""

    samples: Samples
    form: BatchForm
    # Of the examples, before packing.
    digest: str
    is_one_document: bool
    # Sentences for the user.
    report: list[str]

    def __init__(
        self, options: argparse.Namespace, job: NativeTrainer, model: Any, tokenizer: Any, stack: contextlib.ExitStack
    ) -> None:
        self._options, self._job, self._tokenizer, self._stack = options, job, tokenizer, stack
        self._folder = TuningFolder(options.output)
        self._vocabulary, self._stop_ids = model.get_input_embeddings().weight.shape[0], stop_token_ids(model)

    def prepare(self, length: int, form: BatchForm, now: datetime.datetime) -> None:
        """`now` is the time for chat templates that write the date."""
        options, job, found = self._options, self._job, None
        with long_work(job, "finetune"):
            if job.rank == 0:
                found = self._write(length, form, now)
        self.form = form
        self.digest, self.is_one_document, self.report = job.exchange_json(found)[0]
        with job.together("finetune"):
            file = self._stack.enter_context(self._folder.tokens.open("rb"))
            self.samples = Samples(file, length, form, options.validation_share, options.seed)
            if self.samples.count == 0:
                raise Error("; ".join([f"{options.data} has no tokens to learn", *self.report]))
            # The pieces of one long text fill their samples.
            if form.is_changed_by_padding and not self.is_one_document:
                raise Error(
                    f"in samples of {length} tokens, the model gives a short example other results than it does alone. "
                    "If the model extends its context by scaling positions, lower --length to the original context"
                )
        if job.rank == 0:
            self._folder.tokens.unlink()

    def as_in_version_1(self, length: int) -> tuple[str, int] | None:
        """The digest and the number of the samples that version 1 made of this data, if it could read it."""
        found = None
        with long_work(self._job, "finetune"):
            if self._job.rank == 0:
                tokenizing = self._tokenizing(datetime.datetime.now(), "text")
                found = version_1_samples(self._source().records(), self._options.field, tokenizing, length)
        found = self._job.exchange_json(found)[0]
        return found and (found[0], found[1])

    def _tokenizing(self, now: datetime.datetime, special_tokens: str | None) -> Tokenizing:
        return Tokenizing(self._tokenizer, self._vocabulary, self._stop_ids, now, special_tokens)

    def _source(self) -> DataSource:
        try:
            # Here, because `datasets` takes a second to import, and only rank 0 needs it.
            from .data_sources import DataSource
        except ImportError as error:
            raise Error(f"fsdpc finetune needs a package that is missing: {error}") from error
        options, folder = self._options, self._folder
        return DataSource(
            options.data, options.field, options.split, options.subset, folder.path, folder.scratch, options.format
        )

    def _write(self, length: int, form: BatchForm, now: datetime.datetime) -> tuple[str, bool, list[str]]:
        tokenizing = self._tokenizing(now, self._options.special_tokens)
        source, examples, digest = self._source(), Examples(tokenizing, length), hashlib.sha256()
        field, ignored = self._options.field, self._options.ignore_key or ()
        documents = (
            document_of(replace(each, ignored=ignored), field) if isinstance(each, Record) else each
            for each in source.records()
        )

        def digested() -> Iterator[Tokens]:
            for tokens in examples.of(documents):
                digest.update(len(tokens).to_bytes(8, "little") + tokens.tobytes())
                yield tokens

        with self._folder.tokens.open("wb") as file:
            write_samples(digested(), length, form.packs, file)
        report = examples.report()
        for label, names in (("read", source.read), ("not read", source.unread)):
            more = f", and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
            report += [f"{label}: {', '.join(names[:_MAX_LISTED])}{more}"] if names else []
        if not form.packs:
            report.append(f"each example is padded to a sample of its own, because {form.why_padded}")
        return digest.hexdigest(), examples.read == 1 and examples.split == 1, report
