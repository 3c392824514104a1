// Which metrics are charted, with the title, description and legend of each chart.

import { h, memoize } from "../core/dom.js";
import {
  formatCount,
  formatNumber,
  formatPercent,
  formatScore,
  formatSeconds,
  formatSize,
} from "../core/format.js";
import { ENDINGS } from "../parts/status.js";
import { emptyState, loadingState, outOfDateNotice } from "../parts/widgets.js";
import { isFlat, percentLabels, sizeLabels } from "./axes.js";
import { LINE_COLOURS } from "./figure.js";
import { plotArea } from "./plot.js";
import { chartedSources } from "./sources.js";
import { lineItem } from "./tooltip.js";
import { History, isSmoothed } from "./traces.js";

const PERCENTAGES = { format: formatPercent, formatExactly: formatPercent, labels: percentLabels };
const SCORES = { format: formatScore, mayOmitZero: true };

/**
 * A chart plots the metric named by its `key`, or those in `lines` (a label for each metric), or all that
 * start with its `prefix`. `inShareRun` and `withEpisodes` override its fields in those kinds of run. A chart
 * whose metrics the run lacks is not shown, and one that is `oftenConstant` is only a number until it varies.
 * `format` is for the legend, `formatExactly` for the tooltip, and `labels` for the ticks of the y axis.
 */
const REWARD_CHARTS = [
  {
    key: "reward",
    title: "Reward",
    about: "The mean over each step's rollouts, and over held-out tasks, which are never trained on.",
    lines: { reward: "Training", eval_reward: "Held out" },
    ...SCORES,
    isMain: true,
    inShareRun: {
      about: "The mean over its own rollouts, over held-out tasks, and over rollouts taken from others.",
      lines: { reward: "Own", eval_reward: "Held out", shared_reward: "Shared" },
    },
  },
  {
    key: "groups",
    title: "Groups per step",
    about: "The learner generates the groups that others do not supply.",
    lines: {},
    colours: ["accent", "teal"],
    format: formatCount,
    inShareRun: { lines: { groups: "Own", shared_groups: "Shared" } },
  },
  {
    key: "rewards",
    title: "Reward by function",
    about: "Each reward function's mean score, before weighting.",
    prefix: "rewards/",
    ...SCORES,
  },
  { key: "reward_std", title: "Reward spread", about: "The standard deviation over each step's rollouts." },
  {
    key: "shares",
    title: "Zero-variance and truncated",
    about: "Groups with equal rewards give no gradient. Truncated rollouts ran out of tokens.",
    lines: { flat_share: "Zero-variance", truncated_share: "Truncated" },
    ...PERCENTAGES,
    withEpisodes: {
      title: "Zero-variance and cut short",
      about:
        "Groups with equal rewards give no gradient. " +
        "Episodes are cut short by a limit on tokens or turns, or a failure.",
      lines: { flat_share: "Zero-variance", truncated_share: "Cut short" },
    },
  },
  { key: "completion_length", title: "Completion length", about: "The mean number of generated tokens." },
  {
    key: "logged",
    title: "Logged by rewards",
    about: "What reward functions passed to log_metric.",
    prefix: "logged/",
    mayOmitZero: true,
  },
];

const POLICY_CHARTS = [
  {
    key: "entropy",
    title: "Entropy",
    about: "In nats per sampled token. Near zero, the policy has stopped exploring.",
  },
  { key: "kl", title: "KL divergence", about: "From the reference model, in nats per token." },
  { key: "gradient_norm", title: "Gradient norm", about: "Before clipping. Spikes warn of instability." },
  { key: "loss", title: "Loss", about: "What is minimized. It need not fall as the reward rises." },
  {
    key: "clip_fraction",
    title: "Clipped tokens",
    about: "The share of tokens whose importance ratio was clipped.",
    ...PERCENTAGES,
    oftenConstant: true,
  },
  { key: "learning_rate", title: "Learning rate", about: "As scheduled.", oftenConstant: true },
];

const SWARM_CHARTS = [
  {
    key: "tokens_per_second",
    title: "Throughput",
    about: "Verified tokens per second. The number is over recent steps.",
    format: formatCount,
  },
  {
    key: "lag",
    title: "Staleness",
    about: "How many steps off-policy each step's oldest rollouts were.",
    inShareRun: { lines: {} },
  },
  {
    key: "seconds",
    title: "Step time",
    about: "Seconds per step, not counting evaluation.",
    format: formatSeconds,
    formatExactly: formatSeconds,
  },
  {
    key: "patch_bytes",
    title: "Patch size",
    about: "What a worker downloads for each version.",
    format: formatSize,
    formatExactly: formatSize,
    labels: sizeLabels,
    inShareRun: { about: "What another learner downloads to verify each version." },
  },
  { key: "logit_error", title: "Proof error", about: "The largest mean logit error that was accepted." },
];

/** Each has a line of `metric` for every charted source. Most repeat the run's own unless there is a mix. */
const SOURCE_CHARTS = [
  {
    metric: "share",
    title: "Share of groups",
    about: "What each step sampled from each source.",
    ...PERCENTAGES,
  },
  {
    metric: "reward",
    title: "Reward by source",
    about: "The mean over each source's rollouts.",
    ...SCORES,
  },
  {
    metric: "eval_reward",
    title: "Held-out reward by source",
    about: "On tasks that are never trained on.",
    ...SCORES,
  },
  {
    metric: "difficulty",
    title: "Difficulty",
    about: "The mean level of the sampled tasks.",
    suitsOneSource: true,
  },
];

const EPISODE_CHARTS = [
  { key: "episodes/turns", title: "Turns", about: "The mean length of an episode." },
  {
    key: "endings",
    title: "Endings",
    about: "How episodes ended.",
    lines: Object.fromEntries(ENDINGS.all.map(({ key, label }) => [`per_episode/${key}`, label])),
    colours: ["good", "amber", "odd", "rose", "bad"],
    ...PERCENTAGES,
    hidesZeroLines: true,
  },
  {
    key: "tools",
    title: "Tool calls",
    about: "The mean per episode. Timeouts also count as failures.",
    lines: {
      "per_episode/tool_calls": "Calls",
      "per_episode/tool_failures": "Failures",
      "per_episode/tool_timeouts": "Timeouts",
    },
    colours: ["accent", "bad", "amber"],
    hidesZeroLines: true,
  },
];

/** The section with all charts. `reply` is a read of the API's series. */
export function chartsSection(reply, run) {
  // The names are joined into one string, since `memoize` compares its arguments by identity.
  const sourceNames = chartedSources(run.sources).join(",");
  const isMix = run.sources.length > 1;
  const content = reply.data
    ? chartGroups(reply.data, run.sharing !== null, sourceNames, isMix, run.tokens_per_second)
    : loadingState(reply, "the charts");
  return h("section.history", content, outOfDateNotice(reply));
}

const chartGroups = memoize((series, isShareRun, sourceNames, isMix, throughput) => {
  // One step's throughput says little, so the legend repeats the tile, which covers many.
  const latest = { ...series.latest, tokens_per_second: throughput ?? series.latest.tokens_per_second };
  const metrics = new Map(
    Object.entries(series.lines)
      .filter(([, line]) => line.steps.length)
      .map(([metric, line]) => [metric, { ...line, latest: latest[metric] }]),
  );
  const history = new History(series);
  const hasEpisodes = metrics.has("episodes/count");
  const prepare = (description) => {
    const chart = {
      ...description,
      ...(isShareRun && description.inShareRun),
      ...(hasEpisodes && description.withEpisodes),
    };
    return { ...chart, history, allLines: findLines(chart, metrics) };
  };
  const groups = Object.entries({
    "Rewards and rollouts": REWARD_CHARTS,
    Sources: sourceCharts(sourceNames.split(","), isMix),
    Episodes: EPISODE_CHARTS,
    Policy: POLICY_CHARTS,
    Swarm: SWARM_CHARTS,
  })
    .map(([title, charts]) => [title, charts.map(prepare).filter((chart) => chart.allLines.length)])
    .filter(([, charts]) => charts.length);
  if (!groups.length) return emptyState("No charts yet", "They start with the first step.");
  const hints = [
    series.stride > 1 && h("span", `Each point is the mean of up to ${formatCount(series.stride)} steps. `),
    [...metrics.values()].some(isSmoothed) && h("span", "Bold lines are moving averages. "),
    history.rollbacks.length > 0 && h("span", "Dashed lines are rollbacks, which undid the shaded steps. "),
    h("span.with-mouse", "Drag to zoom, and double-click to go back."),
  ];
  return [h("header", h("h2", "Metrics by step"), h("p.note", hints)), groups.map(chartGroup)];
});

function chartGroup([title, charts]) {
  const isConstant = ({ oftenConstant, allLines: [{ values }] }) =>
    oftenConstant && isFlat(Math.min(...values), Math.max(...values));
  const constant = ({ key, title, format = formatNumber, allLines: [{ values }] }) =>
    h("p.note", { "data-constant": key }, `${title}: `, h("b", format(values[0])), " in every step");
  return h(
    "section.chart-group",
    { key: title },
    h("header", h("h3", title), charts.filter(isConstant).map(constant)),
    h("div.charts", charts.filter((chart) => !isConstant(chart)).map(chartCard)),
  );
}

/** Returns the charts by source. `names` has a source for each of `LINE_COLOURS`, or "" if that is unused. */
const sourceCharts = (names, isMix) =>
  SOURCE_CHARTS.filter((chart) => isMix || chart.suitsOneSource).map(({ metric, ...chart }) => ({
    ...chart,
    key: `source_${metric}`,
    lines: Object.fromEntries(names.filter(Boolean).map((name) => [`sources/${name}/${metric}`, name])),
    colours: LINE_COLOURS.filter((_, index) => names[index]),
  }));

/** Returns those of a chart's lines that have data, as `{ metric, name, colour, steps, values, latest }`. */
function findLines(chart, metrics) {
  const colours = chart.colours ?? LINE_COLOURS;
  return labelledMetrics(chart, metrics)
    .map(([metric, name], index) => ({ metric, name, colour: colours[index], ...metrics.get(metric) }))
    .filter((line) => line.steps && (!chart.hidesZeroLines || line.values.some(Boolean)));
}

/** Returns the metrics that a chart asks for, as `[metric, label]` pairs. */
function labelledMetrics({ key, title, lines, prefix }, metrics) {
  if (!prefix) return lines ? Object.entries(lines) : [[key, title]];
  const matching = [...metrics.keys()].filter((metric) => metric.startsWith(prefix)).sort();
  return matching.map((metric) => [metric, metric.slice(prefix.length)]);
}

/** One chart with its caption and legend. The legend has each line's newest value that was not undone. */
function chartCard(chart) {
  const { key, title, about, format = formatNumber, isMain, allLines } = chart;
  const lines = allLines.slice(0, LINE_COLOURS.length);
  const omitted = allLines.length - lines.length;
  const latest = (line) => format(line.latest);
  const legendItem = (line) => lineItem(line, h("b", latest(line)));
  const hasLegend = chart.lines || chart.prefix;
  const ariaLabel = lines
    .map((line) => `${line.name} from ${format(line.values[0])} to ${latest(line)}`)
    .join("; ");
  return h(
    isMain ? "figure.card.main" : "figure.card",
    { key },
    h(
      "figcaption",
      h("h4", title),
      hasLegend ? h("ul.legend", lines.map(legendItem)) : h("b", latest(lines[0])),
      h("p.note", about, omitted > 0 && ` ${formatCount(omitted)} more are in the JSON API.`),
    ),
    plotArea({ ...chart, lines }, ariaLabel),
  );
}
