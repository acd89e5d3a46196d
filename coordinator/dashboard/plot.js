// Paints one chart on a canvas.

import { number } from "./format.js";
import { roundTicks, valueAxis } from "./scale.js";
import { resolveColor } from "./theme.js";

export const MARGIN = { left: 46, right: 10, top: 10, bottom: 22 };

/** Clears the canvas and sizes it for the screen. Its context counts in CSS pixels. */
export function freshContext(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  context.lineJoin = "round";
  return context;
}

/** With enough digits to tell the ticks apart. */
function tickLabels(ticks) {
  for (let digits = 3; ; digits++) {
    const labels = ticks.map((tick) => number(tick, digits));
    if (
      digits === 9 ||
      ticks.every((tick) => Math.abs(Number(tick.toPrecision(digits)) - tick) <= 1e-9 * Math.abs(tick))
    )
      return labels;
  }
}

class Painter {
  constructor(canvas, lines, [first, last], log) {
    this.canvas = canvas;
    this.context = freshContext(canvas);
    this.right = canvas.clientWidth - MARGIN.right;
    this.bottom = canvas.clientHeight - MARGIN.bottom;
    this.x = (step) => MARGIN.left + ((step - first) / (last - first)) * (this.right - MARGIN.left);
    const values = lines.flatMap((line) =>
      line.points.flatMap((point) => (point.mean === null ? [] : [point.min, point.max])),
    );
    this.axis = valueAxis(values, log, this.bottom, MARGIN.top);
    this.stepTicks = roundTicks(first, last, Math.min(10, (this.right - MARGIN.left) / 64), 1);
  }

  use(color, alpha = 1, width = 1) {
    const { context } = this;
    context.strokeStyle = context.fillStyle = resolveColor(this.canvas, color);
    context.globalAlpha = alpha;
    context.lineWidth = width;
  }

  trace(places) {
    this.context.beginPath();
    for (const [x, y] of places) this.context.lineTo(x, y);
    return this.context;
  }

  upright(step) {
    const x = Math.round(this.x(step)) + 0.5;
    this.trace([
      [x, MARGIN.top],
      [x, this.bottom],
    ]).stroke();
  }

  dot(point, radius) {
    this.context.beginPath();
    this.context.arc(this.x(point.step), this.axis.place(point.mean), radius, 0, 2 * Math.PI);
    this.context.fill();
  }

  grid() {
    const { context, axis } = this;
    const heights = axis.ticks.map((tick) => Math.round(axis.place(tick)) + 0.5);
    this.use("line");
    for (const y of [...heights, this.bottom + 0.5])
      this.trace([
        [MARGIN.left, y],
        [this.right, y],
      ]).stroke();
    this.use("muted");
    context.textAlign = "right";
    tickLabels(axis.ticks).forEach((label, i) =>
      context.fillText(label, MARGIN.left - 7, heights[i] + 4, MARGIN.left - 7),
    );
    context.textAlign = "center";
    tickLabels(this.stepTicks).forEach((label, i) => {
      const edge = this.canvas.clientWidth - context.measureText(label).width / 2;
      context.fillText(label, Math.min(this.x(this.stepTicks[i]), edge), this.bottom + 16);
    });
  }

  /** The mean as a line, and the least and greatest values as a band around it, which is where spikes show. */
  line({ color, points, dots }) {
    const finite = points.filter((point) => point.mean !== null);
    const places = (field) => finite.map((point) => [this.x(point.step), this.axis.place(point[field])]);
    if (finite.some((point) => point.count > 1)) {
      this.use(color, 0.2);
      this.trace([...places("max"), ...places("min").reverse()]).fill();
      this.use(color, 0.6, 0.9);
      this.trace(places("max")).stroke();
    }
    this.use(color, 1, finite.length > this.right ? 1.15 : 1.5);
    this.context.setLineDash(dots ? [5, 4] : []);
    this.trace(places("mean")).stroke();
    this.context.setLineDash([]);
    if ((dots && finite.length < 100) || finite.length === 1) finite.forEach((point) => this.dot(point, 2.8));
    this.use("bad");
    for (const point of points) if (point.notFinite) this.context.fillRect(this.x(point.step) - 1, MARGIN.top, 2, 6);
  }

  mark({ step, kind }) {
    const x = this.x(step);
    if (kind !== "checkpoint") {
      this.use(kind === "spike" ? "warn" : "bad", 0.85);
      this.context.setLineDash([4, 3]);
      this.upright(step);
      this.context.setLineDash([]);
      this.trace([
        [x - 4, MARGIN.top - 6],
        [x + 4, MARGIN.top - 6],
        [x, MARGIN.top],
      ]).fill();
    } else {
      this.use("good");
      this.trace([
        [x - 4.5, this.bottom],
        [x + 4.5, this.bottom],
        [x, this.bottom - 7],
      ]).fill();
    }
  }
}

/** `cursor` is a step or null, `picked` holds the lines' points there, and `selection` is two steps or null. */
export function paint(canvas, { lines, marks, domain, log, cursor, picked, selection }) {
  const painter = new Painter(canvas, lines, domain, log);
  const { context } = painter;
  // A command that does not report a value has NaN for it in every step.
  if (!lines.some((line) => line.points.some((point) => point.count > 0))) {
    painter.use("muted");
    context.textAlign = "center";
    return context.fillText(
      lines.length ? "Not reported, or not finite" : "No steps yet",
      canvas.clientWidth / 2,
      canvas.clientHeight / 2,
    );
  }
  painter.grid();
  context.beginPath();
  context.rect(MARGIN.left - 5, 0, painter.right - MARGIN.left + 10, painter.bottom + 2);
  context.clip();
  for (const mark of marks) painter.mark(mark);
  for (const line of lines) painter.line(line);
  if (selection) {
    const [from, to] = selection.map(painter.x);
    painter.use("accent", 0.15);
    context.fillRect(from, MARGIN.top, to - from, painter.bottom - MARGIN.top);
  }
  if (cursor === null) return;
  painter.use("muted", 0.7);
  painter.upright(cursor);
  for (const { line, point } of picked.filter((one) => one.point.mean !== null)) {
    painter.use(line.color);
    painter.dot(point, 3.5);
  }
}
