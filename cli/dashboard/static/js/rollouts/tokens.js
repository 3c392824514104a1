// A rollout token by token, shaded by its evidence, with a cursor for the pointer and the arrow keys.

import { h, memo, redraw } from "../core/dom.js";
import { count, number, percent } from "../core/format.js";
import { foreign, tag } from "../parts/basics.js";
import { moves } from "./episode.js";

/** `depth` is how dark a token is, from 0 to 1. */
export const SHADINGS = [
  {
    key: "error",
    title: "Logit error",
    needsProof: true,
    about: "Shade shows how far the worker's logit is from the verifier's.",
    depth: (token, tolerances) => Math.sqrt(Math.abs(token.logit_error ?? 0) / tolerances.logit_error),
  },
  {
    key: "draw",
    title: "Draw",
    needsProof: true,
    about: "Shade shows how narrowly a token won its draw.",
    depth: (token) => Math.exp(-(token.lead ?? Infinity)),
  },
  {
    key: "surprise",
    title: "Surprise",
    about: "Shade shows how unlikely the policy found a token.",
    depth: (token) => 1 - Math.exp(token.logprob ?? 0),
  },
  { key: "text", title: "Text", about: "Each completion as plain text.", depth: null },
];

const spans = memo((sample, shading, tolerances) =>
  sample.tokens.map((token, place) => {
    const depth = Math.min(1, shading.depth(token, tolerances) || 0).toFixed(2);
    const props = { "data-token": place, "data-doubtful": token.doubtful, style: `--depth: ${depth}` };
    return h("span", props, token.text.replaceAll("\n", "↵\n") || "∅");
  }),
);

export const tokens = (sample, reading, group) =>
  marked(sample, reading, reading.shading, group, reading.cursor?.sample === sample && reading.cursor.place);

const marked = memo((sample, reading, shading, group, current) => {
  const moveTo = (place) => {
    reading.cursor = { sample, place };
    redraw();
  };
  const point = ({ target }) => {
    if (target.dataset.token) moveTo(Number(target.dataset.token));
  };
  const onkeydown = (event) => {
    const place = destination(event, current || 0, sample.tokens.length - 1);
    if (place === undefined) return;
    event.preventDefault();
    moveTo(place);
    event.currentTarget.querySelector(`[data-token="${place}"]`).scrollIntoView({ block: "nearest" });
  };
  const props = {
    tabindex: 0,
    role: "group",
    "aria-label": "Tokens. The left and right arrow keys read each one's evidence.",
    onpointerover: point,
    onclick: point,
    onfocus: () => void (current === false && moveTo(0)),
    onkeydown,
  };
  const highlight = (span) => h("span.current", span.props, span.children);
  const plain = spans(sample, shading, group.tolerances);
  const all = current === false ? plain : plain.with(current, highlight(plain[current]));
  const said = (start, end) => h("div.passage.tokens", { dir: "auto" }, all.slice(start, end));
  return h("div.evidence", props, moves(sample, group.turns, said));
});

function destination({ key, altKey, ctrlKey, metaKey }, place, last) {
  if (altKey || ctrlKey || metaKey) return undefined;
  return { ArrowLeft: Math.max(0, place - 1), ArrowRight: Math.min(last, place + 1), Home: 0, End: last }[
    key
  ];
}

export const readout = (cursor) => h("div.readout", { role: "status" }, cursor && evidence(cursor));

function evidence({ sample, place }) {
  const { text, logit, logit_error: error, lead, logprob, doubtful } = sample.tokens[place];
  const figure = (label, value) => h("div", h("dt", label), h("dd", value));
  return h(
    "dl",
    figure(`Token ${count(place + 1)}`, h("code", foreign(text.replaceAll(" ", "␣") || "∅"))),
    figure("Logit", number(logit)),
    figure("Error", number(error)),
    figure(lead < 0 ? "Lost by" : "Won by", number(lead && Math.abs(lead))),
    figure("Probability", percent(logprob === null ? null : Math.exp(logprob))),
    doubtful && figure("Tolerances", tag("outside", "bad")),
  );
}
