// A job's ranks, a row for each stage: cards for a few, and a map of small squares for many.

import { el, update } from "./dom.js";
import { NONE, bytes, count, duration, layout, words } from "./format.js";
import { freshContext } from "./plot.js";
import { resolveColor } from "./theme.js";
import { empty, toneOf } from "./widgets.js";

const MOST_CARDS = 64;
const MOST_TROUBLED_CARDS = 12;
const TONE_COLORS = { busy: "accent", idle: "muted" };

function rankCard(rank) {
  return el(
    `li.rank.${toneOf(rank.health)}`,
    {
      title: `Stage ${rank.stage}, data ${rank.dp}, context ${rank.cp}, tensor ${rank.tp}; slot ${rank.slot}, process ${rank.pid}; peak memory ${bytes(rank.peak_memory_bytes)}`,
    },
    el(
      "div.row",
      el("strong", `Rank ${rank.rank}`),
      el("span.health.end", rank.health === "ok" ? "OK" : words(rank.health)),
    ),
    el("div", rank.node),
    el(
      "div.row.muted",
      bytes(rank.memory_bytes),
      el("span.end", rank.busy_step_seconds ? duration(rank.busy_step_seconds) : NONE),
    ),
  );
}

const stageRow = (label, ranks) => el("div.stage", el("span.small.muted", label), el("ul", ranks.map(rankCard)));

export class RankGrid {
  #ranks = [];
  /** Of the map's squares, in the order of the ranks. */
  #places = [];
  #picked = 0;
  #aside = el("span.end.small.muted");
  #cards = el("div.ranks");
  #map = el("canvas.rank-map", {
    hidden: true,
    tabindex: 0,
    role: "img",
    "aria-label": "Ranks by stage. Arrows choose one.",
  });

  constructor() {
    this.element = el(
      "section.card",
      el("header.row", el("h2", "Ranks"), this.#aside),
      el("div.ranks", this.#map, this.#cards),
    );
    this.#map.addEventListener("pointermove", (event) => this.#pickNear(event.offsetX, event.offsetY));
    this.#map.addEventListener("keydown", (event) => {
      const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1.4], ArrowDown: [0, 1.4] }[event.key];
      if (!move) return;
      event.preventDefault();
      const { x, y, size } = this.#places[this.#picked];
      this.#pickNear(x + size * (0.5 + move[0]), y + size * (0.5 + move[1]));
    });
  }

  show(job) {
    this.#ranks = job.ranks;
    update(
      this.#aside,
      job.ranks.length > 0 && [count(job.ranks.length, "rank"), layout(job.parallel)].filter(Boolean).join(" · "),
    );
    this.#draw();
  }

  #pickNear(x, y) {
    const distances = this.#places.map((place) =>
      Math.hypot(place.x + place.size / 2 - x, place.y + place.size / 2 - y),
    );
    this.#picked = distances.reduce((best, distance, i) => (distance < distances[best] ? i : best), 0);
    this.#draw();
  }

  #draw() {
    const ranks = this.#ranks;
    const stages = [...Map.groupBy(ranks, (rank) => rank.stage)];
    this.#map.hidden = ranks.length <= MOST_CARDS;
    if (!ranks.length) return update(this.#cards, empty("No ranks are placed"));
    if (this.#map.hidden)
      return update(
        this.#cards,
        stages.map(([stage, members]) => stageRow(`Stage ${stage}`, members)),
      );
    this.#picked = Math.min(this.#picked, ranks.length - 1);
    this.#drawMap(stages);
    const troubled = ranks
      .filter((rank) => rank.health === "slow" || rank.health === "lost")
      .slice(0, MOST_TROUBLED_CARDS);
    update(
      this.#cards,
      stageRow("Chosen", [ranks[this.#picked]]),
      troubled.length > 0 && stageRow("Trouble", troubled),
    );
  }

  #drawMap(stages) {
    const left = 66;
    const size = this.#ranks.length > 4096 ? 5 : this.#ranks.length > 512 ? 8 : 14;
    const columns = Math.max(1, Math.floor((this.#map.clientWidth - left) / size));
    const tops = [0];
    for (const [, members] of stages)
      tops.push(tops.at(-1) + Math.max(12, size * Math.ceil(members.length / columns)) + 3);
    this.#places = stages.flatMap(([, members], row) =>
      members.map((_, i) => ({ x: left + size * (i % columns), y: tops[row] + size * Math.floor(i / columns), size })),
    );
    this.#map.style.height = `${tops.at(-1)}px`;
    const context = freshContext(this.#map);
    const colors = {};
    const color = (name) => (colors[name] ??= resolveColor(this.#map, TONE_COLORS[name] ?? name));
    context.fillStyle = color("muted");
    stages.forEach(([stage], row) => context.fillText(`Stage ${stage}`, 0, tops[row] + 10));
    this.#places.forEach(({ x, y }, i) => {
      const { health } = this.#ranks[i];
      context.fillStyle = color(i === this.#picked ? "text" : toneOf(health));
      context.globalAlpha = health === "ok" && i !== this.#picked ? 0.45 : 1;
      context.fillRect(x, y, size - 1, size - 1);
    });
  }
}
