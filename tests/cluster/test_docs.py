"""The manual's examples work.

Each page's shell blocks run in order as one script, in a network namespace that reaches nothing else. A block that
starts with `# Needs ...` has only its commands and flags checked, and so has `./run`, which is what runs this test.
"""

import functools
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from .cli import BIN, ROOT, Muster
from .cluster import private_environment
from .manual import PAGES, Block, blocks, calls_in, code_spans, jobs_in
from .network import HUB, Network, why_no_namespaces
from .processes import DEADLINE_SECONDS
from .specs import Json, merged, seeded_text

BLOCKS = [block for page in PAGES for block in blocks(page)]
READERS_JOB: Json = {
    "model": {"layers": 1, "hidden": 16, "heads": 2},
    "data": {"train": ["input.txt"], "seq_len": 16},
    "train": {"steps": 20, "global_batch": 32, "micro_batch": 32},
    "resources": {"device": "cpu"},
}
# What the examples take the reader to have.
READERS_FILES = {
    "job.yaml": json.dumps(READERS_JOB),
    "input.txt": seeded_text(1),
    "corpus/part.txt": seeded_text(2),
    "train.py": "",
    "src/model.py": "",
    "hostfile": "localhost slots=1\n",
    "hyper_parameter_config.ini": "[config]\nepoch_size = 1\n",
    "ds_zero3.json": '{"zero_optimization": {"stage": 3}}',
    "train.sh": "deepspeed train.py --max_steps 2\n",
}
CLUSTER = "muster-coordinator & muster-worker --slots 1 --device cpu & muster nodes --wait 1\n"
# What the examples of a page take to have happened before them.
PRELUDES = {
    "docs/cli.md": CLUSTER,
    "docs/experiments.md": CLUSTER,
    "docs/models.md": "muster run job.yaml --set name=shakespeare\n",
    "docs/monitoring.md": CLUSTER + "muster submit job.yaml --set name=shakespeare\n",
    "docs/planning.md": CLUSTER
    + "muster submit job.yaml --set name=JOB --set train.steps=1e9; muster wait JOB --step 1\n",
    "docs/sharing.md": CLUSTER,
}


@pytest.fixture
def readers_folder(tmp_path: Path) -> Path:
    for name, text in READERS_FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def lay_out_checkout(folder: Path) -> None:
    """With the built programs, a `./run` that has nothing left to do, and example jobs that take only a few steps."""
    for part in ("docs", "examples", "deploy"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("runs", "__pycache__"))
    shutil.copy(ROOT / "README.md", folder)
    (folder / "build").mkdir()
    (folder / "build/bin").symlink_to(BIN)
    (folder / "run").write_text("#!/bin/sh\n")
    (folder / "run").chmod(0o755)
    for example in (folder / "examples").iterdir():
        example.write_text(re.sub(r'(steps: |"--steps", type=int, default=)\d+', r"\g<1>2", example.read_text()))


@functools.cache
def help_of(*command: str) -> str:
    program = ROOT / "run" if command[0] == "./run" else BIN / command[0]
    done = subprocess.run([program, *command[1:], "--help"], capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    return done.stdout + done.stderr


def subcommands_of(*command: str) -> list[str]:
    return re.findall(r"^  ([a-z]+)  +\S", help_of(*command), re.MULTILINE) if command[0] == "muster" else []


def assert_known(call: list[str]) -> None:
    """Its command and its flags are in the help. Words in capitals are placeholders."""
    command, rest = call[:1], list(itertools.takewhile(lambda word: word != "--", call[1:]))
    if command == ["./run"]:
        assert not rest or f"./run {rest[0]} " in help_of("./run"), call
        return
    while rest and rest[0].islower() and not rest[0].startswith("-") and subcommands_of(*command):
        assert rest[0] in subcommands_of(*command), call
        command.append(rest.pop(0))
    if call[:2] == ["muster-worker", "fetch"]:
        command.append(rest.pop(0))
    for flag in re.findall(r"(?:^| |\[)(--?[a-z][\w-]*)", " ".join(word for word in rest if " " not in word)):
        assert re.search(rf"(?<![\w-]){flag}(?![\w-])", help_of(*command).partition("Examples:")[0]), (flag, call)
    if command == ["muster", "launch"] and "--" in call:
        assert_known(["muster-worker", *call[call.index("--") + 1 :]])


def test_no_example_hides_under_another_language() -> None:
    assert {block.language for block in BLOCKS} <= {"sh", "yaml", "json", "python", "cpp", ""}


def test_the_readme_lists_every_page_and_the_command_line_page_every_command() -> None:
    assert [page for page in PAGES[1:] if f"]({page})" not in (ROOT / "README.md").read_text()] == []
    assert {"run", "data", "completion"} <= set(subcommands_of("muster"))
    page = (ROOT / "docs/cli.md").read_text()
    assert [name for name in subcommands_of("muster") if not re.search(f"`{name}[ `]", page)] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page: str) -> None:
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_flags_exist(page: str) -> None:
    for script in [block.text for block in blocks(page) if block.language == "sh"] + code_spans(page):
        for call in calls_in(script):
            assert_known(call)


@pytest.mark.parametrize("script", ["muster stauts x", "x=$(muster data show --stpe 1)", "kubectl exec a -- muster up"])
def test_a_wrong_example_is_caught(script: str) -> None:
    (call,) = calls_in(script)
    with pytest.raises(AssertionError):
        assert_known(call)


def with_stand_ins(example: Json) -> Json:
    """A whole job, in which no path names the reader's own data or a bucket."""
    job = example if "command" in example else merged(READERS_JOB, example)
    job.pop("output_dir", None)
    if "command" in job:
        return {"ranks": 1} | job
    if job["model"].pop("from", None) is None and "preset" in job["model"]:
        job["model"] = example["model"]
    for key in job["data"].keys() & {"train", "eval"}:
        job["data"][key] = ["input.txt"] * len(job["data"][key])
    job["data"].pop("tokenizer", None)
    if pins := job["resources"].get("pins"):
        job.setdefault("parallel", {"data": len(pins)})
    return job


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.language == "yaml"], ids=str)
def test_job_files_pass_the_check(muster: Muster, readers_folder: Path, block: Block) -> None:
    (readers_folder / "my_template.jinja").write_text("{{ enable_thinking }}{{ messages | join }}")
    for example in jobs_in(block):
        (readers_folder / "example.yaml").write_text(yaml.safe_dump(with_stand_ins(example)))
        muster("check", readers_folder / "example.yaml")


@pytest.mark.parametrize("page", sorted({block.page for block in BLOCKS if block.runs_here}))
def test_shell_examples_run(readers_folder: Path, page: str) -> None:
    if reason := why_no_namespaces():
        pytest.skip(reason)
    lay_out_checkout(readers_folder)
    script = PRELUDES.get(page, "") + "".join(block.text for block in blocks(page) if block.runs_here)
    if "curl " in script and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    path = os.pathsep.join([str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = private_environment(readers_folder) | {"PATH": path, "HOME": str(readers_folder), "no_proxy": "*"}
    log = readers_folder / "log"
    with Network() as network, log.open("w") as output:
        # Whatever the script starts ends with it, since it is the first process of a namespace of processes.
        alone = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        done = subprocess.run(
            [*network.launcher(HUB), *alone, "bash", "-euxc", script],
            cwd=readers_folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            timeout=5 * DEADLINE_SECONDS,
        )
    assert done.returncode == 0, (
        f"if this cannot run on one machine, start its block with `# Needs ...`:\n{log.read_text()}"
    )
