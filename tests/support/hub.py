"""A mock of the Hugging Face Hub, on loopback."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import unquote

from huggingface_hub import constants

DOWN = "down"  # as a failure: the connection closes with no answer


class FakeHub(ThreadingHTTPServer):
    """Serves a folder as `owner/name` on this machine, to the real huggingface_hub.

    `failure` answers every request that has the word `failing` in it, with the headers `wait`.
    `once` has a status for the first request with a word in it.
    `fetched` names the files that were asked for whole, and `sent` counts all bodies' bytes.
    `requests` lists each request's method and path.
    """

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.remote = root / "remote"
        self.remote.mkdir()
        self.commits, self.fetched = {"main": "a" * 40}, set()
        self.failure, self.once = None, {}
        self.failing, self.wait = "", {"Retry-After": 0}
        self.serves_ranges, self.sent, self.requests = True, 0, []

    def answer(self, method, path, wanted):
        """The status, headers and body."""
        self.requests.append((method, path))
        if self.failure not in (None, DOWN) and self.failing in f"{method} {path}":
            status, code = self.failure
            return status, {"X-Error-Code": code} | self.wait, b""
        for word in list(self.once):
            if word in f"{method} {path}":
                return self.once.pop(word), self.wait, b""
        is_listing = path.startswith("/api/models/owner/name/revision/")
        revision, _, name = path.split("/", 6 if is_listing else 4)[-1].partition("/")
        commit = self.commits.get(revision := unquote(revision), revision)
        if commit not in self.commits.values():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if is_listing:
            files = filter(lambda file: file.is_file(), self.remote.rglob("*"))
            names = [{"rfilename": file.relative_to(self.remote).as_posix()} for file in files]
            info = {"id": "owner/name", "sha": commit, "siblings": names}
            return 200, {}, json.dumps(info).encode()
        file = self.remote / unquote(name)
        if wanted and self.serves_ranges:
            first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", wanted).groups())
            with file.open("rb") as stream:
                stream.seek(first)
                data = stream.read(last + 1 - first)
            part = f"bytes {first}-{first + len(data) - 1}/{file.stat().st_size}"
            return 206, {"Content-Range": part}, data
        data = file.read_bytes()
        self.fetched.add(unquote(name))
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.failure == DOWN and self.server.failing in f"{self.command} {self.path}":
            return
        status, headers, body = self.server.answer(self.command, self.path, self.headers["Range"])
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            with suppress(ConnectionError):  # the client may have all that it wants
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(tmp_path, monkeypatch):
    with FakeHub(tmp_path) as fake:
        address = f"http://127.0.0.1:{fake.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
        threading.Thread(target=fake.serve_forever, args=(0.01,), daemon=True).start()
        yield fake
        fake.shutdown()
