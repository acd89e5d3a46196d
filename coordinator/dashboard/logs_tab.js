// The ranks' output. It follows the newest line unless the reader has scrolled up.

import { get, jobRoute } from "./api.js";
import { el } from "./dom.js";
import { moment } from "./format.js";
import { empty } from "./widgets.js";

const MOST_LINES = 2000;

export function logsTab(_signal, hurry) {
  let cursor = 0;
  const lines = el("ol.log.scrolls", { tabindex: 0, "aria-label": "Log lines" });
  const nothing = empty("No lines yet");
  const search = el("input", { type: "search", placeholder: "Filter", "aria-label": "Filter lines" });
  const rank = el("input.end.rank-filter", {
    type: "number",
    min: 0,
    max: 65535,
    placeholder: "All ranks",
    "aria-label": "Rank",
  });
  const chosenRank = () => (rank.value && rank.validity.valid ? rank.valueAsNumber : undefined);
  const sift = (line) => (line.hidden = !line.lastChild.textContent.toLowerCase().includes(search.value.toLowerCase()));
  search.addEventListener("input", () => [...lines.children].forEach(sift));
  rank.addEventListener("input", () => {
    cursor = 0;
    lines.replaceChildren();
    hurry();
  });

  async function refresh(job) {
    const asked = { after: cursor, rank: chosenRank(), tail: MOST_LINES };
    const page = await get(jobRoute(job.id, "logs"), asked);
    if (asked.rank !== chosenRank() || asked.after !== cursor) return;
    cursor = page.cursor;
    const following = lines.scrollHeight - lines.scrollTop - lines.clientHeight < 30;
    for (const line of page.lines) {
      const time = el("time.muted.wide-only", moment(line.time));
      sift(lines.appendChild(el("li", time, el("span.muted.number", line.rank), el("span.text", line.text))));
    }
    while (lines.childElementCount > MOST_LINES) lines.firstChild.remove();
    nothing.hidden = lines.childElementCount > 0;
    lines.hidden = !nothing.hidden;
    if (following) lines.scrollTop = lines.scrollHeight;
  }
  return { element: el("section.card", el("header.row", el("h2", "Logs"), rank, search), nothing, lines), refresh };
}
