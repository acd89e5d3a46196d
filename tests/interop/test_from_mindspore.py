"""tools/from_mindspore.py, on files that MindSpore itself wrote."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import DEADLINE_SECONDS, Section, Tensors, assert_logits_match, engine_logits
from plain_model import PlainModel

from tests.cluster.cli import ROOT, Muster

PYTHON = os.environ.get("MUSTER_MINDSPORE_PYTHON", "")
pytestmark = pytest.mark.skipif(not PYTHON, reason="MUSTER_MINDSPORE_PYTHON does not name a Python with MindSpore")

HIDDEN, FFN, VOCAB, POSITIONS, LAYERS, HEADS = 12, 20, 31, 9, 3, 2
RECORDS = [[[9, 9, 9, 9]], [[1, 2, 70000, 4], [5, 6, 7, 8], [3, 3, 0, 0]], [[11, 12, 13, 14]]]
MODELS: dict[str, Section] = {
    "pangu": {"positions": "learned", "activation": "fast_gelu", "final_norm": "before_top_query"},
    "pengcheng": {"positions": "rope", "activation": "swiglu"},
}


def random_model(family: str) -> tuple[Tensors, Tensors]:
    """The same weights as Muster holds them, and as the trainer does. fp16 holds each exactly."""
    generator = torch.Generator().manual_seed(0)
    ours: Tensors = {}

    def draw(name: str, *shape: int) -> torch.Tensor:
        ours[name] = (0.4 * torch.randn(shape, generator=generator)).half().float()
        return ours[name]

    def norm(name: str, their_name: str) -> Tensors:
        return {
            f"{their_name}.gamma": draw(f"{name}.weight", HIDDEN),
            f"{their_name}.beta": draw(f"{name}.bias", HIDDEN),
        }

    def linear(names: list[str], their_name: str, outputs: int, inputs: int) -> Tensors:
        weight = torch.cat([draw(f"{name}.weight", outputs, inputs) for name in names])
        bias = torch.cat([draw(f"{name}.bias", outputs) for name in names])
        return {f"{their_name}.weight": weight if "dense" in their_name else weight.T, f"{their_name}.bias": bias}

    theirs = {"embedding.word_embedding.embedding_table": draw("embedding.weight", VOCAB, HIDDEN)}
    theirs |= norm("final_norm", "layernorm")
    if family == "pangu":
        theirs["embedding.position_embedding.embedding_table"] = draw("positions.weight", POSITIONS, HIDDEN)
        theirs["top_query_embedding.embedding_table"] = draw("top_query.weight", POSITIONS, HIDDEN)
    for layer in range(LAYERS):
        our, their = f"layers.{layer}", "top_query_layer" if family == "pangu" and layer == 2 else f"blocks.{layer}"
        theirs |= norm(f"{our}.attention_norm", f"{their}.layernorm1") | norm(f"{our}.mlp_norm", f"{their}.layernorm2")
        for part, their_part in {"q": "dense1", "k": "dense2", "v": "dense3", "out": "projection"}.items():
            theirs |= linear([f"{our}.attention.{part}"], f"{their}.attention.{their_part}", HIDDEN, HIDDEN)
        widening = [f"{our}.mlp.up"] if family == "pangu" else [f"{our}.mlp.gate", f"{our}.mlp.up"]
        theirs |= linear(widening, f"{their}.output.mapping", FFN, HIDDEN)
        theirs |= linear([f"{our}.mlp.down"], f"{their}.output.projection", HIDDEN, FFN)
    return ours, {f"backbone.{name}": tensor for name, tensor in theirs.items()}


@pytest.fixture(scope="module")
def files(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("mindspore")
    pangu, pengcheng = random_model("pangu")[1], random_model("pengcheng")[1]
    checkpoints = {
        "pangu": pangu | {f"adam_m.{name}": tensor * 0 for name, tensor in pangu.items()},
        "pengcheng": {name: tensor.half() for name, tensor in pengcheng.items()},
        "shard": {name: tensor.chunk(2)[0] if "dense" in name else tensor for name, tensor in pengcheng.items()},
    }
    for name, tensors in checkpoints.items():
        arrays = {key: tensor.contiguous().numpy() for key, tensor in tensors.items()}
        np.savez(folder / name, allow_pickle=False, **arrays)
    (folder / "records.json").write_text(json.dumps(RECORDS))
    writer = Path(__file__).with_name("mindspore_files.py")
    subprocess.run([PYTHON, writer, folder], cwd=folder, timeout=DEADLINE_SECONDS, check=True)
    return folder


def convert(folder: Path, *arguments: object, status: int = 0) -> str:
    command = [PYTHON, str(ROOT / "tools/from_mindspore.py"), *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=DEADLINE_SECONDS, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("family", MODELS)
def test_converted_weights_give_the_same_logits(files: Path, tmp_path: Path, family: str) -> None:
    flags = ["--final-norm", "before_top_query", "--activation", "fast_gelu"] if family == "pangu" else []
    sizes = ["--heads", HEADS, "--vocab", VOCAB]
    convert(tmp_path, "weights", files / f"{family}.ckpt", "--to", "model", "--family", family, *sizes, *flags)
    plain = PlainModel(MODELS[family] | {"family": family, "layers": LAYERS, "heads": HEADS}, random_model(family)[0])
    tokens = torch.tensor([3, 30, 0, 7, 7, 19, 2])
    assert_logits_match(engine_logits(tmp_path / "model", tokens), plain.logits(tokens[None])[0])


def test_a_shard_is_refused(files: Path, tmp_path: Path) -> None:
    flags = ["--to", "model", "--family", "pengcheng", "--heads", HEADS, "--vocab", VOCAB]
    assert "one rank's shard" in convert(tmp_path, "weights", files / "shard.ckpt", *flags, status=2)
    assert not list(tmp_path.iterdir())


def test_converted_records_are_the_jobs_rows(files: Path, muster: Muster, tmp_path: Path) -> None:
    arguments = ("data", files / "mindrecord", "--to", "corpus", "--skip-files", 1, "--pad-id", 0)
    assert "Left out 1 records" in convert(tmp_path, *arguments)
    assert "corpus.bin exists" in convert(tmp_path, *arguments, status=2)
    job = {
        "model": {"layers": 1, "hidden": 8, "heads": 2, "vocab": 70001},
        "data": {"train": ["corpus"], "seq_len": 3, "shuffle": False},
        "train": {"steps": 1, "global_batch": 3},
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    samples = muster("data", "show", tmp_path / "job.json", "--step", 1)["samples"]
    assert [sample["tokens"][:1] + sample["labels"] for sample in samples] == [*RECORDS[1][:2], *RECORDS[2]]
