// The table of a share run's learners.

import { countByKind } from "../core/discards.js";
import { h } from "../core/dom.js";
import { formatCount, formatScore, MISSING, shortId } from "../core/format.js";
import { getParam, urlWith } from "../core/route.js";
import { viewersNode } from "../core/viewer.js";
import { openOnClick } from "../parts/side-panel.js";
import { statusBadge } from "../parts/status.js";
import {
  columnProps,
  emptyState,
  paginate,
  selfReported,
  selfReportedNote,
  tag,
  untrustedText,
} from "../parts/widgets.js";
import { learnerStyle, unverifiedTag } from "./status.js";
import { countNotTaken, countTaken } from "./totals.js";

const ROWS_PER_PAGE = 25;

/** Makes a cell for a value that is self-reported, unless it comes from the learner's own ledger. */
const reportedCell = (format) => (learner) => {
  const text = learner.model === null ? MISSING : format(learner);
  if (text === MISSING) return MISSING;
  return learner.is_from_ledger ? untrustedText(text) : selfReported(text);
};

/** Makes a cell for the number of offers that a learner did not take, of one kind from `countByKind`. */
const notTakenCell = (kind) =>
  reportedCell((learner) => formatCount(countByKind(countNotTaken(learner.incoming))[kind]));

const COLUMNS = [
  { key: "learner", title: "Learner", cell: nameCell },
  {
    key: "condition",
    title: "Condition",
    cell: (learner) => h("span", { title: learner.why }, statusBadge(learnerStyle(learner))),
  },
  { key: "model", title: "Model", minWidth: "large", cell: reportedCell((learner) => learner.model) },
  {
    key: "step",
    title: "Step",
    isNumber: true,
    minWidth: "small",
    cell: reportedCell((learner) => formatCount(learner.step)),
  },
  {
    key: "reward",
    title: "Own reward",
    isNumber: true,
    minWidth: "medium",
    cell: reportedCell((learner) => formatScore(learner.reward)),
  },
  {
    key: "held-out",
    title: "Held out",
    isNumber: true,
    minWidth: "small",
    cell: reportedCell((learner) => formatScore(learner.eval_reward)),
  },
  {
    key: "took",
    title: "Took",
    isNumber: true,
    cell: reportedCell((learner) => formatCount(countTaken(learner.incoming))),
  },
  { key: "rejected", title: "Rejected", isNumber: true, minWidth: "medium", cell: notTakenCell("rejected") },
  {
    key: "duplicate",
    title: "Duplicate",
    isNumber: true,
    minWidth: "large",
    cell: notTakenCell("duplicate"),
  },
  {
    key: "discarded",
    title: "Discarded",
    isNumber: true,
    minWidth: "large",
    cell: notTakenCell("discarded"),
  },
  {
    key: "gave",
    title: "Gave",
    isNumber: true,
    minWidth: "small",
    cell: (learner) => selfReported(formatCount(countTaken(learner.outgoing))),
  },
];

/** The current page of the table, for learners from `indexLearners`. */
export function learnerTable(learners, viewer) {
  if (!learners.length) return emptyState("No learner matches", "Clear the filter.");
  const { rows, pager } = paginate(learners, ROWS_PER_PAGE);
  const headings = COLUMNS.map((column) => h("th", { scope: "col", ...columnProps(column) }, column.title));
  const row = (learner) =>
    h(
      "tr.clickable",
      {
        key: learner.id,
        "data-learner": learner.id,
        "data-condition": learner.condition,
        onclick: openOnClick({ peer: learner.id }),
      },
      COLUMNS.map((column) =>
        h("td", { "data-column": column.key, ...columnProps(column) }, column.cell(learner, viewer)),
      ),
    );
  const caption = h("caption.visually-hidden", "Learners, with the shared groups that each took and gave");
  return [
    h("div.table", h("table.learners", caption, h("thead", h("tr", headings)), h("tbody", rows.map(row)))),
    h("footer", selfReportedNote(), pager),
  ];
}

function nameCell(learner, viewer) {
  const { id, claims } = learner;
  const props = { href: urlWith({ peer: id }), "aria-current": id === getParam("peer") || null };
  const watchedLabel = viewer.node ? "this learner" : "creator";
  const watchedTag = id === viewersNode(viewer) ? tag("you", "accent") : tag(watchedLabel);
  return h(
    "div.peer-name",
    h("a", props, h("span.mono", shortId(id)), claims.name ? selfReported(claims.name) : null),
    learner.is_from_ledger && watchedTag,
    unverifiedTag(learner),
  );
}
