// One group: its verdict, its prompt, and each rollout with its scores and evidence.

import { h, redraw } from "../core/dom.js";
import { count, number, plural, score, sum } from "../core/format.js";
import { button, facts, foreign, passage, peerLink, tag } from "../parts/basics.js";
import { badge, looks } from "../parts/marks.js";
import { moves, outcome, turnsTable } from "./episode.js";
import { readout, SHADINGS, tokens } from "./tokens.js";

const OPEN_UP_TO_TOKENS = 4000;
const OPEN_UP_TO_SAMPLES = 32;
const HINT = " For a token's evidence, point at it, tap it, or use the arrow keys.";
const GIVEN = " What tools and environments gave was not sampled, so it has no proof and bears no loss.";
const VERDICTS = looks([
  ["accepted", "tick", "good"],
  ["unverified", "triangle", "warn"],
  ["inconclusive", "triangle", "warn"],
  ["wrong_weights", "cross", "bad"],
  ["wrong_dice", "cross", "bad"],
  ["malformed", "cross", "bad"],
]);

const readings = new WeakMap();

/** What the reader has chosen in a transcript. Of a long one, only the first rollout starts open. */
function readingOf(group) {
  if (!readings.has(group)) {
    const { samples, verdict } = group;
    const length = sum(samples.map((sample) => sample.tokens.length));
    const isShort = length <= OPEN_UP_TO_TOKENS && samples.length <= OPEN_UP_TO_SAMPLES;
    const shadings = SHADINGS.filter(({ needsProof }) => !(needsProof && group.is_shared));
    readings.set(group, {
      shadings,
      shading:
        shadings.find(({ key }) => key === (verdict === "wrong_dice" ? "draw" : "error")) ?? shadings[0],
      open: new Set(isShort ? samples : samples.slice(0, 1)),
      cursor: null,
    });
  }
  return readings.get(group);
}

export function transcript(group) {
  const reading = readingOf(group);
  const hasTurns = group.turns.length > 0;
  const isLaterTurn = group.turns[0]?.turn > 0;
  return h(
    "div.transcript",
    group.is_shared ? origin(group) : verdict(group),
    group.turns.length > 1 && turnsTable(group.turns),
    h("section", h("h3", isLaterTurn ? "What all began with" : "Prompt"), passage(group.prompt)),
    h(
      "section",
      h("header", h("h3", plural(group.samples.length, hasTurns ? "episode" : "rollout")), shadings(reading)),
      h("p.note", reading.shading.about, reading.shading.depth && HINT, hasTurns && !isLaterTurn && GIVEN),
      h(
        "ol.samples",
        group.samples.map((sample) => rollout(sample, group, reading)),
      ),
    ),
    reading.shading.depth && readout(reading.cursor),
  );
}

function verdict(group) {
  const { verdict, worker, version, source, difficulty, turns, tolerances } = group;
  const workers = new Set([...turns.map((each) => each.worker), worker]);
  const limit = (value) => Number.isFinite(value) && h("span.note", ` limit ${number(value)}`);
  return facts([
    ["Verdict", badge(VERDICTS.of(verdict))],
    ["Written by", h("span.list", [...workers].map(peerLink))],
    ["Version", count(version)],
    source !== null && ["Source", foreign(source)],
    difficulty !== null && ["Level", count(difficulty)],
    ["Mean logit error", number(group.logit_error), limit(tolerances.logit_error)],
    ["Closest draw", number(group.least_lead), limit(-tolerances.margin)],
  ]);
}

function origin({ verdict, worker, version }) {
  const proof =
    verdict === "unverified"
      ? "Its proof was not checked, so the sender may have written anything."
      : "Its proof was checked against the sender's model.";
  return [
    facts([
      ["Verdict", badge(VERDICTS.of(verdict))],
      ["Shared by", peerLink(worker)],
      ["Sender's version", count(version)],
    ]),
    h("p.note", `${proof} It is shown in this learner's tokens, with this learner's scores.`),
  ];
}

function shadings(reading) {
  const choice = (shading) => {
    const onclick = () => {
      reading.shading = shading;
      redraw();
    };
    return button("", { "aria-pressed": shading === reading.shading, onclick }, shading.title);
  };
  return h("div.segments", { role: "group", "aria-label": "Shade tokens by" }, reading.shadings.map(choice));
}

function rollout(sample, group, reading) {
  const isOpen = reading.open.has(sample);
  const ontoggle = ({ target }) => {
    reading.open[target.open ? "add" : "delete"](sample);
    redraw();
  };
  const doubtful = sample.tokens.filter((token) => token.doubtful).length;
  const scores = Object.entries(sample.scores).map(([name, value]) =>
    h("span", foreign(name), ` ${score(value)}`),
  );
  // An episode that met a limit has not stopped either, and its ending says which.
  const isCut = !sample.stopped && (!sample.outcome || sample.outcome.ending === "finished");
  const summary = h(
    "summary",
    h("span.unseen", `Rollout ${sample.index + 1}: `),
    h("b", sample.reward === null ? "Not scored" : `Reward ${score(sample.reward)}`),
    h("span.note.list", scores),
    sample.outcome && outcome(sample),
    isCut && tag("truncated", "warn"),
    doubtful > 0 && tag(`${count(doubtful)} doubtful`, "bad"),
  );
  const hasEvidence = reading.shading.depth && sample.tokens.length > 0;
  const text = (start, end) =>
    passage(sample.tokens.slice(start, end).reduce((whole, token) => whole + token.text, ""));
  const body = () => (hasEvidence ? tokens(sample, reading, group) : moves(sample, group.turns, text));
  return h("li", h("details", { open: isOpen, ontoggle }, summary, isOpen && body()));
}
