// The Peers page of a joint run: the map of the swarm, the table of peers, and one peer's side panel.

import { h } from "../core/dom.js";
import { Feed, polling } from "../core/feed.js";
import { formatCount, pluralize } from "../core/format.js";
import { getParam, replaceParams, urlWith } from "../core/route.js";
import { viewersNode } from "../core/viewer.js";
import { CONDITIONS, statusIcon } from "../parts/status.js";
import { card, emptyState, inputField, loadingState, outOfDateNotice } from "../parts/widgets.js";
import { admitButton } from "./controls.js";
import { peerDetail } from "./detail.js";
import { swarmMap } from "./map.js";
import { findMyNodeForm, myNode } from "./my-node.js";
import { peerTable } from "./table.js";
import { workUnit } from "./work-unit.js";

const TICKS_PER_FETCH = 2;

const peersFeed = new Feed();

/** The Peers page. */
export function peersPage(run) {
  const reply = peersFeed.read("peers", `${Math.floor(polling.ticks / TICKS_PER_FETCH)} ${run.height}`);
  if (!reply.data) return loadingState(reply, "the peers");
  const { peers } = reply.data;
  if (!peers.length) return emptyState("No peers yet", "They appear here as they join.");
  const selected = getParam("peer");
  const cards = h("div.stack", mapCard(peers, run), tableCard(reply.data, run));
  const detail = selected ? peerDetail(selected, reply.data, run) : null;
  return [outOfDateNotice(reply), h("div.split", cards, detail)];
}

function mapCard(peers, run) {
  const trainerCount = peers.filter((peer) => peer.role === "trainer").length;
  const workerCount = peers.length - trainerCount;
  const counts = `${pluralize(trainerCount, "trainer")} and ${pluralize(workerCount, "worker")}`;
  const ownId = peers.some(({ id }) => id === myNode.get()) ? myNode.get() : viewersNode(run.viewer);
  const map = swarmMap(peers, getParam("peer"), getParam("condition"), ownId, workUnit(run));
  const key =
    "Trainers are in the middle, with their workers around them. Larger marks have contributed more.";
  return card(
    "The swarm",
    h("p.note", counts),
    h(
      "div.swarm",
      h("div", map, h("p.note.key", key)),
      h("div.stack", findMyNodeForm(peers), conditionLegend(peers)),
    ),
  );
}

/** The number of peers in each condition. Each entry is also a link that filters by it. */
function conditionLegend(peers) {
  const item = (style) => {
    const count = peers.filter((peer) => peer.condition === style.key).length;
    const isSelected = getParam("condition") === style.key;
    if (style.key === "unknown" && !count && !isSelected) return null;
    const href = urlWith({ condition: isSelected ? null : style.key, page: null });
    const link = h(
      "a",
      { href, "aria-current": isSelected || null, "data-none": !count },
      statusIcon(style),
      h("strong", style.label),
      h("span.note", style.meaning),
      h("b", formatCount(count)),
    );
    return h("li", link);
  };
  return h("ul.conditions", { "aria-label": "Filter by condition" }, CONDITIONS.all.map(item));
}

function tableCard({ peers, left_out: leftOut }, run) {
  const setFilter = (name) => (event) => replaceParams({ [name]: event.target.value, page: null });
  const options = [{ key: "", label: "Any" }, ...CONDITIONS.all].map(({ key, label }) =>
    h("option", { value: key }, label),
  );
  const tools = h(
    "div.tools",
    inputField("Filter", {
      type: "search",
      placeholder: "Id, name or device",
      value: getParam("q"),
      oninput: setFilter("q"),
    }),
    h(
      "label.field",
      h("span", "Condition"),
      h("select", { value: getParam("condition"), onchange: setFilter("condition") }, options),
    ),
    run.viewer.can_control && admitButton(null),
  );
  const leftOutNote = `The trainers' reports have no room for ${pluralize(leftOut, "connected worker")}.
    Those are listed only once a step has counted their work.`;
  const table = peerTable(filterPeers(peers), run);
  return card("All peers", tools, leftOut > 0 && h("p.note", leftOutNote), table);
}

/** Returns the peers that match the search text and the condition in the URL. */
function filterPeers(peers) {
  const search = getParam("q").trim().replace(/^…/, "").toLowerCase(); // A short id has an ellipsis.
  const condition = getParam("condition");
  const matchesSearch = ({ id, role, claims }) =>
    [id, role, claims.name, claims.device].some((text) => text?.toLowerCase().includes(search));
  return peers.filter((peer) => (!condition || peer.condition === condition) && matchesSearch(peer));
}
