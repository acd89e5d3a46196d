"""For `muster selftest`: trains a job's model in PyTorch on one device, and prints a line for each way of doing so."""

import argparse
import gc
import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from .models import Model, make_optimizer, mean_loss
from .shape import Shape

UNTIMED_STEPS = 2
# The peers that need more than PyTorch.
PACKAGES = {"transformers": "transformers", "PEFT": "peft"}

LossOf = Callable[[Tensor, Tensor], Tensor]


def compile_by_block(model: Model) -> LossOf:
    """As torchtitan does. Blocks of one kind share their code, so it takes no longer for many than for two."""
    body, ending = model.layers[:-2], model.layers[-2:]
    for block in body[1:]:
        block.compile()
    score = torch.compile(lambda x, labels: mean_loss(ending(x), labels))

    def loss_of(tokens: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=model.bf16):
            loss: Tensor = score(body(tokens), labels)
            return loss

    return loss_of


def tokens_per_second(peer: str, shape: Shape, text: Tensor, steps: int) -> float:
    with torch.device(text.device):
        model = Model(shape, from_transformers=peer in PACKAGES)
    loss_of = compile_by_block(model) if peer == "compiled PyTorch" else model
    optimizer = make_optimizer(model)
    rows = text.unfold(0, shape.seq_len + 1, shape.seq_len)
    seconds = []
    for _ in range(UNTIMED_STEPS + steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        picks = torch.randint(len(rows), (shape.global_batch,), device=text.device)
        for chosen in rows[picks].split(shape.micro_batch):
            loss = loss_of(chosen[:, :-1].contiguous(), chosen[:, 1:].contiguous())
            (loss * len(chosen) / shape.global_batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        # On a GPU, reading the norm also waits for the update.
        if not norm.isfinite():
            raise ArithmeticError("a gradient was not finite")
        seconds.append(time.perf_counter() - start)
    return shape.tokens_a_step / statistics.median(seconds[UNTIMED_STEPS:])


def describe(peer: str, shape: Shape, text: Tensor, steps: int, musters_rate: float) -> str:
    if peer in PACKAGES and importlib.util.find_spec(PACKAGES[peer]) is None:
        return f"not installed; to compare with it, pip install {PACKAGES[peer]}"
    if text.is_cuda:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        rate = tokens_per_second(peer, shape, text, steps)
    except Exception as error:
        # A machine may lack what the compiler needs, and the other figures are still worth having.
        first_line = str(error).strip().partition("\n")[0]
        return f"did not run: {type(error).__name__}: {first_line}"
    memory = f", and {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB at the peak" if text.is_cuda else ""
    return f"{rate:,.0f} tokens/s{memory}; Muster has {musters_rate / rate:.2f} times its speed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=json.loads, help="a resolved job on one text, with the `bytes` tokenizer")
    parser.add_argument("steps", type=int, help="how many to time")
    parser.add_argument("musters_rate", type=float, help="in tokens a second")
    arguments = parser.parse_args()
    spec, shape = arguments.spec, Shape.of_job(arguments.spec)
    torch.set_num_threads(spec["resources"]["threads_per_rank"])
    text = torch.tensor(list(Path(spec["data"]["train"][0]).read_bytes()), device=spec["resources"]["device"])
    # The compiler comes last, since it may use up the time.
    peers = ["eager PyTorch", *(["transformers"] if shape.family == "hy_v3" else []), "compiled PyTorch"]
    for peer in ["PEFT"] if shape.lora_rank else peers:
        print(f"{peer}: {describe(peer, shape, text, arguments.steps, arguments.musters_rate)}", flush=True)


if __name__ == "__main__":
    main()
