// A chart in Plotly's terms.

import { count, sum } from "../core/format.js";
import { inert } from "../core/text.js";
import { colour } from "../core/theme.js";

export const COLOURS = ["accent", "amber", "teal", "rose", "odd", "calm", "good", "quiet"];

const SMOOTH_FROM = 60;
const DOTTED_UP_TO = 30;
const ROLLBACKS_MARKED = 50;
const ROLLBACKS_NAMED = 4;

export function figure(chart, width, height) {
  return {
    data: [...chart.lines.map(trace), ...chart.lines.filter(isDense).map(trend)],
    layout: layout(chart, width, height),
    config: { displayModeBar: false, displaylogo: false, showSendToCloud: false, showTips: false },
  };
}

const isHeldOut = (line) => line.metric?.split("/").at(-1) === "eval_reward";
export const isDense = (line) => line.steps.length >= SMOOTH_FROM && !isHeldOut(line);

function trace(line) {
  const isDotted = line.steps.length <= (isHeldOut(line) ? 2 : 1) * DOTTED_UP_TO;
  return {
    x: line.steps,
    y: line.values,
    name: inert(line.name),
    mode: isDotted ? "lines+markers" : "lines",
    opacity: isDense(line) ? 0.3 : 1,
    line: { color: colour(line.colour), width: isDense(line) ? 1 : 2 },
    marker: isHeldOut(line) ? { symbol: "diamond", size: 8 } : { size: 5 },
    cliponaxis: false,
  };
}

/** A moving mean, drawn over a line that is too noisy to read. */
function trend({ steps, values, colour: name }) {
  const reach = Math.ceil(values.length / 80) + 1;
  const y = values.map((_, place) => {
    const near = values.slice(Math.max(0, place - reach), place + reach + 1);
    return sum(near) / near.length;
  });
  return { x: steps, y, mode: "lines", hoverinfo: "skip", line: { color: colour(name), width: 2 } };
}

function layout({ key, lines, rollbacks, axis, isMain }, width, height) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("muted") };
  const span = Math.max(...lines.map(({ steps }) => steps.at(-1) - steps[0]));
  return {
    width,
    height,
    font,
    uirevision: key,
    margin: { l: 46, r: 14, t: 8, b: 24 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    hovermode: "x unified",
    hoverlabel: {
      namelength: -1,
      bgcolor: colour("surface"),
      bordercolor: colour("edge"),
      font: { ...font, size: 12, color: colour("ink") },
    },
    xaxis: {
      ...(span < 8 ? { dtick: 1 } : { nticks: Math.max(3, Math.floor(width / 80)) }),
      tickformat: ",d",
      tickangle: 0,
      ticklabelstandoff: 4,
      unifiedhovertitle: { text: "Step %{x:,d}" },
      showgrid: false,
      zeroline: false,
      spikecolor: colour("edge"),
      spikedash: "solid",
      spikethickness: -1,
    },
    yaxis: {
      ...(axis ?? {
        exponentformat: "e",
        hoverformat: ".4~g",
        rangemode: fromZero(key) ? "tozero" : "normal",
      }),
      nticks: isMain ? 7 : 5,
      ticklabelstandoff: 4,
      fixedrange: true,
      gridcolor: colour("rule"),
      zeroline: false,
    },
    shapes: rollbacks.slice(-ROLLBACKS_MARKED).map(upright),
    annotations: isMain ? rollbacks.slice(-ROLLBACKS_NAMED).map(caption) : [],
  };
}

const fromZero = (key) =>
  !["reward", "rewards", "logged", "source_reward", "source_eval_reward"].includes(key);

const upright = ({ step }) => ({
  type: "line",
  x0: step,
  x1: step,
  yref: "paper",
  y0: 0,
  y1: 1,
  line: { color: colour("muted"), width: 1, dash: "4px,3px" },
});

const caption = ({ step, to }, place) => ({
  text: `back to ${count(to)}`,
  x: step,
  xanchor: "right",
  yref: "paper",
  y: 0,
  yanchor: "bottom",
  yshift: 16 * place,
  showarrow: false,
  bgcolor: colour("surface"),
});
