"""A published model is fine-tuned on chats at pipeline 2, loses a worker, and goes back to transformers."""

import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .cli import ROOT, nodes
from .cluster import Cluster
from .hub import download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = Path(os.environ.get("MUSTER_TEST_CHATS", ROOT / "examples/translations.jsonl"))


def test_a_fine_tune_survives_a_killed_worker_and_loads_in_transformers(tmp_path: Path) -> None:
    folder = download(MODEL)
    spec = {
        "model": {"from": str(folder)},
        "data": {"train": [str(CHATS)], "eval": [str(CHATS)], "seq_len": 128},
        "train": {"steps": 6, "global_batch": 2, "micro_batch": 1},
        "optimizer": {"lr": 5e-5},
        "eval": {"max_rows": 4},
        "parallel": {"pipeline": 2},
        "recovery": {"snapshot_every": 2},
        "resources": {"device": "cpu"},
    }
    with Cluster(tmp_path) as cluster:
        cluster.start_workers("a", "b", "spare")
        job = cluster.submit(spec, paced=False)
        cluster.kill(nodes(job.until_snapshot())[1])
        status = cluster.finish(job)
        assert [(one["cause"], one["restored_from"]) for one in status["incidents"]] == [("node_lost", "snapshot")]
        scored = ("--data", CHATS, "--seq-len", 128, "--set", "eval.max_rows=4")
        assert job("metrics")[-1]["eval_loss"] < cluster.muster("eval", folder, *scored)["loss"]
        cluster.muster("export", status["output_dir"], "--to", tmp_path / "export")
        sample = cluster.muster("generate", status["output_dir"], "--prompt", "Good morning", "--max-tokens", 5)

    tuned, notes = AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", dtype=torch.float32, output_loading_info=True
    )
    assert not any(notes.values())
    prompt = AutoTokenizer.from_pretrained(tmp_path / "export")("Good morning", return_tensors="pt")
    expected = tuned.generate(**prompt, do_sample=False, max_new_tokens=5)[0, prompt.input_ids.shape[1] :].tolist()
    assert sample["samples"][0]["tokens"] == [token for token in expected if token != tuned.config.eos_token_id]
