import { h } from "../core/dom.js";
import { clock, Feed } from "../core/feed.js";
import { count, plural } from "../core/format.js";
import { adjust, linkWith, param } from "../core/route.js";
import { card, empty, field, outdated, waiting } from "../parts/basics.js";
import { CONDITIONS, mark } from "../parts/marks.js";
import { admitButton } from "./controls.js";
import { peerDetail } from "./detail.js";
import { findMine, mine } from "./finder.js";
import { swarmMap } from "./map.js";
import { peerTable } from "./table.js";

const BEATS_A_FETCH = 2;

const feed = new Feed();

export function peersPage(run) {
  const read = feed.read("peers", `${Math.floor(clock.beat / BEATS_A_FETCH)} ${run.height}`);
  if (!read.data) return waiting(read, "the peers");
  const { peers } = read.data;
  if (!peers.length) return empty("No peers yet", "They appear here as they join.");
  const selected = param("peer");
  const lists = h("div.stack", swarm(peers, run), roster(peers, run));
  return [outdated(read), h("div.split", lists, selected ? peerDetail(selected, read.data, run) : null)];
}

function swarm(peers, run) {
  const trainers = peers.filter((peer) => peer.role === "trainer").length;
  const census = `${plural(trainers, "trainer")} and ${plural(peers.length - trainers, "worker")}`;
  const own = peers.some(({ id }) => id === mine.get()) ? mine.get() : run.viewer.node;
  const map = swarmMap(peers, param("peer"), param("condition"), own);
  const key =
    "Trainers are in the middle, with their workers round them. Larger marks have contributed more.";
  return card(
    "The swarm",
    h("p.note", census),
    h("div.swarm", h("div", map, h("p.note.key", key)), h("div.stack", findMine(peers), conditions(peers))),
  );
}

function conditions(peers) {
  const entry = (look) => {
    const many = peers.filter((peer) => peer.condition === look.key).length;
    const isChosen = param("condition") === look.key;
    if (look.key === "unknown" && !many && !isChosen) return null;
    const href = linkWith({ condition: isChosen ? null : look.key, page: null });
    const props = { href, "aria-current": isChosen || null, "data-none": !many };
    const content = [mark(look), h("strong", look.word), h("span.note", look.meaning), h("b", count(many))];
    return h("li", h("a", props, content));
  };
  return h("ul.conditions", { "aria-label": "Filter by condition" }, CONDITIONS.all.map(entry));
}

function roster(peers, run) {
  const filter = (name) => (event) => adjust({ [name]: event.target.value, page: null });
  const options = [{ key: "", word: "Any" }, ...CONDITIONS.all].map(({ key, word }) =>
    h("option", { value: key }, word),
  );
  const tools = h(
    "div.tools",
    field("Filter", {
      type: "search",
      placeholder: "Id, name or device",
      value: param("q"),
      oninput: filter("q"),
    }),
    h(
      "label.field",
      h("span", "Condition"),
      h("select", { value: param("condition"), onchange: filter("condition") }, options),
    ),
    run.viewer.can_control && admitButton(null),
  );
  return card("Every peer", tools, peerTable(peers.filter(passes()), run.viewer));
}

function passes() {
  const [text, condition] = [param("q").trim().toLowerCase(), param("condition")];
  return ({ id, role, claims, condition: own }) =>
    (!condition || own === condition) &&
    [id, role, claims.name, claims.device].some((each) => each?.toLowerCase().includes(text));
}
