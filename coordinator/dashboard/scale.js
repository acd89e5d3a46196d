// Axes: from values to pixels, and the round values to label.

/** About `wanted` multiples of 1, 2 or 5 times a power of ten, no closer than `finest`. */
export function roundTicks(low, high, wanted, finest = 0) {
  const rough = Math.max((high - low) / wanted, finest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap + 0);
}

function logTicks(low, high, wanted) {
  const [first, last] = [Math.log10(low), Math.log10(high)];
  if (last - first < 1) return roundTicks(low, high, wanted);
  if (last - first > wanted / 2) return roundTicks(first, last, wanted, 1).map((power) => 10 ** power);
  const powers = Array.from({ length: Math.ceil(last) - Math.floor(first) }, (_, i) => 10 ** (Math.floor(first) + i));
  return powers.flatMap((power) => [power, 2 * power, 5 * power]).filter((tick) => tick >= low && tick <= high);
}

/** An axis that holds `values` with a little room. On a log scale, one that is not above 0 lies at the bottom. */
export function valueAxis(values, log, bottom, top) {
  const warp = log ? Math.log10 : (value) => value;
  const warped = values.map(warp).filter(Number.isFinite);
  let low = warped.length ? Math.min(...warped) : 0;
  let high = warped.length ? Math.max(...warped) : 1;
  const room = high > low ? 0.06 * (high - low) : 0.1 * Math.abs(high) || 1;
  [low, high] = [!log && low >= 0 ? Math.max(0, low - room) : low - room, high + room];
  const wanted = Math.max(3, (bottom - top) / 42);
  return {
    place: (value) => (log && value <= 0 ? bottom : bottom + ((warp(value) - low) / (high - low)) * (top - bottom)),
    ticks: log ? logTicks(10 ** low, 10 ** high, wanted) : roundTicks(low, high, wanted),
  };
}
