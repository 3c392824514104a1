// One peer: how it stands, and why any of its work was not counted.

import { h } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { ago, count, percent, shortId, timing, total, words } from "../core/format.js";
import { link } from "../core/route.js";
import { clip } from "../core/text.js";
import { claimed, empty, facts, foreign, peerLink, prose, tag, waiting } from "../parts/basics.js";
import { badge, CONDITIONS } from "../parts/marks.js";
import { panel } from "../parts/panel.js";
import { transcript } from "../rollouts/transcript.js";
import { peerControls } from "./controls.js";
import { mineButton } from "./finder.js";

const refused = new Feed();

export function peerDetail(id, { peers, reasons }, run) {
  const peer = peers.find((each) => each.id === id);
  if (!peer)
    return panel("peer", id, "Peer", empty("No such peer", "It has left, or it never joined this run."));
  const look = CONDITIONS.of(peer.condition);
  const title = [
    h("span.mono", shortId(id)),
    peer.claims.name ? claimed(clip(peer.claims.name, 18)) : null,
    tag(peer.voter ? "trainer, voter" : peer.role),
    id === run.viewer.node && tag("you", "accent"),
  ];
  return panel(
    "peer",
    id,
    title,
    h("div.notice.verdict", { "data-tone": look.tone }, badge(look), h("p", peer.why)),
    h("div.actions", h("a.button", { href: link("rollouts", { peer: id }) }, "Its rollouts"), mineButton(id)),
    peerControls(peer, run.viewer),
    section("Work", work(peer)),
    section("Refusals", refusals(peer, new Map(Object.entries(reasons)))),
    peer.condition === "dishonest" && peer.banned !== null && section("Evidence for the ban", evidence(peer)),
    section("Self-reported", claims(peer.claims)),
    section("Identity", identity(peer)),
  );
}

const section = (title, content) => h("section", h("h3", title), content);

const work = (peer) =>
  facts([
    ["Groups accepted", count(peer.accepted)],
    ["Share of all accepted", percent(peer.share)],
    ["A group takes", timing(peer.seconds_a_group)],
    ["Last seen", ago(peer.seconds_since_seen)],
    ["Seen by", peer.seen_by.length ? h("span.list", peer.seen_by.map(peerLink)) : "no trainer"],
  ]);

function refusals({ rejected }, reasons) {
  if (!total(rejected)) return h("p.note", "None of its groups was refused.");
  const entry = ([reason, many]) =>
    h(
      "li",
      { key: reason },
      h("strong", words(reason)),
      h("b", count(many)),
      h("p.note", prose(reasons.get(reason))),
    );
  return h(
    "ul.refusals",
    Object.entries(rejected)
      .sort(([, a], [, b]) => b - a)
      .map(entry),
  );
}

function evidence(peer) {
  const read = refused.read(
    `peers/${encodeURIComponent(peer.id)}/refused`,
    `${peer.banned} ${total(peer.rejected)}`,
  );
  if (read.isLoading || !read.data) return waiting(read, "the evidence");
  const { transcripts, note } = read.data;
  const entry = (each, place) =>
    h(
      "details",
      { open: place === 0 },
      h(
        "summary",
        `Step ${count(each.step)}, group ${each.index}`,
        each.turns.map(({ turn }) => `, turn ${turn + 1}`),
      ),
      transcript(each),
    );
  const missing = transcripts.length ? null : "No refused group is on record.";
  return [h("p.note", note ?? missing), h("div", transcripts.map(entry))];
}

function claims({ name, version, policy_hash: hash, device, software }) {
  const rows = [
    ["Name", name],
    ["Version", version],
    ["Policy hash", hash?.slice(0, 12)],
    ["Device", device],
    ["Software", software],
  ].filter(([, value]) => (value ?? "") !== "");
  if (!rows.length) return h("p.note", "It has said nothing of itself.");
  return [facts(rows.map(([label, value]) => [label, claimed(value)])), h("p.note", "Nothing checks these.")];
}

const identity = ({ id, address, admitted }) =>
  facts([
    ["Id", h("span.mono.whole", id)],
    address ? ["Address", h("span.mono.whole", foreign(address))] : null,
    ["Admitted by the owner", admitted ? "Yes" : "No"],
  ]);
