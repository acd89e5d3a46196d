"""The recipes in examples/ are valid. The cluster tests train their small twins."""

import json
from pathlib import Path

import pytest
import yaml

from tests.cluster.cli import ROOT, Muster

PRESETS = {
    "modern": "hy_v3",
    "pangu": "pangu-2.6b",
    "pengcheng": "pengcheng-7b",
    "hunyuan": "hy-mt2-30b-a3b",
    "hunyuan-lora": "hy-mt2-30b-a3b",
    "hunyuan-dense": "hy-mt2-1.8b",
    "hunyuan-dense-lora": "hy-mt2-1.8b",
}


@pytest.mark.parametrize("recipe", PRESETS)
def test_the_full_recipe_passes_the_check(muster: Muster, tmp_path: Path, recipe: str) -> None:
    # Stand-ins for the files that the user brings.
    job = yaml.safe_load((ROOT / f"examples/{recipe}.yaml").read_text())
    job["model"].pop("from", None)
    job["data"] |= {"train": [str(ROOT / "examples/translations.jsonl")], "tokenizer": "bytes"}
    job["data"].pop("chat", None)
    if "eval" in job["data"]:
        job["data"]["eval"] = job["data"]["train"]
    (tmp_path / "job.json").write_text(json.dumps(job))
    assert PRESETS[recipe] in json.dumps(muster("check", tmp_path / "job.json"))
