"""The real `datasets` and `huggingface_hub` against a hub on loopback. They read its address once, on import."""

import gzip
import hashlib
import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.sources.reading import jsonl
from tests.sources.test_formats import parquet, records_of

MAIN, OLD = "a" * 40, "b" * 40
CARD = b"""---
configs:
- config_name: java
  data_files:
  - {split: train, path: java/train-*}
  - {split: valid, path: java/valid-*}
- {config_name: go, data_files: go/*}
---
"""
FILES = {
    "README.md": CARD,
    "java/train-0.parquet": parquet(records_of(["one", "two"])),
    "java/valid-0.parquet": parquet(records_of(["three"])),
    "go/0.parquet": parquet(records_of(["go"])),
}
REPOSITORIES = {
    "acme/code": {MAIN: FILES, OLD: FILES | {"go/0.parquet": parquet(records_of(["old go"]))}},
    "acme/parrot": {MAIN: {"file-1.json.gz": gzip.compress(jsonl({"content": "packed"}).encode())}},
    "acme/stack": {MAIN: {"data/0.jsonl": jsonl({"files": [{"content": "x", "file_path": "a.py"}]}).encode()}},
    "acme/scripted": {MAIN: {"scripted.py": b"import datasets\nraise SystemExit", "a.jsonl": b'{"text": "plain"}'}},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        match = re.fullmatch(r"(?:/api)?/datasets/(\w+/\w+)(?:/([\w-]+)/(\w+)/?(.*))?", unquote(url.path))
        if not match or match[1] not in REPOSITORIES:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        name, verb, revision, path = match.groups()
        commit = {None: MAIN, "main": MAIN, "v1": OLD}.get(revision, revision)
        if (files := REPOSITORIES[name].get(commit)) is None:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        entries = {
            file: {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for file, data in files.items()
        }
        entries |= {f: {"type": "directory", "path": f, "oid": commit} for f in map(os.path.dirname, files) if f}
        if path and path not in entries:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if verb == "resolve":
            headers = {"ETag": f'"{entries[path]["oid"]}"', "X-Repo-Commit": commit}
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.answer(206, files[path][int(span[1]) : int(span[2]) + 1], headers)
            return self.answer(200, files[path], headers)
        if verb == "tree":
            is_deep = "recursive=true" in url.query.lower()
            value = [e for f, e in entries.items() if os.path.dirname(f) == path or (is_deep and not path)]
        elif verb == "paths-info":
            value = [entries[file] for file in re.findall("paths=([^&]*)", body) if file in entries]
        else:
            value = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return self.answer(200, json.dumps(value).encode(), {})

    do_HEAD = do_POST = do_GET

    def answer(self, status, data, headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def log_message(self, *_):
        pass


CLIENT = """
import glob, json, os, sys

def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("tried to reach", arguments[0], file=sys.stderr, flush=True)
        os._exit(3)

sys.addaudithook(only_loopback)
import datasets
from datakit.errors import DatakitError
from tests.sources.reading import documents

def read(source, **options):
    try:
        return [[row["split"], row["source"], row["content"]] for row in documents(source, **options)]
    except DatakitError as error:
        return str(error)

def cached():
    return len(glob.glob(os.environ["HF_HOME"] + "/**/*.parquet", recursive=True))

saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": ["a", "b"]}) for name in ("train", "other")})
saved.save_to_disk("saved", num_shards={"train": 2, "other": 1})
datasets.load_from_disk("saved").map(lambda row: {"text": "cache"})
print(json.dumps({
    "streamed": [read("acme/code", subset="java", streaming=True), cached()],
    "limited": [read("acme/code", subset="java", limit=1), cached()],
    "repositories": read("acme/stack"),
    "fetched": [read("acme/code", subset="java"), cached()],
    "split": read("acme/code", subset="java", split=("valid",)),
    "revision": read("acme/code", subset="go", revision="v1"),
    "no card": [read("acme/parrot"), read("acme/parrot", streaming=True)],
    "script": read("acme/scripted"),
    "url": read("hf://datasets/acme/code/go/*.parquet"),
    "http": read(os.environ["HF_ENDPOINT"] + "/datasets/acme/parrot/resolve/main/file-1.json.gz?download=true"),
    "no subset": read("acme/code"),
    "wrong subset": read("acme/code", subset="jav"),
    "wrong revision": read("acme/code", revision="v9"),
    "wrong name": read("acme/nothing"),
    "wrong column": read("acme/parrot", column="body"),
    "saved": [read("saved"), read("saved/train")],
}))
"""


def run(script, folder, endpoint):
    inherited = {key: value for key, value in os.environ.items() if not re.search("^HF_|^HUGGING|(?i:_proxy)$", key)}
    own = {"HF_ENDPOINT": endpoint, "HF_HOME": str(folder / "home"), "PYTHONPATH": str(Path(__file__).parents[2])}
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_XET": "1"}
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=inherited | own | quiet, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = run(CLIENT, tmp_path_factory.mktemp("hub"), f"http://127.0.0.1:{server.server_port}")
        server.shutdown()
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


JAVA = [
    ["train", "java/train-0.parquet:1", "one"],
    ["train", "java/train-0.parquet:2", "two"],
    ["valid", "java/valid-0.parquet:1", "three"],
]
PACKED = [["train", "file-1.json.gz:1", "packed"]]
SAVED = [["train", "data-00000-of-00002.arrow:1", "a"], ["train", "data-00001-of-00002.arrow:1", "b"]]
OTHER = [["other", "other/data-00000-of-00001.arrow:1", "a"], ["other", "other/data-00000-of-00001.arrow:2", "b"]]


@pytest.mark.parametrize(
    ("case", "expected"),
    {
        "streamed": [JAVA, 0],
        "limited": [JAVA[:1], 0],
        "repositories": [["train", "data/0.jsonl:1:1/a.py", "x"]],
        "fetched": [JAVA, 2],
        "split": JAVA[2:],
        "revision": [["train", "go/0.parquet:1", "old go"]],
        "no card": [PACKED, PACKED],
        "script": [["train", "a.jsonl:1", "plain"]],
        "url": [["train", "0.parquet:1", "go"]],
        "http": PACKED,
        "saved": [[[split, f"train/{source}", text] for split, source, text in SAVED] + OTHER, SAVED],
    }.items(),
)
def test_reading(results, case, expected):
    assert results[case] == expected


@pytest.mark.parametrize(
    ("case", "message"),
    {
        "no subset": "Choose one with --subset: java, go.",
        "wrong subset": 'Did you mean "java"?',
        "wrong revision": 'no revision "v9"',
        "wrong name": "acme/nothing: no such file or folder, nor a dataset on the hub",
        "wrong column": 'no column "body" (found: content)',
    }.items(),
)
def test_refusals(results, case, message):
    assert message in results[case]


def test_no_network(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # Bound and not listening, so a connection is refused.
        script = "from tests.sources.reading import documents; documents('acme/code')"
        result = run(script, tmp_path, f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert "DatakitError: acme/code: no such file or folder, and the hub cannot be asked" in result.stderr
