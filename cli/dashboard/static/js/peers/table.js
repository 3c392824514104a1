// The sortable table of peers.

import { countByKind } from "../core/discards.js";
import { h } from "../core/dom.js";
import {
  formatAgo,
  formatCount,
  formatPercent,
  formatSeconds,
  keyToLabel,
  MISSING,
  shortId,
} from "../core/format.js";
import { getParam, replaceParams, urlWith } from "../core/route.js";
import { viewersNode } from "../core/viewer.js";
import { openOnClick } from "../parts/side-panel.js";
import { CONDITIONS, statusBadge } from "../parts/status.js";
import {
  button,
  columnProps,
  emptyState,
  meter,
  paginate,
  selfReported,
  selfReportedNote,
  tag,
} from "../parts/widgets.js";
import { myNode } from "./my-node.js";
import { workUnit } from "./work-unit.js";

const ROWS_PER_PAGE = 25;
const DEFAULT_SORT = "-accepted";

const collator = new Intl.Collator("en", { numeric: true });

const selfReportedCell = (value) => (value === null ? MISSING : selfReported(value));

/** Makes the column for one kind from `countByKind`. */
const discardColumn = (kind, minWidth) => ({
  key: kind,
  title: keyToLabel(kind),
  isNumber: true,
  minWidth,
  value: (peer) => countByKind(peer.rejected)[kind],
  cell: formatCount,
});

/** Lists the columns. Each sorts by `value(peer)`, and shows `cell(value, peer, context)`. */
const listColumns = (unit) => [
  {
    key: "peer",
    title: "Peer",
    value: (peer) => peer.claims.name || shortId(peer.id),
    cell: (_, peer, context) => nameCell(peer, context),
  },
  {
    key: "condition",
    title: "Condition",
    value: (peer) => CONDITIONS.of(peer.condition).rank,
    cell: (_, peer) => h("span", { title: peer.why }, statusBadge(CONDITIONS.of(peer.condition))),
  },
  {
    key: "accepted",
    title: unit === "group" ? "Accepted" : "Leases accepted",
    isNumber: true,
    value: (peer) => peer.accepted,
    cell: formatCount,
  },
  {
    key: "share",
    title: "Contribution",
    isNumber: true,
    minWidth: "medium",
    value: (peer) => peer.share,
    cell: (share, _, { maxShare }) =>
      h("span.share", meter(share / maxShare), h("span", formatPercent(share))),
  },
  discardColumn("rejected", "small"),
  discardColumn("late", "small"),
  discardColumn("duplicate", "large"),
  {
    key: "pace",
    title: `Time per ${unit}`,
    isNumber: true,
    minWidth: "large",
    value: (peer) => peer.seconds_a_group,
    cell: formatSeconds,
  },
  {
    key: "seen",
    title: "Last seen",
    isNumber: true,
    minWidth: "medium",
    value: (peer) => peer.seconds_since_seen,
    cell: formatAgo,
  },
  {
    key: "version",
    title: "Version",
    isNumber: true,
    minWidth: "large",
    value: (peer) => peer.claims.version,
    cell: selfReportedCell,
  },
  {
    key: "device",
    title: "Device",
    minWidth: "large",
    value: (peer) => peer.claims.device,
    cell: selfReportedCell,
  },
];

/** The current page of the table. The viewer's own nodes stay at the top. */
export function peerTable(peers, run) {
  if (!peers.length) return emptyState("No peer matches", "Clear the filter, or choose another condition.");
  const columns = listColumns(workUnit(run));
  const sort = parseSort(getParam("sort"), columns) ?? parseSort(DEFAULT_SORT, columns);
  const ownId = viewersNode(run.viewer);
  const pinnedIds = [myNode.get(), ownId];
  const comparePinned = (a, b) => pinnedIds.lastIndexOf(b.id) - pinnedIds.lastIndexOf(a.id);
  const sorted = peers.toSorted((a, b) => comparePinned(a, b) || comparePeers(a, b, sort));
  const { rows, pager } = paginate(sorted, ROWS_PER_PAGE);
  const maxShare = peers.reduce((max, peer) => Math.max(max, peer.share), 0);
  const context = { columns, ownId, maxShare, selected: getParam("peer") };
  const headings = columns.map((column) => heading(column, sort));
  const peerRows = rows.map((peer) => peerRow(peer, context));
  const table = h(
    "table.peers",
    h("caption.visually-hidden", `Peers, with the ${workUnit(run)}s that each has delivered`),
    h("thead", h("tr", headings)),
    h("tbody", peerRows),
  );
  return [h("div.table", table), h("footer", selfReportedNote(), pager)];
}

/** Parses a column's key, with "-" in front for descending order. Returns null if there is no such column. */
function parseSort(text, columns) {
  const column = columns.find(({ key }) => key === text.replace(/^-/, ""));
  return column ? { column, isDescending: text.startsWith("-") } : null;
}

/** Missing values go last in either order, and ids break ties so that rows do not move between refreshes. */
function comparePeers(first, second, { column, isDescending }) {
  const a = column.value(first);
  const b = column.value(second);
  if (a === b) return first.id < second.id ? -1 : 1;
  if (a === null) return 1;
  if (b === null) return -1;
  const ascending = typeof a === "string" ? collator.compare(a, b) : a - b;
  return isDescending ? -ascending : ascending;
}

function heading(column, sort) {
  const isSorted = column === sort.column;
  const descendsNext = isSorted ? !sort.isDescending : column.isNumber;
  const onclick = () => replaceParams({ sort: `${descendsNext ? "-" : ""}${column.key}`, page: null });
  const direction = sort.isDescending ? "descending" : "ascending";
  return h(
    "th",
    { scope: "col", "aria-sort": isSorted ? direction : "none", ...columnProps(column) },
    button("", { onclick }, column.title),
  );
}

function peerRow(peer, context) {
  const cell = (column) => {
    const value = column.value(peer);
    const props = {
      "data-column": column.key,
      "data-value": column.isNumber && value,
      ...columnProps(column),
    };
    return h("td", props, column.cell(value, peer, context));
  };
  const props = { key: peer.id, "data-peer": peer.id, "data-condition": peer.condition };
  return h("tr.clickable", { ...props, onclick: openOnClick({ peer: peer.id }) }, context.columns.map(cell));
}

function nameCell({ id, role, claims }, { ownId, selected }) {
  const props = { href: urlWith({ peer: id }), "aria-current": id === selected || null };
  const isThisNode = id === ownId;
  return h(
    "div.peer-name",
    h("a", props, h("span.mono", shortId(id)), claims.name ? selfReported(claims.name) : null),
    isThisNode && tag("you", "accent"),
    !isThisNode && id === myNode.get() && tag("yours", "accent"),
    role === "trainer" && tag("trainer"),
  );
}
