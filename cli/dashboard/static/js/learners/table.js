import { h } from "../core/dom.js";
import { count, NONE, score, shortId } from "../core/format.js";
import { linkWith, param } from "../core/route.js";
import { claimed, claimsNote, empty, foreign, paged, tag } from "../parts/basics.js";
import { badge } from "../parts/marks.js";
import { opensOnClick } from "../parts/panel.js";
import { lookOf, unverifiedTag } from "./looks.js";
import { refused, taken } from "./tally.js";

const ROWS_A_PAGE = 25;

/** What a learner says of itself, unless this is its ledger. */
const own = (read) => (learner) => {
  const text = learner.model === null ? NONE : read(learner);
  return text === NONE ? NONE : (learner.is_from_ledger ? foreign : claimed)(text);
};

/** `needs` is how wide the table must be for the column to show. */
const COLUMNS = [
  { key: "learner", title: "Learner", cell: who },
  {
    key: "condition",
    title: "Condition",
    cell: (each) => h("span", { title: each.why }, badge(lookOf(each))),
  },
  { key: "model", title: "Model", needs: "large", cell: own((each) => each.model) },
  { key: "step", title: "Step", isNumber: true, needs: "small", cell: own((each) => count(each.step)) },
  {
    key: "reward",
    title: "Own reward",
    isNumber: true,
    needs: "medium",
    cell: own((each) => score(each.reward)),
  },
  {
    key: "held-out",
    title: "Held out",
    isNumber: true,
    needs: "small",
    cell: own((each) => score(each.eval_reward)),
  },
  { key: "took", title: "Took", isNumber: true, cell: own((each) => count(taken(each.inward))) },
  {
    key: "refused",
    title: "Refused",
    isNumber: true,
    needs: "medium",
    cell: own((each) => count(refused(each.inward))),
  },
  {
    key: "gave",
    title: "Gave",
    isNumber: true,
    needs: "small",
    cell: (each) => claimed(count(taken(each.outward))),
  },
];

const placing = ({ isNumber, needs }) => ({ class: isNumber && "number", "data-needs": needs });

export function learnerTable(learners, viewer) {
  if (!learners.length) return empty("No learner matches", "Clear the filter.");
  const { rows, pager } = paged(learners, ROWS_A_PAGE);
  const headings = COLUMNS.map((column) => h("th", { scope: "col", ...placing(column) }, column.title));
  const row = (learner) =>
    h(
      "tr.opens",
      {
        key: learner.id,
        "data-learner": learner.id,
        "data-condition": learner.condition,
        onclick: opensOnClick({ peer: learner.id }),
      },
      COLUMNS.map((column) =>
        h("td", { "data-column": column.key, ...placing(column) }, column.cell(learner, viewer)),
      ),
    );
  const caption = h("caption.unseen", "Learners, with the shared groups that each took and gave");
  return [
    h("div.table", h("table.learners", caption, h("thead", h("tr", headings)), h("tbody", rows.map(row)))),
    h("footer", claimsNote(), pager),
  ];
}

function who(learner, viewer) {
  const { id, claims, is_from_ledger: isFromLedger } = learner;
  const props = { href: linkWith({ peer: id }), "aria-current": id === param("peer") || null };
  return h(
    "div.who",
    h("a", props, h("span.mono", shortId(id)), claims.name ? claimed(claims.name) : null),
    isFromLedger && (id === viewer.node ? tag("you", "accent") : tag("founder")),
    unverifiedTag(learner),
  );
}
