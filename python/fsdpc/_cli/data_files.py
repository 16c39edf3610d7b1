"""Reads one data file through the `datasets` library, a little at a time, with each value as it was written."""

from __future__ import annotations

import codecs
import contextlib
import csv
import itertools
import json
import re
import tempfile
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path, PurePath
from typing import Any, Literal

import datasets

from ..errors import Error
from .documents import KEYS, Record, Text
from .explaining import explaining

_COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_FORMATS = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".arrow": "arrow", ".txt": "text", ".md": "text"}
_FORMATS |= dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines", ".jl"), "json")
_BLOCK_CHARACTERS = 64 << 10
_BATCH_ROWS = 1000
_MAX_CELL_CHARACTERS = 1 << 30
_START_OF_JSON_RECORDS = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')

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


def read_file(
    path: Path, name: str, field: str | None, scratch: Path, chosen_format: str | None = None
) -> Iterator[Record | Text]:
    """`name` gives the default format, and names the file in errors. A compressed file is unpacked into `scratch`."""
    kind = format_of(name) or "text"
    with explaining(f"cannot read {name}"), _unpacked(path, name, scratch) as plain:
        if kind in ("parquet", "arrow"):
            with _streamed(kind, plain) as table:
                yield from read_table(table, name, field)
            return
        encoding = _encoding_of(plain)
        kind = chosen_format or ("json" if kind == "text" and field is not None else kind)
        try:
            if kind in ("csv", "plain-tsv"):
                yield from _csv_records(plain, name, field, encoding, chosen_format)
            elif kind == "json":
                yield from _json_records(_lines(plain, name, encoding), name)
            else:
                for part in _text_parts(_lines(plain, name, encoding)):
                    if part.starts and not chosen_format:
                        _refuse_records(part.text, name)
                    yield part
        except UnicodeError as error:
            remedy = 'In Excel, save it as "CSV UTF-8"' if kind == "csv" else "Save it as UTF-8"
            raise Error(
                f"{name} is not {encoding.removesuffix('-sig').upper()} text. {remedy}. "
                "A compressed file's name ends in .gz or the like"
            ) from error


def _refuse_records(start: str, name: str) -> None:
    """As a text, a file of records would teach its syntax and its questions."""
    header = {cell.strip(' "') for cell in re.split("[,;\t]", start.lstrip().partition("\n")[0].lower())}
    has_chats = header & {"messages", "conversations"} and "[{" in start
    has_texts = "text" in header and len(header) > 1 and all(re.fullmatch(r"\w*", cell) for cell in header)
    is_table = has_chats or has_texts or header >= {"prompt", "completion"} or header >= {"instruction", "output"}
    if kind := "json" if _START_OF_JSON_RECORDS.match(start) else "csv" if is_table else None:
        raise Error(
            f"{name} starts like {kind.upper()} records, but its name does not say so. Add --format {kind} to read "
            "the records, or --format text to learn the file as it stands"
        )


def read_table(table: Any, name: str, field: str | None) -> Iterator[Record]:
    """The rows of a `Dataset` or an `IterableDataset`."""
    # Other columns may hold images or sound, which are slow to decode.
    wanted = [column for column in table.column_names if column in ((field, "weight") if field else KEYS)]
    blank = dict.fromkeys(table.column_names)
    for number, row in enumerate((table.select_columns(wanted) if wanted else table).with_format(None), start=1):
        yield Record(blank | _without_fill(row, table.features), f"{name}, record {number}", is_row=True)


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


def _refuse_stray_quotes(lines: Iterable[str], name: str, columns: int) -> None:
    """Not every TSV quotes its cells. If each line is a whole row, an unclosed quote may be a mere character."""
    stray = None
    for number, line in enumerate(lines, start=1):
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) != columns:
            return
        if any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells):
            stray = stray or number
    if stray:
        raise Error(
            f"{name}, line {stray} has a cell that starts with a quote, but is not a quoted cell. Add --format "
            "plain-tsv if each line is a row and quotes are mere characters, or --format csv if cells span lines"
        )


def _csv_records(
    path: Path, name: str, field: str | None, encoding: str, chosen_format: str | None
) -> Iterator[Record]:
    """Every cell stays a string, be it "NA", "007" or empty."""
    with contextlib.closing(_lines(path, name, encoding)) as lines:
        first = next(lines, "")
        # Excel takes the separator from such a line.
        declared = re.fullmatch(r"sep=(.)\n", first)
        first = next((line for line in itertools.chain([] if declared else [first], lines) if line.strip()), "")
    if not first:
        return
    candidates = "\t,;" if ".tsv" in PurePath(name.lower()).suffixes else ",;\t"
    is_plain = chosen_format == "plain-tsv"
    separator = "\t" if is_plain else declared[1] if declared else max(candidates, key=first.count)
    quoting: Literal[0, 3] = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    if separator == "\t" and not chosen_format and not declared:
        with contextlib.closing(_lines(path, name, encoding)) as lines:
            _refuse_stray_quotes(lines, name, first.count("\t") + 1)
    # Only pandas's Python engine tells a short row from one with empty cells, and it has Python's limit on a cell.
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    columns = [str(number) for number in range(len(next(csv.reader([first], delimiter=separator, quoting=quoting))))]
    strings = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
    options = {"sep": separator, "encoding": encoding, "engine": "python", "header": None, "na_filter": False}
    options |= {"quoting": quoting, "skiprows": 1 if declared else 0}
    with _streamed("csv", path, names=columns, features=strings, **options) as table:
        rows = (list(row.values()) for row in table)
        filled = (cells for cells in rows if any(cells))
        header = [(cell or "").strip() for cell in next(filled, [])]
        known = ("weight",) if field else KEYS
        header = [key.lower() if key.lower() in known and key != field else key for key in header]
        if repeated := [key for key in header if key and header.count(key) > 1]:
            raise Error(f"{name} has several columns named {repeated[0]!r}")
        for number, cells in enumerate(filled, start=1):
            place = f"{name}, record {number}"
            if None in cells:
                raise Error(f"{place} has {cells.index(None)} cells, but the header has {len(header)}")
            yield Record(dict(zip(header, cells, strict=True)), place, is_row=True)
