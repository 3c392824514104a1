// The map of the swarm. The table of peers has the same facts, for a keyboard or a screen reader.

import { h, memoize } from "../core/dom.js";
import { pluralize } from "../core/format.js";
import { CONDITIONS, statusShape } from "../parts/status.js";
import { openClickedPeer, peerName } from "../parts/widgets.js";
import { layOutPeers, MAP_SIZE, RING_RADII } from "./map-layout.js";

const MAX_WORKERS_WITH_LINKS = 120;
const HEXAGON = "M0-1 .866-.5V.5L0 1-.866.5V-.5Z";
const SPEECH_BUBBLE = "M0 0-4-5h-8a4 4 0 0 1-4-4v-9a4 4 0 0 1 4-4h24a4 4 0 0 1 4 4v9a4 4 0 0 1-4 4H4Z";

const round = (value) => value.toFixed(1);
const transformOf = ({ x, y }, radius) => `translate(${round(x)} ${round(y)}) scale(${round(radius)})`;

/** The map. It highlights the peer `selectedId`, labels `ownId`, and fades peers that lack `condition`. */
export const swarmMap = memoize((peers, selectedId, condition, ownId, unit) => {
  const { trainers, workers, isRing } = layOutPeers(peers);
  const nodes = [...trainers, ...workers];
  const maxAccepted = workers.reduce((max, { peer }) => Math.max(max, peer.accepted), 1);
  const nodeProps = ({ peer }) => ({
    key: peer.id,
    "data-node": peer.id,
    "data-faint": Boolean(condition) && peer.condition !== condition,
  });
  const workerMark = (node) => {
    const radius = node.maxRadius * (0.5 + 0.5 * Math.sqrt(node.peer.accepted / maxAccepted));
    const props = { ...nodeProps(node), transform: transformOf(node, radius) };
    return statusShape(CONDITIONS.of(node.peer.condition), props, tooltip(node.peer, unit));
  };
  const trainerMark = (node) =>
    h(
      "g",
      { ...nodeProps(node), transform: transformOf(node, node.maxRadius) },
      h("path.hexagon", { d: HEXAGON }),
      statusShape(CONDITIONS.of(node.peer.condition), { transform: "scale(.38)" }),
      tooltip(node.peer, unit),
    );
  const nodesWithId = (id) => nodes.filter(({ peer }) => peer.id === id);
  const linked = workers.length <= MAX_WORKERS_WITH_LINKS ? nodes : trainers;
  const props = {
    viewBox: [-MAP_SIZE.width / 2, -MAP_SIZE.height / 2, MAP_SIZE.width, MAP_SIZE.height].join(" "),
    role: "img",
    "aria-label": `A map of the ${pluralize(peers.length, "peer")} in the table below`,
    onclick: openClickedPeer,
  };
  return h(
    "svg.map",
    props,
    isRing && h("ellipse.orbit", { rx: RING_RADII.x, ry: RING_RADII.y }),
    h("ellipse.core", coreRadii(trainers.length, isRing)),
    h("path.links", { d: linksPath(linked, trainers) }),
    h("g", workers.map(workerMark)),
    h("path.links.selected", { d: linksPath(nodesWithId(selectedId), trainers) }),
    h("g", trainers.map(trainerMark)),
    h("g", nodesWithId(selectedId).map(selectionRing)),
    h("g", isRing && workers.map(nameLabel)),
    h("g", nodesWithId(ownId).map(youLabel)),
  );
});

/** Returns the radii of the shaded ellipse behind the trainers. */
function coreRadii(trainerCount, isRing) {
  if (trainerCount === 1) return { rx: 44, ry: 44 };
  return isRing ? { rx: 112, ry: 84 } : { rx: 88, ry: 52 };
}

/** Returns one SVG path with a line from each of `nodes` to every trainer that is in touch with it. */
function linksPath(nodes, trainers) {
  const trainersById = new Map(trainers.map((node) => [node.peer.id, node]));
  const line = (from, to) => (to ? `M${round(from.x)} ${round(from.y)}L${round(to.x)} ${round(to.y)}` : "");
  return nodes.flatMap((node) => node.peer.seen_by.map((id) => line(node, trainersById.get(id)))).join("");
}

function tooltip(peer, unit) {
  const { label } = CONDITIONS.of(peer.condition);
  return h(
    "title",
    `${peerName(peer, 40)}\n${label} ${peer.role}, ${pluralize(peer.accepted, unit)} accepted`,
  );
}

const selectionRing = ({ x, y, maxRadius }) =>
  h("circle.halo", { cx: round(x), cy: round(y), r: round(maxRadius + 4) });

function nameLabel({ peer, x, y, maxRadius }) {
  const props = { key: peer.id, x: round(x), y: round(y + maxRadius + 17) };
  return h(peer.claims.name ? "text.named" : "text", props, peerName(peer, 14));
}

const youLabel = ({ x, y, maxRadius }) =>
  h(
    "g.pointer",
    { transform: `translate(${round(x)} ${round(y - maxRadius - 2)})` },
    h("path", { d: SPEECH_BUBBLE }),
    h("text", { y: -10 }, "you"),
  );
