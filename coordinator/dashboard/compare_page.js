// Runs ranked by their loss, with the keys in which their jobs differ, and laid over each other.

import { get, jobRoute, poll } from "./api.js";
import { ChartGroup } from "./chart_group.js";
import { el, update } from "./dom.js";
import { NONE } from "./format.js";
import { leavesOf } from "./spec_tab.js";
import { badge, card, empty, evalLossOf, jobLink, key, lossOf, stepsOf, table } from "./widgets.js";

export const MOST_COMPARED = 100;
// One for each colour.
const MOST_CHARTED = 8;

/** The best first, as `muster compare` has them. */
function ranked(jobs, evaluated) {
  const score = (job) => {
    const known = evaluated ? job.eval_step > 0 : job.step > job.empty_steps;
    return known ? ((evaluated ? job.eval_loss : job.loss) ?? Number.MAX_VALUE / 2) : Number.MAX_VALUE;
  };
  return jobs.toSorted((a, b) => score(a) - score(b));
}

/** `settings` has each job's leaves, and `runs` those that are charted. */
function ranking(jobs, settings, runs) {
  if (!jobs.length) return empty("Choose some runs below");
  const all = [...settings.values()];
  const names = [...new Set(all.flatMap((one) => [...one.keys()]))].filter(
    (name) => name !== "name" && name !== "output_dir" && new Set(all.map((one) => one.get(name))).size > 1,
  );
  const place = (job) => {
    const run = runs.find((one) => one.id === job.id);
    return key(run?.color ?? "line", String(jobs.indexOf(job) + 1));
  };
  const setting = (name) => [el("code", name), "setting", (job) => el("code", settings.get(job.id).get(name) ?? NONE)];
  const columns = [
    ["Place", "", place],
    ["Run", "", jobLink],
    ["Eval loss", "number", evalLossOf],
    ["Loss", "number", lossOf],
    ...names.map(setting),
    ["Steps", "number", stepsOf],
    ["State", "", (job) => badge(job.state)],
  ];
  return el("div.ranking", table(columns, jobs));
}

export function showComparison(main, signal, ids) {
  document.title = "Compare · Muster";
  let chosen = ids.length ? ids.slice(0, MOST_COMPARED) : null;
  const charts = new ChartGroup(signal, () => hurry());
  const top = el("div.stack");
  const list = el("div.stack", {
    onchange: ({ target }) => {
      chosen = target.checked ? [...chosen, target.value] : chosen.filter((id) => id !== target.value);
      history.replaceState(null, "", ["#/compare", ...chosen].join("/"));
      hurry();
    },
  });
  main.append(el("h1", "Compare runs"), top, charts.element, list);

  function pick(job) {
    const checked = chosen.includes(job.id);
    const disabled = !checked && chosen.length >= MOST_COMPARED;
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

  const fetched = new Map();
  async function settingsOf(job) {
    // Keys change only with a resume or a resize.
    const version = `${job.generation} ${job.state}`;
    if (fetched.get(job.id)?.version !== version)
      fetched.set(job.id, { version, leaves: new Map(leavesOf(await get(jobRoute(job.id, "spec")))) });
    return fetched.get(job.id).leaves;
  }

  const hurry = poll(signal, async () => {
    const jobs = (await get("jobs")).reverse();
    const byId = new Map(jobs.map((job) => [job.id, job]));
    const newest = jobs.filter((job) => job.step > 0).slice(0, 3);
    chosen = (chosen ?? newest.map((job) => job.id)).filter((id) => byId.has(id));
    const compared = chosen.map((id) => byId.get(id));
    const evaluated = compared.some((job) => job.eval_step > 0);
    const order = ranked(compared, evaluated);
    const label = (job) =>
      compared.some((other) => other !== job && other.name === job.name) ? `${job.name} (${job.id})` : job.name;
    // In the order of their choice, so that a run keeps its colour when another overtakes it.
    const runs = compared
      .filter((job) => order.indexOf(job) < MOST_CHARTED)
      .map((job, i) => ({ id: job.id, label: label(job), color: `series-${i}` }));
    const settings = new Map();
    for (const job of compared) settings.set(job.id, await settingsOf(job));
    const rule = `by ${evaluated ? "evaluation loss" : "loss"}`;
    const aside = order.length > MOST_CHARTED ? `${rule}; the best ${MOST_CHARTED} are charted` : rule;
    update(top, card("Ranking", aside, ranking(order, settings, runs)));
    update(list, card("Runs", `up to ${MOST_COMPARED}`, jobs.length ? table(columns, jobs) : empty("No jobs yet")));
    await charts.load(runs);
    return 2;
  });
}
