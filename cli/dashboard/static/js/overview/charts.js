// Which metrics are charted, and the words round each chart.

import { h, memo } from "../core/dom.js";
import { count, number, percent, score, size, timing } from "../core/format.js";
import { empty, foreign, outdated, waiting } from "../parts/basics.js";
import { ENDINGS } from "../parts/marks.js";
import { COLOURS, isDense } from "./figure.js";
import { plot } from "./plot.js";
import { charted } from "./sources.js";

const SHARES = { format: percent, axis: { tickformat: ".0%", hoverformat: ".1%", rangemode: "tozero" } };

/**
 * A chart has the metric of its key, or those named in `lines`, or all that start with its `prefix`.
 * `shared` is what differs in a share run, and `episodic` in one with episodes.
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
    ...SHARES,
    episodic: {
      title: "Flat and cut short",
      about: "Flat groups teach nothing. Episodes are cut short by a limit on tokens or turns, or a failure.",
      lines: { flat_share: "Flat", truncated_share: "Cut short" },
    },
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

/** Each has a line for each charted source, of that source's `metric`. */
const SOURCE_CHARTS = [
  { metric: "share", title: "Share of groups", about: "What each step drew from each source.", ...SHARES },
  { metric: "reward", title: "Reward by source", about: "The mean over its rollouts.", format: score },
  { metric: "eval_reward", title: "Held out by source", about: "On tasks never trained on.", format: score },
  { metric: "difficulty", title: "Difficulty", about: "The mean level of the tasks drawn.", isOwn: true },
];

const EPISODE_CHARTS = [
  { key: "episodes/turns", title: "Turns", about: "The mean length of an episode." },
  {
    key: "endings",
    title: "Endings",
    about: "How episodes ended.",
    lines: Object.fromEntries(ENDINGS.all.map(({ key, word }) => [`per_episode/${key}`, word])),
    colours: ["good", "amber", "odd", "rose", "bad"],
    ...SHARES,
    hidesZeros: true,
  },
  {
    key: "tools",
    title: "Tool calls",
    about: "In the mean episode. Timeouts are among the failures.",
    lines: {
      "per_episode/tool_calls": "Calls",
      "per_episode/tool_failures": "Failures",
      "per_episode/tool_timeouts": "Timeouts",
    },
    colours: ["accent", "bad", "amber"],
    hidesZeros: true,
  },
];

export const charts = (feed, run) =>
  h(
    "section.history",
    feed.data
      ? history(feed.data, run.sharing !== null, charted(run.sources).join(), run.sources.length > 1)
      : waiting(feed, "the charts"),
    outdated(feed),
  );

const history = memo((series, isShared, sources, isMix) => {
  const metrics = new Map(Object.entries(series.lines).filter(([, line]) => line.steps.length));
  const rollbacks = Object.entries(series.rollbacks).map(([step, to]) => ({ step: Number(step), to }));
  const hasEpisodes = metrics.has("episodes/count");
  const [main, ...rest] = CHARTS.map((chart) => ({
    ...chart,
    ...(isShared && chart.shared),
    ...(hasEpisodes && chart.episodic),
  }));
  const all = [main, ...sourceCharts(sources.split(","), isMix), ...EPISODE_CHARTS, ...rest];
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

/** Of a lone source, only what is its own: the rest would repeat the run's. */
const sourceCharts = (names, isMix) =>
  SOURCE_CHARTS.filter(({ isOwn }) => isMix || isOwn).map(({ metric, ...chart }) => ({
    ...chart,
    key: `source_${metric}`,
    lines: Object.fromEntries(names.filter(Boolean).map((name) => [`sources/${name}/${metric}`, name])),
    colours: COLOURS.filter((_, place) => names[place]),
  }));

function linesOf({ key, title, lines = { [key]: title }, prefix, colours = COLOURS, hidesZeros }, metrics) {
  const family = () => [...metrics.keys()].filter((each) => each.startsWith(prefix)).sort();
  const names = prefix ? family().map((each) => [each, each.slice(prefix.length)]) : Object.entries(lines);
  return names
    .map(([metric, name], place) => ({ metric, name, colour: colours[place], ...metrics.get(metric) }))
    .filter((line) => line.steps && (!hidesZeros || line.values.some(Boolean)));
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
