"""One rank's speed beside eager and compiled PyTorch, on a GPU if there is one. It needs no part of the service."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch

from .turns import MIB, Figures, Peer, positive_number, until_steps
from .workload import GPT2_SMALL, REFERENCE, Workload, print_table, spread

WARM_UP_STEPS = 2
PEERS = {"eager": False, "`torch.compile`": True}
CPU_WORKLOADS = {"the reference, fp32": REFERENCE}
GPU_WORKLOADS = CPU_WORKLOADS | {
    "GPT-2 small, bf16": replace(GPT2_SMALL, global_batch=16, micro_batch=8, precision="bf16"),
    "a Llama of 0.5 B, bf16": Workload(
        layers=8, hidden=2048, heads=16, ffn=5632, vocab=32000, seq_len=2048, global_batch=8, precision="bf16"
    ),
}


def take_musters_turn(command: list[str], workload: Workload, steps: int, figures: Figures, log: Path) -> None:
    total, on_cpu = WARM_UP_STEPS + steps, "--device=cpu" in command
    flags = [f"--{name}={value}" for name, value in (asdict(workload) | {"steps": total}).items()]
    with log.open("wb") as output, subprocess.Popen([*command, *flags], stdout=output, stderr=output) as process:

        def check() -> None:
            if process.poll():
                raise ChildProcessError(f"{command[0]} failed:\n{log.read_text()}")

        try:
            rows, peak = until_steps(log, total, check, [process.pid] if on_cpu else [])
        finally:
            process.kill()
    figures.parameters = rows[-1]["parameters"]
    figures.peak_bytes = max(figures.peak_bytes, peak if on_cpu else rows[-1]["peak_bytes"])
    figures.add_turn(workload, rows[WARM_UP_STEPS:])


def compare(name: str, workload: Workload, program: Path, device: str, repeats: int, steps: int) -> list[list[str]]:
    ours, peers = Figures(), {}
    # Graphs that another compiler has cached may not build with this machine's.
    env = {"TORCHINDUCTOR_CACHE_DIR": str(program.parent / "inductor")}
    with tempfile.TemporaryDirectory(prefix="muster-bench-") as folder, contextlib.ExitStack() as stack:
        for index, (peer_name, compiled) in enumerate(PEERS.items()):
            options = {"device": device, "compiled": compiled}
            peer = Peer(Path(folder, f"peer{index}.log"), workload, "one_rank", options, threads=1, env=env)
            stack.callback(peer.close)
            # A machine may lack what the compiler needs, and the other figures are still worth having.
            try:
                peer.warm_up(WARM_UP_STEPS)
                peers[peer_name] = peer
            except (ChildProcessError, TimeoutError) as error:
                print(f"{peer_name} did not run: {error}", file=sys.stderr)
        for _ in range(repeats):
            take_musters_turn([str(program), f"--device={device}"], workload, steps, ours, Path(folder, "muster.log"))
            for peer in peers.values():
                peer.take_turn(steps, sample_memory=device == "cpu")

    def row(side: str, figures: Figures, ratio: str) -> list[str]:
        work = f"{figures.rate * workload.token_flops / 1e9:,.0f}"
        return [side, spread(figures.rates, unit=""), ratio, work, f"{figures.peak_bytes / MIB:,.0f} MiB"]

    table = [[name, "tokens a second", "Muster's ratio", "GFLOP/s", "peak memory"], row("Muster", ours, "")]
    for peer_name in PEERS:
        if peer_name in peers:
            theirs = peers[peer_name].figures
            table.append(row(peer_name, theirs, spread(ours.over(theirs), "×", decimals=2)))
        else:
            table.append([peer_name, "did not run", "", "", ""])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="trainer_steps, built against this Python's PyTorch")
    parser.add_argument("--repeats", type=positive_number, default=3, help="turns of each side (default: %(default)s)")
    parser.add_argument("--steps", type=positive_number, help="timed in a turn (default: 10 on a GPU, 2 on a CPU)")
    parser.add_argument("--tiny", action="store_true", help="runs all of a GPU's models, shrunk, to see that they run")
    arguments = parser.parse_args()
    if not arguments.program.is_file():
        parser.error(f"there is no {arguments.program}; `./run bench-tensor` builds it")
    gpu = torch.cuda.is_available()
    device, steps = "cuda" if gpu else "cpu", arguments.steps or (10 if gpu else 2)

    hardware = torch.cuda.get_device_name() if gpu else "one thread of the CPU"
    memory = "what tensors take on the GPU" if gpu else "the process's private pages"
    print(f"PyTorch {torch.__version__} on {hardware}: the median (range) of the turns. Memory is {memory}.\n")
    for name, workload in (GPU_WORKLOADS if gpu or arguments.tiny else CPU_WORKLOADS).items():
        shape = workload.tiny() if arguments.tiny else workload
        print_table(compare(name, shape, arguments.program.resolve(), device, arguments.repeats, steps))


if __name__ == "__main__":
    main()
