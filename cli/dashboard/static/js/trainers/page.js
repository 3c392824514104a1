import { h } from "../core/dom.js";
import { clock, Feed } from "../core/feed.js";
import { count, NONE, percent, plural, size, sum, timing, words } from "../core/format.js";
import {
  card,
  claimed,
  claimsNote,
  empty,
  facts,
  meter,
  outdated,
  peerLink,
  tag,
  waiting,
} from "../parts/basics.js";
import { badge, mark } from "../parts/marks.js";

const VERSIONS_SHOWN = 5;
const COLOURS = ["teal", "amber", "accent", "odd", "calm", "rose", "good"];
const REST = ["waiting", "other"];
const REACH = new Map([
  [true, { word: "Reachable", shape: "dot", tone: "good" }],
  [false, { word: "Unreachable", shape: "box", tone: "bad" }],
  [null, { word: "Unknown", shape: "dash", tone: "quiet" }],
]);
const QUORUM = new Map([
  [true, { shape: "tick", tone: "good" }],
  [false, { shape: "cross", tone: "bad" }],
  [null, { shape: "dash", tone: "quiet" }],
]);

const feed = new Feed();

export function trainersPage() {
  const read = feed.read("trainers", clock.beat);
  if (!read.data) return waiting(read, "the trainers");
  const { data } = read;
  return [
    outdated(read),
    quorum(data),
    roster(data),
    h("div.columns", time(data), spread(data), weights(data)),
  ];
}

function quorum({ has_quorum: hasQuorum, quorum }) {
  const look = QUORUM.get(hasQuorum);
  const rule = "A step needs a majority of the voters, or an exact half that holds the oldest.";
  return h(
    "section.health",
    { "data-quorum": String(hasQuorum), "data-tone": look.tone },
    h("div.emblem", mark(look)),
    h("div", h("h2", quorum), h("p.note", rule)),
  );
}

function roster({ trainers }) {
  const headings = h(
    "tr",
    h("th", { scope: "col" }, "Trainer"),
    h("th", { scope: "col" }, "Reach"),
    h("th", { scope: "col", "data-needs": "small" }, "Part"),
    h("th.number", { scope: "col" }, "Step"),
    h("th.number", { scope: "col", "data-needs": "small" }, "Free disk"),
    h("th", { scope: "col", "data-needs": "medium" }, "Doing"),
  );
  const table = h("table", h("thead", headings), h("tbody", trainers.map(row)));
  return card("Trainers", null, h("div.table", table), h("footer", claimsNote()));
}

const row = ({ id, name, voter, reachable, leads, step, doing, free_disk: disk }) =>
  h(
    "tr",
    { key: id, "data-trainer": id },
    h("td", h("div.who", peerLink(id), name ? claimed(name) : null, leads && tag("leads", "accent"))),
    h("td", badge(REACH.get(reachable))),
    h("td", { "data-needs": "small" }, voter ? "Voter" : "Not yet a voter"),
    h("td.number", count(step)),
    h("td.number", { "data-needs": "small" }, size(disk)),
    h("td.doing", { "data-needs": "medium" }, doing ? claimed(doing) : NONE),
  );

export function time({ step_seconds: seconds }) {
  const title = "Where a step's time went";
  const chores = Object.entries(seconds).map(([name, spent], place) => ({
    name: words(name),
    spent,
    paint: `background: var(--${REST.includes(name) ? "edge" : COLOURS[place % COLOURS.length]})`,
  }));
  const all = sum(chores.map(({ spent }) => spent));
  if (!all) return card(title, null, empty("No step has been timed yet"));
  const slice = ({ name, spent, paint }) => h("i", { title: name, style: `${paint}; flex: ${spent / all}` });
  const entry = ({ name, spent, paint }) =>
    h(
      "li",
      h("i", { style: paint }),
      h("span", name),
      h("b", timing(spent)),
      h("span.note", percent(spent / all)),
    );
  return card(
    title,
    null,
    headline(timing(all), "on average, in recent steps"),
    h("div.slices", { "aria-hidden": true }, chores.filter(({ spent }) => spent > 0).map(slice)),
    h("ul.shares", chores.map(entry)),
  );
}

function spread({ spread, version }) {
  const title = "Spread of the newest version";
  const workersOf = (rows) => sum(rows.map(({ workers }) => workers));
  const all = workersOf(spread);
  if (!all) return card(title, null, empty("No worker reports a version"));
  const current = workersOf(spread.filter((each) => each.version === version));
  const entry = (label, workers, tone) =>
    h("li", h("span", label), meter(workers / all, tone), h("b", count(workers)));
  const known = (each) =>
    entry(`Version ${count(each.version)}`, each.workers, each.version === version ? "good" : "quiet");
  const older = workersOf(spread.slice(VERSIONS_SHOWN));
  return card(
    title,
    null,
    headline(percent(current / all), `of ${plural(all, "worker")} hold version ${count(version)}`),
    h("ul.versions", spread.slice(0, VERSIONS_SHOWN).map(known), older > 0 && entry("Older", older, "quiet")),
    h("p.note", "By each worker's own report."),
  );
}

export function weights({ version, epoch, policy_hash: hash, model_bytes: whole, patch_bytes: patch }) {
  return card(
    "Weights",
    null,
    patch ? headline(size(patch), `in the newest patch, ${percent(patch / whole)} of the model`) : null,
    facts([
      ["Version", version < 0 ? NONE : count(version)],
      ["Whole model", size(whole)],
      ["Epoch", String(epoch)],
      ["Policy hash", h("span.mono.whole", hash)],
    ]),
  );
}

const headline = (figure, note) => h("p.headline", h("span.figure", figure), " ", h("span.note", note));
