import { h } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { count, percent, shortId } from "../core/format.js";
import { link } from "../core/route.js";
import { button, icon, meter, prose, submitted } from "../parts/basics.js";
import { HEALTH, looks, mark } from "../parts/marks.js";
import { ask, orderButton, whyNot } from "../parts/orders.js";
import { charts } from "./charts.js";
import { sourcesTable } from "./sources.js";
import { tiles } from "./tiles.js";

const SEVERITIES = looks([
  ["critical", "cross", "bad"],
  ["warning", "triangle", "warn"],
]);
const ALERTS_SHOWN = 4;

const series = new Feed();

export const overviewPage = (run) => [
  health(run),
  run.alerts.length > 0 && alerts(run.alerts),
  tiles(run),
  run.sources.length > 0 && sourcesTable(run.sources),
  charts(series.read("series", run.height), run),
];

function health(run) {
  const look = HEALTH.of(run.health.state);
  const done = Math.min(1, Math.max(0, run.step) / run.steps) || 0;
  return h(
    "section.health",
    { "data-health": run.health.state, "data-tone": look.tone },
    h("div.emblem", mark(look)),
    h("h2", run.health.sentence),
    run.viewer.can_control ? controls(run) : !run.sharing && whyNot(run.viewer),
    h("div.progress", meter(done, look.tone), h("span", `${percent(Math.floor(1000 * done) / 1000)} done`)),
  );
}

function controls(run) {
  const toggle = run.paused
    ? orderButton({ kind: "resume" }, icon("play"), "Resume")
    : orderButton({ kind: "pause" }, icon("pause"), "Pause");
  return h("div.actions", !run.finished && toggle, run.step > 0 && rollbackForm(run));
}

function rollbackForm(run) {
  const range = { min: 0, max: run.step - 1, required: true };
  return h(
    "form.rollback",
    { onsubmit: submitted(({ step }) => ask(rollbackQuestion(Number(step)))) },
    h("input", { name: "step", type: "number", "aria-label": "Step", placeholder: "Step", ...range }),
    button("", { type: "submit", "aria-haspopup": "dialog" }, icon("back"), "Roll back"),
  );
}

function rollbackQuestion(step) {
  const target = step ? `step ${count(step)}` : "the base model";
  return {
    title: `Roll back to ${target}?`,
    body: [
      h("p", `The trainers make a new version with the weights of ${target} and a fresh optimizer.`),
      h("p", "Every worker moves to it. What was learned since is set aside, but the history stays."),
    ],
    verb: "Roll back",
    isGrave: true,
    order: () => ({ kind: "rollback", step }),
  };
}

function alerts(all) {
  const rank = (each) => SEVERITIES.of(each.severity).rank;
  const items = all.toSorted((one, other) => rank(one) - rank(other)).map(alert);
  const rest = items.slice(ALERTS_SHOWN);
  return h(
    "section.alerts",
    h("h2.unseen", "Alerts"),
    h("ul", items.slice(0, ALERTS_SHOWN)),
    rest.length > 0 && h("details", h("summary", `${count(rest.length)} more`), h("ul", rest)),
  );
}

function alert({ kind, severity, text, remedy, peer }) {
  const look = SEVERITIES.of(severity);
  return h(
    "li.notice",
    { key: `${kind} ${peer}`, "data-alert": kind, "data-tone": look.tone },
    h("span.badge", mark(look), look.word),
    h("div", h("strong", text), h("p", prose(remedy))),
    peer && h("a", { href: link("peers", { peer }) }, `See ${shortId(peer)}`),
  );
}
