// The groups that the run trained on, by step, reward and peer.

import { h, redraw } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { count, plural, score } from "../core/format.js";
import { go, link, linkWith, param, query } from "../core/route.js";
import {
  button,
  card,
  empty,
  field,
  foreign,
  outdated,
  paged,
  peerLink,
  submitted,
  tag,
  waiting,
} from "../parts/basics.js";
import { badge, looks } from "../parts/marks.js";
import { opensOnClick, panel } from "../parts/panel.js";
import { transcript } from "./transcript.js";

const ROWS_A_PAGE = 25;
const PIPS = 16;
const FILTERS = ["step", "peer", "source", "least", "most"];
const USES = looks([
  ["learned", "dot", "good", "The policy learned from it"],
  ["flat", "dash", "quiet", "Its rewards were all equal, so it taught nothing"],
  ["replaced", "ring", "quiet", "It was flat, and another group took its place"],
  ["left_out", "triangle", "warn", "It was left out of the update"],
]);

const list = new Feed();
const opened = new Feed();
let listed = { path: null, step: null };

export function groups(run) {
  const filters = Object.fromEntries(FILTERS.map((name) => [name, param(name)]));
  const path = `groups${query(filters)}`;
  const selected = param("group").match(/^(\d+)-(\d+)$/);
  const isSettled = filters.step !== "" && Number(filters.step) <= listed.step;
  if (path !== listed.path || !(selected || isSettled || isBeingRead())) listed = { path, step: run.step };
  const read = list.read(path, listed.step);
  const content = card(
    "Groups",
    filterForm(filters, run.sources),
    outdated(read),
    read.data
      ? results(read, run, filters.step === "" && run.step - listed.step)
      : waiting(read, "the groups"),
  );
  return h("div.split.reading", content, selected && groupPanel(selected));
}

/** New steps wait while somebody reads the list, or its rows would slide away from under them. */
function isBeingRead() {
  const table = document.querySelector(".groups");
  const hasSelection = !getSelection().isCollapsed && table?.contains(getSelection().anchorNode);
  return param("page") > 1 || hasSelection || table?.matches(":hover, :focus-within");
}

function filterForm(filters, sources) {
  const input = (label, name, props) => field(label, { name, value: filters[name], ...props });
  const reward = { type: "number", step: "any", placeholder: "Any" };
  return h(
    "form.tools",
    { role: "search", onsubmit: submitted((values) => go({ ...values, page: null })) },
    input("Step", "step", { type: "number", min: 0, placeholder: "Newest" }),
    input("Peer", "peer", { placeholder: "Its whole id" }),
    (sources.length > 1 || filters.source !== "") && sourceField(filters.source, sources),
    input("Reward from", "least", reward),
    input("Reward up to", "most", reward),
    button("", { type: "submit" }, "Search"),
    Object.values(filters).some(Boolean) && h("a.button", { href: link("rollouts") }, "Clear"),
  );
}

/** A link may name a source that an amendment has since removed. */
function sourceField(chosen, sources) {
  const names = new Set(["", ...sources.map((each) => each.name), chosen]);
  const options = [...names].map((name) => h("option", { key: name, value: name }, name || "Any"));
  const onchange = ({ target }) => target.form.requestSubmit();
  return h(
    "label.field",
    h("span", "Source"),
    h("select", { name: "source", value: chosen, onchange }, options),
  );
}

/** The columns that only some runs have. */
const extrasOf = (groups, run) =>
  [
    run.sources.length > 1 && { key: "source", title: "Source", style: "", format: foreign },
    { key: "difficulty", title: "Level", style: ".number", format: count },
    { key: "turns", title: "Turns", style: ".number", format: count },
  ].filter((column) => column && groups.some((group) => group[column.key] !== null));

function results({ data: { groups, steps, note }, isLoading }, run, stepsBehind) {
  if (!groups.length) return empty("No groups to show", note ?? `None matches ${searched(steps)}.`);
  const { rows, pager } = paged(groups, ROWS_A_PAGE);
  const rewards = groups.flatMap((group) => group.rewards).filter(Number.isFinite);
  const range = [rewards.reduce((a, b) => Math.min(a, b), 0), rewards.reduce((a, b) => Math.max(a, b), 0)];
  const extras = extrasOf(groups, run);
  const catchUp = () => {
    listed.path = null;
    redraw();
  };
  return [
    h(
      "div.summary",
      h("p.note", `${plural(groups.length, "group")} ${searched(steps)}. `, note),
      stepsBehind > 0 && button(".plain", { onclick: catchUp }, `Show ${plural(stepsBehind, "newer step")}`),
    ),
    h(
      "div.table",
      { "aria-busy": isLoading },
      h(
        "table.groups",
        h("thead", headings(run, extras)),
        h(
          "tbody",
          rows.map((group) => row(group, range, extras)),
        ),
      ),
    ),
    pager && h("footer", pager),
  ];
}

function searched(steps) {
  if (!steps.length) return "so far";
  const [first, last] = [Math.min(...steps), Math.max(...steps)];
  return first === last ? `in step ${count(last)}` : `in steps ${count(first)} to ${count(last)}`;
}

const headings = (run, extras) =>
  h(
    "tr",
    h("th", { scope: "col" }, "Step · group"),
    extras.map(({ title, style }) => h(`th${style}`, { scope: "col", "data-needs": "small" }, title)),
    h("th.prompt", { scope: "col" }, "Prompt"),
    h("th", { scope: "col", "data-needs": pipsNeed(extras) }, "Each rollout"),
    h("th.number", { scope: "col" }, "Reward"),
    h("th", { scope: "col", "data-needs": "medium" }, "Use"),
    h("th", { scope: "col", "data-needs": "medium" }, run.sharing ? "Written by" : "Worker"),
  );

const pipsNeed = (extras) => (extras.length > 1 ? "medium" : "small");

function row(group, range, extras) {
  const { step, index, prompt, rewards, reward, use, worker, workers, is_shared: isShared } = group;
  const others =
    workers.length > 1 && h("span.note", { title: "Other turns' workers" }, ` +${workers.length - 1}`);
  const key = `${step}-${index}`;
  const target = { href: linkWith({ group: key }), "aria-current": key === param("group") || null };
  return h(
    "tr.opens",
    { key, "data-group": `${step}/${index}`, onclick: opensOnClick({ group: key }) },
    h("td", h("a", target, `${count(step)} · ${index}`), isShared && [" ", tag("shared", "odd")]),
    extras.map(({ key, style, format }) =>
      h(`td${style}`, { "data-column": key, "data-needs": "small" }, format(group[key])),
    ),
    h("td.prompt", { title: prompt }, h("div.ending", foreign(prompt.replace(/\s+/g, " ")))),
    h("td", { "data-needs": pipsNeed(extras) }, pips(rewards, range)),
    h("td.number", score(reward)),
    h("td", { "data-needs": "medium", title: USES.of(use).meaning }, badge(USES.of(use))),
    h("td", { "data-needs": "medium" }, peerLink(worker), others),
  );
}

function pips(rewards, [least, most]) {
  const pip = (reward) =>
    reward === null
      ? h("i.unscored")
      : h("i", { style: `--fill: ${(reward - least) / (most - least || 1)}` });
  const label = rewards.map(score).join(", ");
  const props = { role: "img", "aria-label": label, title: label };
  return h("span.pips", props, rewards.slice(0, PIPS).map(pip), rewards.length > PIPS && "…");
}

function groupPanel([key, step, index]) {
  const read = opened.read(`groups/${step}/${index}`);
  const content = read.data && !read.isLoading ? transcript(read.data) : waiting(read, "the group");
  return panel("group", key, `Step ${count(Number(step))}, group ${index}`, content);
}
