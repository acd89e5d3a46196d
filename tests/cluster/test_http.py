"""The HTTP routes and Prometheus' view, on a cluster with one finished job and two that wait."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest

from .cli import ROOT, Job
from .cluster import Cluster
from .processes import wait_for
from .specs import tiny_job
from .web import MARKUP, Web

STEPS = 150
NAME = f'{MARKUP} a/b "c" \\ 100% é'
PROMETHEUS = ROOT / "deploy/prometheus"
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on the PATH")


@pytest.fixture(scope="module")
def settled(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    with Cluster(tmp_path_factory.mktemp("http")) as cluster:
        cluster.start_workers("a")
        spec = tiny_job(name=NAME, train={"steps": STEPS}, data={"eval": ["eval.txt"]}, eval={"every": 50})
        cluster.submit(spec, paced=False).until_state("COMPLETED")
        for name in ("second", "third"):
            cluster.submit(tiny_job(parallel={"data": 2}), name, paced=False)
        yield cluster


@pytest.fixture(scope="module")
def web(settled: Cluster) -> Web:
    return Web(settled)


@pytest.fixture(scope="module")
def job(settled: Cluster) -> Job:
    return Job(settled.muster, settled.muster("status", NAME)["id"])


def promtool(*arguments: object, text: str = "") -> None:
    done = subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_routes_give_the_json_of_the_command_line(web: Web, job: Job) -> None:
    assert web(f"jobs/{job.id}") == web(f"jobs/{quote(NAME, safe='')}") == job.status()
    assert web(f"jobs/{job.id}?ranks=false") == job.status() | {"ranks": []}
    for part in ("metrics", "events", "checkpoints"):
        assert web(f"jobs/{job.id}/{part}") == job(part) != []
    assert web(f"jobs/{job.id}/spec")["train"]["steps"] == STEPS
    assert [node["name"] for node in web("nodes")] == ["a"]


def test_pages_join_up(web: Web, job: Job) -> None:
    rows = web.pages(f"jobs/{job.id}/metrics", "after=30&limit=40")
    assert [[row["step"] for row in page] for page in rows] == [list(range(n, n + 40)) for n in (31, 71, 111)]
    assert [[one["name"] for one in page] for page in web.pages("jobs", "limit=2")] == [[NAME, "second"], ["third"]]
    events = job("events")
    assert web(f"jobs/{job.id}/events?after={events[0]['id']}") == events[1:]

    def log_tail_matches() -> bool:
        whole = web(f"jobs/{job.id}/logs")
        tail = web(f"jobs/{job.id}/logs?tail=1&rank=0")
        rest = web(f"jobs/{job.id}/logs?after={whole['cursor']}")
        return bool(whole["lines"]) and tail == whole | {"lines": whole["lines"][-1:]} and rest["lines"] == []

    wait_for("the last log line", log_tail_matches)
    assert web(f"jobs/{job.id}/logs?rank=1")["lines"] == []


def test_a_series_holds_the_extremes_of_the_rows(web: Web, job: Job) -> None:
    losses = [row["loss"] for row in job("metrics")]
    series = web(f"jobs/{job.id}/series?points=3&names=loss,eval_loss")
    assert set(series) == {"first_step", "last_step", "width", "loss", "eval_loss"}
    assert (series["first_step"], series["last_step"], series["width"]) == (1, STEPS, 64)
    for point, start in zip(series["loss"], range(0, STEPS, 64), strict=True):
        part = losses[start : start + 64]
        expected = [losses.index(max(part)) + 1, sum(part) / len(part), min(part), max(part), len(part), 0]
        assert point == pytest.approx(expected, rel=1e-6)
    assert [point[0] for point in series["eval_loss"]] == [50, 100, 150]
    assert [point[0] for point in web(f"jobs/{job.id}/series?from=10&to=12")["lr"]] == [10, 11, 12]


def test_an_etag_holds_until_the_answer_changes(web: Web, settled: Cluster) -> None:
    target = "/api/v1/jobs/third"
    known = {"If-None-Match": web.request(target).headers["ETag"]}
    unchanged = web.request(target, known)
    assert (unchanged.status, unchanged.body) == (304, b"")
    settled.muster("cancel", "third")
    wait_for("a new answer", lambda: web.request(target, known).status == 200)


@pytest.mark.parametrize(
    ("target", "status", "words"),
    [
        ("/api/v1/jobs/absent/series", 404, '"absent"'),
        ("/api/v1/jobs/%ff%zz%", 404, "no job has"),
        ("/api/v1/job", 404, "/openapi.yaml"),
        ("/assets/..%2Fcoordinator.db", 404, "has no file"),
        ("/api/v1/jobs/second/metrics?after=x", 400, 'after is "x"'),
        ("/api/v1/jobs/second/metrics?limit=10001", 400, "from 1 to 10000"),
        ("/api/v1/jobs/second/metrics?afer=1", 400, "it takes after, limit"),
        ("/api/v1/jobs/second/metrics?after=1&after=2", 400, "twice"),
        ("/api/v1/jobs/second/series?names=los", 400, "choose among loss"),
        ("/api/v1/jobs/second/series?from=9&to=3", 400, "from 9 up"),
        ("/api/v1/jobs/second?ranks=0", 400, "true or false"),
    ],
)
def test_a_bad_request_is_told_what_is_wrong(web: Web, target: str, status: int, words: str) -> None:
    answer = web.request(target)
    assert answer.status == status
    assert words in answer.json()["error"]


def test_the_dashboard_needs_no_token_and_allows_only_its_own_files(web: Web) -> None:
    nobody = {"Authorization": ""}
    page = web.request("/", nobody)
    assert page.body == (ROOT / "coordinator/dashboard/index.html").read_bytes()
    assert "default-src 'none'; script-src 'self';" in page.headers["Content-Security-Policy"]
    assert web.request("/openapi.yaml", nobody).body == (ROOT / "coordinator/http/openapi.yaml").read_bytes()
    assert web.request("/healthz", nobody).body == b"ok\n"
    assert web.request("/api/v1/jobs", nobody).status == 401
    assert web.request("/api/v1/jobs/second", method="DELETE").status == 405


def test_a_hundred_pollers_are_all_served(web: Web, job: Job) -> None:
    with ThreadPoolExecutor(100) as pool:
        assert list(pool.map(web, [f"jobs/{job.id}"] * 300)) == [job.status()] * 300


def test_the_rules_and_grafana_use_only_series_that_exist(web: Web) -> None:
    served = set(re.findall(r"^muster_\w+", web.request("/metrics").body.decode(), re.MULTILINE))
    panels = json.loads((ROOT / "deploy/grafana/muster.json").read_text())
    for text in (json.dumps(panels), (PROMETHEUS / "alerts.yml").read_text()):
        assert set() < set(re.findall(r"muster_\w+", text)) <= served
    assert set(re.findall(r"muster_\w+", (ROOT / "docs/monitoring.md").read_text())) == served


@needs_promtool
def test_promtool_accepts_the_metrics(web: Web, job: Job) -> None:
    text = web.request("/metrics").body.decode()
    promtool("check", "metrics", text=text)
    labels = f'job_id="{job.id}",job_name={json.dumps(NAME, ensure_ascii=False)},owner="admin"'
    assert f"muster_job_step{{{labels}}} {STEPS}\n" in text


@needs_promtool
def test_promtool_accepts_the_configuration_and_the_rules(tmp_path: Path) -> None:
    shutil.copytree(PROMETHEUS, tmp_path, dirs_exist_ok=True)
    (tmp_path / "viewer.token").touch()
    promtool("check", "config", tmp_path / "prometheus.yml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))
