// Values as people read them.

export const NONE = "–";

export const whole = (value) => value.toLocaleString("en-US");

export const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Null is a value that was not finite. */
export function number(value, digits = 4) {
  if (value === null) return "NaN";
  const size = Math.abs(value);
  if (size !== 0 && (size < 0.01 || size >= 1e18)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  const power = size < 1000 || size < 10 ** digits ? 0 : Math.floor(Math.log10(size) / 3);
  return Number((value / 1000 ** power).toPrecision(digits)) + ["", "k", "M", "G", "T", "P"][power];
}

export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export function bytes(value) {
  if (!value) return NONE;
  const power = Math.min(5, Math.floor(Math.log2(value) / 10));
  const scaled = value / 1024 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Number((seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3))} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const part = (unit, limit) => Math.floor(seconds / unit) % limit;
  if (seconds < 3600) return `${part(60, 60)} min ${part(1, 60)} s`;
  if (seconds < 86400) return `${part(3600, 24)} h ${part(60, 60)} min`;
  return `${part(86400, Infinity)} d ${part(3600, 24)} h`;
}

/** The time of day, after the date unless that is today's. */
export function moment(seconds) {
  const date = new Date(seconds * 1000);
  const time = date.toLocaleTimeString([], { hourCycle: "h23" });
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString([], { month: "short", day: "numeric" })}, ${time}`;
}

/** "node_lost" becomes "Node lost". */
export const words = (name) => name.charAt(0).toUpperCase() + name.slice(1).toLowerCase().replaceAll("_", " ");

export function layout(parallel = {}) {
  const axes = ["data", "context", "tensor", "pipeline", "expert"].filter((axis) => parallel[axis] > 1);
  return axes.map((axis) => `${axis} ${parallel[axis]}`).join(" × ");
}
