// The Trainers page: the quorum, the table of trainers, where a step's time goes, and the newest weights.

import { h } from "../core/dom.js";
import { Feed, polling } from "../core/feed.js";
import { formatCount, formatPercent, formatSize, MISSING, pluralize, sum } from "../core/format.js";
import { statusBadge, statusIcon } from "../parts/status.js";
import { stepTime } from "../parts/step-time.js";
import {
  card,
  emptyState,
  factList,
  headline,
  loadingState,
  meter,
  outOfDateNotice,
  peerLink,
  selfReported,
  selfReportedNote,
  tag,
} from "../parts/widgets.js";

const MAX_VERSIONS_LISTED = 5;
const REACHABILITY_STYLES = new Map([
  [true, { label: "Reachable", shape: "dot", tone: "good" }],
  [false, { label: "Unreachable", shape: "box", tone: "bad" }],
  [null, { label: "Unknown", shape: "dash", tone: "quiet" }],
]);
const QUORUM_STYLES = new Map([
  [true, { shape: "tick", tone: "good" }],
  [false, { shape: "cross", tone: "bad" }],
  [null, { shape: "dash", tone: "quiet" }],
]);

const trainersFeed = new Feed();

/** The Trainers page. */
export function trainersPage() {
  const reply = trainersFeed.read("trainers", polling.ticks);
  const panel = reply.data;
  if (!panel) return loadingState(reply, "the trainers");
  return [
    outOfDateNotice(reply),
    quorumSection(panel),
    tableCard(panel),
    h("div.columns", stepTimeCard(panel), versionsCard(panel), weightsCard(panel)),
  ];
}

function quorumSection({ has_quorum: hasQuorum, quorum: sentence }) {
  const style = QUORUM_STYLES.get(hasQuorum);
  const rule = "A step needs a majority of the voters, or exactly half if that includes the oldest voter.";
  return h(
    "section.health",
    { "data-quorum": String(hasQuorum), "data-tone": style.tone },
    h("div.health-icon", statusIcon(style)),
    h("div", h("h2", sentence), h("p.note", rule)),
  );
}

function tableCard({ trainers }) {
  const headings = h(
    "tr",
    h("th", { scope: "col" }, "Trainer"),
    h("th", { scope: "col" }, "Connection"),
    h("th", { scope: "col", "data-min-width": "small" }, "Role"),
    h("th.number", { scope: "col" }, "Step"),
    h("th.number", { scope: "col", "data-min-width": "small" }, "Free disk"),
    h("th", { scope: "col", "data-min-width": "medium" }, "Activity"),
  );
  const table = h("table", h("thead", headings), h("tbody", trainers.map(trainerRow)));
  return card("Trainers", null, h("div.table", table), h("footer", selfReportedNote()));
}

const trainerRow = ({ id, name, voter, reachable, leads, step, doing, free_disk: freeDisk }) =>
  h(
    "tr",
    { key: id, "data-trainer": id },
    h(
      "td",
      h("div.peer-name", peerLink(id), name ? selfReported(name) : null, leads && tag("leader", "accent")),
    ),
    h("td", statusBadge(REACHABILITY_STYLES.get(reachable))),
    h("td", { "data-min-width": "small" }, voter ? "Voter" : "Not yet a voter"),
    h("td.number", formatCount(step)),
    h("td.number", { "data-min-width": "small" }, formatSize(freeDisk)),
    h("td.doing", { "data-min-width": "medium" }, doing ? selfReported(doing) : MISSING),
  );

/** The card that breaks down a step's time, from the API's trainers panel. */
export function stepTimeCard({ step_seconds: stepSeconds }) {
  return card("Where a step's time went", null, stepTime(stepSeconds));
}

/** The card that counts the workers on each policy version. */
function versionsCard({ spread: versions, oldest_current_version: oldest }) {
  const title = "Workers by policy version";
  const countWorkers = (rows) => sum(rows.map(({ workers }) => workers));
  const total = countWorkers(versions);
  if (!total) return card(title, null, emptyState("No worker reports a version"));
  const current = countWorkers(versions.filter(({ version }) => version >= oldest));
  const onOlder = countWorkers(versions.slice(MAX_VERSIONS_LISTED));
  const item = (label, workers, tone) =>
    h("li", h("span", label), meter(workers / total, tone), h("b", formatCount(workers)));
  const versionItem = ({ version, workers }) =>
    item(`Version ${formatCount(version)}`, workers, version >= oldest ? "good" : "quiet");
  return card(
    title,
    null,
    headline(
      formatPercent(current / total),
      `of ${pluralize(total, "worker")} hold version ${formatCount(oldest)} or newer`,
    ),
    h(
      "ul.versions",
      versions.slice(0, MAX_VERSIONS_LISTED).map(versionItem),
      onOlder > 0 && item("Older", onOlder, "quiet"),
    ),
    h("p.note", "As each worker reports it. It is normal to trail the newest version a little."),
  );
}

/** The card about the newest weights and their patch, from the API's trainers panel. */
export function weightsCard(panel) {
  const { version, epoch, policy_hash: policyHash, model_bytes: modelBytes, patch_bytes: patchBytes } = panel;
  const patchNote = `in the newest patch, ${formatPercent(patchBytes / modelBytes)} of the model`;
  return card(
    "Weights",
    null,
    patchBytes ? headline(formatSize(patchBytes), patchNote) : null,
    factList([
      ["Version", version < 0 ? MISSING : formatCount(version)],
      ["Whole model", formatSize(modelBytes)],
      ["Recovery epoch", String(epoch)],
      ["Policy hash", h("span.mono.select-all", policyHash)],
    ]),
  );
}
