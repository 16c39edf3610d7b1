"""Data sets by their name on the Hugging Face hub, for which a local server stands in."""

import gzip
import hashlib
import http.server
import io
import json
import os
import re
import subprocess
import sys
import threading
import urllib.parse

import pyarrow
import pyarrow.parquet
import pytest

COMMIT = "1" * 40
READER = """
import json, pathlib, sys, fsdpc
from fsdpc._cli.data_sources import DataSource
for name in sys.argv[1:]:
    source = DataSource(name, None, None, None, pathlib.Path(), pathlib.Path())
    try:
        print(json.dumps([[record.values for record in source.records()], source.unread]))
    except fsdpc.Error as error:
        print(json.dumps(str(error)))
"""
RECORDS = [{"prompt": "2024-01-02", "completion": "007"}, {"prompt": "NA", "completion": ""}]


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
        found = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", path)
        name, action, file = found.groups() if found else (None, None, None)
        files = self.server.repositories.get(name)
        if files is None:
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if action == "resolve" and file not in files:
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
        if action == "resolve":
            return self.reply(files[file], 200, {"ETag": hashlib.sha1(files[file]).hexdigest()})
        if action == "tree" and file:
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
        listing = [{"type": "file", "path": each, "size": len(data), "oid": COMMIT} for each, data in files.items()]
        if action == "paths-info":
            asked = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            listing = [each for each in listing if each["path"] in asked]
        body = listing if action in ("tree", "paths-info") else {"id": name, "sha": COMMIT}
        return self.reply(json.dumps(body).encode(), 200, {})

    do_GET = do_HEAD = do_POST = answer

    def reply(self, body, status, headers):
        self.send_response(status)
        for key, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    table = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), table)
    lines = "\n".join(map(json.dumps, RECORDS)).encode()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories = {
            "owner/lines": {"README.md": b"", "train.jsonl.gz": gzip.compress(lines), "test.jsonl.gz": b""},
            "owner/table": {"train.parquet": table.getvalue()},
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_data_set_is_read_by_its_name(hub, tmp_path):
    variables = {name: value for name, value in os.environ.items() if not re.search("^HF_|proxy$", name, re.IGNORECASE)}
    variables |= {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "home")}
    command = sys.executable, "-c", READER, "owner/lines", "owner/table", "owner/missing"
    result = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    lines, table, missing = map(json.loads, result.stdout.splitlines())
    assert [lines, table] == [[RECORDS, ["the split test"]], [RECORDS, []]]
    assert missing.startswith("cannot load owner/missing from the Hugging Face hub")
