// Which metrics are charted, and the words round each chart.

import { h, memo } from "../core/dom.js";
import { count, number, percent, score, size, timing } from "../core/format.js";
import { empty, foreign, outdated, waiting } from "../parts/basics.js";
import { isDense } from "./figure.js";
import { plot } from "./plot.js";

const COLOURS = ["accent", "amber", "teal", "rose", "odd", "calm", "good", "quiet"];

/**
 * A chart has the metric of its key, or those named in `lines`, or all that start with its `prefix`.
 * `shared` is what differs in a share run.
 */
const CHARTS = [
  {
    key: "reward",
    title: "Reward",
    about: "The mean over each step's rollouts, and over tasks that are never trained on.",
    lines: { reward: "Training", eval_reward: "Held out" },
    format: score,
    isMain: true,
    shared: {
      about:
        "The mean over its own rollouts, tasks that are never trained on, and others' rollouts that it took.",
      lines: { reward: "Own", eval_reward: "Held out", shared_reward: "Shared" },
    },
  },
  {
    key: "groups",
    title: "Groups a step",
    about: "Its own make up for those that others do not supply.",
    lines: {},
    colours: ["accent", "teal"],
    format: count,
    shared: { lines: { groups: "Own", shared_groups: "Shared" } },
  },
  {
    key: "rewards",
    title: "Each reward's part",
    about: "Each function's mean, before its weight.",
    prefix: "rewards/",
    format: score,
  },
  {
    key: "shares",
    title: "Flat and truncated",
    about: "Flat groups teach nothing. Truncated rollouts ran out of tokens.",
    lines: { flat_share: "Flat", truncated_share: "Truncated" },
    format: percent,
    axis: { tickformat: ".0%", hoverformat: ".1%", rangemode: "tozero" },
  },
  {
    key: "entropy",
    title: "Entropy",
    about: "How varied the sampling is. Near zero, it has stopped exploring.",
  },
  { key: "gradient_norm", title: "Gradient norm", about: "Before clipping. Spikes warn of instability." },
  {
    key: "tokens_per_second",
    title: "Throughput",
    about: "Verified tokens a second.",
    axis: { tickformat: "~s", hoverformat: ",.0f", rangemode: "tozero" },
  },
  {
    key: "lag",
    title: "Staleness",
    about: "Versions by which rollouts trailed the policy.",
    shared: { lines: {} },
  },
  { key: "seconds", title: "Duration", about: "Seconds a step, evaluation aside.", format: timing },
  {
    key: "patch_bytes",
    title: "Patch size",
    about: "What a worker downloads for each version.",
    format: size,
    shared: { about: "What another learner downloads to verify each version." },
    axis: { tickformat: "~s", hoverformat: ".3~s", ticksuffix: "B", rangemode: "tozero" },
  },
  { key: "logit_error", title: "Proof error", about: "The largest mean logit error that was accepted." },
  { key: "logged", title: "Logged by rewards", about: "What they gave to log_metric.", prefix: "logged/" },
];

export const charts = (feed, isShared) =>
  h(
    "section.history",
    feed.data ? history(feed.data, isShared) : waiting(feed, "the charts"),
    outdated(feed),
  );

const history = memo((series, isShared) => {
  const metrics = new Map(Object.entries(series.lines).filter(([, line]) => line.steps.length));
  const rollbacks = Object.entries(series.rollbacks).map(([step, to]) => ({ step: Number(step), to }));
  const all = CHARTS.map((chart) => ({ ...chart, ...(isShared && chart.shared) }));
  const figures = all.map((chart) => figure(chart, linesOf(chart, metrics), rollbacks)).filter(Boolean);
  if (!figures.length) return empty("No charts yet", "They start with the first step.");
  const hints = [
    series.stride > 1 && h("span", `Each point is the mean of ${count(series.stride)} steps. `),
    [...metrics.values()].some(isDense) && h("span", "Bold lines are moving means. "),
    rollbacks.length > 0 && h("span", "Dashed uprights are rollbacks. "),
    h("span.with-mouse", "Drag to zoom, and double-click to go back."),
  ];
  return [h("header", h("h2", "Step by step"), h("p.note", hints)), h("div.charts", figures)];
});

function linesOf({ key, title, lines = { [key]: title }, prefix, colours = COLOURS }, metrics) {
  const family = () => [...metrics.keys()].filter((each) => each.startsWith(prefix)).sort();
  const names = prefix ? family().map((each) => [each, each.slice(prefix.length)]) : Object.entries(lines);
  return names
    .map(([metric, name], place) => ({ metric, name, colour: colours[place], ...metrics.get(metric) }))
    .filter((line) => line.steps);
}

function figure(chart, all, rollbacks) {
  if (!all.length) return null;
  const { key, title, about, format = number, isMain } = chart;
  const lines = all.slice(0, COLOURS.length);
  const newest = (line) => format(line.values.at(-1));
  const entry = (line) =>
    h("li", h("i", { style: `background: var(--${line.colour})` }), foreign(line.name), h("b", newest(line)));
  const hasLegend = chart.lines || chart.prefix;
  const omitted = all.length - lines.length;
  const label = lines
    .map((line) => `${line.name} from ${format(line.values[0])} to ${newest(line)}`)
    .join("; ");
  return h(
    isMain ? "figure.card.main" : "figure.card",
    { key },
    h(
      "figcaption",
      h("h3", title),
      hasLegend ? h("ul.legend", lines.map(entry)) : h("b", newest(lines[0])),
      h("p.note", about, omitted > 0 && ` ${count(omitted)} more are in the JSON API.`),
    ),
    plot({ ...chart, lines, rollbacks }, label),
  );
}
