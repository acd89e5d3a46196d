"""As much of the Hugging Face Hub's HTTP interface as huggingface_hub needs to download, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import unquote, urlsplit

from .processes import DEADLINE_SECONDS

API = re.compile(r"/api/(?:models/|(datasets/))([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?")
DOWNLOAD = re.compile(r"/(datasets/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


@dataclass
class Repository:
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)
    # It is gated if it has any.
    tokens: set[str] = field(default_factory=set)


class MockHub(ThreadingHTTPServer):
    """Use it in a `with`. A data set's name starts with `datasets/`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repositories: dict[str, Repository] = {}
        self.requests = 0
        self.tokens_seen: set[str] = set()
        # How often each file was sent whole.
        self.downloads: Counter[str] = Counter()
        self.down = False
        # While it is clear, a download of weights stops halfway, and sets `stalled`.
        self.flowing, self.stalled = threading.Event(), threading.Event()
        self.flowing.set()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.flowing.set()
        self.shutdown()
        self.server_close()

    def push(self, name: str, files: dict[str, bytes], branch: str = "main") -> str:
        """Returns the commit."""
        repository = self.repositories.setdefault(name, Repository())
        commit = hashlib.sha1(f"{name} {len(repository.commits)}".encode()).hexdigest()
        repository.commits[commit], repository.branches[branch] = files, commit
        return commit


class Handler(BaseHTTPRequestHandler):
    server: MockHub

    def log_message(self, *_: object) -> None:
        pass

    def do_GET(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._answer()

    do_HEAD = do_GET

    def _answer(self) -> None:
        hub, path = self.server, urlsplit(self.path).path
        hub.requests += 1
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.tokens_seen.add(token)
        if hub.down:
            return self._send(503)
        if (parts := API.fullmatch(path) or DOWNLOAD.fullmatch(path)) is None:
            return self._send(404)
        name, verb, revision, inner = (parts[1] or "") + parts[2], parts[3], parts[4] or "main", unquote(parts[5] or "")
        if (repository := hub.repositories.get(name)) is None:
            return self._send(404 if token else 401, error="RepoNotFound")
        commit = repository.branches.get(unquote(revision), revision)
        if (files := repository.commits.get(commit)) is None:
            return self._send(404, error="RevisionNotFound")
        if verb == "tree":
            below = [file for file in files if file.startswith(inner and inner + "/")]
            listed = [{"type": "file", "path": file, "size": len(files[file]), "oid": commit} for file in below]
            return self._send(200, json.dumps(listed).encode()) if listed else self._send(404, error="EntryNotFound")
        if verb != "resolve":
            return self._send(200, json.dumps({"id": parts[2], "sha": commit}).encode())
        if repository.tokens and token not in repository.tokens:
            return self._send(403 if token else 401, error="GatedRepo")
        if inner not in files:
            return self._send(404, error="EntryNotFound")
        self._send_file(inner, files[inner], commit)

    def _send_file(self, name: str, content: bytes, commit: str) -> None:
        if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[: int(wanted[1]) + 1])
        self._start(200, len(content), {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'})
        if self.command == "HEAD":
            return
        self.server.downloads[name] += 1
        self.wfile.write(content[: len(content) // 2])
        if name.endswith(".safetensors") and not self.server.flowing.is_set():
            self.server.stalled.set()
            self.server.flowing.wait(DEADLINE_SECONDS)
        self.wfile.write(content[len(content) // 2 :])

    def _send(self, status: int, body: bytes = b"", error: str = "") -> None:
        self._start(status, len(body), {"X-Error-Code": error})
        if self.command != "HEAD":
            self.wfile.write(body)

    def _start(self, status: int, length: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(length)}).items():
            self.send_header(name, value)
        self.end_headers()
