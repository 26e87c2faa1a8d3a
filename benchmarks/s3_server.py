"""A read-only S3 server on loopback that serves a folder, delays each reply and counts what it sends.

It is far cheaper for each request than moto, which would be what a benchmark on few cores measures.
"""

import contextlib
import email.utils
import http.server
import os
import threading
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class S3Server(http.server.ThreadingHTTPServer):
    """Each folder in `root` is a bucket. The next requests meet the `faults`, each "throttle", "error" or "cut"."""

    request_queue_size = 256

    def __init__(self, root: str | Path, delay: float = 0.0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = Path(root)
        self.delay = delay
        self.faults: list[str] = []
        self.requests = 0
        self.bytes_sent = 0
        self.lock = threading.Lock()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that lead AWS clients to this server, and to nothing else."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }

    @contextlib.contextmanager
    def in_a_thread(self) -> Iterator["S3Server"]:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients close connections whenever they like."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: S3Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(self.server.delay)
        with self.server.lock:
            self.server.requests += 1
            fault = self.server.faults.pop(0) if self.server.faults else None
        url = urllib.parse.urlsplit(self.path)
        path = self.server.root / urllib.parse.unquote(url.path).lstrip("/")
        if fault == "throttle":
            self._fail(503, "SlowDown")
        elif fault == "error":
            self._fail(500, "InternalError")
        elif "list-type" in url.query:  # s3fs asks whether a missing key is a folder.
            self._reply(200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>", {})
        elif ".." in path.parts or not path.is_file():
            self._fail(404, "NoSuchKey")
        else:
            self._send_file(path, is_cut=fault == "cut")

    do_HEAD = do_GET

    def _send_file(self, path: Path, is_cut: bool) -> None:
        stat = path.stat()
        headers = {"ETag": f'"{stat.st_mtime_ns}"', "Last-Modified": email.utils.formatdate(stat.st_mtime, usegmt=True)}
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start = int(first)
        stop = min(int(last) + 1, stat.st_size) if last else stat.st_size
        if start >= stat.st_size:
            self._fail(416, "InvalidRange")
            return
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        if "Range" in self.headers:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        self._reply(206 if "Range" in self.headers else 200, body, headers, is_cut)

    def _fail(self, status: int, code: str) -> None:
        self._reply(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode(), {})

    def _reply(self, status: int, body: bytes, headers: dict[str, str], is_cut: bool = False) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if is_cut:
            body = body[: len(body) // 2]
            self.close_connection = True
        with self.server.lock:
            self.server.bytes_sent += len(body)
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing."""
