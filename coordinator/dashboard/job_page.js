// One job: its heading and figures, and below them the overview, the logs or the resolved job.

import { get, jobRoute, poll } from "./api.js";
import { ChartGroup } from "./chart_group.js";
import { el, update } from "./dom.js";
import { NONE, count, duration, moment, number, percent, whole, words } from "./format.js";
import { checkpointsCard, eventsCard, incidentsCard, timeSplitCard } from "./job_cards.js";
import { logsTab } from "./logs_tab.js";
import { RankGrid } from "./rank_grid.js";
import { specTab } from "./spec_tab.js";
import * as widgets from "./widgets.js";

const MOST_EVENTS = 500;

function heading(job) {
  const facts = [
    job.id,
    job.owner,
    job.priority && `priority ${job.priority}`,
    job.generation && `generation ${job.generation}`,
  ];
  return [
    el("h1", job.name),
    widgets.badge(job.state),
    el("span.small.muted.wraps", facts.filter(Boolean).join(" · ")),
  ];
}

function figures(job) {
  const { tile } = widgets;
  const saved = job.last_checkpoint_step;
  return [
    tile(job.total_steps ? `Step, of ${whole(job.total_steps)}` : "Step", whole(job.step), widgets.progressBar(job)),
    tile("Loss", widgets.lossOf(job), job.grad_norm > 0 && `global norm ${number(job.grad_norm, 3)}`),
    job.eval_step > 0 && tile("Evaluation loss", widgets.evalLossOf(job), `after step ${whole(job.eval_step)}`),
    tile("Tokens a second", widgets.speedOf(job), job.step_seconds > 0 && `${duration(job.step_seconds)} a step`),
    job.end_time
      ? tile("Elapsed", duration(job.end_time - job.submit_time), `stopped ${moment(job.end_time)}`)
      : tile("Time left", widgets.timeLeftOf(job), `submitted ${moment(job.submit_time)}`),
    tile("Goodput", job.goodput ? percent(job.goodput) : NONE, count(job.incidents.length, "incident")),
    tile(
      "Last checkpoint",
      saved ? whole(saved) : NONE,
      saved > 0 && (job.step > saved ? `${count(job.step - saved, "step")} ago` : "up to date"),
    ),
  ];
}

function marksOf(job, checkpoints) {
  return [
    ...checkpoints.map(({ step }) => ({ step, kind: "checkpoint", label: `Checkpoint of step ${whole(step)}` })),
    ...job.incidents.map(({ step, steps_lost, cause }) => ({
      step: step - steps_lost,
      kind: "restart",
      label: `Restart: ${words(cause)}`,
    })),
    ...job.spikes.map(({ first_step, outcome }) => ({
      step: first_step,
      kind: "spike",
      label: `Loss spike: ${words(outcome)}`,
    })),
  ];
}

function overviewTab(signal, hurry) {
  const charts = new ChartGroup(signal, hurry);
  const ranks = new RankGrid();
  const [left, right] = [el("div.stack"), el("div.stack")];
  let events = [];
  return {
    element: el("div.stack", charts.element, el("div.pair", el("div.stack", ranks.element, left), right)),
    async refresh(job) {
      const [checkpoints, news] = await Promise.all([
        get(jobRoute(job.id, "checkpoints")),
        get(jobRoute(job.id, "events"), { after: events.at(-1)?.id }),
      ]);
      events = [...events, ...news].slice(-MOST_EVENTS);
      ranks.show(job);
      update(left, incidentsCard(job), eventsCard(events));
      update(right, timeSplitCard(job), checkpointsCard(job, checkpoints));
      await charts.load([{ id: job.id, color: "accent" }], marksOf(job, checkpoints));
    },
  };
}

// A tab is {element, refresh(job)}.
const TABS = { "": ["Overview", overviewTab], logs: ["Logs", logsTab], spec: ["Resolved job", specTab] };

export function showJob(main, signal, id, tabName) {
  const current = Object.hasOwn(TABS, tabName) ? tabName : "";
  const tab = TABS[current][1](signal, () => hurry());
  const link = ([name, [label]]) =>
    el("a", { href: widgets.jobAddress(id, name), "aria-current": name === current && "page" }, label);
  const [title, notes, tiles] = [el("div.row"), el("div.stack"), el("dl.tiles")];
  const top = el(
    "div.row",
    title,
    el("nav.end", { "aria-label": "Parts of this job" }, Object.entries(TABS).map(link)),
  );
  const content = el("div.stack", { hidden: true }, top, notes, tiles, tab.element);
  const absent = el("section.card", widgets.empty("Loading…"));
  main.append(absent, content);

  async function refresh() {
    const job = await get(jobRoute(id), { ranks: current === "" });
    if (signal.aborted) return;
    document.title = `${job.name} · ${words(job.state)} · Muster`;
    const reason = widgets.reasonOf(job);
    update(title, heading(job));
    update(
      notes,
      reason && widgets.note(widgets.toneOf(job.state), reason),
      job.warnings.map((text) => widgets.note("warn", text)),
    );
    update(tiles, figures(job));
    [absent.hidden, content.hidden, notes.hidden] = [true, false, !notes.firstChild];
    await tab.refresh(job);
    return job.end_time ? 3 : 1 + job.ranks.length / 4000;
  }
  const hurry = poll(signal, refresh, (error) => {
    update(absent, widgets.empty("No such job", error.message));
    [absent.hidden, content.hidden] = [false, true];
  });
}
