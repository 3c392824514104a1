// What an episode has beyond one completion: turns, what was given between them, and an ending.

import { h } from "../core/dom.js";
import { count, number, plural } from "../core/format.js";
import { passage, peerLink, tag } from "../parts/basics.js";
import { ENDINGS } from "../parts/marks.js";

/** A sample's turns in order. `said` shows its tokens from one place up to another. */
export function moves(sample, turns, said) {
  if (!sample.moves.length) return said(0, sample.tokens.length);
  let end = 0;
  const move = ({ turn, given, tokens }, place) => {
    const worker = turns.find((each) => each.turn === turn)?.worker;
    return h(
      "li",
      { "data-turn": turn },
      given !== "" && h("div.given", h("p.note", place ? "Given" : "So far"), passage(given)),
      h(
        "div",
        h("p.note", h("b", `Turn ${turn + 1}`), worker && peerLink(worker)),
        said(end, (end += tokens)),
      ),
    );
  };
  return h("ol.moves", sample.moves.map(move));
}

export function outcome({ moves, outcome }) {
  const { tool_calls: calls, tool_failures: failures, tool_timeouts: timeouts } = outcome;
  const look = outcome.ending && ENDINGS.of(outcome.ending);
  const tools = [
    plural(calls, "tool call"),
    failures > 0 && `${count(failures)} failed`,
    timeouts > 0 && `${count(timeouts)} by timeout`,
  ];
  return [
    h("span.note", plural(moves.length, "turn")),
    look && h("span", { title: look.meaning }, tag(look.word.toLowerCase(), look.tone)),
    calls > 0 && tag(tools.filter(Boolean).join(", "), failures ? "warn" : "quiet"),
  ];
}

export function turnsTable(turns) {
  const row = ({ turn, worker, rollouts, logit_error: error, least_lead: lead }) =>
    h(
      "tr",
      h("td", count(turn + 1)),
      h("td", peerLink(worker)),
      [count(rollouts), number(error), number(lead)].map((each) => h("td.number", each)),
    );
  const headings = h(
    "tr",
    ["Turn", "Worker"].map((each) => h("th", { scope: "col" }, each)),
    ["Episodes", "Logit error", "Closest draw"].map((each) => h("th.number", { scope: "col" }, each)),
  );
  return h(
    "details.turns",
    h("summary", `${plural(turns.length, "turn")}, each with a proof of its own`),
    h("div.table", h("table", h("thead", headings), h("tbody", turns.map(row)))),
  );
}
