// Small pieces that several pages show.

import { el } from "./dom.js";
import { NONE, duration, number, whole, words } from "./format.js";

const TONES = {
  good: ["RUNNING", "READY", "ok"],
  busy: ["STARTING", "COMPLETED", "starting"],
  warn: ["PENDING", "RECOVERING", "DRAINING", "QUARANTINED", "slow", "warning"],
  bad: ["FAILED", "LOST", "lost", "error"],
};

/** The class that colours a job's or a node's state, a rank's health or an event's severity. */
export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "idle";

export const badge = (state) => el(`span.badge.${toneOf(state)}`, words(state));
export const note = (tone, text) => el(`p.note.${tone}`, { role: "status" }, text);
export const jobAddress = (id, tab = "") => `#/jobs/${encodeURIComponent(id)}${tab && "/"}${tab}`;
export const jobLink = (job) => el("a.name", { href: jobAddress(job.id) }, job.name || job.id);

export const card = (title, aside, ...body) =>
  el("section.card", el("header.row", el("h2", title), el("span.end.small.muted", aside)), body);

export const empty = (title, hint, command) =>
  el("div.empty", el("strong", title), hint && el("span", hint), command && el("code", command));

/** A legend's entry. `color` names a variable of base.css. */
export const key = (color, label, value) =>
  el("span.key", { style: `--tone: var(--${color})` }, label, value !== undefined && el("b", value));

export const tile = (label, value, ...below) =>
  el("div.card", el("dt", label), el("dd.value", value), el("dd.small.muted", below));

/** One bar, divided among parts {color, size}. */
export function shareBar(parts) {
  const total = parts.reduce((sum, part) => sum + part.size, 0);
  const piece = ({ color, size }) => el("span", { style: `--tone: var(--${color}); width: ${(100 * size) / total}%` });
  return el("div.meter.thick", parts.filter((part) => part.size > 0).map(piece));
}

export function progressBar(job) {
  const share = job.total_steps ? job.step / job.total_steps : Number(job.state === "COMPLETED");
  return el(`div.meter.${toneOf(job.state)}`, el("span", { style: `width: ${100 * share}%` }));
}

/** Each column is [heading, classes, the cell of a row]. */
export function table(columns, rows) {
  const line = (row) =>
    el(
      "tr",
      columns.map(([, classes, cell]) => el(`td.${classes}`, cell(row))),
    );
  const headings = columns.map(([heading, classes]) => el(`th.${classes}`, { scope: "col" }, heading));
  return el("div.scrolls", el("table", el("thead", el("tr", headings)), el("tbody", rows.map(line))));
}

export const stepsOf = (job) => whole(job.step) + (job.total_steps ? ` / ${whole(job.total_steps)}` : "");
export const lossOf = (job) => (job.step > job.empty_steps ? number(job.loss) : NONE);
export const evalLossOf = (job) => (job.eval_step ? number(job.eval_loss) : NONE);
export const speedOf = (job) =>
  job.tokens_per_second && ["RUNNING", "COMPLETED"].includes(job.state) ? number(job.tokens_per_second, 3) : NONE;
export const timeLeftOf = (job) => (job.remaining_seconds && !job.end_time ? duration(job.remaining_seconds) : NONE);
/** Why it waits or has stopped, where the state alone does not say. */
export const reasonOf = (job) => {
  if (job.state === "RUNNING" || job.state === "COMPLETED" || !job.reason) return "";
  return job.end_time ? `${words(job.state)}: ${job.reason}` : job.reason;
};
