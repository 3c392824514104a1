// A rollout token by token, shaded by its evidence, with a cursor for the pointer and the arrow keys.

import { h, memo, redraw } from "../core/dom.js";
import { count, number, percent } from "../core/format.js";
import { foreign, tag } from "../parts/basics.js";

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

export const tokens = (sample, reading, tolerances) =>
  marked(
    sample,
    reading,
    reading.shading,
    tolerances,
    reading.cursor?.sample === sample && reading.cursor.place,
  );

const marked = memo((sample, reading, shading, tolerances, current) => {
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
    event.currentTarget.children[place].scrollIntoView({ block: "nearest" });
  };
  const props = {
    dir: "auto",
    tabindex: 0,
    role: "group",
    "aria-label": "Tokens. The left and right arrow keys read each one's evidence.",
    onpointerover: point,
    onclick: point,
    onfocus: () => void (current === false && moveTo(0)),
    onkeydown,
  };
  const highlight = (span) => h("span.current", span.props, span.children);
  const all = spans(sample, shading, tolerances);
  return h("div.passage.tokens", props, current === false ? all : all.with(current, highlight(all[current])));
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
