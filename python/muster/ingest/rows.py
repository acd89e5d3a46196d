"""`muster-ingest rows`, which the engine runs while it checks or prepares data.

`rows read FORMAT COLUMN` unpacks the file on its standard input, and writes a table as JSONL. If the file is at fault,
it says why on standard error and exits with status 65.

`rows render` reads a line of settings, and then batches of lines, each ended by an empty one. It answers the settings
and every line with a line of JSON, which holds "error" if the line is at fault. A line is a row, or
["prompt", MESSAGES], or ["stops"].
"""

import contextlib
import ctypes
import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from muster.ingest.refusal import Refusal

# Of CPU time, for one row or one block of a file. worker/engine/data/ingest_process.cc names the same number.
DEADLINE_SECONDS = 10
RENDER_MEMORY_GIB = 1
READ_MEMORY_GIB = 2
PR_SET_PDEATHSIG = 1


def lower_limit(kind: int, most: int) -> None:
    soft, _ = resource.getrlimit(kind)
    most = most if soft == resource.RLIM_INFINITY else min(most, soft)
    resource.setrlimit(kind, (most, most))


def restart_deadline() -> None:
    """SIGPROF has no handler, so it also ends a loop inside one call of C."""
    signal.setitimer(signal.ITIMER_PROF, DEADLINE_SECONDS)


def send(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def read(form: str, column: str) -> None:
    from muster.ingest.tables import read_file

    lower_limit(resource.RLIMIT_DATA, READ_MEMORY_GIB << 30)
    try:
        restart_deadline()
        for block in read_file(sys.stdin.buffer, form, column):
            send(block)
            restart_deadline()
    except (Refusal, MemoryError) as error:
        too_large = f"reading it takes more than {READ_MEMORY_GIB} GiB of memory; write it with shorter rows"
        print(error if isinstance(error, Refusal) else too_large, file=sys.stderr)
        sys.exit(os.EX_DATAERR)


def answer(work: Callable[..., dict[str, Any]], *arguments: Any) -> None:
    restart_deadline()
    try:
        reply = json.dumps(work(*arguments), ensure_ascii=False).encode()
    except Refusal as error:
        reply = json.dumps({"error": str(error).encode(errors="replace").decode()}).encode()
    except UnicodeEncodeError:
        reply = b'{"error": "its text has half of a surrogate pair; fix or remove the row"}'
    except MemoryError:
        reply = b'{"error": "the chat template takes more than %d GiB of memory; fix it"}' % RENDER_MEMORY_GIB
    send(reply + b"\n")


def render() -> None:
    from muster.ingest.renderer import Renderer

    lower_limit(resource.RLIMIT_DATA, RENDER_MEMORY_GIB << 30)
    # Should a template ever get out of Jinja's sandbox, it finds a process that can open no file and no socket.
    lower_limit(resource.RLIMIT_NOFILE, 0)
    renderers: list[Renderer] = []

    def start(line: bytes) -> dict[str, Any]:
        renderers.append(Renderer(**json.loads(line)))
        return {"unread_variables": renderers[0].unread_variables()}

    def serve(line: bytes) -> dict[str, Any]:
        request = json.loads(line)
        if isinstance(request, dict):
            return renderers[0].render_row(request)
        return renderers[0].render_prompt(request[1]) if request[0] == "prompt" else renderers[0].list_stops()

    lines = iter(sys.stdin.buffer)
    answer(start, next(lines, b"{}"))
    # A batch is read whole first, since the engine reads nothing until it has written all of it.
    while batch := list(iter(lambda: next(lines, b"\n"), b"\n")):
        for line in batch:
            answer(serve, line)


def main(arguments: list[str]) -> None:
    # A parent that died before this shows as the end of the input, or as a broken pipe.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    lower_limit(resource.RLIMIT_CORE, 0)
    # It gets none of the descriptors that the engine itself inherited.
    os.closerange(3, max(int(path.name) for path in Path("/proc/self/fd").iterdir()) + 1)
    # Nothing here needs threads or pyarrow's own allocator, whose reserves would count against the memory cap.
    os.environ.update(ARROW_DEFAULT_MEMORY_POOL="system", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with contextlib.suppress(BrokenPipeError):
        read(*arguments[1:]) if arguments[0] == "read" else render()
