"""Reads a cluster over HTTP, as a viewer."""

import http.client
import json
import re
from dataclasses import dataclass
from typing import Any

from .cluster import Cluster
from .processes import DEADLINE_SECONDS

MARKUP = "<img src=x onerror=alert(1)>"


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Web:
    """Call it with a path below /api/v1/ to get the parsed answer."""

    def __init__(self, cluster: Cluster) -> None:
        self.link: str = cluster.muster("dashboard")["url"]
        self.url, _, self.token = self.link.partition("#token=")
        self._address = (cluster.state_dir / "http-address").read_text().strip()

    def __call__(self, path: str) -> Any:
        answer = self.request(f"/api/v1/{path}")
        assert answer.status == 200, f"{path}: {answer}"
        return answer.json()

    def request(self, target: str, headers: dict[str, str] | None = None, method: str = "GET") -> Answer:
        connection = http.client.HTTPConnection(self._address, timeout=DEADLINE_SECONDS)
        sent = {"Authorization": f"Bearer {self.token}"} | (headers or {})
        try:
            connection.request(method, target, headers=sent)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def pages(self, path: str, query: str) -> list[Any]:
        """Follows the Link header to the last page."""
        answer = self.request(f"/api/v1/{path}?{query}")
        following = re.fullmatch(r'<\?(.*)>; rel="next"', answer.headers.get("Link", ""))
        return [answer.json(), *(self.pages(path, following[1]) if following else [])]
