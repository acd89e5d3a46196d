"""Calls to the coordinator, and runs of the command line against it. Both follow client/commands/connection.cc."""

import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import grpc

from . import contract
from .errors import Error, InvalidError, NotFoundError, UnavailableError
from .results import Json

POLL_SECONDS = 0.1
CALL_SECONDS = 30
FIRST_ANSWER_SECONDS = 10
CHANNEL_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.service_config_disable_resolution": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 200,
    "grpc.min_reconnect_backoff_ms": 5000,
    "grpc.max_receive_message_length": 256 << 20,
    "grpc.keepalive_time_ms": 10_000,
    "grpc.http2.max_pings_without_data": 0,
}
AnyPath = str | os.PathLike[str]


def default_token_file() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local/state") / "muster/coordinator/admin.token"


def find_program() -> str:
    """That which came with this package, if it is not the first on the PATH."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    if program := shutil.which("muster", path=os.pathsep.join(folders)):
        return program
    raise Error("the program `muster` is neither beside this Python nor on the PATH; add its folder to the PATH")


class Connection:
    def __init__(
        self, address: str | None, token_file: AnyPath | None, tls_dir: AnyPath | None, patience: float
    ) -> None:
        self._address = address or os.environ.get("MUSTER_ADDR") or "127.0.0.1:7470"
        self._token_file = Path(token_file or os.environ.get("MUSTER_TOKEN_FILE") or default_token_file()).absolute()
        tls_dir = tls_dir or os.environ.get("MUSTER_TLS_DIR")
        self._tls_dir = Path(tls_dir).absolute() if tls_dir else None
        self._patience = patience
        self._token = ""
        self._has_answered = False
        options = list(CHANNEL_OPTIONS.items())
        if self._tls_dir is None:
            self._channel = grpc.insecure_channel(self._address, options)
            return
        try:
            authority = grpc.ssl_channel_credentials((self._tls_dir / "ca.crt").read_bytes())
        except OSError as error:
            raise InvalidError(
                f"cannot open {error.filename}: {error.strerror}; "
                "--tls-dir takes a folder such as DIR/client from `muster tls init DIR`"
            ) from None
        self._channel = grpc.secure_channel(self._address, authority, options)

    def close(self) -> None:
        self._channel.close()

    def _read_token(self) -> str:
        fix = (
            "Start muster-coordinator, which writes admin.token in its state folder, "
            "or name that file with --token-file or MUSTER_TOKEN_FILE"
        )
        try:
            token = self._token_file.read_text("utf-8-sig", "replace").strip()
        except OSError as error:
            kind = UnavailableError if isinstance(error, FileNotFoundError) else Error
            raise kind(f"cannot read the token: cannot open {self._token_file}: {error.strerror}. {fix}") from None
        if not token or not all("!" <= letter <= "~" for letter in token):
            raise Error(
                f"cannot read the token: {self._token_file} does not hold a token, "
                f"which is one word of printable ASCII. {fix}"
            )
        return token

    def _explained(self, failure: Any) -> Error:
        code, message, codes, address = failure.code(), failure.details(), grpc.StatusCode, self._address
        says_so = {codes.UNAVAILABLE: "the coordinator ", codes.RESOURCE_EXHAUSTED: "the token "}
        if code in says_so and message.startswith(says_so[code]):
            return UnavailableError(message)
        if code in (codes.UNAVAILABLE, codes.CANCELLED):
            return UnavailableError(
                f"no coordinator answers at {address}. Start muster-coordinator, or give its address with "
                f"--coordinator or MUSTER_ADDR. One that uses TLS needs --tls-dir or MUSTER_TLS_DIR ({message})"
            )
        if code == codes.DEADLINE_EXCEEDED:
            return UnavailableError(
                f"the coordinator at {address} did not answer in time; check its log and the network"
            )
        if code == codes.UNAUTHENTICATED:
            return Error(
                f"the coordinator at {address} refuses the token in {self._token_file}; "
                "name a live one, such as its admin.token, with --token-file or MUSTER_TOKEN_FILE"
            )
        if code == codes.UNIMPLEMENTED:
            return Error(f"{address} is not a coordinator, or is one of an older release")
        return {codes.INVALID_ARGUMENT: InvalidError, codes.NOT_FOUND: NotFoundError}.get(code, Error)(message)

    def _answers(self, name: str, fields: Json, seconds: float | None) -> Iterator[Json]:
        method = contract.METHODS[name]
        self._token = self._token or self._read_token()
        kind = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        send = kind(f"/muster.v1.ClientService/{name}", None, contract.class_of(method.output_type).FromString)
        request = contract.class_of(method.input_type)(**fields).SerializeToString()
        try:
            answer = send(request, timeout=seconds, metadata=[("authorization", f"Bearer {self._token}")])
            for message in answer if method.server_streaming else [answer]:
                self._has_answered = True
                yield contract.as_json(message)
        except grpc.RpcError as failure:
            raise self._explained(failure) from None

    def call(self, name: str, deadline: float | None = None, **fields: object) -> Any:
        """Rides out an outage until `deadline`, by time.monotonic, or else for as long as its patience lasts."""
        start = time.monotonic()
        deadline = start + self._patience if deadline is None else deadline
        while True:
            try:
                return next(self._answers(name, fields, min(CALL_SECONDS, max(deadline - time.monotonic(), 1))))
            except UnavailableError:
                if time.monotonic() >= min(deadline, math.inf if self._has_answered else start + FIRST_ANSWER_SECONDS):
                    raise
            time.sleep(POLL_SECONDS)

    def watch(self, job: str, after_step: int, after_event_id: int) -> Iterator[Json]:
        """Until the job has ended, through any outage."""
        request: Json = {"job": job, "after_step": after_step, "after_event_id": after_event_id}
        while True:
            ended = False
            try:
                for news in self._answers("WatchJob", request, None):
                    request["after_step"] = news["metrics"][-1]["step"] if news["metrics"] else request["after_step"]
                    request["after_event_id"] = (
                        news["events"][-1]["id"] if news["events"] else request["after_event_id"]
                    )
                    ended = news["job"]["end_time"] > 0
                    yield news
            except UnavailableError:
                ended = False
            if ended:
                return
            time.sleep(POLL_SECONDS)

    def run(self, command: str, flags: Iterable[str], *arguments: str, job_text: str = "", remote: bool = True) -> Any:
        """For what reads job files or models, which the command line alone knows how to do."""
        words = [find_program(), command, "--json", *flags]
        if remote:
            words += [f"--coordinator={self._address}", f"--token-file={self._token_file}"]
            words += [f"--tls-dir={self._tls_dir}"] if self._tls_dir else []
        if remote and self._has_answered:
            # The command line would wait only a few seconds for one that is restarting.
            self.call("ListJobs", limit=1)
        done = subprocess.run([*words, "--", *arguments], input=job_text.encode(), capture_output=True, check=False)
        errors = []
        for line in done.stderr.decode(errors="replace").splitlines():
            if line.startswith("error: "):
                errors.append(line.removeprefix("error: "))
            else:
                print(line, file=sys.stderr)
        if done.returncode != 0:
            message = "\n".join(errors) or f"`muster {command}` ended with status {done.returncode}"
            if message.startswith("no coordinator answers"):
                raise UnavailableError(message)
            raise (InvalidError if done.returncode == 2 else Error)(message)
        return json.loads(done.stdout)


def as_text(value: object) -> str:
    """As JSON, which is YAML too. It takes paths, and the numbers of NumPy."""

    def simpler(other: Any) -> object:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if hasattr(other, "tolist"):
            return other.tolist()
        if hasattr(other, "keys"):
            return dict(other)
        raise TypeError(f"a job cannot hold {other!r:.80}")

    return json.dumps(value, default=simpler, ensure_ascii=False)


def set_flags(changes: Any) -> list[str]:
    return [f"--set={key}={as_text(value)}" for key, value in (changes or {}).items()]


def flags_of(**options: object) -> list[str]:
    """Leaves out those that are None or False."""
    given = {
        name.replace("_", "-"): value for name, value in options.items() if value is not None and value is not False
    }
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
