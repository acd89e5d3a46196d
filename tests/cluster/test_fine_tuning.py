"""A published model is fine-tuned on chats at pipeline 2, loses a worker, and goes back to transformers and PEFT."""

import json
from pathlib import Path
from typing import Any

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .cli import ROOT, nodes
from .cluster import Cluster
from .hub import download
from .undisturbed import Outcome

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = ROOT / "examples/translations.jsonl"
BATCH = 2


def loss_of_first_chats(model: Any, tokenizer: Any) -> float:
    losses = []
    for line in CHATS.read_text().splitlines()[:BATCH]:
        chat = json.loads(line)["messages"]
        start = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])
        # The last token is the newline after the end of the turn.
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])
        logits = model(ids[None, :-1]).logits[0, start - 1 :]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none"))
    return float(torch.cat(losses).mean().item())


@torch.no_grad()
def test_a_fine_tune_survives_a_killed_worker_and_loads_in_peft(tmp_path: Path) -> None:
    folder = download(MODEL)
    spec = {
        "model": {"from": str(folder)},
        "lora": {"dropout": 0.05},
        "data": {"train": [str(CHATS)], "eval": [str(CHATS)], "shuffle": False},
        "train": {"steps": 6, "global_batch": BATCH, "micro_batch": 1},
        "eval": {"max_rows": BATCH},
        "parallel": {"pipeline": 2},
        "recovery": {"snapshot_every": 2},
        "resources": {"device": "cpu"},
    }
    with Cluster(tmp_path) as cluster:
        cluster.start_workers("a", "b", "spare")
        expected = Outcome.of(cluster.finish(cluster.submit(spec, "undisturbed", paced=False)))
        job = cluster.submit(spec, paced=False)
        cluster.kill(nodes(job.until_snapshot())[1])
        status = cluster.finish(job)
        assert [(one["cause"], one["restored_from"]) for one in status["incidents"]] == [("node_lost", "snapshot")]
        Outcome.of(status).assert_same(expected)
        cluster.muster("export", status["output_dir"], "--to", tmp_path / "adapter", "--adapter")
        question = "What is the capital of France?"
        [sample] = cluster.muster("generate", tmp_path / "adapter", "--chat", "--prompt", question)["samples"]

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    before = loss_of_first_chats(model, tokenizer)
    assert expected.rows[0]["loss"] == pytest.approx(before, rel=1e-4)
    after = loss_of_first_chats(peft.PeftModel.from_pretrained(model, tmp_path / "adapter"), tokenizer)
    assert status["eval_loss"] == pytest.approx(after, rel=1e-4)
    assert after < before
    assert ("Paris" in sample["text"], sample["stopped_by"]) == (True, "end_token")
