// The box that gives a chart's values at the step under the pointer.

import { h, patch } from "../core/dom.js";
import { formatCount, formatNumber } from "../core/format.js";
import { untrustedText } from "../parts/widgets.js";

/** A line with no point at the step shows its nearest one, if that is within this many pixels. */
const MAX_DISTANCE = 10;

/** A line's colour and name, followed by `content`, as an item of a legend or a tooltip. */
export const lineItem = (line, ...content) =>
  h("li", h("i", { style: `background: var(--${line.colour})` }), untrustedText(line.name), content);

/** Shows, moves or removes the tooltip in `plot`, to match its cursor. */
export function updateTooltip(plot, chart) {
  const { idx: row, left } = plot.cursor;
  const side = left > plot.over.clientWidth / 2 ? "left" : "right";
  const view = row === null ? null : h("div.tooltip", { "data-side": side }, describeStep(plot, chart, row));
  patch(plot.over, [view]);
}

function describeStep(plot, { lines, history, formatExactly = formatNumber }, row) {
  const step = plot.data[0][row];
  const pixelsTo = (other) => Math.abs(plot.valToPos(other, "x") - plot.valToPos(step, "x"));
  const item = (line) => {
    const isNear = (other) => pixelsTo(other) <= MAX_DISTANCE && history.areInOnePiece(other, step);
    const [nearest] = line.steps.filter(isNear).sort((a, b) => pixelsTo(a) - pixelsTo(b));
    if (nearest === undefined) return null;
    const value = h("b", formatExactly(line.values[line.steps.indexOf(nearest)]));
    return lineItem(line, nearest !== step && h("span.note", `at ${formatCount(nearest)}`), value);
  };
  const rollback = history.rollbacks.find((rollback) => rollback.step === step);
  const notes = [rollback && `, back to ${formatCount(rollback.to)}`, history.isUndone(step) && ", undone"];
  return [h("strong", `Step ${formatCount(step)}`, notes), h("ul.legend", lines.map(item))];
}
