"""--push-to-hub, with the real client against a small server on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from datakit import DatakitError
from tests.trainers.support import metrics, train_here


class Hub(BaseHTTPRequestHandler):
    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.answer({"id": "me/model", "private": self.server.private}, 404 if self.server.private is None else 200)

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"{constants.ENDPOINT}/me/model"
        if hub.refuses and hub.refuses in self.path:
            self.answer({"error": "no write access"}, 403)
        elif self.path.endswith("/repos/create"):
            if hub.private is None:
                request = json.loads(body)
                hub.private = request.get("private") is True or request.get("visibility") == "private"
            self.answer({"url": url})
        elif self.path.endswith("/validate-yaml"):  # The client has the model card's header checked.
            self.answer({"errors": [], "warnings": []})
        elif "/preupload/" in self.path:
            files = json.loads(body)["files"]
            self.answer({"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]})
        else:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.answer({"commitUrl": f"{url}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.private = None
        server.refuses = None
        server.files = {}
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_final_model_alone_goes_to_a_private_repository_even_on_a_second_try(tiny, tmp_path, hub):
    hub.refuses = "/commit/"
    with pytest.raises(DatakitError, match="The model is safe"):
        train_here(**tiny, out=tmp_path, push_to_hub="me/model")
    hub.refuses = None
    (tmp_path / "final/notes.txt").write_text("private")
    train_here(**tiny, out=tmp_path, push_to_hub="me/model")
    (tmp_path / "final/notes.txt").unlink()
    assert hub.private is True
    assert hub.files == {path.name: path.read_bytes() for path in (tmp_path / "final").iterdir()}
    assert {"model.safetensors", "config.json", "tokenizer.json", "README.md"} <= hub.files.keys()


def test_a_refusal_or_a_public_repository_stops_the_run_before_its_first_step(tiny, tmp_path, hub):
    hub.refuses = "/repos/create"
    with pytest.raises(DatakitError, match="hf auth login"):
        train_here(**tiny, out=tmp_path, push_to_hub="me/model")
    hub.refuses = None
    hub.private = False
    with pytest.raises(DatakitError, match="--hub-public"):
        train_here(**tiny, out=tmp_path, push_to_hub="me/model")
    assert not metrics(tmp_path)
    train_here(**tiny, out=tmp_path, push_to_hub="me/model", hub_public=True)
    assert "model.safetensors" in hub.files
