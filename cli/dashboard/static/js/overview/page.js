// The Overview page: the run's health and controls, its alerts, its headline metrics, its compute, and charts.

import { h } from "../core/dom.js";
import { formatCount, formatPercent, pluralize, shortId } from "../core/format.js";
import { pageUrl } from "../core/route.js";
import { readSeries } from "../core/run.js";
import { confirmOrder, noControlsNote, orderButton } from "../parts/orders.js";
import { defineStyles, HEALTH, statusIcon } from "../parts/status.js";
import { button, icon, meter, textBlock, withFormValues, withInlineCode } from "../parts/widgets.js";
import { aboutCard, inviteCard } from "./about.js";
import { chartsSection } from "./charts.js";
import { computeSection } from "./compute.js";
import { sourcesCard } from "./sources.js";
import { metricTiles } from "./tiles.js";

const SEVERITIES = defineStyles([
  ["critical", "cross", "bad"],
  ["warning", "triangle", "warn"],
]);
const MAX_ALERTS_UNFOLDED = 4;

/** The Overview page. The invite comes first while the run has no worker. */
export function overviewPage(run) {
  const invite = run.invite && !run.finished && inviteCard(run.invite);
  const needsWorker = run.workers === 0;
  return [
    healthSection(run),
    run.alerts.length > 0 && alertsSection(run.alerts),
    needsWorker && invite,
    metricTiles(run),
    run.compute.step_seconds > 0 && computeSection(run.compute),
    run.sources.length > 0 && sourcesCard(run.sources),
    chartsSection(readSeries(run), run),
    (run.name || run.description) && aboutCard(run),
    !needsWorker && invite,
  ];
}

function healthSection(run) {
  const style = HEALTH.of(run.health.state);
  const progress = Math.min(1, Math.max(0, run.step) / run.steps) || 0;
  const percent = formatPercent(Math.floor(1000 * progress) / 1000);
  return h(
    "section.health",
    { "data-health": run.health.state, "data-tone": style.tone },
    h("div.health-icon", statusIcon(style)),
    h("h2", run.health.sentence),
    runControls(run),
    h("div.progress", meter(progress, style.tone), h("span", `${percent} done`)),
  );
}

/** The owner's controls, or the reason why there are none. A share run has neither. */
function runControls(run) {
  if (run.viewer.is_closing) return null;
  if (!run.viewer.can_control) return run.sharing ? null : noControlsNote(run.viewer);
  const toggle = run.paused
    ? orderButton({ kind: "resume" }, icon("play"), "Resume")
    : orderButton({ kind: "pause" }, icon("pause"), "Pause");
  return h("div.actions", !run.finished && toggle, run.step > 0 && rollbackForm(run));
}

function rollbackForm(run) {
  const range = { min: 0, max: run.step - 1, required: true };
  return h(
    "form.rollback",
    { onsubmit: withFormValues(({ step }) => confirmRollback(Number(step), run)) },
    h("input", { name: "step", type: "number", "aria-label": "Step", placeholder: "Step", ...range }),
    button("", { type: "submit", "aria-haspopup": "dialog" }, icon("back"), "Roll back"),
  );
}

function confirmRollback(step, run) {
  const target = step ? `step ${formatCount(step)}` : "the base model";
  confirmOrder({
    title: `Roll back to ${target}?`,
    body: [
      h("p", `The trainers make a new version with the weights of ${target} and a fresh optimizer.`),
      h("p", "Every worker moves to it. What was learned since is set aside, but the history stays."),
      !run.finished && stepsLeftNote(run),
    ],
    verb: "Roll back",
    isDangerous: true,
    makeOrder: () => ({ kind: "rollback", step }),
  });
}

/** Says how much training would follow a rollback, which itself counts as a step. */
function stepsLeftNote(run) {
  const left = run.steps - run.step - 1;
  if (left > 0) return h("p", `A rollback counts as a step, so ${pluralize(left, "step")} will be left to train.`);
  const warning = [
    h("strong", "This ends the run. "),
    `A rollback counts as a step, and leaves none of the run's ${formatCount(run.steps)}. `,
    "To train on from those weights, raise training.steps.",
  ];
  return h("div.notice", { "data-tone": "warn" }, h("p", warning));
}

function alertsSection(alerts) {
  const rank = (alert) => SEVERITIES.of(alert.severity).rank;
  const items = alerts.toSorted((a, b) => rank(a) - rank(b)).map(alertItem);
  const folded = items.slice(MAX_ALERTS_UNFOLDED);
  return h(
    "section.alerts",
    h("h2.visually-hidden", "Alerts"),
    h("ul", items.slice(0, MAX_ALERTS_UNFOLDED)),
    folded.length > 0 && h("details", h("summary", `${formatCount(folded.length)} more`), h("ul", folded)),
  );
}

function alertItem({ kind, severity, text, remedy, peer, error }) {
  const style = SEVERITIES.of(severity);
  return h(
    "li.notice",
    { key: `${kind} ${peer}`, "data-alert": kind, "data-tone": style.tone },
    h("span.badge", statusIcon(style), style.label),
    h("div", h("strong", text), error && textBlock(error), h("p", withInlineCode(remedy))),
    peer && h("a", { href: pageUrl("peers", { peer }) }, `See ${shortId(peer)}`),
  );
}
