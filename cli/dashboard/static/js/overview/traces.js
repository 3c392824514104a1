// Turning a metric's line into what is drawn: its kept steps, its undone steps, and their moving averages.

import { sum } from "../core/format.js";

const MIN_POINTS_TO_SMOOTH = 60;

/** A run's last step, its rollbacks, and the steps that they undid, from the API's series. */
export class History {
  constructor({ lines, rollbacks, undone }) {
    this.rollbacks = Object.entries(rollbacks).map(([step, to]) => ({ step: Number(step), to }));
    this.undone = undone;
    const lastPoints = Object.values(lines).map(({ steps }) => steps.at(-1) ?? 0);
    this.lastStep = Math.max(0, ...lastPoints, ...this.rollbacks.map(({ step }) => step));
  }

  /** Returns whether `step` did not lead to the current weights. */
  isUndone(step) {
    return this.undone.some(([first, last]) => first <= step && step <= last);
  }

  /** Returns whether the weights were rolled back after `earlier`, and by `later`. */
  hasRollbackBetween(earlier, later) {
    return this.rollbacks.some(({ step }) => earlier < step && step <= later);
  }

  /** Returns whether two steps are both kept or both undone, with no rollback between them. */
  areInOnePiece(a, b) {
    return this.isUndone(a) === this.isUndone(b) && !this.hasRollbackBetween(Math.min(a, b), Math.max(a, b));
  }
}

/** Returns whether a line is of held-out scores. */
export const isHeldOut = (line) => line.metric?.split("/").at(-1) === "eval_reward";

/** Returns whether a line has so many points that it is drawn faintly, under its moving average. */
export const isSmoothed = (line) => line.steps.length >= MIN_POINTS_TO_SMOOTH && !isHeldOut(line);

/** Returns a line's traces that have points, as `{ line, isUndone, isAverage, steps, values }`. */
export function tracesOf(line, history) {
  const pieces = splitIntoPieces(line, history);
  const halfWindow = Math.ceil(line.values.length / 80) + 1; // The window is about a fortieth of the line.
  const trace = (isUndone, isAverage) => {
    const chosen = pieces.filter((piece) => piece.isUndone === isUndone);
    const valuesOf = ({ values }) => (isAverage ? movingAverage(values, halfWindow) : values);
    const steps = chosen.flatMap((piece) => piece.steps);
    return { line, isUndone, isAverage, steps, values: chosen.flatMap(valuesOf) };
  };
  const averages = isSmoothed(line) ? [trace(true, true), trace(false, true)] : [];
  return [trace(true, false), trace(false, false), ...averages].filter(({ steps }) => steps.length);
}

/** Splits a line at each rollback, and where the undone steps begin. */
function splitIntoPieces({ steps, values }, history) {
  const pieces = [];
  steps.forEach((step, index) => {
    if (index === 0 || !history.areInOnePiece(steps[index - 1], step)) {
      pieces.push({ isUndone: history.isUndone(step), steps: [], values: [] });
    }
    pieces.at(-1).steps.push(step);
    pieces.at(-1).values.push(values[index]);
  });
  return pieces;
}

/** Returns a centred moving average. Its window is cut short at either end. */
const movingAverage = (values, halfWindow) =>
  values.map((_, index) => {
    const nearby = values.slice(Math.max(0, index - halfWindow), index + halfWindow + 1);
    return sum(nearby) / nearby.length;
  });
