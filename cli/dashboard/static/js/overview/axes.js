// The ranges, ticks and labels of a chart's axes.

import { formatCount, formatSize } from "../core/format.js";

/** The room above and below a chart's values, as a share of their range. */
const PADDING = 0.05;
/** Values are taken as equal if they differ by less than this share of their size, as rounded means do. */
const ROUNDING = 1e-9;

/** Returns whether `min` and `max` differ by no more than rounding. */
export const isFlat = (min, max) => max - min <= ROUNDING * Math.max(Math.abs(min), Math.abs(max));

/** Returns the range of the y axis, for values from `min` to `max`. */
export function valueRange(min, max, includesZero) {
  const low = includesZero ? Math.min(min, 0) : min;
  const high = includesZero ? Math.max(max, 0) : max;
  if (low === 0 && high === 0) return [0, 1];
  const padding = isFlat(low, high) ? Math.abs(high) / 2 : PADDING * (high - low);
  return [low === 0 && includesZero ? 0 : low - padding, high + padding];
}

/** Returns at most `most` + 1 round numbers from `min` to `max`, which are at least `minGap` apart. */
export function roundTicks(min, max, most, minGap = 0) {
  const least = Math.max((max - min) / most, minGap);
  const power = 10 ** Math.floor(Math.log10(least));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const first = Math.ceil(min / gap);
  return Array.from({ length: Math.floor(max / gap) - first + 1 }, (_, index) => (first + index) * gap || 0);
}

/** Labels ticks with as many digits as it takes to tell them apart. */
export function numberLabels(ticks) {
  const largest = Math.max(...ticks.map(Math.abs));
  const gap = ticks.length > 1 ? ticks[1] - ticks[0] : largest || 1;
  const exponentOf = (value) => Math.floor(Math.log10(value * (1 + 1e-3))); // A gap of 0.1 may be 0.0999….
  const needsExponent = largest < 1e-3 || largest >= 1e7;
  const decimals = Math.max(0, (needsExponent ? exponentOf(largest) : 0) - exponentOf(gap));
  const label = (tick) => {
    if (tick === 0) return "0";
    if (needsExponent) return tick.toExponential(decimals);
    return decimals ? tick.toFixed(decimals) : formatCount(tick);
  };
  return ticks.map((tick) => label(tick).replace(/^-/, "−"));
}

/** Labels ticks that are shares, as in "25%". */
export const percentLabels = (ticks) => ticks.map((tick) => `${Number((100 * tick).toPrecision(6))}%`);

/** Labels ticks that are numbers of bytes. */
export const sizeLabels = (ticks) => ticks.map(formatSize);
