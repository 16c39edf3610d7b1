"""From a user's files and folders to documents."""

import bz2
import csv
import gzip
import json
import lzma
import socket
from dataclasses import replace
from pathlib import Path

import datasets
import pytest

import fsdpc
from fsdpc._cli.arguments import is_hub_name
from fsdpc._cli.data_sources import DataSource
from fsdpc._cli.documents import Chat, Record, Text, document_of
from tiny_hub import assistant, user

SYSTEM = {"role": "system", "content": "Be brief."}
MESSAGES = [SYSTEM, user("2024-01-02"), assistant("007"), user('NA\n\n"é", null'), assistant("1e3")]


@pytest.fixture(autouse=True)
def _in_a_folder_without_network_or_cache(tmp_path, monkeypatch):
    addresses, cache = [], tmp_path / "cache"

    def refuse(*address, **_):
        addresses.append(address)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    for name in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(datasets.config, name, cache)
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    yield
    assert not addresses
    assert not cache.exists()
    assert not [*Path("out").glob("tmp*")]


def source(name, field=None, split=None, subset=None, chosen_format=None):
    return DataSource(str(name), field, split, subset, Path("out"), Path("out"), chosen_format)


def documents(data, field=None):
    made = [document_of(each, field) if isinstance(each, Record) else each for each in data.records()]
    return [replace(each, place="", as_text=None) if isinstance(each, Chat) else each for each in made]


def read(name, field=None, **flags):
    return documents(source(name, field, **flags), field)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_csv(path, records, encoding="utf-8", **options):
    with Path(path).open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(key for record in records for key in record), **options)
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in each.items()} for each in records)


def stored_in_every_format(records):
    text, whole = lines(records).encode(), json.dumps(records, indent=1)
    files = {"a [1]?.jsonl": text, "a.jsonl.gz": gzip.compress(text), "a.ndjson.bz2": bz2.compress(text)}
    files |= {"a.json": f"\n {whole}".encode("utf-8-sig"), "A.JSON.XZ": lzma.compress(whole.encode("utf-16"))}
    for name, contents in files.items():
        Path(name).write_bytes(contents)
    write_csv("a.csv", records)
    write_csv("b.csv", records, "utf-8-sig", delimiter=";")
    write_csv("a.tsv", records, "utf-16", delimiter="\t")
    keys = dict.fromkeys(key for record in records for key in record)
    table = datasets.Dataset.from_list([keys | record for record in records])
    table.to_parquet("a.parquet")
    table.save_to_disk("saved")
    datasets.DatasetDict(test=table.select([0]), train=table).save_to_disk("splits")
    return [*files, "a.csv", "b.csv", "a.tsv", "a.parquet", "saved", "splits"]


def test_every_format_gives_the_values_as_written():
    def calling(**arguments):
        calls = [{"type": "function", "function": {"name": "find", "arguments": arguments}}]
        return [user("Find it."), assistant("", tool_calls=calls), {"role": "tool", "content": "42"}, assistant("42")]

    tools = [{"type": "function", "function": {"name": "find"}}]
    first, second = calling(day="2024-01-02", count=3), calling(share=0.12345678901234568)
    records = [{"messages": MESSAGES}, {"messages": first, "tools": tools}, {"messages": second}]
    records += [{"text": "NA"}, {"text": "007"}, {"prompt": "1.50", "completion": "null"}, {"text": "é" * 140_000}]
    expected = [Chat(MESSAGES, [2, 4], None, ""), Chat(first, [1, 3], tools, ""), Chat(second, [1, 3], None, "")]
    expected += [Text("NA"), Text("007"), Text("null", prompt="1.50"), Text("é" * 140_000)]
    for name in stored_in_every_format(records):
        # The representation tells 3 from 3.0.
        assert [read(name), repr(read(name)[1].messages[1]["tool_calls"])] == [
            expected,
            repr(first[1]["tool_calls"]),
        ], name


def test_every_form_of_record_gives_the_same_chat():
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    shared = [{"from": speakers[each["role"]], "value": each["content"]} for each in MESSAGES]
    parts = [
        each | {"content": [{"type": "text", "text": text} for text in (each["content"][:1], each["content"][1:])]}
        for each in MESSAGES
    ]
    alpaca = {"instruction": "NA", "input": '"é", null', "output": "1e3", "history": [["2024-01-02", "007"]]}
    records = [
        {"messages": MESSAGES, "prompt": "2024-01-02", "text": "the chat in some other template"},
        {"messages": parts, "tools": None},
        {"conversations": shared},
        {"conversations": shared[1:], "system": "Be brief.", "tools": "[]"},
        {"prompt": MESSAGES[:2], "completion": MESSAGES[2:]},
        alpaca | {"system": "Be brief.", "text": "### Instruction: NA ### Response: 1e3"},
    ]
    Path("a.jsonl").write_text(lines(records))
    write_csv("a.csv", records)
    assert read("a.jsonl") == read("a.csv") == [Chat(MESSAGES, [2, 4], None, "")] * len(records)


def test_what_each_form_learns():
    call = {"name": "find", "arguments": {"a": 1}}
    turns = [("human", "Q"), ("function_call", json.dumps(call)), ("observation", "R"), ("gpt", "A")]
    records = [
        {"prompt": MESSAGES[:4], "completion": "1e3"},
        {"messages": [*MESSAGES[:4], assistant("1e3", weight=0)]},
        {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]},
        {"text": "T", "instruction": "metadata", "messages": 3},
    ]
    Path("a.jsonl").write_text(lines(records))
    completion, weighted, calling, text = read("a.jsonl")
    assert [completion, weighted, text] == [Chat(MESSAGES, [4], None, ""), Chat(MESSAGES, [2], None, ""), Text("T")]
    assert [message["role"] for message in calling.messages] == ["user", "assistant", "tool", "assistant"]
    assert (calling.answers, calling.messages[1]["tool_calls"][0]["function"]) == ([1, 3], call)


ASKED = [user("Q"), assistant("A")]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Q", "output": "A", "weight": 0}, Text("")),
        ({"prompt": "Q", "completion": "A", "weight": 0.0}, Text("")),
        ({"text": "A", "weight": False}, Text("")),
        ({"system": "S", "prompt": "Q", "completion": 4, "weight": 1}, Text("4", prompt="S\n\nQ")),
        ({"instruction": "Q", "text": "T", "output": "A"}, Chat([user("Q\n\nT"), assistant("A")], [1], None, "")),
        ({"messages": [SYSTEM, assistant("Hello"), *ASKED]}, Chat([SYSTEM, assistant("Hello"), *ASKED], [3], None, "")),
        ({"messages": [user("Q")]}, Chat([user("Q")], [], None, "")),
        ({"prompt": ASKED[:1], "completion": {"weight": 1} | ASKED[1]}, Chat(ASKED, [1], None, "")),
        (
            {"messages": [{"role": "tool", "content": {"a": 1}}, ASKED[1]]},
            Chat([{"role": "tool", "content": '{"a": 1}'}, ASKED[1]], [1], None, ""),
        ),
    ],
)
def test_a_record_means_the_same_as_json_and_as_cells(record, expected):
    Path("a.jsonl").write_text(lines([record]))
    write_csv("a.csv", [record])
    datasets.Dataset.from_list(list(csv.DictReader(Path("a.csv").read_text().splitlines(True)))).to_parquet("a.parquet")
    assert read("a.jsonl") == read("a.csv") == read("a.parquet") == [expected]


def test_a_weight_counts_beside_a_field():
    records = [{"body": "A", "weight": 0}, {"body": "B", "weight": 1}]
    Path("a.jsonl").write_text(lines(records))
    Path("a.csv").write_text("body,Weight\nA,0\nB,1\n")
    datasets.Dataset.from_list(records).to_parquet("a.parquet")
    assert read("a.jsonl", "body") == read("a.csv", "body") == read("a.parquet", "body") == [Text(""), Text("B")]


@pytest.mark.parametrize(
    ("key", "record", "expected"),
    [
        ("weight", {"text": "A", "weight": 72.5}, Text("A")),
        ("weight", {"messages": [user("Q"), assistant("A", weight=0.5)]}, ASKED),
        ("train", {"messages": [user("Q"), assistant("A", train=False)]}, ASKED),
        ("mask", {"messages": [user("Q"), assistant("A", mask=1)]}, ASKED),
        ("label", {"prompt": "Q", "completion": "A", "label": False}, Text("A", prompt="Q")),
        ("tools", {"prompt": "Q", "completion": "A", "tools": [{"name": "find"}]}, Text("A", prompt="Q")),
        ("system", {"prompt": "Q", "completion": "A", "system": {"os": "Linux"}}, Text("A", prompt="Q")),
        ("system", {"messages": [SYSTEM, *ASKED], "system": "Be long."}, [SYSTEM, *ASKED]),
        ("text", {"instruction": "Q", "output": "A", "text": "### Q ###"}, ASKED),
    ],
)
def test_a_key_that_has_no_clear_meaning_is_refused_unless_it_is_ignored(key, record, expected):
    with pytest.raises(fsdpc.Error, match=f"--ignore-key {key}"):
        document_of(Record(record, "here"), None)
    document = document_of(Record(record, "here", ignored=[key]), None)
    assert (document.messages if isinstance(document, Chat) else document) == expected


def test_odd_values_in_json():
    metadata = {"messages": ["a", "b"]}, {"instruction": "i", "output": 3}, {"prompt": "p", "completion": 0.9}
    records = [{"text": "T"} | each for each in metadata]
    records += [{"prompt": json.dumps(ASKED), "completion": "good"}]
    records += [{"instruction": "Q", "input": float("nan"), "output": 4}]
    Path("a.jsonl").write_text(lines(records))
    assert read("a.jsonl") == [
        *[Text("T")] * 3,
        Text("good", prompt=json.dumps(ASKED)),
        Chat([user("Q"), assistant("4")], [1], None, ""),
    ]


def test_chats_that_to_csv_wrote_are_read():
    for messages in (ASKED, [user("it's } {'\n"), assistant('"A" ' * 30)]):
        datasets.Dataset.from_list([{"messages": messages}]).to_csv("a.csv")
        assert read("a.csv") == [Chat(messages, [1], None, "")]


@pytest.mark.parametrize(
    ("name", "contents", "readings"),
    [
        ("a.jsonl.bak", '{"prompt": "Q", "completion": "A"}', {"json": [Text("A", prompt="Q")], "text": None}),
        ("a.txt", "Prompt\tCompletion\nQ\tA", {"csv": [Text("A", prompt="Q")], "text": None}),
        (
            "a.tsv",
            'text\tid\n"A\t1\n5"\t2',
            {"plain-tsv": [Text('"A'), Text('5"')], "csv": [Text("A\t1\n5")]},
        ),
    ],
    ids=["json", "csv", "quotes"],
)
def test_a_flag_chooses_between_two_readings(name, contents, readings):
    Path(name).write_text(contents)
    with pytest.raises(fsdpc.Error, match=".*".join(f"--format {each}" for each in readings)):
        read(name)
    for each, expected in readings.items():
        assert read(name, chosen_format=each) == (expected or [Text(contents)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_marks_line_ends_and_blank_lines_change_nothing(encoding):
    text = "één\n\ntwee\u2028drie\n" * 9000
    Path("a.txt").write_text(text, encoding, newline="\r\n")
    parts = read("a.txt")
    assert "".join(part.text for part in parts) == text
    assert [(part.starts, part.ends) for part in parts] == [(True, False), (False, False), (False, True)]
    Path("a.jsonl").write_text('{"text": "é\u2028"}\n\n  \n\ufeff{"text": "b", "c": "d"}', encoding, newline="\r\n")
    assert read("a.jsonl") == [Text("é\u2028"), Text("b")]


def test_a_spreadsheet_may_capitalise_its_header_and_leave_empty_rows():
    Path("a.csv").write_bytes(b"\r\nPrompt, COMPLETION\r\n,\r\na,b\r\n")
    assert read("a.csv") == [Text("b", prompt="a")]
    assert read("a.csv", "Prompt") == [Text("a")]
    Path("a.csv").write_bytes(b"sep=|\r\nprompt|completion\r\na,|b\r\n")
    assert read("a.csv") == [Text("b", prompt="a,")]


def test_a_field_is_read_from_any_name_and_anew_each_time():
    for body in "ab":
        Path("notes").write_text(lines([{"body": body, "text": "other"}]))
        assert read("notes", "body") == [Text(body)]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b'\n{"text": "a"', "line 2 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n[]', "line 2 is not a JSON object"),
        ("a.jsonl", b'{"body": "a"}', r"has the keys \['body'\].*--field"),
        ("a.jsonl", b'{"text": 3}', "has no string 'text'"),
        ("a.jsonl", b'{"text": "\\ud800"}', "half a surrogate pair"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: message 1 has no string 'content'"),
        ("a.jsonl", b'{"messages": [{"role": "AI", "content": "a"}]}', "no answer.*'AI'"),
        ("a.txt", b'{"question": "a", "answer": "b"}', "starts like JSON records"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', "stored by columns"),
        ("a.dat", b"id,text\n1,a", "starts like CSV records"),
        ("a.csv", b"text\n\"[{'role': 'user', 'content': 'a'}]\"", "has messages in 'text'"),
        ("a.csv", b"text,weight\na,0.5", "a weight is 0 or 1"),
        ("a.csv", "text\né".encode("cp1252"), "CSV UTF-8"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "part of the type 'image'"),
        ("a.jsonl", b'{"conversations": [{"from": "Ann", "value": "a"}]}', "message 1 is from 'ann'"),
        ("a.jsonl", lines([{"messages": [user("a"), assistant("b", weight=0.5)]}]).encode(), "a weight is 0 or 1"),
        ("a.jsonl", b"[" * 100_000, "nests too deeply"),
        ("a.jsonl", b"\x1f\x8b\x08", "is not UTF-8 text"),
        ("a.json", b'[{"text": "a"},\n{"instruction": "b"}]', "record 2 has no string 'output'"),
        ("a.json", b'\n[{"text": "a"},\n{"text": }]', "line 3 is not JSON"),
        ("a.txt", "abc".encode("utf-16-le"), "zero bytes"),
        ("a.txt.gz", gzip.compress(b"abc" * 100)[:-9], "cannot read a.txt.gz"),
        ("a.parquet", b"PAR1", "cannot read a.parquet"),
        ("a.csv", b"prompt,completion\na,b,c\n", "line 2"),
        ("a.csv", b"prompt,completion\na,b\nc\n", "record 2 has 1 cells"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "cannot read a.csv"),
        ("a.csv", b"text,text\na,b\n", "several columns named 'text'"),
        ("a.csv", b"prompt,completion\n\"[{'role': 'user', 'content': array([])}]\",b\n", "'prompt' that.*to_csv"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_a_bad_record_is_named(name, contents, message):
    Path(name).write_bytes(contents)
    with pytest.raises(fsdpc.Error, match=message):
        read(name)


def write_folder(folder, files):
    for name, contents in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(contents)


def test_a_folder_gives_its_records_but_not_other_splits_or_the_output():
    held_out = ["TestSet.jsonl", "Validation/a.jsonl", "train/test.jsonl", "training_data_val.jsonl", "valdata.jsonl"]
    write_folder(".", dict.fromkeys(held_out, lines([{"text": "held out"}])))
    files = {"b.jsonl": lines([{"text": "B"}]), "a/latest.csv": "text\nA\n", "notes.md": "C", "README.md": "about"}
    write_folder(".", files | {"a.pdf": "", ".hidden.txt": "no", "out/metrics.jsonl": "{}"})
    data = source(".")
    assert documents(data) == [Text("A"), Text("B")]
    assert data.read == ["a/latest.csv", "b.jsonl"]
    assert sorted(data.unread) == sorted([*held_out, "README.md", "a.pdf", "notes.md"])
    assert read(".", split="test") == [Text("held out")] * 2
    write_folder("texts", {"a.md": "A", "LICENSE.txt": "no", "dev.txt": "no"})
    assert read("texts") == [Text("A")]
    with pytest.raises(fsdpc.Error, match="no split 'other'; --split chooses among test, validation, train"):
        read(".", split="other")


CARD = """---
configs:
- config_name: rows
  data_files: [{split: sft, path: rows/*}]
- config_name: lines
  default: true
  data_files: [{split: train, path: one.jsonl}, {split: test, path: two.jsonl}]
---
"""


def test_a_card_chooses_the_files():
    files = {"one.jsonl": lines([{"messages": MESSAGES}]), "two.jsonl": "{}", "rows/a.jsonl": lines([{"text": "A"}])}
    write_folder("copy", files | {"README.md": CARD})
    assert read("copy") == [Chat(MESSAGES, [2, 4], None, "")]
    assert read("copy", subset="rows", split="sft") == [Text("A")]


def test_only_what_cannot_be_a_mistyped_path_is_a_hub_name():
    assert is_hub_name("owner/chats-v1.5")
    assert not any(map(is_hub_name, ["chats", "out/chats", "data/chats.jsonl", "/data/chats", "a/b/c", "../chats"]))
