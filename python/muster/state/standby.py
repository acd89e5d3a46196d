"""A process that has imported PyTorch and done nothing else, from which each later run of a script is forked.

It runs as a file, with the script's own interpreter, flags and environment, and imports nothing of this package. For
each run its supervisor sends the environment, and gets the id of a new process that it has adopted by then.
"""

import os
import sys
from typing import Any

# Where a script has used them. The optimizers import the second.
WORTH_IMPORTING = (
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "numpy.random",
)
# No import reads these, which may differ from one run to the next.
OF_ONE_RUN = ("MASTER_", "GROUP_", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")
# A script may also set these, as do the imports themselves.
HARMLESS = (
    *OF_ONE_RUN,
    *("ACCELERATE_", "HF_", "MLFLOW_", "TOKENIZERS_", "TRANSFORMERS_", "WANDB_", "_"),
    *("CUBLAS_WORKSPACE_CONFIG", "CUDA_MODULE_LOADING", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "NCCL_"),
    *("LC_CTYPE", "PYTHONHASHSEED", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"),
)
PR_SET_PDEATHSIG = 1
PORT_WAIT_SECONDS = 2


class UnsuitedError(Exception):
    """A fork would not behave as a fresh process."""


def first_environment() -> dict[str, str]:
    with open("/proc/self/environ", "rb") as file:
        return parse_environment(file.read())


def parse_environment(block: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in block.split(b"\0") if entry)
    return {name: value for name, _, value in pairs}


def split_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """The interpreter's flags, and what follows them."""
    count = 0
    while count < len(words) and words[count].startswith("-") and words[count] != "-m":
        flag = words[count]
        if flag[1:2] not in ("W", "X") and not (flag[1:] and set(flag[1:]) <= set("BEIOPSbqsu")):
            raise UnsuitedError(f"Python is run with {flag}")
        count += 2 if flag in ("-W", "-X") else 1
    if count == len(words) or not (words[count] == "-m" or words[count].endswith(".py")):
        raise UnsuitedError("the script is neither a .py file nor a module")
    return words[:count], words[count:]


def command() -> list[str]:
    """That of a standby for the script which calls this."""
    before = first_environment()
    for name in sorted(before.keys() | os.environ.keys()):
        if before.get(name) != os.environ.get(name) and not name.startswith(HARMLESS):
            raise UnsuitedError(f"the script sets {name}, which an import may read; set it in the job's `env`")
    modules = ",".join(name for name in WORTH_IMPORTING if name in sys.modules)
    flags = split_arguments(sys.orig_argv[1:])[0]
    return [sys.executable, *flags, __file__, modules, str(sys.modules["torch"].__file__), *sys.orig_argv]


def load(modules: list[str], torch_file: str) -> None:
    for name in modules:
        __import__(name)
    if sys.modules["torch"].__file__ != torch_file:
        raise UnsuitedError("the script finds another PyTorch")
    for descriptor in os.listdir("/proc/self/fd"):
        if os.path.realpath(f"/proc/self/fd/{descriptor}").startswith("/dev/nvidia"):
            raise UnsuitedError("importing PyTorch starts CUDA, which a fork cannot use")


def fork_orphan() -> int:
    """Returns 0 in the new process, which is then the supervisor's child."""
    reader, writer = os.pipe()
    middle = os.fork()
    if middle == 0:
        middle = os.getpid()
        if (orphan := os.fork()) != 0:
            os.write(writer, str(orphan).encode())
            os._exit(0)
        while os.getppid() == middle:
            os.sched_yield()
        answer = b"0"
    else:
        os.waitpid(middle, 0)
        os.set_blocking(reader, False)
        answer = os.read(reader, 16)
    os.close(reader)
    os.close(writer)
    return int(answer)


def serve(link: int) -> dict[str, str]:
    """Returns in each new process, with what to change in its environment."""
    own = first_environment()
    while True:
        block = b""
        while not block.endswith(b"\0\0"):
            block += os.read(link, 1 << 16) or sys.exit(0)
        # The supervisor has set PWD to the copy of the job's files.
        changes = {
            name: new for name, new in parse_environment(block).items() if name != "PWD" and own.get(name) != new
        }
        for name in changes:
            if not name.startswith(OF_ONE_RUN):
                raise UnsuitedError(f"{name} has changed")
        if (orphan := fork_orphan()) == 0:
            os.close(link)
            return changes
        os.write(link, str(orphan).encode())


def hasten_rendezvous() -> None:
    """Forks start at the same moment. A rank that finds rank 0 not yet listening would try again only after half a
    second or more, so each waits for the port first."""
    import socket
    import time

    module: Any = sys.modules.get("torch.distributed.rendezvous")
    connect = getattr(module, "_create_c10d_store", None)
    if connect is None:
        return

    def connect_when_open(hostname: str, port: int, rank: int, *rest: Any, **named: Any) -> Any:
        deadline = time.monotonic() + PORT_WAIT_SECONDS
        while rank != 0 and time.monotonic() < deadline:
            try:
                socket.create_connection((hostname, port), PORT_WAIT_SECONDS).close()
                break
            except OSError:
                time.sleep(0.003)
        return connect(hostname, port, rank, *rest, **named)

    module._create_c10d_store = connect_when_open


def become_fresh() -> None:
    import ctypes
    import signal

    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python itself seeds `random` anew after a fork.
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def run(words: list[str]) -> None:
    """As the interpreter does."""
    import builtins
    import importlib.machinery
    import runpy

    importlib.invalidate_caches()
    sys.modules["_muster_standby"] = sys.modules["__main__"]
    script = sys.modules["__main__"] = type(sys)("__main__")
    vars(script).update(__builtins__=builtins, __annotations__={})
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
        return
    sys.argv = words
    file = os.path.join(os.getcwd(), words[0])
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    vars(script).update(__file__=file, __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(file), file), vars(script))


def main() -> None:
    import gc

    modules, torch_file, *sys.orig_argv, link = sys.argv[1:]
    words = split_arguments(sys.orig_argv[1:])[1]
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = os.getcwd() if words[0] == "-m" else os.path.dirname(os.path.realpath(words[0]))
    try:
        load(modules.split(","), torch_file)
        hasten_rendezvous()
        # Otherwise each run's first collection would copy every page that the imports have filled.
        gc.freeze()
        os.environ.update(serve(int(link)))
    except UnsuitedError as error:
        sys.exit(f"muster.State: a restart will import PyTorch anew, since {error}")
    become_fresh()
    run(words)


if __name__ == "__main__":
    main()
