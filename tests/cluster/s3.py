"""A real S3 server on loopback, and a relay in front of it that can be switched off or give odd replies."""

import contextlib
import http.client
import json
import re
import secrets
import socket
import subprocess
import threading
from pathlib import Path
from typing import Self
from urllib.parse import quote
from xml.etree import ElementTree

from .processes import DEADLINE_SECONDS, wait_for

LOOPBACK = "127.0.0.1"
ACCESS_KEY = "muster-test"
SECRET_KEY = secrets.token_hex(16)


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


class S3Server:
    """SeaweedFS with one bucket. The tests' own requests are anonymous; Muster's are signed, and checked."""

    BUCKET = "lab"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]

    def __enter__(self) -> Self:
        actions = ["Admin", "Read", "Write", "List"]
        keys = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        people = [
            {"name": "anonymous", "actions": actions},
            {"name": "muster", "actions": actions, "credentials": keys},
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": people}))
        flags = self._ports | {
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "dir": ".",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1000,
            "volume.max": 30,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = ["weed", "-logtostderr", "server", *(f"-{name}={value}" for name, value in flags.items())]
        with (self._folder / "weed.log").open("wb") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        try:
            wait_for("the S3 server", self._takes_writes, period=0.2)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        for name, port in self._ports.items():
            Path(f"/tmp/seaweedfs-{name.replace('.port.', '-')}-{port}.sock").unlink(missing_ok=True)

    def url(self, key: str) -> str:
        return f"s3://{self.BUCKET}/{key}"

    def put(self, key: str, content: bytes) -> str:
        self._request("PUT", "/" + quote(key), content)
        return self.url(key)

    def put_folder(self, key: str, folder: Path) -> str:
        for file in folder.iterdir():
            self.put(f"{key}/{file.name}", file.read_bytes())
        return self.url(key)

    def get(self, key: str) -> bytes:
        return self._request("GET", "/" + quote(key))

    def keys(self, prefix: str) -> list[str]:
        return self._listed(f"?list-type=2&prefix={quote(prefix)}")

    def unfinished_uploads(self) -> list[str]:
        return self._listed("?uploads")

    def _listed(self, query: str) -> list[str]:
        return [key.text or "" for key in ElementTree.fromstring(self._request("GET", query)).findall("*/{*}Key")]

    def _takes_writes(self) -> bool:
        assert self._process.poll() is None, (self._folder / "weed.log").read_text()
        with contextlib.suppress(OSError):
            self._request("PUT", "")
        with contextlib.suppress(OSError):
            return bool(self.put("ready", b"yes"))
        return False

    def _request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=DEADLINE_SECONDS)) as link:
            link.request(method, f"/{self.BUCKET}{path}", body)
            response = link.getresponse()
            content = response.read()
        if response.status != 200:
            raise OSError(f"{method} {path}: {response.status} {content!r}")
        return content


class Relay:
    """Passes a listening socket's connections on to the server, and notes the heads of their requests."""

    def __init__(self, server: S3Server, listener: socket.socket) -> None:
        self.requests: list[str] = []
        self._server = server
        self._listener = listener
        self._state = "up"
        self._lock = threading.Lock()
        self._links: list[socket.socket] = []
        self._answers: list[tuple[str, bytes]] = []

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.switch("down")

    def environment(self) -> dict[str, str]:
        """All that Muster needs to use it, and to look nowhere else."""
        host, port = self._listener.getsockname()
        return {
            "AWS_ENDPOINT_URL": f"http://{host}:{port}",
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        }

    def switch(self, state: str) -> None:
        """Ends every connection. New ones then work (up), are closed (down) or get no answer (mute)."""
        with self._lock:
            self._state = state
            for link in self._links:
                with contextlib.suppress(OSError):
                    link.shutdown(socket.SHUT_RDWR)
                link.close()
            self._links.clear()

    def answer(self, pattern: str, status: int, body: str = "", *headers: str) -> None:
        """The next request whose head matches gets this reply, with no length given, and does not reach the server."""
        head = [f"HTTP/1.1 {status} Planted", "Connection: close", *headers]
        with self._lock:
            self._answers.append((pattern, "\r\n".join([*head, "", body]).encode()))

    def _take_answer(self, head: str) -> bytes | None:
        with self._lock:
            for index, (pattern, _) in enumerate(self._answers):
                if re.search(pattern, head):
                    return self._answers.pop(index)[1]
        return None

    def count(self, pattern: str) -> int:
        return sum(bool(re.search(pattern, request, re.DOTALL | re.IGNORECASE)) for request in list(self.requests))

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                with self._lock:
                    self._serve(client)

    def _serve(self, client: socket.socket) -> None:
        if self._state == "down":
            client.close()
            return
        server = socket.create_connection((LOOPBACK, self._server.port)) if self._state == "up" else None
        self._links += [client, server] if server else [client]
        for source, target in ((client, server), (server, client)):
            if source:
                threading.Thread(target=self._copy, args=(source, target), daemon=True).start()

    def _copy(self, source: socket.socket, target: socket.socket | None) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if re.match(rb"[A-Z]+ /", data):
                    head = data.partition(b"\r\n\r\n")[0].decode("latin-1")
                    self.requests.append(head)
                    if reply := self._take_answer(head):
                        source.sendall(reply)
                        source.shutdown(socket.SHUT_WR)
                        target = None
                if target:
                    target.sendall(data)
            if target:
                target.shutdown(socket.SHUT_WR)
