"""The coordinator's posts to a server of our own on loopback."""

import base64
import hmac
import http.server
import json
import subprocess
import threading
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import pytest

from .cli import BIN
from .cluster import COORDINATOR, Cluster
from .processes import DEADLINE_SECONDS, wait_for
from .specs import Json

NAME = "<!channel> *bold* & <http://a.invalid|link>"


class Receiver(http.server.ThreadingHTTPServer):
    """Holds its first request until `released`, and then answers that with 503."""

    def __init__(self) -> None:
        self.posts: list[tuple[str, Json, bytes]] = []
        self.released = threading.Event()
        super().__init__(("127.0.0.1", 0), Handler)

    def bodies(self) -> list[Json]:
        return [json.loads(body) for _, _, body in self.posts]


class Handler(http.server.BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        first = not self.server.posts
        self.server.posts.append((self.path, dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.released.wait(DEADLINE_SECONDS)
        self.send_response(503 if first else 200)
        self.end_headers()


@pytest.fixture
def receiver() -> Iterator[Receiver]:
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def test_notices_are_signed_retried_and_delay_nothing(receiver: Receiver, tmp_path: Path) -> None:
    cluster = Cluster(tmp_path)
    cluster.env["MUSTER_WEBHOOKS"] = f"http://127.0.0.1:{receiver.server_port}/services/T0/hush?z=%2Fa&sig=b-_c"
    with cluster:
        cluster.start_workers("a")
        spec = {
            "name": NAME,
            "command": ["false"],
            "ranks": 1,
            "output_dir": "out",
            "recovery": {"max_program_errors": 1},
        }
        failed = cluster.submit(spec, paced=False)
        failed.until_state("FAILED")
        done = cluster.submit({"command": ["true"], "ranks": 1}, "fine", paced=False)
        done.until_state("COMPLETED")
        assert {headers["webhook-id"] for _, headers, _ in receiver.posts} == {receiver.posts[0][1]["webhook-id"]}
        receiver.released.set()
        wait_for("the last notice", lambda: receiver.bodies()[-1]["event"] == "completed")

    notices = {headers["webhook-id"]: json.loads(body) for _, headers, body in receiver.posts}
    assert len(notices) < len(receiver.posts)
    assert [(one["event"], one["job"]["id"]) for one in notices.values()] == [
        ("incident", failed.id),
        ("incident", failed.id),
        ("failed", failed.id),
        ("completed", done.id),
    ]
    first = receiver.bodies()[0]
    assert (first["job"]["name"], first["mrkdwn"]) == (NAME, False)
    assert first["text"].startswith("&lt;!channel&gt; *bold* &amp; &lt;http://a.invalid|link&gt; (job-")
    secret = (cluster.state_dir / "webhook.secret").read_bytes().strip()
    for path, headers, body in receiver.posts:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(secret, signed, "sha256")).decode()
        assert urllib.parse.unquote(path) == "/services/T0/hush?z=/a&sig=b-_c"
    log = (tmp_path / f"{COORDINATOR}.log").read_text()
    assert ("trying again" in log, "hush" in log) == (True, False)


def test_a_bad_url_is_refused_and_not_repeated(tmp_path: Path) -> None:
    command = [
        BIN / "muster-coordinator",
        "--state-dir",
        tmp_path,
        "--listen",
        "127.0.0.1:0",
        "--webhook",
        "localhost/hush",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert (done.returncode, "starts with https://" in done.stderr, "hush" in done.stderr) == (2, True, False)
