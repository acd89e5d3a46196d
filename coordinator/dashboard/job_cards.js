// The cards of a job's overview that are plain functions of its data.

import { el } from "./dom.js";
import { NONE, bytes, count, duration, moment, number, percent, whole, words } from "./format.js";
import { card, empty, key, shareBar, table, toneOf } from "./widgets.js";

const MOST_INCIDENTS = 20;
const PHASES = ["detect", "place", "connect", "restore"];
const SOURCES = { replica: "a live replica", snapshot: "a snapshot", checkpoint: "a checkpoint", start: "the start" };

function incidentItem(incident, ended) {
  const culprit = [incident.rank >= 0 && `rank ${incident.rank}`, incident.node && `node ${incident.node}`].filter(
    Boolean,
  );
  const phases = PHASES.map((name, i) => ({
    name,
    color: `series-${[6, 1, 0, 2][i]}`,
    size: incident.phases?.[`${name}_ms`] ?? 0,
  }));
  const source = incident.restored_from ? ` from ${SOURCES[incident.restored_from]}` : "";
  const outcome = `Back in ${duration(incident.recovery_ms / 1000)}${source}, ${count(incident.steps_lost, "step")} lost`;
  return el(
    "li.incident",
    el(
      "div.row",
      el("span.badge.bad", words(incident.cause)),
      el("strong.wraps", incident.recovery_ms ? outcome : ended ? "Not recovered" : "Recovering…"),
      el("span.end.small.muted.wraps", [...culprit, `step ${whole(incident.step)}`, moment(incident.time)].join(" · ")),
    ),
    el("p.small.muted.wraps", incident.detail),
    shareBar(phases),
    el(
      "div.row",
      phases.map(({ name, color, size }) => key(color, name, size ? duration(size / 1000) : NONE)),
    ),
    incident.log_tail.length > 0 &&
      el("details", el("summary", "Last log lines"), el("pre", incident.log_tail.join("\n"))),
  );
}

export function incidentsCard({ incidents, end_time }) {
  if (!incidents.length) return card("Incidents", "", empty("Nothing has failed"));
  const items = incidents.toReversed().map((incident) => incidentItem(incident, end_time > 0));
  const older = items.splice(MOST_INCIDENTS);
  const lost = incidents.reduce((sum, incident) => sum + incident.steps_lost, 0);
  return card(
    "Incidents",
    `${count(incidents.length, "incident")} · ${count(lost, "step")} lost`,
    el("ol", items),
    older.length > 0 && el("details", el("summary", `${older.length} older`), el("ol", older)),
  );
}

export function timeSplitCard(job) {
  const parts = Object.entries(job.time_split ?? {}).map(([name, size], i) => ({ name, size, color: `series-${i}` }));
  if (!parts.some((part) => part.size > 0)) return card("Where the time goes", "", empty("Not measured"));
  return card(
    "Where the time goes",
    job.model_flops_per_second > 0 &&
      `${number(job.model_flops_per_second, 3).replace(/[a-z]?$/i, " $&")}FLOP/s of the model`,
    el(
      "div.stack",
      shareBar(parts),
      el(
        "div.shares",
        parts.map(({ name, color, size }) => key(color, name, percent(size))),
      ),
    ),
  );
}

export function checkpointsCard(job, checkpoints) {
  const keptAs = (checkpoint) => {
    const reasons = ["best", "last_good", "milestone", "verified"].filter((reason) => checkpoint[reason]);
    return reasons.length ? ` (${reasons.join(", ").replace("_", " ")})` : "";
  };
  const columns = [
    ["Step", "", (checkpoint) => whole(checkpoint.step) + keptAs(checkpoint)],
    ["Folder", "wraps", (checkpoint) => el("code", { title: checkpoint.path }, checkpoint.path.split("/").at(-1))],
    ["Size", "number", (checkpoint) => bytes(checkpoint.bytes)],
    ["Saved", "number.muted", (checkpoint) => moment(checkpoint.time)],
  ];
  return card(
    "Checkpoints",
    job.last_snapshot_step > 0 && `snapshot in memory at step ${whole(job.last_snapshot_step)}`,
    checkpoints.length ? table(columns, checkpoints.toReversed()) : empty("None yet"),
  );
}

export function eventsCard(events) {
  const item = (event) =>
    el(
      "li",
      el("time", moment(event.time)),
      el(`span.${event.severity === "info" ? "" : toneOf(event.severity)}`, event.message),
    );
  return card(
    "Events",
    "newest first",
    el("ol.events.scrolls", { tabindex: 0, "aria-label": "Events" }, events.toReversed().map(item)),
  );
}
