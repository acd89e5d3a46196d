// All jobs, live ones first.

import { get, jobRoute, poll } from "./api.js";
import { MOST_COMPARED } from "./compare_page.js";
import { el, update } from "./dom.js";
import { count, moment, number, whole } from "./format.js";
import * as widgets from "./widgets.js";

const PAGE_ROWS = 25;
const SPARK_SECONDS = 5;

function sparkline(points = []) {
  const means = points.map(([, mean]) => mean).filter((mean) => mean !== null);
  const low = Math.min(...means);
  const span = Math.max(...means) - low || 1;
  const places = means.map((mean, i) => `${(110 * i) / (means.length - 1 || 1)},${26 - (24 * (mean - low)) / span}`);
  return el(
    "svg.spark",
    { viewBox: "0 0 110 28", "aria-hidden": "true" },
    el("polyline", { points: places.join(" ") }),
  );
}

function summary(jobs) {
  const inState = (...states) => jobs.filter((job) => states.includes(job.state));
  const speed = inState("RUNNING").reduce((sum, job) => sum + job.tokens_per_second, 0);
  return [
    widgets.tile("Running", whole(inState("RUNNING").length), `${number(speed, 3)} tokens a second`),
    widgets.tile("Waiting", whole(inState("PENDING", "STARTING").length), `${inState("PAUSED").length} paused`),
    widgets.tile("Recovering", whole(inState("RECOVERING").length), `${inState("FAILED").length} failed`),
    widgets.tile("Completed", whole(inState("COMPLETED").length), `of ${count(jobs.length, "job")}`),
  ];
}

export function showJobs(main, signal) {
  document.title = "Jobs · Muster";
  let jobs = null;
  let rows = PAGE_ROWS;
  const picked = new Set();
  const sparks = new Map();

  const pick = (job) =>
    el("input", { type: "checkbox", value: job.id, checked: picked.has(job.id), "aria-label": `Compare ${job.name}` });
  const title = (job) => [
    widgets.jobLink(job),
    el("div.small.muted.wraps", widgets.reasonOf(job) || [job.id, job.owner].filter(Boolean).join(" · ")),
  ];
  const progress = (job) => el("div.progress", el("span.small", widgets.stepsOf(job)), widgets.progressBar(job));
  const columns = [
    ["", "pick.wide-only", pick],
    ["Job", "", title],
    ["State", "", (job) => widgets.badge(job.state)],
    ["Steps", "", progress],
    ["Loss", "number.loss", widgets.lossOf],
    ["", "wide-only", (job) => sparkline(sparks.get(job.id)?.points)],
    ["Eval loss", "number.wide-only", widgets.evalLossOf],
    ["Tokens/s", "number.wide-only", widgets.speedOf],
    ["Time left", "number.wide-only", widgets.timeLeftOf],
    ["Submitted", "number.wide-only.muted", (job) => moment(job.submit_time)],
  ];

  const filter = el("input.end", { type: "search", placeholder: "Filter", "aria-label": "Filter jobs", oninput: draw });
  const compare = el("a.button.wide-only", { href: "#/compare" }, "Compare");
  const tiles = el("dl.tiles");
  const list = el("section.card.listing", {
    onchange: ({ target }) => {
      picked[target.checked ? "add" : "delete"](target.value);
      draw();
    },
  });
  const more = el("button", { hidden: true }, "Show more");
  more.addEventListener("click", () => {
    rows += PAGE_ROWS;
    draw();
  });
  main.append(el("div.row", el("h1", "Jobs"), filter, compare), tiles, list, more);

  function matching() {
    const wanted = filter.value.toLowerCase();
    return jobs.filter((job) => [job.name, job.id, job.owner, job.state].join(" ").toLowerCase().includes(wanted));
  }

  function draw() {
    if (!jobs) return update(list, widgets.empty("Loading…"));
    const found = matching();
    // The jobs of a sweep share the start of their names.
    const compared = picked.size || !filter.value ? [...picked] : found.slice(0, MOST_COMPARED).map((job) => job.id);
    compare.href = ["#/compare", ...compared].join("/");
    compare.textContent = compared.length ? `Compare ${compared.length}` : "Compare";
    more.hidden = found.length <= rows;
    update(tiles, summary(jobs));
    if (found.length) update(list, widgets.table(columns, found.slice(0, rows)));
    else if (jobs.length) update(list, widgets.empty("No job matches the filter"));
    else
      update(list, widgets.empty("No jobs yet", "A job appears here once it is submitted.", "muster submit job.yaml"));
  }

  async function refreshSparks() {
    for (const job of matching().slice(0, rows)) {
      const known = sparks.get(job.id);
      if (job.step === (known?.step ?? 0) || Date.now() - known?.time < SPARK_SECONDS * 1000 || signal.aborted)
        continue;
      const series = await get(jobRoute(job.id, "series"), { points: 60, names: "loss" });
      sparks.set(job.id, { step: job.step, time: Date.now(), points: series.loss });
    }
  }

  draw();
  poll(signal, async () => {
    const ended = (job) => Number(job.end_time > 0);
    jobs = (await get("jobs")).reverse().sort((a, b) => ended(a) - ended(b));
    draw();
    await refreshSparks();
    draw();
  });
}
