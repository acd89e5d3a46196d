"""Headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import json
import os
import select
import shutil
import signal
from pathlib import Path
from typing import Any, Self

from .processes import DEADLINE_SECONDS, wait_for
from .specs import Json

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = (
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    # It reaches loopback and nothing else.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser:
    """One tab. Use it in a `with`. `events` holds all that the tab has reported."""

    def __init__(self, folder: Path) -> None:
        assert CHROMIUM
        their_input, self._output = os.pipe()
        self._input, their_output = os.pipe()
        # Chromium refuses to start its sandbox as root.
        flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
        files: list[tuple[Any, ...]] = [
            (os.POSIX_SPAWN_OPEN, 1, str(folder / "chromium.log"), os.O_WRONLY | os.O_CREAT, 0o644),
            (os.POSIX_SPAWN_DUP2, 1, 2),
            (os.POSIX_SPAWN_DUP2, their_input, 3),
            (os.POSIX_SPAWN_DUP2, their_output, 4),
        ]
        environment = os.environ | {"HOME": str(folder)}
        self._pid = os.posix_spawn(CHROMIUM, [CHROMIUM, *flags], environment, file_actions=files, setpgroup=0)
        os.close(their_input)
        os.close(their_output)
        self._unread = b""
        self._calls = 0
        self._session: Json = {}
        self.events: list[Json] = []

    def __enter__(self) -> Self:
        try:
            target = self.call("Target.createTarget", url="about:blank")
            self._session = self.call("Target.attachToTarget", flatten=True, **target)
            for domain in ("Page", "Runtime", "Log", "Network"):
                self.call(f"{domain}.enable")
            self.resize(1280, 900)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.killpg(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self._input)
        os.close(self._output)

    def call(self, method: str, **params: object) -> Json:
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params} | self._session
        os.write(self._output, json.dumps(request).encode() + b"\0")
        while (message := self._read()).get("id") != self._calls:
            assert message.get("method") != "Page.javascriptDialogOpening", f"the page opened a dialog: {message}"
            self.events.append(message)
        assert "error" not in message, f"{method}: {message['error']}"
        result: Json = message["result"]
        return result

    def open(self, url: str) -> None:
        self.call("Page.navigate", url=url)

    def evaluate(self, script: str) -> Any:
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in result, f"{script}: {result}"
        return result["result"].get("value")

    def text(self, selector: str = "body") -> str:
        """What can be seen of all the elements that match."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})].filter((one) => one.checkVisibility())"
        return str(self.evaluate(f"{found}.map((one) => one.innerText).join('\\n')"))

    def until_text(self, words: str, selector: str = "body") -> None:
        try:
            wait_for(f"{words!r} in {selector}", lambda: words in self.text(selector), period=0.1)
        except TimeoutError as error:
            raise TimeoutError(f"{error}\n{self.text()}\n{self.problems()}") from None

    def focus(self, selector: str) -> None:
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")

    def press(self, key: str) -> None:
        typed = {"text": "\r", "windowsVirtualKeyCode": 13} if key == "Enter" else {}
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key, **typed)
        self.call("Input.dispatchKeyEvent", type="keyUp", key=key)

    def resize(self, width: int, height: int) -> None:
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def reported(self, method: str) -> list[Json]:
        return [event["params"] for event in self.events if event.get("method") == method]

    def problems(self) -> list[Json]:
        """Uncaught exceptions, and whatever the content policy has blocked."""
        entries = [one["entry"] for one in self.reported("Log.entryAdded")]
        blocked = [entry for entry in entries if entry["level"] == "error" and entry["source"] != "network"]
        return self.reported("Runtime.exceptionThrown") + blocked

    def _read(self) -> Json:
        while b"\0" not in self._unread:
            assert select.select([self._input], [], [], DEADLINE_SECONDS)[0], "Chromium does not answer"
            more = os.read(self._input, 1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message: Json = json.loads(text)
        return message
