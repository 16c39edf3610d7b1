"""Finds the records that `--data` names: in a file, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

import datasets
from datasets.data_files import FILES_TO_IGNORE, SPLIT_KEYWORDS

from ..errors import Error
from .data_files import format_of, read_file, read_table
from .documents import Record, Text
from .explaining import explaining

_CARD_WITH_SPLITS = re.compile(rb"---.*\nconfigs:.*\n---", re.DOTALL)
_BUILDERS_OF_TEXT = ("json", "csv", "text")
_HELD_OUT = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words if split != "train"}
_HELD_OUT |= dict.fromkeys(("holdout", "heldout"), "test")
_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e)\.(txt|md)", re.IGNORECASE)


class DataSource:
    """`output` is an existing folder, which is never read as data. `scratch` takes what is unpacked."""

    def __init__(
        self,
        name: str,
        field: str | None,
        split: str | None,
        subset: str | None,
        output: Path,
        scratch: Path,
        chosen_format: str | None = None,
    ) -> None:
        self._name, self._field, self._split, self._subset = name, field, split, subset
        self._output, self._scratch, self._format = output, scratch, chosen_format
        # The files of a folder that `records` has read, and the files and splits that it has passed over.
        self.read: list[str] = []
        self.unread: list[str] = []

    def records(self) -> Iterator[Record | Text]:
        """A text file comes as the parts of one document."""
        path = Path(self._name)
        self.read, self.unread = [], []
        if not path.exists():
            return self._of_repository(self._name, is_local=False)
        if path.is_file():
            self._refuse_flag("--split", self._split)
            self._refuse_flag("--subset", self._subset)
            return self._of_file(path, self._name)
        if not path.is_dir():
            raise Error(f"{self._name} is not a file or a folder; a pipe cannot be read again to resume")
        names = set(os.listdir(path))
        if "dataset_dict.json" in names or names >= {"state.json", "dataset_info.json"}:
            return self._of_saved(path)
        if "README.md" in names and _CARD_WITH_SPLITS.match((path / "README.md").read_bytes()):
            return self._of_repository(str(path.absolute()), is_local=True)
        return self._of_folder(path)

    def _of_file(self, path: Path, name: str) -> Iterator[Record | Text]:
        return read_file(path, name, self._field, self._scratch, self._format)

    def _refuse_flag(self, flag: str, value: str | None) -> None:
        if value is not None:
            raise Error(f"{self._name} has nothing for {flag} to choose from; leave it out")

    def _choose_split(self, splits: Collection[str]) -> str:
        split = self._split or "train"
        if split not in splits:
            raise Error(f"{self._name} has no split {split!r}; --split chooses among {', '.join(map(str, splits))}")
        self.unread += [f"the split {other}" for other in splits if other != split]
        return split

    def _of_saved(self, folder: Path) -> Iterator[Record]:
        """A folder from `save_to_disk`."""
        self._refuse_flag("--subset", self._subset)
        with explaining(f"cannot read {self._name}"):
            table = datasets.load_from_disk(str(folder.absolute()))
            if isinstance(table, datasets.DatasetDict):
                table = table[self._choose_split(table)]
            else:
                self._refuse_flag("--split", self._split)
            yield from read_table(table, self._name, self._field)

    def _of_repository(self, name: str, is_local: bool) -> Iterator[Record | Text]:
        """A data set on the hub, or a copy of one, whose card says which files make each split."""
        where = "" if is_local else " from the Hugging Face hub, and it is not a file or a folder"
        with explaining(f"cannot load {self._name}{where}"), tempfile.TemporaryDirectory(dir=self._scratch) as cache:
            builder = datasets.load_dataset_builder(name, self._subset, cache_dir=cache if is_local else None)
            split = self._choose_split(builder.config.data_files or builder.info.splits)
            if not is_local and builder.name not in _BUILDERS_OF_TEXT:
                yield from read_table(datasets.load_dataset(name, self._subset, split=split), self._name, self._field)
                return
            for url in builder.config.data_files[split]:
                if not format_of(url):
                    raise Error(f"{url} is not text, JSON, CSV, Parquet or Arrow")
                yield from self._of_file(Path(datasets.DownloadManager().download(url)), url)

    def _of_folder(self, folder: Path) -> Iterator[Record | Text]:
        """Records are read in every format, and texts if there are no records. `datasets` would keep to one format."""
        self._refuse_flag("--subset", self._subset)
        if folder.samefile(self._output):
            raise Error(f"{self._name} is both the data and the output; choose another --output")
        files = [path.relative_to(folder) for path in self._files_in(folder, ())]
        names = {file.name for file in files if not _ABOUT_THE_FOLDER.fullmatch(file.name)} - {*FILES_TO_IGNORE}
        formats = {name: kind for name in names if (kind := format_of(name))}
        wanted = {*formats.values()} - {"text"} or {"text"}
        splits = {file: _split_of(file) for file in files if formats.get(file.name) in wanted}
        if not splits:
            raise Error(f"{self._name} has no text, JSON, CSV, Parquet or Arrow files")
        split = self._choose_split(dict.fromkeys(splits.values()))
        self.read = [str(file) for file in files if splits.get(file) == split]
        self.unread = [str(file) for file in files if splits.get(file) != split]
        for name in self.read:
            yield from self._of_file(folder / name, str(folder / name))

    def _files_in(self, folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        """In the order of their names, through links, and without hidden ones."""
        if any(folder.samefile(other) for other in (self._output, *above)):
            return
        for name in sorted(os.listdir(folder)):
            path = folder / name
            if name.startswith(".") or (name.startswith("__") and path.is_dir()):
                continue
            yield from self._files_in(path, (folder, *above)) if path.is_dir() else [path]


def _split_of(file: Path) -> str:
    """A file is for training unless a word of its path names another split, as in `train/TestSet_1.jsonl`.

    `datasets` minds the case, and reads `training_data_val.jsonl` for both splits.
    """
    words = [
        re.sub("(data|set|split|s)*$", "", word.lower())
        for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(file))
    ]
    return next((_HELD_OUT[word] for word in reversed(words) if word in _HELD_OUT), "train")
