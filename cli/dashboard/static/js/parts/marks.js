// Every state has a word, a shape and a tone, so that none is told by colour alone.

import { h } from "../core/dom.js";
import { words } from "../core/format.js";

const circle = (r) => `M${-r} 0a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

/** Each fits a circle of radius 1, or nearly. */
const SHAPES = {
  dot: { d: circle(0.9) },
  triangle: { d: "M0-1 1.05.85H-1.05Z" },
  diamond: { d: "M0-1.1 1.1 0 0 1.1-1.1 0Z" },
  bars: { d: "M-.8-.9h.6v1.8h-.6ZM.2-.9h.6v1.8H.2Z" },
  ring: { d: circle(0.75), isLine: true },
  box: { d: "M-.7-.7H.7V.7H-.7Z", isLine: true },
  cross: { d: "M-.75-.75.75.75M.75-.75-.75.75", isLine: true },
  barred: { d: `${circle(0.85)}M-.6.6.6-.6`, isLine: true },
  dash: { d: "M-.7 0H.7", isLine: true },
  tick: { d: "M-.85.05-.25.65.85-.6", isLine: true },
};

export function shape({ shape, tone }, props = {}, ...children) {
  const { d, isLine } = SHAPES[shape];
  return h(isLine ? "path.shape.line" : "path.shape", { d, "data-tone": tone, ...props }, children);
}

export const mark = (look) =>
  h("svg.mark", { viewBox: "-1.2 -1.2 2.4 2.4", "aria-hidden": true }, shape(look));

export const badge = (look) => h("span.badge", { "data-tone": look.tone }, mark(look), look.word);

/** A look-up from rows of key, shape, tone and meaning. An unknown key looks neutral. */
export function looks(rows) {
  const all = rows.map(([key, shape, tone, meaning], rank) => ({ key, shape, tone, meaning, rank }));
  const known = new Map(all.map((look) => [look.key, { ...look, word: words(look.key) }]));
  const unknown = (key) => ({ key, shape: "dash", tone: "quiet", rank: rows.length, word: words(key) });
  return { all: [...known.values()], of: (key) => known.get(key) ?? unknown(key) };
}

export const HEALTH = looks([
  ["training", "dot", "good"],
  ["starting", "ring", "accent"],
  ["paused", "bars", "accent"],
  ["finished", "tick", "good"],
  ["stopped", "box", "quiet"],
  ["troubled", "triangle", "warn"],
  ["stalled", "cross", "bad"],
]);

export const ENDINGS = looks([
  ["finished", "tick", "good", "The environment said so, or the model called no more tools"],
  ["turn_limit", "triangle", "warn", "It reached episodes.max_turns"],
  ["context_limit", "triangle", "warn", "The model's context had no room for another turn"],
  ["tool_failed", "cross", "bad", "A tool failed, and episodes.on_tool_failure ends it there"],
  ["environment_failed", "cross", "bad", "The environment raised an error or timed out, so it is unscored"],
]);

export const CONDITIONS = looks([
  ["working", "dot", "good", "Delivers its work in time"],
  ["idle", "ring", "calm", "Connected, with no work to be had"],
  ["slow", "triangle", "warn", "Late, which is not dishonest"],
  ["out_of_date", "diamond", "odd", "Behind the run, or still loading"],
  ["unreachable", "box", "quiet", "No trainer hears from it"],
  ["dishonest", "cross", "bad", "Its proofs fail"],
  ["banned", "barred", "bad", "Barred by the owner"],
  ["unknown", "dash", "quiet", "No trainer's report is to be had"],
]);
