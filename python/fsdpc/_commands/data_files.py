"""Reads one data file through the `datasets` library, a little at a time, with each value as it was written."""

from __future__ import annotations

import codecs
import contextlib
import csv
import itertools
import json
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any

import datasets

from ..errors import Error
from .documents import KEYS, Record, Text
from .explaining import explaining

_COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_FORMATS = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".arrow": "arrow", ".txt": "text", ".md": "text"}
_FORMATS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
_BLOCK_CHARACTERS = 64 << 10
_BATCH_ROWS = 1000
_MAX_CELL_CHARACTERS = 1 << 30

# Otherwise `datasets` reports each load to a server, even that of a local file.
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
# The files of a data set on the hub say all that is needed, so the server of its viewer is not asked.
datasets.config.USE_PARQUET_EXPORT = False
datasets.disable_progress_bars()
# It logs errors before it raises them.
datasets.logging.set_verbosity(datasets.logging.CRITICAL)


def format_of(name: str) -> str | None:
    """By the suffix, which that of a compression may follow."""
    path = PurePath(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix)


def read_file(path: Path, name: str, field: str | None, scratch: Path) -> Iterator[Record | Text]:
    """`name` gives the format, and names the file in errors. A compressed file is unpacked into `scratch`."""
    kind = format_of(name) or "text"
    with explaining(f"cannot read {name}"), _unpacked(path, name, scratch) as plain:
        if kind in ("parquet", "arrow"):
            with _streamed(kind, plain) as table:
                yield from read_table(table, name, field)
            return
        encoding = _encoding_of(plain)
        try:
            if kind == "csv":
                yield from _csv_records(plain, name, field, encoding)
            elif kind == "json" or field is not None:
                yield from _json_records(_lines(plain, name, encoding), name)
            else:
                yield from _text_parts(_lines(plain, name, encoding))
        except UnicodeError as error:
            expected = encoding.removesuffix("-sig").upper()
            raise Error(f"{name} is not {expected} text. A compressed file's name ends in .gz or the like") from error


def read_table(table: Any, name: str, field: str | None) -> Iterator[Record]:
    """The rows of a `Dataset` or an `IterableDataset`."""
    # Other columns may hold images or sound, which are slow to decode.
    wanted = [column for column in table.column_names if column in ((field,) if field else KEYS)]
    blank = dict.fromkeys(table.column_names)
    for number, row in enumerate((table.select_columns(wanted) if wanted else table).with_format(None), start=1):
        yield Record(blank | _without_fill(row, table.features), f"{name}, record {number}")


def _without_fill(value: Any, feature: Any) -> Any:
    """Arrow gives each struct the fields of all the others in its column, filled with nulls."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _without_fill(each, feature[key]) for key, each in value.items() if each is not None}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_without_fill(each, feature.feature) for each in value]
    return value


@contextlib.contextmanager
def _unpacked(path: Path, name: str, scratch: Path) -> Iterator[Path]:
    if not name.lower().endswith(_COMPRESSIONS):
        yield path
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        yield Path(datasets.utils.extract.ExtractManager(folder).extract(str(path)))


@contextlib.contextmanager
def _streamed(builder: str, path: Path, **options: Any) -> Iterator[Any]:
    """Streaming leaves no copy of the data in a cache, and reads none from one."""
    with tempfile.TemporaryDirectory() as folder:
        # `datasets` takes a path for a pattern or a URL, so it gets a link with a plain name.
        link = Path(folder, "data.txt")
        link.symlink_to(path.absolute())
        yield datasets.load_dataset(
            builder, data_files=str(link), split="train", streaming=True, cache_dir=folder, **options
        )


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _lines(path: Path, name: str, encoding: str) -> Generator[str]:
    """Line ends become LF."""
    with _streamed("text", path, encoding=encoding, keep_linebreaks=True) as lines:
        for batch in lines.iter(_BATCH_ROWS):
            if any("\0" in line for line in batch["text"]):
                raise Error(f"{name} is not text: it has zero bytes. UTF-16 needs a byte-order mark")
            yield from batch["text"]


def _text_parts(lines: Iterable[str]) -> Iterator[Text]:
    """A part ends with the line that takes it beyond a block, or after two blocks."""
    part, size, starts = list[str](), 0, True
    for line in lines:
        done = 0
        while done < len(line):
            if size > _BLOCK_CHARACTERS:
                yield Text("".join(part), starts=starts, ends=False)
                part, size, starts = [], 0, False
            part.append(line[done : done + 2 * _BLOCK_CHARACTERS - size])
            done, size = done + len(part[-1]), size + len(part[-1])
    if part:
        yield Text("".join(part), starts=starts)


def _json_records(lines: Iterator[str], name: str) -> Iterator[Record]:
    """Python parses the JSON, since the JSON builder of `datasets` changes values.

    That builder turns dates into timestamps and whole numbers into floats, rounds floats, and reorders keys.
    """
    is_first = True
    for number, line in enumerate(lines, start=1):
        # Files that were joined have a byte-order mark each.
        if not (bare := line.removeprefix("\ufeff").strip()):
            continue
        if is_first and (bare.startswith("[") or bare == "{"):
            whole = _parse("".join(itertools.chain([line], lines)), name, number)
            for index, values in enumerate(whole if isinstance(whole, list) else [whole], start=1):
                yield Record(values, f"{name}, record {index}")
        else:
            yield Record(_parse(bare, name, number), f"{name}, line {number}")
        is_first = False


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise Error(f"{name}, line {first_line} nests too deeply") from None
    except json.JSONDecodeError as error:
        raise Error(
            f"{name}, line {first_line + error.lineno - 1} is not JSON: {error.msg} at column {error.colno}. "
            "A file is one array of objects, or has one object on each line"
        ) from None
    except ValueError as error:
        raise Error(f"{name}, line {first_line} is not JSON: {error}") from None


def _csv_records(path: Path, name: str, field: str | None, encoding: str) -> Iterator[Record]:
    """Every cell stays a string, be it "NA", "007" or empty."""
    with contextlib.closing(_lines(path, name, encoding)) as lines:
        first = next((line for line in lines if line.strip()), None)
    if first is None:
        return
    separator = max("\t,;" if ".tsv" in PurePath(name.lower()).suffixes else ",;\t", key=first.count)
    # Only pandas's Python engine tells a short row from one with empty cells, and it has Python's limit on a cell.
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    columns = [str(number) for number in range(len(next(csv.reader([first], delimiter=separator))))]
    strings = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
    options = {"sep": separator, "encoding": encoding, "engine": "python", "header": None, "na_filter": False}
    with _streamed("csv", path, names=columns, features=strings, **options) as table:
        rows = (list(row.values()) for row in table)
        filled = (cells for cells in rows if any(cells))
        header = [(cell or "").strip() for cell in next(filled, [])]
        header = [key.lower() if key.lower() in KEYS and not field else key for key in header]
        if repeated := [key for key in header if key and header.count(key) > 1]:
            raise Error(f"{name} has several columns named {repeated[0]!r}")
        for number, cells in enumerate(filled, start=1):
            place = f"{name}, record {number}"
            if None in cells:
                raise Error(f"{place} has {cells.index(None)} cells, but the header has {len(header)}")
            yield Record(dict(zip(header, cells, strict=True)), place, is_csv=True)
