import { h } from "../core/dom.js";
import { ago, count, NONE, percent, shortId, timing, total } from "../core/format.js";
import { adjust, linkWith, param } from "../core/route.js";
import { button, claimed, claimsNote, empty, meter, paged, tag } from "../parts/basics.js";
import { badge, CONDITIONS } from "../parts/marks.js";
import { opensOnClick } from "../parts/panel.js";
import { mine } from "./finder.js";

const ROWS_A_PAGE = 25;
const DEFAULT_SORT = "-accepted";

const claim = (value) => (value === null ? NONE : claimed(value));

/** `needs` is how wide the table must be for the column to show. */
const COLUMNS = [
  {
    key: "peer",
    title: "Peer",
    value: (peer) => peer.claims.name || shortId(peer.id),
    cell: (_, peer, at) => who(peer, at),
  },
  {
    key: "condition",
    title: "Condition",
    value: (peer) => CONDITIONS.of(peer.condition).rank,
    cell: (_, peer) => h("span", { title: peer.why }, badge(CONDITIONS.of(peer.condition))),
  },
  { key: "accepted", title: "Accepted", isNumber: true, value: (peer) => peer.accepted, cell: count },
  {
    key: "share",
    title: "Contribution",
    isNumber: true,
    needs: "medium",
    value: (peer) => peer.share,
    cell: (share, _, { topShare }) => h("span.share", meter(share / topShare), h("span", percent(share))),
  },
  {
    key: "rejected",
    title: "Refused",
    isNumber: true,
    needs: "small",
    value: (peer) => total(peer.rejected),
    cell: count,
  },
  {
    key: "pace",
    title: "A group takes",
    isNumber: true,
    needs: "large",
    value: (peer) => peer.seconds_a_group,
    cell: timing,
  },
  {
    key: "seen",
    title: "Last seen",
    isNumber: true,
    needs: "medium",
    value: (peer) => peer.seconds_since_seen,
    cell: ago,
  },
  {
    key: "version",
    title: "Version",
    isNumber: true,
    needs: "large",
    value: (peer) => peer.claims.version,
    cell: claim,
  },
  { key: "device", title: "Device", needs: "large", value: (peer) => peer.claims.device, cell: claim },
];

export function peerTable(peers, viewer) {
  if (!peers.length) return empty("No peer matches", "Clear the filter, or choose another condition.");
  const sort = sorting();
  const pins = [mine.get(), viewer.node];
  const pinned = (one, other) => pins.lastIndexOf(other.id) - pins.lastIndexOf(one.id);
  const sorted = peers.toSorted((one, other) => pinned(one, other) || compare(one, other, sort));
  const { rows, pager } = paged(sorted, ROWS_A_PAGE);
  const topShare = peers.reduce((top, peer) => Math.max(top, peer.share), 0);
  const context = { viewer, topShare, selected: param("peer") };
  return [
    h(
      "div.table",
      h(
        "table.peers",
        h("caption.unseen", "Peers, with the groups that each has delivered"),
        h(
          "thead",
          h(
            "tr",
            COLUMNS.map((column) => heading(column, sort)),
          ),
        ),
        h(
          "tbody",
          rows.map((peer) => row(peer, context)),
        ),
      ),
    ),
    h("footer", claimsNote(), pager),
  ];
}

function sorting() {
  const read = (text) => ({
    column: COLUMNS.find(({ key }) => key === text.replace(/^-/, "")),
    sign: text.startsWith("-") ? -1 : 1,
  });
  return [param("sort"), DEFAULT_SORT].map(read).find(({ column }) => column);
}

const collator = new Intl.Collator("en", { numeric: true });

/** Missing values go last either way, and ids settle ties so that rows keep still. */
function compare(one, other, { column, sign }) {
  const [a, b] = [column.value(one), column.value(other)];
  if (a === b) return one.id < other.id ? -1 : 1;
  if (a === null || b === null) return a === null ? 1 : -1;
  return sign * (typeof a === "string" ? collator.compare(a, b) : a - b);
}

const placing = ({ isNumber, needs }) => ({ class: isNumber && "number", "data-needs": needs });

function heading(column, sort) {
  const isSorted = column === sort.column;
  const descendsNext = isSorted ? sort.sign > 0 : column.isNumber;
  const onclick = () => adjust({ sort: `${descendsNext ? "-" : ""}${column.key}`, page: null });
  const order = isSorted ? (sort.sign > 0 ? "ascending" : "descending") : "none";
  return h(
    "th",
    { scope: "col", "aria-sort": order, ...placing(column) },
    button("", { onclick }, column.title),
  );
}

function row(peer, context) {
  const cell = (column) => {
    const value = column.value(peer);
    const props = { "data-column": column.key, "data-value": column.isNumber && value, ...placing(column) };
    return h("td", props, column.cell(value, peer, context));
  };
  const props = { key: peer.id, "data-peer": peer.id, "data-condition": peer.condition };
  return h("tr.opens", { ...props, onclick: opensOnClick({ peer: peer.id }) }, COLUMNS.map(cell));
}

function who({ id, role, claims }, { viewer, selected }) {
  const props = { href: linkWith({ peer: id }), "aria-current": id === selected || null };
  return h(
    "div.who",
    h("a", props, h("span.mono", shortId(id)), claims.name ? claimed(claims.name) : null),
    id === viewer.node ? tag("you", "accent") : id === mine.get() && tag("yours", "accent"),
    role === "trainer" && tag("trainer"),
  );
}
