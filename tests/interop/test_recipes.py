"""Muon, z-loss, the experts' bias, batch ramps, WSD and context ranks, against training in plain PyTorch."""

import math
from pathlib import Path

import pytest
import torch
from harness import ROWS, SEQ_LEN, VOCAB, Section, Tensors, Trainer, assert_tensors_match
from plain_model import PlainModel

from tests.cluster.cli import Muster, metrics_file

MODEL: Section = {
    "family": "pengcheng",
    "positions": "rope",
    "activation": "swiglu",
    **{"vocab": VOCAB, "hidden": 24, "layers": 2, "heads": 2, "ffn": 40},
}
MOE: Section = {"experts": 4, "top_k": 2, "ffn": 10, "router": "sigmoid", "shared_experts": 1, "capacity_factor": 0.9}
# With a larger `eps`, the gradients that are zero but for rounding move nothing.
OPTIMIZER: Section = {"lr": 0.01, "min_lr": 0.002, "eps": 1e-3, "weight_decay": 0.1, "clip_norm": 0.5, "decay": "wsd"}
RATES = [0.01, 0.01, 0.01, 0.006]
Z_WEIGHT = 0.05


def orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


class PlainMuon(torch.optim.Optimizer):
    """In its parameters' type. torch.optim.Muon orthogonalises in bf16, which would hide a small fault."""

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight]["momentum"] = 0.95 * self.state[weight].get("momentum", 0) + weight.grad
            update = orthogonalized(weight.grad + 0.95 * momentum) * 0.2 * math.sqrt(max(weight.shape))
            weight -= group["lr"] * (update + group["weight_decay"] * weight)


def test_the_plain_muon_is_pytorchs() -> None:
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(24, 40, requires_grad=True) for _ in range(2))
    settings = {"lr": 0.1, "weight_decay": 0.1}
    optimizers = PlainMuon([ours], settings), torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw", **settings)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 4 * torch.finfo(torch.bfloat16).eps * theirs.norm()


def train_plainly(spec: Section, start: Tensors, text: Path, batches: list[int]) -> tuple[Tensors, list[Section]]:
    weights = {name: tensor.double().requires_grad_() for name, tensor in start.items()}
    is_matrix = {
        name: name.startswith("layers.") and w.dim() == 2 and "router" not in name for name, w in weights.items()
    }
    others = [weight for name, weight in weights.items() if not is_matrix[name]]
    groups = [{"params": [w for w in others if w.dim() == dim], "weight_decay": 0.1 * (dim - 1)} for dim in (1, 2)]
    optimizers = (
        PlainMuon([weight for name, weight in weights.items() if is_matrix[name]], {"weight_decay": 0.1}),
        torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=OPTIMIZER["eps"]),
    )
    rows, steps = torch.tensor(list(text.read_bytes())).view(-1, SEQ_LEN + 1), []
    for batch, rate in zip(rows[: sum(batches)].split(batches), RATES, strict=True):
        logits = PlainModel(spec, weights).logits(batch[:, :-1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        z_loss = logits.logsumexp(-1).square().mean()
        (loss + Z_WEIGHT * z_loss).backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), OPTIMIZER["clip_norm"])
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        steps.append({"loss": loss.item(), "z_loss": z_loss.item(), "grad_norm": norm.item(), "lr": rate})
    return weights, steps


@pytest.mark.parametrize(
    ("spec", "layout"),
    [
        pytest.param(MODEL, {"context": 3, "zero": 3}, id="context"),
        pytest.param(MODEL, {"data": 2, "tensor": 2, "zero": 1}, id="tensor"),
        pytest.param(MODEL | {"moe": MOE}, {"context": 2, "expert": 2, "pipeline": 2}, id="experts"),
    ],
)
def test_a_whole_recipe(trainer: Trainer, tmp_path: Path, spec: Section, layout: Section) -> None:
    stirred, batches = trainer.stir(spec), [2, 3, ROWS, ROWS]
    length = {"steps": None, "tokens": (sum(batches) - 1) * SEQ_LEN}
    train = length | {"z_loss": Z_WEIGHT, "batch_ramp": {"from": 2, "steps": 2}}
    optimizer = OPTIMIZER | {"type": "muon", "cooldown_steps": 2, "warmup_steps": 0, "beta2": 0.95}
    run = trainer.run("job", model={"from": stirred.folder}, train=train, optimizer=optimizer, parallel=layout)

    start = stirred.weights()
    expected, steps = train_plainly(spec, start, tmp_path / "text.txt", batches)
    assert [row["tokens"] for row in run.metrics()] == [rows * SEQ_LEN for rows in batches]
    for row, step in zip(run.metrics(), steps, strict=True):
        assert {key: row[key] for key in step} == pytest.approx(step, rel=1e-4)
    assert_tensors_match(
        {name: weight - start[name] for name, weight in run.weights().items()},
        {name: weight.detach() - start[name] for name, weight in expected.items()},
    )


def test_the_bias_follows_the_counts_and_evens_the_load(trainer: Trainer) -> None:
    def train(rate: float) -> tuple[torch.Tensor, torch.Tensor]:
        moe = {"experts": 8, "top_k": 2, "ffn": 8, "dense_layers": 0, "bias_update_rate": rate}
        model = {"family": "hy_v3", "hidden": 16, "layers": 1, "heads": 2, "init_std": 0.2, "moe": moe}
        layout = {"data": 2, "context": 2, "expert": 2, "zero": 1}
        run = trainer.run(f"{rate}", model=model, train={"steps": 64}, optimizer={"lr": 1e-4}, parallel=layout)
        (bias,) = (tensor for name, tensor in run.weights().items() if name.endswith("selection_bias"))
        return torch.tensor([row["expert_tokens"] for row in run.metrics()]).double(), bias

    def overload(counts: torch.Tensor) -> float:
        """Of the busiest expert, in the last epoch."""
        return float(counts[-8:].sum(0).max() / counts[-8:].sum(0).mean() - 1)

    (uneven, still), (counts, bias) = train(0), train(2**-8)
    assert not still.any()
    assert bias.tolist() == ((counts.mean(1, keepdim=True) - counts).sign().sum(0) * 2**-8).tolist()
    assert overload(counts) < overload(uneven) / 3


def test_wsd_is_extended_or_cooled_down_from_a_checkpoint(muster: Muster, trainer: Trainer, tmp_path: Path) -> None:
    def train(name: str, steps: int) -> Path:
        optimizer = OPTIMIZER | {"cooldown_steps": 4, "warmup_steps": 1}
        keep = {"every": 4, "keep": 9}
        return trainer.run(name, model=MODEL, train={"steps": steps}, optimizer=optimizer, checkpoint=keep).folder

    def fork(name: str, parent: Path, steps: int) -> list[Section]:
        (checkpoint,) = parent.glob("checkpoints/step-00000004-*")
        changes = (f"fork_from={checkpoint}", f"output_dir={tmp_path / name}", f"train.steps={steps}")
        muster("run", tmp_path / "short.json", *(word for change in changes for word in ("--set", change)))
        return curve(tmp_path / name)

    def curve(folder: Path) -> list[Section]:
        return [{key: row[key] for key in ("step", "loss", "lr")} for row in metrics_file(folder) if row["step"] > 4]

    short, long = train("short", 8), train("long", 12)
    assert [row["lr"] for row in curve(long)] == pytest.approx([0.01] * 5 + [0.008, 0.006, 0.004])
    assert fork("cooled", long, 8) == curve(short)
    assert fork("extended", short, 12) == curve(long)
