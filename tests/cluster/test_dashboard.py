"""The dashboard in a real browser, on a real cluster."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from .browser import CHROMIUM, Browser
from .cli import metrics_file
from .cluster import COORDINATOR, Cluster
from .processes import wait_for
from .specs import tiny_job, write_job
from .web import MARKUP, Web

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH (Debian's package is chromium)")

LOSS_CHART = ".chart.large canvas"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Browser]:
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
def browser(chromium: Browser, cluster: Cluster) -> Iterator[Browser]:
    """Also checks that no script failed, and that nothing came from elsewhere."""
    chromium.resize(1280, 900)
    chromium.events.clear()
    home = Web(cluster).url
    yield chromium
    chromium.open("about:blank")
    assert chromium.problems() == []
    fetched = {one["request"]["url"] for one in chromium.reported("Network.requestWillBeSent")}
    assert [url for url in fetched if not url.startswith(home) or url.endswith("/x")] == []


def shown_step(browser: Browser) -> int:
    return int(browser.text(".tiles > :first-child .value") or 0)


def assert_no_markup(browser: Browser) -> None:
    assert browser.evaluate("document.querySelectorAll('main img').length") == 0


def test_a_job_is_watched_through_the_loss_of_a_worker(cluster: Cluster, browser: Browser) -> None:
    web = Web(cluster)
    browser.open(web.link)
    browser.until_text("No jobs yet")
    assert web.token not in browser.evaluate("location.href")

    job = cluster.submit(tiny_job(name=MARKUP, parallel={"data": 2}, train={"steps": 100_000}))
    browser.until_text(MARKUP, "a.name")
    wait_for("why it waits", lambda: (why := job.status()["reason"]) and why in browser.text("tbody"), period=0.1)
    assert_no_markup(browser)
    cluster.start_workers("a", "b")
    browser.focus("a.name")
    browser.press("Enter")
    browser.until_text(MARKUP, "h1")
    first = wait_for("a step on the page", lambda: shown_step(browser), period=0.1)
    wait_for("a later step", lambda: shown_step(browser) > first + 10, period=0.1)

    browser.focus(LOSS_CHART)
    browser.press("Home")
    browser.until_text("Step 1\n", ".tip")
    assert float(browser.text(".tip b")) == pytest.approx(job("metrics")[0]["loss"], rel=1e-4)
    browser.press("+")
    browser.until_text("Reset zoom")

    cluster.start_workers("spare")
    cluster.kill("b")
    browser.until_text("Node lost", ".incident")
    browser.until_text("Back in", ".incident")
    assert "node b" in browser.text(".incident")
    browser.until_text("spare", ".rank")

    browser.resize(360, 740)
    for page, words in (
        ("jobs/" + job.id, "Incidents"),
        (f"jobs/{job.id}/spec", MARKUP),
        ("compare", MARKUP),
        ("nodes", "Lost"),
        ("", MARKUP),
    ):
        browser.open(f"{web.url}#/{page}")
        browser.until_text(words, "main")
        assert_no_markup(browser)
        assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"/{page} is wider than a phone"

    cluster.kill(COORDINATOR)
    browser.until_text("does not answer", "#outage")
    assert MARKUP in browser.text("main")


def test_a_continued_run_shows_its_whole_history(cluster: Cluster, browser: Browser) -> None:
    spec = tiny_job(train={"steps": 10}, data={"eval": ["eval.txt"]})
    cluster.start_workers("a")
    output_dir = Path(cluster.finish(cluster.submit(spec, paced=False))["output_dir"])
    rows = [row | {"reward_margin": row["step"] / 5, "reward_accuracy": 0.5} for row in metrics_file(output_dir)]
    del rows[0]["loss"]
    (output_dir / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec["train"]["steps"] = 20
    job = cluster.submit(spec, paced=False)
    status = cluster.finish(job)

    browser.open(f"{Web(cluster).link}&job={job.id}")
    browser.until_text(f"Evaluation loss\n{status['eval_loss']:.4g}", ".tiles")
    browser.until_text("Reward margin", ".charts")
    browser.focus(LOSS_CHART)
    browser.press("Home")
    browser.until_text("Step 2\n", ".tip")
    assert float(browser.text(".tip b").splitlines()[0]) == pytest.approx(rows[1]["loss"], rel=1e-4)


def test_a_sweep_is_ranked_and_further_numbers_are_charted(cluster: Cluster, browser: Browser) -> None:
    script = """if True:
        import json, os
        for step in (1, 2, 3):
            row = {"step": step, "loss": 1, "eval_loss": float(os.environ["RATE"]), "constructor": step / 4}
            os.write(3, json.dumps(row).encode() + b"\\n")
    """
    rates, note = ["0.000300000001", "0.000100000001", "0.000200000001"], "a-long-value-with-many-hyphens-" * 2
    cluster.start_workers("a")
    file = write_job(cluster.folder, "grid", {"command": [sys.executable, "-c", script], "ranks": 1})
    grid = ("--sweep", f"env.RATE={','.join(rates)}", "--sweep", f"env.NOTE={note},{MARKUP}")
    ids = cluster.muster.run("submit", file, *grid).stdout.split()
    other = cluster.submit({"command": ["true"], "ranks": 1}, "other", paced=False)
    for one in (*ids, other.id):
        cluster.muster("wait", one)

    web = Web(cluster)
    browser.open(web.link)
    browser.until_text("other", "a.name")
    browser.focus("input[type=search]")
    browser.call("Input.insertText", text="grid")
    browser.until_text("Compare 6", "a.button")
    browser.focus("a.button")
    browser.press("Enter")
    browser.until_text("constructor", ".charts h2")
    assert [name[:19] for name in browser.text(".ranking .name").splitlines()[::2]] == [
        f"grid-RATE={rate}"[:19] for rate in sorted(rates)
    ]
    # A viewer may not see the values of `env`.
    assert browser.text(".ranking th.setting") == ""
    browser.evaluate(f"localStorage.setItem('muster.token', {json.dumps(admin_token(cluster))})")
    browser.call("Page.reload")
    browser.until_text("env.NOTE\nenv.RATE", ".ranking th.setting")
    browser.resize(360, 740)
    assert note in browser.text(".ranking td.setting")
    lines = "[...document.querySelectorAll('.ranking td code')].map((one) => one.getClientRects().length)"
    assert set(browser.evaluate(lines)) == {1}
    assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert_no_markup(browser)

    browser.open(f"{web.url}#/jobs/{ids[0]}")
    browser.until_text("Evaluation loss", ".tiles")
    browser.until_text("constructor", ".charts h2")
    browser.focus(".chart:last-child canvas")
    browser.press("End")
    browser.until_text("0.75", ".tip b")


def admin_token(cluster: Cluster) -> str:
    return (cluster.state_dir / "admin.token").read_text().strip()


def test_log_lines_stay_text(cluster: Cluster, browser: Browser, tmp_path: Path) -> None:
    lines = [MARKUP, "</span></li><script>alert(2)</script>"]
    (tmp_path / "print.py").write_text(f"print(*{json.dumps(lines)}, sep='\\n')")
    cluster.start_workers("a")
    job = cluster.submit({"command": [sys.executable, "print.py"], "ranks": 1}, paced=False)
    web = Web(cluster)
    browser.open(f"{web.link}&job={job.id}")
    browser.until_text("Completed", ".badge")
    browser.open(f"{web.url}#/jobs/{job.id}/logs")
    browser.until_text("\n".join(lines), ".log .text")
    assert_no_markup(browser)


def test_the_form_signs_in_and_says_why_it_does_not(cluster: Cluster, browser: Browser) -> None:
    web = Web(cluster)
    browser.open(web.url)
    for token, outcome in (("wrong", "That token was refused"), (web.token, "No jobs yet")):
        browser.until_text("Sign in", "h1")
        browser.call("Input.insertText", text=token)
        browser.press("Enter")
        browser.until_text(outcome)
    browser.open(f"{web.url}#/jobs/absent")
    browser.until_text("No such job")
    browser.focus("#sign-out")
    browser.press("Enter")
    browser.until_text("Sign in", "h1")
    assert web.token not in browser.evaluate("JSON.stringify(localStorage)")
