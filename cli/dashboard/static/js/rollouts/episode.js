// What an episode has beyond a single completion: its turns, the observations between them, and its ending.

import { h } from "../core/dom.js";
import { formatCount, formatNumber, pluralize, scoreFormatter } from "../core/format.js";
import { ENDINGS } from "../parts/status.js";
import { peerLink, tag, textBlock } from "../parts/widgets.js";

/** What failed, for each ending that an error causes. */
const FAILED_PARTS = new Map([
  ["tool_failed", "A tool"],
  ["environment_failed", "The environment"],
  ["agent_failed", "The agent"],
]);
const ERROR_NOT_HERE =
  "Only the trainer that played the episode shows the error, on a dashboard of its folder with the token.";

/** A rollout's text, turn by turn if it is an episode. `renderTokens(start, end)` shows some tokens. */
export function rolloutTurns(sample, turnRows, renderTokens) {
  if (!sample.moves.length) return renderTokens(0, sample.tokens.length);
  const formatReward = scoreFormatter(sample.moves.map((move) => move.reward));
  let end = 0;
  const item = (move, index) => {
    const { turn, given: observation, tokens: tokenCount, lease, kept_tokens: kept, reward } = move;
    const start = end;
    end += tokenCount;
    const worker = turnRows.find((row) => row.turn === lease)?.worker;
    // Without an agent, only ban evidence has text before its first turn: that of the earlier turns.
    let label = index ? "Observation" : "Earlier turns";
    if (kept === 0) label = "New prompt";
    if (kept > 0) label = `New prompt, after ${pluralize(kept, "token")} of an earlier one`;
    const caption = h(
      "p.note",
      h("b", `Turn ${turn + 1}`),
      reward !== null && h("span.turn-reward", `Reward ${formatReward(reward)}`),
      worker && peerLink(worker),
    );
    return h(
      "li",
      { "data-turn": turn },
      observation !== "" && h("div.observation", h("p.note", label), textBlock(observation)),
      h("div", caption, renderTokens(start, end)),
    );
  };
  return h("ol.episode", sample.moves.map(item));
}

/** An episode's number of turns, its ending and its tool calls, for its summary line. */
export function episodeOutcome({ moves, outcome }) {
  const { tool_calls: calls, tool_failures: failures, tool_timeouts: timeouts } = outcome;
  const ending = outcome.ending && ENDINGS.of(outcome.ending);
  const toolCounts = [
    pluralize(calls, "tool call"),
    failures > 0 && `${formatCount(failures)} failed`,
    timeouts > 0 && `${formatCount(timeouts)} by timeout`,
  ];
  return [
    h("span.note", pluralize(moves.length, "turn")),
    ending && h("span", { title: ending.meaning }, tag(ending.label.toLowerCase(), ending.tone)),
    calls > 0 && tag(toolCounts.filter(Boolean).join(", "), failures ? "warn" : "quiet"),
  ];
}

/** The error that ended an episode, or where to find it. Null for an episode that had none. */
export function episodeError({ ending, error }) {
  if (!FAILED_PARTS.has(ending)) return null;
  return h(
    "div.notice.episode-error",
    { "data-tone": "bad" },
    h(
      "div",
      h("strong", `${FAILED_PARTS.get(ending)} failed`),
      error === null ? h("p.note", ERROR_NOT_HERE) : textBlock(error),
    ),
  );
}

/** The collapsed table of a group's leases, with the worker and the proof's measurements for each. */
export function turnsTable(turnRows) {
  const row = ({ turn, worker, rollouts, logit_error: logitError, least_lead: leastMargin }) =>
    h(
      "tr",
      h("td", formatCount(turn + 1)),
      h("td", peerLink(worker)),
      h("td.number", formatCount(rollouts)),
      h("td.number", formatNumber(logitError)),
      h("td.number", formatNumber(leastMargin)),
    );
  const headings = h(
    "tr",
    ["Lease", "Worker"].map((title) => h("th", { scope: "col" }, title)),
    ["Turns", "Logit error", "Smallest margin"].map((title) => h("th.number", { scope: "col" }, title)),
  );
  return h(
    "details.turns",
    h("summary", `${pluralize(turnRows.length, "lease")}, each with its own proof`),
    h("div.table", h("table", h("thead", headings), h("tbody", turnRows.map(row)))),
  );
}
