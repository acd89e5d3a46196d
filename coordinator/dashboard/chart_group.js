// The charts of one run or several, with one zoom and one cursor.

import { get, jobRoute } from "./api.js";
import { Chart } from "./chart.js";
import { el } from "./dom.js";

const TITLES = {
  loss: "Loss",
  grad_norm: "Global norm",
  lr: "Learning rate",
  loss_scale: "Loss scale",
  tokens_per_second: "Tokens a second",
  reward_margin: "Reward margin",
  reward_accuracy: "Reward accuracy",
};
/** Only a DPO run has these. */
const OPTIONAL = ["reward_margin", "reward_accuracy"];
const NAMES = [...Object.keys(TITLES), "eval_loss", "extra"].join(",");
const FEWEST_STEPS = 4;
/** A number that is reported rarely would be a line too short to see. */
const MOST_DOTS = 30;

const toPoints = (rows) =>
  rows.map(([step, mean, min, max, count, notFinite]) => ({ step, mean, min, max, count, notFinite }));

export class ChartGroup {
  /** Each is {step, kind: "restart" or "checkpoint", label}. */
  marks = [];
  domain = [0, 1];
  cursor = null;
  /** The chart that shows the tip. */
  pointed = null;
  #zoom = null;
  #extent = [0, 1];
  #frame = 0;

  /** `onZoom` should lead to a call of `load`. */
  constructor(signal, onZoom) {
    this.onZoom = onZoom;
    this.resetButton = el("button.quiet", { onclick: () => this.resetZoom() });
    this.charts = new Map(Object.keys(TITLES).map((name) => [name, new Chart(this, TITLES[name], name === "loss")]));
    this.element = el("div.charts");
    for (const [name, chart] of this.charts) {
      chart.element.hidden = OPTIONAL.includes(name);
      this.element.append(chart.element);
    }
    const observer = new ResizeObserver(() => this.#draw());
    observer.observe(this.element);
    signal.addEventListener("abort", () => observer.disconnect());
    document.addEventListener("themechange", () => this.#draw(), { signal });
  }

  /** Fetches and draws runs, each {id, label, color}. */
  async load(runs, marks = []) {
    const zoom = this.#zoom;
    const parameters = {
      names: NAMES,
      points: this.element.clientWidth < 600 ? 300 : 800,
      from: zoom?.[0],
      to: zoom?.[1],
    };
    const all = await Promise.all(runs.map((run) => get(jobRoute(run.id, "series"), parameters)));
    if (zoom !== this.#zoom) return;
    const filled = all.filter((series) => series.last_step > 0);
    if (!zoom && filled.length) {
      const first = Math.min(...filled.map((series) => series.first_step));
      this.domain = this.#extent = [first, Math.max(first + 1, ...filled.map((series) => series.last_step))];
    }
    for (const name of all.flatMap((series) => Object.keys(series.extra))) {
      if (this.charts.has(name)) continue;
      this.charts.set(name, new Chart(this, name, false));
      this.element.append(this.charts.get(name).element);
    }
    const alone = runs.length === 1;
    for (const [name, chart] of this.charts) {
      const usual = Object.hasOwn(TITLES, name);
      const rows = all.map((series) => (usual ? series[name] : (new Map(Object.entries(series.extra)).get(name) ?? [])));
      if (rows.some((some) => some.length)) chart.element.hidden = false;
      chart.lines = runs.flatMap(({ label, color }, i) => {
        const line = {
          label: label ?? (name === "loss" ? "training" : usual ? TITLES[name] : name),
          color,
          points: toPoints(rows[i]),
          dots: !usual && rows[i].length <= MOST_DOTS,
        };
        if (name !== "loss") return [line];
        const evaluation = { label: alone ? "evaluation" : `${label}, evaluation`, color: alone ? "series-1" : color };
        return [line, { ...evaluation, points: toPoints(all[i].eval_loss), dots: true }];
      });
    }
    this.marks = marks;
    this.#draw();
  }

  setCursor(chart, step) {
    this.pointed = chart;
    this.cursor = step;
    this.#draw();
  }

  zoomTo(from, to) {
    const first = Math.max(this.#extent[0], Math.floor(from));
    const last = Math.max(first + FEWEST_STEPS, Math.ceil(to));
    this.#setZoom(first === this.#extent[0] && last >= this.#extent[1] ? null : [first, last]);
  }

  /** About the cursor, or the middle. */
  zoomBy(factor) {
    const [first, last] = this.domain;
    const centre = this.cursor ?? (first + last) / 2;
    this.zoomTo(centre - (centre - first) * factor, Math.min(this.#extent[1], centre + (last - centre) * factor));
  }

  resetZoom() {
    this.#setZoom(null);
  }

  #setZoom(zoom) {
    this.#zoom = zoom;
    this.domain = zoom ?? this.#extent;
    this.#draw();
    this.onZoom();
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => {
      this.resetButton.textContent = this.#zoom ? "Reset zoom" : "Drag to zoom";
      this.resetButton.disabled = !this.#zoom;
      for (const [, chart] of this.charts) if (!chart.element.hidden) chart.draw();
    });
  }
}
