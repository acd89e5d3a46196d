// Runs laid over each other, and the keys in which their jobs differ.

import { get, jobRoute, poll } from "./api.js";
import { ChartGroup } from "./chart_group.js";
import { el, update } from "./dom.js";
import { NONE } from "./format.js";
import { leavesOf } from "./spec_tab.js";
import { card, empty, evalLossOf, key, lossOf, stepsOf, table } from "./widgets.js";

// One for each colour.
const MOST_RUNS = 8;

function differences(runs, specs) {
  const leaves = specs.map((spec) => new Map(leavesOf(spec)));
  const names = [...new Set(leaves.flatMap((one) => [...one.keys()]))].filter(
    (name) => name !== "name" && name !== "output_dir" && new Set(leaves.map((one) => one.get(name))).size > 1,
  );
  if (!names.length) return empty(runs.length > 1 ? "The jobs are the same" : "Choose another run");
  const column = (run, i) => [key(run.color, run.label), "wraps", (name) => el("code", leaves[i].get(name) ?? NONE)];
  return table([["Key", "muted", (name) => el("code", name)], ...runs.map(column)], names);
}

export function showComparison(main, signal, ids) {
  document.title = "Compare · Muster";
  let chosen = ids.length ? ids.slice(0, MOST_RUNS) : null;
  const charts = new ChartGroup(signal, () => hurry());
  const lists = el("div.pair", {
    onchange: ({ target }) => {
      chosen = target.checked ? [...chosen, target.value] : chosen.filter((id) => id !== target.value);
      history.replaceState(null, "", ["#/compare", ...chosen].join("/"));
      hurry();
    },
  });
  main.append(el("h1", "Compare runs"), charts.element, lists);

  function pick(job) {
    const checked = chosen.includes(job.id);
    const disabled = !checked && chosen.length >= MOST_RUNS;
    return el(
      "label.choice",
      el("input", { type: "checkbox", value: job.id, checked, disabled }),
      el("span.name", job.name),
    );
  }
  const columns = [
    ["Run", "", pick],
    ["Id", "muted.small.wide-only", (job) => job.id],
    ["Steps", "number.wide-only", stepsOf],
    ["Loss", "number", lossOf],
    ["Eval loss", "number", evalLossOf],
  ];

  const hurry = poll(signal, async () => {
    const jobs = (await get("jobs")).reverse();
    const byId = new Map(jobs.map((job) => [job.id, job]));
    chosen = (
      chosen ??
      jobs
        .filter((job) => job.step > 0)
        .slice(0, 3)
        .map((job) => job.id)
    ).filter((id) => byId.has(id));
    const names = chosen.map((id) => byId.get(id).name);
    const label = (id, i) =>
      names.indexOf(names[i]) === names.lastIndexOf(names[i]) ? names[i] : `${names[i]} (${id})`;
    const runs = chosen.map((id, i) => ({ id, label: label(id, i), color: `series-${i}` }));
    const specs = await Promise.all(runs.map((run) => get(jobRoute(run.id, "spec"))));
    const choice = jobs.length ? table(columns, jobs) : empty("No jobs yet");
    update(lists, card("Runs", `up to ${MOST_RUNS}`, choice), card("What differs", "", differences(runs, specs)));
    await charts.load(runs);
    return 2;
  });
}
