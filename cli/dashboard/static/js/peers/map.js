// The swarm as a picture. The table holds the same facts for a keyboard or a screen reader.

import { h, memo } from "../core/dom.js";
import { plural, shortId } from "../core/format.js";
import { go } from "../core/route.js";
import { clip } from "../core/text.js";
import { CONDITIONS, shape } from "../parts/marks.js";
import { HEIGHT, RING, seating, WIDTH } from "./seating.js";

const LINKS_UP_TO = 120;
const CORES = { lone: { rx: 44, ry: 44 }, ring: { rx: 112, ry: 84 }, comb: { rx: 88, ry: 52 } };
const HEXAGON = "M0-1 .866-.5V.5L0 1-.866.5V-.5Z";

const round = (value) => value.toFixed(1);
const placed = ({ x, y }, radius) => `translate(${round(x)} ${round(y)}) scale(${round(radius)})`;
const nameOf = (peer, most) => clip(peer.claims.name || shortId(peer.id), most);

export const swarmMap = memo((peers, selected, condition, own) => {
  const { trainers, workers, isRing } = seating(peers);
  const everyone = [...trainers, ...workers];
  const most = workers.reduce((top, { peer }) => Math.max(top, peer.accepted), 1);
  const look = ({ peer }) => ({
    key: peer.id,
    "data-seat": peer.id,
    "data-faint": Boolean(condition) && peer.condition !== condition,
  });
  const worker = (seat) => {
    const radius = seat.room * (0.5 + 0.5 * Math.sqrt(seat.peer.accepted / most));
    const props = { ...look(seat), transform: placed(seat, radius) };
    return shape(CONDITIONS.of(seat.peer.condition), props, tooltip(seat.peer));
  };
  const trainer = (seat) =>
    h(
      "g",
      { ...look(seat), transform: placed(seat, seat.room) },
      h("path.hexagon", { d: HEXAGON }),
      shape(CONDITIONS.of(seat.peer.condition), { transform: "scale(.38)" }),
      tooltip(seat.peer),
    );
  const only = (id) => everyone.filter(({ peer }) => peer.id === id);
  const props = {
    viewBox: [-WIDTH / 2, -HEIGHT / 2, WIDTH, HEIGHT].join(" "),
    role: "img",
    "aria-label": `A map of the ${plural(peers.length, "peer")} in the table below`,
    onclick: open,
  };
  return h(
    "svg.map",
    props,
    isRing && h("ellipse.orbit", { rx: RING.x, ry: RING.y }),
    h("ellipse.core", trainers.length === 1 ? CORES.lone : isRing ? CORES.ring : CORES.comb),
    h("path.links", { d: links(workers.length <= LINKS_UP_TO ? everyone : trainers, trainers) }),
    h("g", workers.map(worker)),
    h("path.links.chosen", { d: links(only(selected), trainers) }),
    h("g", trainers.map(trainer)),
    h("g", only(selected).map(halo)),
    h("g", isRing && workers.map(label)),
    h("g", only(own).map(pointer)),
  );
});

function open({ target }) {
  const peer = target.closest("[data-seat]")?.dataset.seat;
  if (peer) go({ peer });
}

function links(seats, trainers) {
  const ends = new Map(trainers.map((seat) => [seat.peer.id, seat]));
  const line = (from, to) => (to ? `M${round(from.x)} ${round(from.y)}L${round(to.x)} ${round(to.y)}` : "");
  return seats.flatMap((seat) => seat.peer.seen_by.map((id) => line(seat, ends.get(id)))).join("");
}

function tooltip(peer) {
  const { word } = CONDITIONS.of(peer.condition);
  return h("title", `${nameOf(peer, 40)}\n${word} ${peer.role}, ${plural(peer.accepted, "group")} accepted`);
}

const halo = ({ x, y, room }) => h("circle.halo", { cx: round(x), cy: round(y), r: round(room + 4) });

function label({ peer, x, y, room }) {
  const props = { key: peer.id, x: round(x), y: round(y + room + 17) };
  return h(peer.claims.name ? "text.named" : "text", props, nameOf(peer, 14));
}

const pointer = ({ x, y, room }) =>
  h(
    "g.pointer",
    { transform: `translate(${round(x)} ${round(y - room - 2)})` },
    h("path", { d: "M0 0-4-5h-8a4 4 0 0 1-4-4v-9a4 4 0 0 1 4-4h24a4 4 0 0 1 4 4v9a4 4 0 0 1-4 4H4Z" }),
    h("text", { y: -10 }, "you"),
  );
