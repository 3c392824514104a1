// The side panel for one peer: its condition, its work, and why any of that was not trained on.

import { h } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import {
  formatAgo,
  formatCount,
  formatPercent,
  formatSeconds,
  keyToLabel,
  shortId,
  sumValues,
} from "../core/format.js";
import { pageUrl } from "../core/route.js";
import { truncate } from "../core/text.js";
import { viewersNode } from "../core/viewer.js";
import { reasonList } from "../parts/reasons.js";
import { panelSection, sidePanel } from "../parts/side-panel.js";
import { CONDITIONS, statusBadge } from "../parts/status.js";
import {
  emptyState,
  factList,
  loadingState,
  peerLink,
  selfReported,
  tag,
  untrustedText,
} from "../parts/widgets.js";
import { transcriptView } from "../rollouts/transcript.js";
import { peerControls } from "./controls.js";
import { myNodeButton } from "./my-node.js";
import { workUnit } from "./work-unit.js";

const evidenceFeed = new Feed();

/** The side panel for the peer `id`. The second argument is the API's peers panel. */
export function peerDetail(id, { peers, reasons }, run) {
  const peer = peers.find((candidate) => candidate.id === id);
  if (!peer) {
    return sidePanel(
      "peer",
      id,
      "Peer",
      emptyState("No such peer", "It has left, or it never joined this run."),
      banEvidence({ id, banned: null, rejected: {} }),
    );
  }
  const style = CONDITIONS.of(peer.condition);
  const title = [
    h("span.mono", shortId(id)),
    peer.claims.name ? selfReported(truncate(peer.claims.name, 18)) : null,
    tag(peer.voter ? "trainer, voter" : peer.role),
    id === viewersNode(run.viewer) && tag("you", "accent"),
  ];
  const rolloutsLink = h("a.button", { href: pageUrl("rollouts", { peer: id }) }, "Its rollouts");
  const unit = workUnit(run);
  return sidePanel(
    "peer",
    id,
    title,
    h("div.notice.condition-notice", { "data-tone": style.tone }, statusBadge(style), h("p", peer.why)),
    h("div.actions", rolloutsLink, myNodeButton(id)),
    peerControls(peer, run.viewer),
    panelSection("Work", workFacts(peer, unit)),
    panelSection("Not trained on", unusedWork(peer, reasons, unit)),
    banEvidence(peer),
    panelSection("Self-reported", selfReportedFacts(peer.claims)),
    panelSection("Identity", identityFacts(peer)),
  );
}

const workFacts = (peer, unit) =>
  factList([
    [`${keyToLabel(unit)}s accepted`, formatCount(peer.accepted)],
    ["Share of all accepted", formatPercent(peer.share)],
    [`Time per ${unit}`, formatSeconds(peer.seconds_a_group)],
    ["Last seen", formatAgo(peer.seconds_since_seen)],
    ["Seen by", peer.seen_by.length ? h("span.list", peer.seen_by.map(peerLink)) : "no trainer"],
  ]);

function unusedWork(peer, explanations, unit) {
  if (sumValues(peer.rejected)) return reasonList(peer.rejected, explanations);
  return h("p.note", `None of its ${unit}s was rejected, late or a duplicate.`);
}

/** The section with the evidence for the trainers' last ban of `peer`, if they ever banned it. */
function banEvidence(peer) {
  const path = `peers/${encodeURIComponent(peer.id)}/refused`;
  const reply = evidenceFeed.read(path, `${peer.banned} ${sumValues(peer.rejected)}`);
  const isBannedByTrainers = peer.condition === "dishonest" && peer.banned !== null;
  const title = isBannedByTrainers ? "Evidence for the ban" : "Evidence for an earlier ban";
  if (reply.isLoading || !reply.data) {
    return isBannedByTrainers && panelSection(title, loadingState(reply, "the evidence"));
  }
  const { transcripts, note, was_banned: wasBanned } = reply.data;
  if (!wasBanned) return null;
  const item = (group, index) =>
    h(
      "details",
      { open: index === 0 },
      h(
        "summary",
        `Step ${formatCount(group.step)}, group ${group.index}`,
        group.turns.map(({ turn }) => `, lease ${turn + 1}`),
      ),
      transcriptView(group),
    );
  const noneNote = transcripts.length ? null : "No rejected group is on record.";
  return panelSection(title, [h("p.note", note ?? noneNote), h("div", transcripts.map(item))]);
}

function selfReportedFacts({ name, version, policy_hash: policyHash, device, software }) {
  const rows = [
    ["Name", name],
    ["Policy version", version],
    ["Policy hash", policyHash?.slice(0, 12)],
    ["Device", device],
    ["Software", software],
  ].filter(([, value]) => (value ?? "") !== "");
  if (!rows.length) return h("p.note", "It has reported nothing about itself.");
  return [
    factList(rows.map(([label, value]) => [label, selfReported(value)])),
    h("p.note", "Nothing checks these."),
  ];
}

const identityFacts = ({ id, address, admitted }) =>
  factList([
    ["Id", h("span.mono.select-all", id)],
    address ? ["Address", h("span.mono.select-all", untrustedText(address))] : null,
    ["Admitted by the owner", admitted ? "Yes" : "No"],
  ]);
