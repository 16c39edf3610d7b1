"""Reads each input as text, as JSON and as CSV. It takes libFuzzer's flags."""

import contextlib
import sys
from pathlib import Path

import atheris

import fsdpc

with atheris.instrument_imports(include=["fsdpc._cli.data_files", "fsdpc._cli.documents"]):
    from fsdpc._cli.data_files import read_file
    from fsdpc._cli.documents import Text, document_of


def read(data):
    path = Path("data")
    path.write_bytes(data)
    for name in ("data.txt", "data.jsonl", "data.csv"):
        with contextlib.suppress(fsdpc.Error):
            for record in read_file(path, name, None, Path()):
                document = record if isinstance(record, Text) else document_of(record, None)
                # A tokenizer takes only what encodes.
                (document.prompt + document.text if isinstance(document, Text) else str(document.messages)).encode()


atheris.Setup(sys.argv, read)
atheris.Fuzz()
