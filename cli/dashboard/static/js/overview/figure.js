// Translating one of our charts into uPlot's options and data.

import { formatCount } from "../core/format.js";
import { resolveColour } from "../core/theme.js";
import { numberLabels, roundTicks, valueRange } from "./axes.js";
import { isHeldOut, isSmoothed, tracesOf } from "./traces.js";

/** The style sheet's colours for a chart's lines, in order. No chart has more lines than this. */
export const LINE_COLOURS = ["accent", "amber", "teal", "rose", "odd", "calm", "good", "quiet"];

const MAX_POINTS_WITH_MARKERS = 30;
const MAX_ROLLBACK_LABELS = 4;
const UNDONE_OPACITY = 0.4;

// Lengths are in CSS pixels, before an appearance's `scale`.
const FONT_SIZE = 11;
const DIGIT_WIDTH = 6.5;
const STEP_TICK_SPACE = 64;
const VALUE_TICK_SPACE = 24;

/**
 * Returns the options and the data to pass to uPlot.
 *
 * `appearance` is `{ theme, width, height, scale }`. Its `scale` multiplies every length, to add resolution.
 */
export function buildFigure(chart, appearance) {
  const { theme, width, height, scale } = appearance;
  const style = {
    scale,
    colour: (name) => resolveColour(name, theme),
    font: (pixelRatio) => `${Math.round(FONT_SIZE * scale * pixelRatio)}px ${resolveFont()}`,
  };
  const traces = chart.lines.flatMap((line) => tracesOf(line, chart.history));
  const options = {
    width: width * scale,
    height: height * scale,
    padding: [8 * scale, 22 * scale, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { dist: 4 } },
    scales: {
      x: { time: false, range: (_, min, max) => (min < max ? [min, max] : [min, min + 1]) },
      y: { range: (_, min, max) => valueRange(min ?? 0, max ?? 0, !chart.mayOmitZero) },
    },
    axes: [stepAxis(style), valueAxis(chart, style)],
    series: [{}, ...traces.map((trace) => traceSeries(trace, chart.history, style))],
    hooks: {
      drawClear: [(plot) => shadeUndoneSteps(plot, chart.history, style)],
      draw: [(plot) => markRollbacks(plot, chart, style)],
    },
  };
  // This table has no values. It gives every chart the same x axis, and the cursor a stop at each rollback.
  const landmarks = [[0, ...chart.history.rollbacks.map(({ step }) => step), chart.history.lastStep]];
  const tables = [...traces.map(({ steps, values }) => [steps, values]), landmarks];
  return { options, data: window.uPlot.join(tables) };
}

let fontFamily;
const resolveFont = () => (fontFamily ??= getComputedStyle(document.body).fontFamily);

/** The options of both axes. uPlot's own ticks fail on tiny or huge values, so it is given one increment. */
const plainAxis = ({ scale, colour, font }) => ({
  font: font(1),
  stroke: colour("muted"),
  gap: 6 * scale,
  ticks: { show: false },
  incrs: [10],
  space: Number.MIN_VALUE,
});

function stepAxis(style) {
  const mostTicks = (plot) => Math.max(2, plot.width / style.scale / STEP_TICK_SPACE - 1);
  return {
    ...plainAxis(style),
    size: 22 * style.scale,
    grid: { show: false },
    splits: (plot, _, min, max) => roundTicks(min, max, mostTicks(plot), 1),
    values: (_, ticks) => ticks.map(formatCount),
  };
}

function valueAxis({ labels = numberLabels }, style) {
  const { scale, colour } = style;
  const longest = (texts) => Math.max(4, ...(texts ?? []).map((text) => text.length));
  return {
    ...plainAxis(style),
    size: (_, texts) => (14 + DIGIT_WIDTH * longest(texts)) * scale,
    grid: { stroke: colour("rule"), width: scale },
    splits: (plot, _, min, max) => roundTicks(min, max, Math.min(8, plot.height / scale / VALUE_TICK_SPACE)),
    values: (_, ticks) => labels(ticks),
  };
}

function traceSeries({ line, isUndone, isAverage }, history, { scale, colour }) {
  const isFaint = isSmoothed(line) && !isAverage;
  const maxMarkers = isHeldOut(line) ? 2 * MAX_POINTS_WITH_MARKERS : MAX_POINTS_WITH_MARKERS;
  return {
    label: [line.metric, isUndone && "undone", isAverage && "average"].filter(Boolean).join(" "),
    stroke: colour(line.colour),
    width: (isFaint ? 1 : 2) * scale,
    alpha: (isFaint ? 0.3 : 1) * (isUndone ? UNDONE_OPACITY : 1),
    cap: "round",
    paths: (plot, index) => linePath(positionsOf(plot, index), history),
    points: {
      show: line.steps.length <= maxMarkers,
      width: 0,
      fill: colour(line.colour),
      paths: (plot, index) => markerPath(plot, index, isHeldOut(line), scale * devicePixelRatio),
    },
  };
}

/** Returns a series' points as `{ step, x, y }`, on the canvas. */
function positionsOf(plot, index) {
  const values = plot.data[index];
  return plot.data[0].flatMap((step, row) => {
    if (values[row] === undefined) return [];
    return { step, x: plot.valToPos(step, "x", true), y: plot.valToPos(values[row], "y", true) };
  });
}

/** Joins points by a line, except across a rollback. uPlot's own gaps close when under a pixel wide. */
function linePath(positions, history) {
  const stroke = new Path2D();
  positions.forEach(({ step, x, y }, index) => {
    const isFirst = index === 0 || history.hasRollbackBetween(positions[index - 1].step, step);
    if (isFirst) stroke.moveTo(x - 0.01, y); // A point that stands alone is then a dot.
    stroke.lineTo(x, y);
  });
  return { stroke };
}

function markerPath(plot, index, isDiamond, pixel) {
  const { min, max } = plot.scales.x;
  const radius = (isDiamond ? 5 : 2.5) * pixel;
  const fill = new Path2D();
  for (const { step, x, y } of positionsOf(plot, index)) {
    if (step < min || step > max) continue;
    fill.moveTo(x + radius, y);
    if (isDiamond) {
      fill.lineTo(x, y + radius);
      fill.lineTo(x - radius, y);
      fill.lineTo(x, y - radius);
    } else {
      fill.arc(x, y, radius, 0, 2 * Math.PI);
    }
  }
  return { fill };
}

/** Calls `draw` with the canvas's context, clipped to the plotting area, and then restores the context. */
function drawInside({ ctx, bbox }, draw) {
  ctx.save();
  ctx.beginPath();
  ctx.rect(bbox.left, bbox.top, bbox.width + devicePixelRatio, bbox.height);
  ctx.clip();
  draw(ctx, bbox);
  ctx.restore();
}

function shadeUndoneSteps(plot, history, { colour }) {
  drawInside(plot, (context, { top, height }) => {
    context.fillStyle = colour("muted");
    context.globalAlpha = 0.12;
    for (const [first, last] of history.undone) {
      const left = plot.valToPos(first - 0.5, "x", true);
      context.fillRect(left, top, plot.valToPos(last + 1, "x", true) - left, height);
    }
  });
}

/** Draws a dashed line at each rollback. The main chart also says where the newest ones led. */
function markRollbacks(plot, { history, isMain }, { scale, colour, font }) {
  const pixel = scale * devicePixelRatio;
  const { min, max } = plot.scales.x;
  const visible = history.rollbacks.filter(({ step }) => min <= step && step <= max);
  drawInside(plot, (context, { left, top, height }) => {
    Object.assign(context, { strokeStyle: colour("muted"), fillStyle: colour("muted"), lineWidth: pixel });
    Object.assign(context, { font: font(devicePixelRatio), textAlign: "right", textBaseline: "bottom" });
    context.lineCap = "butt";
    context.setLineDash([4 * pixel, 3 * pixel]);
    context.beginPath();
    for (const { step } of visible) {
      context.moveTo(plot.valToPos(step, "x", true), top);
      context.lineTo(plot.valToPos(step, "x", true), top + height);
    }
    context.stroke();
    if (!isMain) return;
    visible.slice(-MAX_ROLLBACK_LABELS).forEach(({ step, to }, index) => {
      const text = `back to ${formatCount(to)}`;
      const leftmost = left + context.measureText(text).width;
      const right = Math.max(plot.valToPos(step, "x", true) - 4 * pixel, leftmost);
      context.fillText(text, right, top + height - (2 + 14 * index) * pixel);
    });
  });
}
