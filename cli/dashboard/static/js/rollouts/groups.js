// The list of a run's training groups, with its search form and the side panel for one group.

import { h, redraw } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { formatCount, pluralize, scoreFormatter } from "../core/format.js";
import { getParam, pageUrl, pushParams, replaceParams, toQuery, urlWith } from "../core/route.js";
import { truncate } from "../core/text.js";
import { openOnClick, sidePanel } from "../parts/side-panel.js";
import { defineStyles, statusBadge } from "../parts/status.js";
import {
  button,
  card,
  emptyState,
  inputField,
  loadingState,
  outOfDateNotice,
  paginate,
  peerLink,
  selfReported,
  tag,
  untrustedText,
  withFormValues,
} from "../parts/widgets.js";
import { transcriptView } from "./transcript.js";

const ROWS_PER_PAGE = 25;
const MAX_REWARD_BARS = 16;
const MAX_NAME_LENGTH = 14;
/** The URL parameters that are passed on to the API's search. */
const FILTERS = ["step", "peer", "source", "least", "most"];
/** The API's orders, by the URL's `sort`. A click on the Reward heading goes on to the `next`. */
const SORTS = new Map([
  ["", { direction: "none", next: "-reward" }],
  ["-reward", { direction: "descending", next: "reward" }],
  ["reward", { direction: "ascending", next: null }],
]);
/** The styles of a group's part in its step's update. */
const USES = defineStyles([
  ["learned", "dot", "good", "The policy was trained on it", "Trained on"],
  ["flat", "dash", "quiet", "Its rewards were all equal, so it gave no gradient", "Zero variance"],
  ["replaced", "ring", "quiet", "It had zero variance, and a resampled group took its place"],
  ["left_out", "triangle", "warn", "It was left out of the update, because a gradient was not finite"],
]);

const listFeed = new Feed();
const transcriptFeed = new Feed();
/** The search that the list shows, and the run's step when it was last refreshed. */
let listed = { path: null, step: null };

/** The list of groups. It follows new steps, unless that would disturb the viewer or could change nothing. */
export function groupsView(run) {
  const filters = Object.fromEntries(FILTERS.map((name) => [name, getParam(name)]));
  const path = `groups${toQuery({ ...filters, sort: currentSort() })}`;
  const selected = getParam("group").match(/^(\d+)-(\d+)$/);
  const isPastStep = filters.step !== "" && Number(filters.step) <= listed.step;
  const isFrozen = path === listed.path && (selected || isPastStep || isListInUse());
  if (!isFrozen) listed = { path, step: run.step };
  const reply = listFeed.read(path, listed.step);
  const stepsBehind = filters.step === "" ? run.step - listed.step : 0;
  const content = card(
    "Groups",
    searchForm(filters, run.sources),
    outOfDateNotice(reply),
    reply.data ? searchResults(reply, run, stepsBehind) : loadingState(reply, "the groups"),
  );
  return h("div.split.wide-panel", content, selected && groupPanel(selected));
}

const currentSort = () => (SORTS.has(getParam("sort")) ? getParam("sort") : "");

/** Returns whether the viewer seems to be reading the list, whose rows should then not move. */
function isListInUse() {
  const table = document.querySelector(".groups");
  const hasSelection = !getSelection().isCollapsed && table?.contains(getSelection().anchorNode);
  return getParam("page") > 1 || hasSelection || table?.matches(":hover, :focus-within");
}

function searchForm(filters, sources) {
  const input = (label, name, props) => inputField(label, { name, value: filters[name], ...props });
  const rewardProps = { type: "number", step: "any", placeholder: "Any" };
  return h(
    "form.tools",
    { role: "search", onsubmit: withFormValues((values) => pushParams({ ...values, page: null })) },
    input("Step", "step", { type: "number", min: 0, placeholder: "Newest" }),
    input("Peer", "peer", { placeholder: "Its name or id" }),
    (sources.length > 1 || filters.source !== "") && sourceField(filters.source, sources),
    input("Reward from", "least", rewardProps),
    input("Reward up to", "most", rewardProps),
    button("", { type: "submit" }, "Search"),
    Object.values(filters).some(Boolean) && h("a.button", { href: pageUrl("rollouts") }, "Clear"),
  );
}

/** The menu of sources. It always has `selected`, since a link may name one that an amendment has removed. */
function sourceField(selected, sources) {
  const names = new Set(["", ...sources.map((source) => source.name), selected]);
  const options = [...names].map((name) => h("option", { key: name, value: name }, name || "Any"));
  const onchange = ({ target }) => target.form.requestSubmit();
  return h(
    "label.field",
    h("span", "Source"),
    h("select", { name: "source", value: selected, onchange }, options),
  );
}

/** Returns the columns that only some runs have, if any of `groups` has a value for them. */
const findOptionalColumns = (groups, run) =>
  [
    run.sources.length > 1 && { key: "source", title: "Source", classes: "", format: untrustedText },
    { key: "difficulty", title: "Level", classes: ".number", format: formatCount },
    { key: "turns", title: "Turns", classes: ".number", format: formatCount },
  ].filter((column) => column && groups.some((group) => group[column.key] !== null));

function searchResults({ data: { groups, steps, note, names }, isLoading }, run, stepsBehind) {
  if (!groups.length) {
    const searched = steps.length > 0 && `None matches ${describeSteps(steps)}. `;
    return emptyState("No groups to show", [searched, note]);
  }
  const { rows, pager } = paginate(groups, ROWS_PER_PAGE);
  const rewards = groups.flatMap((group) => group.rewards).filter(Number.isFinite);
  const rewardRange = {
    min: rewards.reduce((a, b) => Math.min(a, b), 0),
    max: rewards.reduce((a, b) => Math.max(a, b), 0),
  };
  const optionalColumns = findOptionalColumns(groups, run);
  const formatMean = scoreFormatter(rows.map((group) => group.reward));
  const groupRows = rows.map((group) => groupRow(group, { rewardRange, optionalColumns, formatMean, names }));
  const refresh = () => {
    listed.path = null;
    redraw();
  };
  return [
    h(
      "div.summary",
      h("p.note", `${pluralize(groups.length, "group")} ${describeSteps(steps)}. `, note),
      stepsBehind > 0 &&
        button(".plain", { onclick: refresh }, `Show ${pluralize(stepsBehind, "newer step")}`),
    ),
    h(
      "div.table",
      { "aria-busy": isLoading },
      h("table.groups", h("thead", headings(run, optionalColumns)), h("tbody", groupRows)),
    ),
    pager && h("footer", pager),
  ];
}

/** Says which steps were searched, as in "in steps 3 to 7". */
function describeSteps(steps) {
  const first = formatCount(Math.min(...steps));
  const last = formatCount(Math.max(...steps));
  return first === last ? `in step ${last}` : `in steps ${first} to ${last}`;
}

const headings = (run, optionalColumns) =>
  h(
    "tr",
    h("th", { scope: "col" }, "Step · group"),
    optionalColumns.map(({ title, classes }) =>
      h(`th${classes}`, { scope: "col", "data-min-width": "small" }, title),
    ),
    h("th.prompt", { scope: "col" }, "Prompt"),
    h("th", { scope: "col", "data-min-width": rewardBarsMinWidth(optionalColumns) }, "Rollouts"),
    rewardHeading(),
    h("th", { scope: "col", "data-min-width": "medium" }, "Use"),
    h("th", { scope: "col", "data-min-width": "medium" }, run.sharing ? "Generated by" : "Worker"),
  );

function rewardHeading() {
  const { direction, next } = SORTS.get(currentSort());
  const onclick = () => replaceParams({ sort: next, page: null });
  return h(
    "th.number",
    { scope: "col", "aria-sort": direction },
    button("", { onclick, title: "Sort by reward" }, "Reward"),
  );
}

const rewardBarsMinWidth = (optionalColumns) => (optionalColumns.length > 1 ? "medium" : "small");

function groupRow(group, { rewardRange, optionalColumns, formatMean, names }) {
  const { step, index, prompt, rewards, reward, worker, workers } = group;
  const use = USES.of(group.use);
  const otherWorkers =
    workers.length > 1 && h("span.note", { title: "Other turns' workers" }, ` +${workers.length - 1}`);
  const name = worker in names && selfReported(truncate(names[worker], MAX_NAME_LENGTH));
  const key = `${step}-${index}`;
  const linkProps = { href: urlWith({ group: key }), "aria-current": key === getParam("group") || null };
  const optionalCell = (column) =>
    h(
      `td${column.classes}`,
      { "data-column": column.key, "data-min-width": "small" },
      column.format(group[column.key]),
    );
  return h(
    "tr.clickable",
    { key, "data-group": `${step}/${index}`, onclick: openOnClick({ group: key }) },
    h(
      "td",
      h("a", linkProps, `${formatCount(step)} · ${index}`),
      group.is_shared && [" ", tag("shared", "odd")],
    ),
    optionalColumns.map(optionalCell),
    h("td.prompt", { title: prompt }, h("div.prompt-end", untrustedText(prompt.replace(/\s+/g, " ")))),
    h("td", { "data-min-width": rewardBarsMinWidth(optionalColumns) }, rewardBars(rewards, rewardRange)),
    h("td.number", { "data-column": "reward" }, formatMean(reward)),
    h("td", { "data-min-width": "medium", title: use.meaning }, statusBadge(use)),
    h("td", { "data-min-width": "medium" }, h("div.peer-name", peerLink(worker), name, otherWorkers)),
  );
}

/** A small bar for each rollout's reward, on the same scale for all groups of the search. */
function rewardBars(rewards, { min, max }) {
  const bar = (reward) =>
    reward === null ? h("i.unscored") : h("i", { style: `--fill: ${(reward - min) / (max - min || 1)}` });
  const label = rewards.map(scoreFormatter(rewards)).join(", ");
  const props = { role: "img", "aria-label": label, title: label };
  const bars = rewards.slice(0, MAX_REWARD_BARS).map(bar);
  return h("span.reward-bars", props, bars, rewards.length > MAX_REWARD_BARS && "…");
}

function groupPanel([key, step, index]) {
  const reply = transcriptFeed.read(`groups/${step}/${index}`);
  const content =
    reply.data && !reply.isLoading ? transcriptView(reply.data) : loadingState(reply, "the group");
  return sidePanel("group", key, `Step ${formatCount(Number(step))}, group ${index}`, content);
}
