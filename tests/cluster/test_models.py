"""verify, eval, generate and the example recipes."""

import json
from pathlib import Path

import pytest

from .cli import ROOT, Muster, metrics_file
from .specs import STEPS, Json, tiny_job, world_size, write_job
from .undisturbed import Undisturbed

EVALUATED: Json = {"data": {"eval": ["eval.txt"]}, "eval": {"every": 40}}


@pytest.mark.parametrize("layout", [{"data": 2}, {"pipeline": 2}, {"pipeline": 3}, {"data": 2, "pipeline": 2}], ids=str)
def test_a_layout_matches_one_process(muster: Muster, tmp_path: Path, layout: Json) -> None:
    spec = tiny_job(parallel=layout, model={"layers": 4, "tie_embeddings": True}, train={"global_batch": 7})
    result = muster("verify", write_job(tmp_path, "job", spec))
    assert (result["matches"], result["ranks"], len(result["steps"])) == (True, world_size(spec), 3)
    for step in result["steps"]:
        assert step["loss"] == pytest.approx(step["reference_loss"], rel=1e-4)
        assert step["grad_norm"] == pytest.approx(step["reference_grad_norm"], rel=1e-4)
    assert len(result["gradients"]) > 4 * 4
    for gradient in result["gradients"]:
        assert gradient["norm"] > 0
        assert gradient["difference"] <= 1e-5 * gradient["norm"] + 1e-7 * result["steps"][0]["reference_grad_norm"]


def test_verify_ends_with_status_one_on_a_mismatch(muster: Muster, tmp_path: Path) -> None:
    # At this rate training is chaotic, so the layouts' different rounding grows into a real difference.
    spec = tiny_job(parallel={"tensor": 2}, optimizer={"lr": 1, "min_lr": 1})
    done = muster.run("verify", write_job(tmp_path, "job", spec), "--steps", 40, "--json", status=1)
    result = json.loads(done.stdout)
    assert not result["matches"]
    assert result["largest_norm_difference"] > result["allowed_step_difference"]
    assert "does not match one process" in done.stderr


def test_every_kind_of_key_reaches_the_engine(muster: Muster, tmp_path: Path) -> None:
    layout = {"tensor": 2, "pipeline": 2, "schedule": "interleaved", "micro_batch_pieces": 3}
    low = {"precision": "bf16", "softmax_precision": "bf16", "recompute": "selective"}
    assert muster("verify", write_job(tmp_path, "low", tiny_job(parallel=layout, train=low, model={"layers": 5})))[
        "matches"
    ]

    rate = {"lr": 1e-2, "min_lr": 2e-3, "warmup_steps": 2, "decay": "polynomial", "power": 2}
    done = muster("run", write_job(tmp_path, "rate", tiny_job(optimizer=rate, train={"steps": 6})))
    assert [row["lr"] for row in metrics_file(done["output_dir"])] == pytest.approx(
        [0, 5e-3, 1e-2, 6.5e-3, 4e-3, 2.5e-3]
    )


def test_plan_lists_layouts_and_draws_the_schedule(muster: Muster, tmp_path: Path) -> None:
    file = write_job(tmp_path, "job", tiny_job(parallel={"pipeline": 2, "schedule": "1f1b"}))
    plan = muster("plan", file, "--nodes", 2, "--slots", 2, "--memory", "1GiB", "--top", 3, "--draw")
    assert [layout["fits"] for layout in plan["layouts"]] == [True] * 3
    assert plan["schedule"]["lines"][1].split() == [".", "F0", "B0", "--", "F1", "B1", "--"]
    assert plan["schedule"]["bubble"] == pytest.approx(plan["given"]["bubble"])
    assert "no layout fits" in muster.run("plan", file, "--slots", 1, "--memory", "0.01MiB", status=1).stderr
    assert "80GiB" in muster.run("plan", file, "--slots", 1, "--memory", "80", status=2).stderr


def test_evaluation_leaves_training_alone_and_agrees_everywhere(muster: Muster, undisturbed: Undisturbed) -> None:
    plain = undisturbed(tiny_job(parallel={"data": 2}))
    data = undisturbed(tiny_job(parallel={"data": 2}, **EVALUATED))
    pipeline = undisturbed(tiny_job(parallel={"pipeline": 2}, **EVALUATED))
    assert data.digest == plain.digest
    losses = {row["step"]: row["eval_loss"] for row in data.rows if "eval_loss" in row}
    assert list(losses) == [40, 80, STEPS]
    assert {step: pipeline.rows[step - 1]["eval_loss"] for step in losses} == pytest.approx(losses, rel=1e-4)

    text = data.output_dir.parents[1] / "eval.txt"
    offline = muster("eval", data.output_dir, "--data", text)
    assert offline["loss"] == pytest.approx(losses[STEPS], rel=1e-5)
    assert offline["perplexity"] == pytest.approx(data.rows[-1]["eval_perplexity"], rel=1e-4)
    assert text.stat().st_size - offline["rows"] <= offline["tokens"] <= text.stat().st_size


def test_eval_uses_the_threads_that_it_is_given(muster: Muster, undisturbed: Undisturbed) -> None:
    trained = undisturbed(tiny_job(parallel={"data": 2})).output_dir
    # OpenMP then prints a line for each thread of a new team.
    muster.env |= {"OMP_DISPLAY_AFFINITY": "true", "OMP_AFFINITY_FORMAT": "one of %N threads"}
    done = muster.run(
        "eval", trained, "--data", trained.parents[1] / "eval.txt", "--set", "resources.threads_per_rank=5"
    )
    assert "one of 5 threads" in done.stdout + done.stderr


def test_generation_repeats_by_seed(muster: Muster, undisturbed: Undisturbed) -> None:
    trained = undisturbed(tiny_job(parallel={"data": 2})).output_dir

    def sample(seed: int) -> Json:
        result: Json = muster("generate", trained, "--prompt", "the ", "--max-tokens", 24, "--seed", seed)
        return result

    first = sample(1)
    assert first == sample(1)
    assert first != sample(2)
    assert first["samples"][0]["prompt_tokens"] == list(b"the ")
    assert len(first["samples"][0]["tokens"]) == 24


def test_generation_takes_prompts_penalties_and_an_end_token(
    muster: Muster, undisturbed: Undisturbed, tmp_path: Path
) -> None:
    trained = undisturbed(tiny_job(parallel={"data": 2})).output_dir
    (tmp_path / "prompts.txt").write_text("the\n\nsea\n")
    flags = ("--prompt-file", tmp_path / "prompts.txt", "--max-tokens", 10, "--presence-penalty", 100)
    first, second = muster("generate", trained, *flags)["samples"]
    assert (first["prompt"], second["prompt"], len(set(first["tokens"]))) == ("the", "sea", 10)
    cut, _ = muster("generate", trained, *flags, "--end-token", first["tokens"][4])["samples"]
    assert (cut["tokens"], cut["stopped_by"]) == (first["tokens"][:4], "end_token")


@pytest.mark.parametrize(
    "recipe",
    sorted({*ROOT.glob("examples/*-small.yaml"), ROOT / "examples/tiny.yaml"} - {*ROOT.glob("examples/*-lora-*")}),
    ids=lambda path: path.stem,
)
def test_a_small_recipe_trains(muster: Muster, tmp_path: Path, recipe: Path) -> None:
    done = muster("run", recipe, "--set", f"output_dir={tmp_path / 'run'}")
    assert (done["state"], done["incidents"]) == ("COMPLETED", [])
    rows = metrics_file(tmp_path / "run")
    assert rows[-1]["loss"] < rows[0]["loss"] - 1

    if (adapting := recipe.with_name(recipe.name.replace("-small", "-lora-small"))) != recipe and adapting.exists():
        muster("run", adapting, "--set", f"output_dir={tmp_path / 'lora'}", "--set", f"model.from={tmp_path / 'run'}")
        text = ("--data", ROOT / "examples/translations.jsonl")
        assert muster("eval", tmp_path / "lora", *text)["loss"] < muster("eval", tmp_path / "run", *text)["loss"]
