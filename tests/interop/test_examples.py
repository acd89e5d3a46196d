"""The recipes in examples/ are valid, and their small twins learn."""

import json
from pathlib import Path

import pytest
import yaml
from harness import ROOT, Muster, Run

PRESETS = {"pangu": "pangu-2.6b", "pengcheng": "pengcheng-7b", "hunyuan": "hy-mt2-30b-a3b"}


@pytest.mark.parametrize("recipe", PRESETS)
def test_the_full_recipe_passes_the_check(muster: Muster, tmp_path: Path, recipe: str) -> None:
    # Stand-ins for the files that the user brings.
    job = yaml.safe_load((ROOT / f"examples/{recipe}.yaml").read_text())
    job["model"].pop("from", None)
    job["data"] |= {"train": [str(ROOT / "examples/translations.jsonl")], "tokenizer": "bytes"}
    if "eval" in job["data"]:
        job["data"]["eval"] = job["data"]["train"]
    (tmp_path / "job.json").write_text(json.dumps(job))
    assert PRESETS[recipe] in json.dumps(muster("check", tmp_path / "job.json"))


@pytest.mark.parametrize("recipe", PRESETS)
def test_the_small_twin_learns(muster: Muster, tmp_path: Path, recipe: str) -> None:
    status = muster("run", ROOT / f"examples/{recipe}-small.yaml", "--set", f"output_dir={tmp_path}")
    assert status["state"] == "COMPLETED"
    steps = Run(tmp_path).metrics()
    assert steps[-1]["loss"] < steps[0]["loss"] - 1
