// How states are shown. Each has a style with a label, a shape and a tone, so colour is never the only cue.

import { h } from "../core/dom.js";
import { keyToLabel } from "../core/format.js";

const circlePath = (r) => `M${-r} 0a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

/** SVG paths, each of which roughly fits a circle of radius 1. One with `isLine` is stroked, not filled. */
const SHAPES = {
  dot: { d: circlePath(0.9) },
  triangle: { d: "M0-1 1.05.85H-1.05Z" },
  diamond: { d: "M0-1.1 1.1 0 0 1.1-1.1 0Z" },
  bars: { d: "M-.8-.9h.6v1.8h-.6ZM.2-.9h.6v1.8H.2Z" },
  ring: { d: circlePath(0.75), isLine: true },
  box: { d: "M-.7-.7H.7V.7H-.7Z", isLine: true },
  cross: { d: "M-.75-.75.75.75M.75-.75-.75.75", isLine: true },
  barred: { d: `${circlePath(0.85)}M-.6.6.6-.6`, isLine: true },
  dash: { d: "M-.7 0H.7", isLine: true },
  tick: { d: "M-.85.05-.25.65.85-.6", isLine: true },
};

/** A style's shape, as a path for use inside an SVG. */
export function statusShape({ shape, tone }, props = {}, ...children) {
  const { d, isLine } = SHAPES[shape];
  return h(isLine ? "path.shape.line" : "path.shape", { d, "data-tone": tone, ...props }, children);
}

/** A style's shape, as an icon of its own. */
export const statusIcon = (style) =>
  h("svg.status-icon", { viewBox: "-1.2 -1.2 2.4 2.4", "aria-hidden": true }, statusShape(style));

/** A style's icon, followed by its label. */
export const statusBadge = (style) =>
  h("span.badge", { "data-tone": style.tone }, statusIcon(style), style.label);

/**
 * Makes a table of styles from rows of `[key, shape, tone, meaning, label]`. The last two are optional.
 * Returns `{ all, of(key) }`. A style's `rank` is its row's index, and an unknown key gets a neutral style.
 */
export function defineStyles(rows) {
  const all = rows.map(([key, shape, tone, meaning, label = keyToLabel(key)], rank) => ({
    key,
    shape,
    tone,
    meaning,
    label,
    rank,
  }));
  const byKey = new Map(all.map((style) => [style.key, style]));
  const neutral = (key) => ({ key, shape: "dash", tone: "quiet", label: keyToLabel(key), rank: rows.length });
  return { all, of: (key) => byKey.get(key) ?? neutral(key) };
}

/** The styles of a run's health. */
export const HEALTH = defineStyles([
  ["training", "dot", "good"],
  ["starting", "ring", "accent"],
  ["paused", "bars", "accent"],
  ["finished", "tick", "good"],
  ["stopped", "box", "bad"],
  ["unknown", "dash", "bad", null, "No answer"],
  ["troubled", "triangle", "warn"],
  ["stalled", "cross", "bad"],
]);

/** The styles of the ways in which an episode can end. */
export const ENDINGS = defineStyles([
  ["finished", "tick", "good", "The environment or the agent ended it, or the model called no more tools"],
  ["turn_limit", "triangle", "warn", "It reached episodes.max_turns"],
  ["context_limit", "triangle", "warn", "The model's context had no room for another turn"],
  ["tool_failed", "cross", "bad", "A tool failed, and episodes.on_tool_failure ends it there"],
  ["environment_failed", "cross", "bad", "The environment raised an error or timed out, so it is unscored"],
  ["agent_failed", "cross", "bad", "The agent raised an error, crashed or timed out, so it is unscored"],
]);

/** The styles of a peer's condition. */
export const CONDITIONS = defineStyles([
  ["working", "dot", "good", "Delivers its work on time"],
  ["idle", "ring", "calm", "Connected, and waiting for work"],
  ["slow", "triangle", "warn", "Delivers late, but is not penalized"],
  ["out_of_date", "diamond", "odd", "Behind the run, or still loading"],
  ["unreachable", "box", "quiet", "No trainer can reach it"],
  ["dishonest", "cross", "bad", "Its proofs fail"],
  ["banned", "barred", "bad", "Banned by the owner, or not admitted"],
  ["unknown", "dash", "quiet", "No trainer reports on it"],
]);
