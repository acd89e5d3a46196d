// The resolved job, a card for each section.

import { get, jobRoute } from "./api.js";
import { el, update } from "./dom.js";
import { card } from "./widgets.js";

const isSection = (value) => value?.constructor === Object;

/** [dotted key, value as text] for every leaf, but for empty lists. */
export function leavesOf(section, prefix = "") {
  return Object.entries(section).flatMap(([name, value]) => {
    if (isSection(value)) return leavesOf(value, `${prefix}${name}.`);
    if (Array.isArray(value) && !value.length) return [];
    return [[prefix + name, typeof value === "string" ? value : JSON.stringify(value)]];
  });
}

export function specTab() {
  const element = el("div.sections");
  const section = ([title, leaves]) =>
    leaves.length > 0 &&
    card(
      title,
      "",
      el(
        "dl.facts",
        leaves.map(([name, value]) => [el("dt", name), el("dd", value)]),
      ),
    );

  async function refresh(job) {
    const entries = Object.entries(await get(jobRoute(job.id, "spec")));
    const plain = Object.fromEntries(entries.filter(([, value]) => !isSection(value)));
    const sections = [["job", plain], ...entries.filter(([, value]) => isSection(value))];
    update(
      element,
      sections.map(([title, keys]) => section([title, leavesOf(keys)])),
    );
  }
  return { element, refresh };
}
