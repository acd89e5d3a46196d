// One chart: its heading, its tip, and what the pointer and the keys do to it.

import { el, update } from "./dom.js";
import { count, number, whole } from "./format.js";
import { MARGIN, paint } from "./plot.js";
import { key } from "./widgets.js";

const MARK_COLORS = { restart: "bad", spike: "warn", checkpoint: "good" };

const nearest = (points, step) =>
  points.reduce((best, point) => (Math.abs(point.step - step) < Math.abs(best.step - step) ? point : best), points[0]);

function describe({ line, point }, cursor) {
  const range =
    point.count > 1 ? `${number(point.min)} to ${number(point.max)} over ${count(point.count, "step")}` : "";
  return [
    key(
      line.color,
      line.dots && point.step !== cursor ? `${line.label} at ${whole(point.step)}` : line.label,
      number(point.mean, 5),
    ),
    range && el("span.muted", range),
    point.notFinite > 0 && key("bad", `Not finite in ${count(point.notFinite, "step")}`),
  ];
}

/** `group` (chart_group.js) holds what charts share: the steps shown, the marks and the cursor. */
export class Chart {
  /** Each is {label, color, points, dots}. */
  lines = [];
  #log = false;
  #selection = null;

  constructor(group, title, large) {
    this.group = group;
    this.large = large;
    this.canvas = el("canvas", {
      tabindex: 0,
      role: "img",
      "aria-label": `${title} by step. Arrows read values, + and - zoom.`,
    });
    this.tip = el("div.tip", { hidden: true, role: "status" });
    this.legend = el("span.row");
    const log = el("button.quiet.end", { "aria-pressed": "false", "aria-label": `Log scale for ${title}` }, "Log");
    log.addEventListener("click", () => {
      this.#log = !this.#log;
      log.ariaPressed = String(this.#log);
      this.draw();
    });
    const header = el("header.row", el("h2", title), this.legend, log, large && group.resetButton);
    this.element = el(`section.card.chart.${large ? "large" : ""}`, header, el("div.plot", this.canvas, this.tip));
    this.#listen();
  }

  #stepAt(event) {
    const [first, last] = this.group.domain;
    const share = (event.offsetX - MARGIN.left) / (this.canvas.clientWidth - MARGIN.left - MARGIN.right);
    return first + Math.min(1, Math.max(0, share)) * (last - first);
  }

  #points() {
    return this.lines.flatMap((line) => line.points).sort((a, b) => a.step - b.step);
  }

  #pointAt(event) {
    if (this.#selection) this.#selection[1] = this.#stepAt(event);
    this.group.setCursor(this, nearest(this.#points(), this.#stepAt(event))?.step ?? null);
  }

  #listen() {
    const on = (type, listener) => this.canvas.addEventListener(type, listener);
    const leave = () => {
      this.#selection = null;
      this.group.setCursor(null, null);
    };
    on("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.canvas.setPointerCapture(event.pointerId);
      this.#selection = [this.#stepAt(event), this.#stepAt(event)];
      this.#pointAt(event);
    });
    on("pointermove", (event) => this.#pointAt(event));
    on("pointerup", () => {
      const [from, to] = this.#selection?.sort((a, b) => a - b) ?? [0, 0];
      const [first, last] = this.group.domain;
      this.#selection = null;
      if (to - from > (last - first) / 100) this.group.zoomTo(from, to);
    });
    // A finger leaves whenever it lifts, and what it pointed at should stay.
    on("pointerleave", (event) => event.pointerType === "mouse" && leave());
    on("pointercancel", leave);
    on("blur", leave);
    on("dblclick", () => this.group.resetZoom());
    on("keydown", (event) => this.#press(event));
  }

  #press(event) {
    const { group } = this;
    const move = (by) => {
      const steps = [...new Set(this.#points().map((point) => point.step))];
      const here = group.cursor === null ? steps.length : steps.findLastIndex((step) => step <= group.cursor);
      group.setCursor(this, steps[Math.min(steps.length - 1, Math.max(0, here + by))] ?? null);
    };
    const stride = event.shiftKey ? 10 : 1;
    const action = {
      ArrowLeft: () => move(-stride),
      ArrowRight: () => move(stride),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      "+": () => group.zoomBy(0.5),
      "=": () => group.zoomBy(0.5),
      "-": () => group.zoomBy(2),
      Escape: () => group.resetZoom(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }

  #drawLegend(lines, picked) {
    if (!this.large) {
      const point = lines.length === 1 && (picked[0]?.point ?? lines[0].points.at(-1));
      return update(this.legend, point?.count > 0 && el("span.small.muted", number(point.mean, 3)));
    }
    // A run's evaluation needs no entry where it has the run's own colour.
    const distinct = lines.filter((line) => lines.find((other) => other.color === line.color) === line);
    const kinds = Object.keys(MARK_COLORS).filter((kind) => this.group.marks.some((mark) => mark.kind === kind));
    update(
      this.legend,
      distinct.map((line) => key(line.color, line.label)),
      kinds.map((kind) => key(MARK_COLORS[kind], kind)),
    );
  }

  #drawTip(picked) {
    const { cursor, domain, marks, pointed } = this.group;
    this.tip.hidden = pointed !== this || cursor === null;
    if (this.tip.hidden) return;
    const span = domain[1] - domain[0];
    const near = marks.filter((mark) => Math.abs(mark.step - cursor) <= span / 150).slice(0, 4);
    update(
      this.tip,
      el("strong", `Step ${whole(cursor)}`),
      picked.map((one) => describe(one, cursor)),
      near.map((mark) => key(MARK_COLORS[mark.kind], mark.label)),
    );
    const width = this.canvas.clientWidth;
    const x = MARGIN.left + ((cursor - domain[0]) / span) * (width - MARGIN.left - MARGIN.right);
    this.tip.style.left = `${Math.max(0, x + 12 + this.tip.offsetWidth > width ? x - 12 - this.tip.offsetWidth : x + 12)}px`;
  }

  draw() {
    const { cursor, domain, marks } = this.group;
    const lines = this.lines.filter((line) => line.points.length);
    // A run that has ended has no value beyond its last step.
    const reaches = (line) => line.dots || cursor <= line.points.at(-1).step + (domain[1] - domain[0]) / 100;
    const picked =
      cursor === null ? [] : lines.filter(reaches).map((line) => ({ line, point: nearest(line.points, cursor) }));
    paint(this.canvas, { lines, marks, domain, log: this.#log, cursor, picked, selection: this.#selection });
    this.#drawLegend(lines, picked);
    this.#drawTip(picked);
  }
}
