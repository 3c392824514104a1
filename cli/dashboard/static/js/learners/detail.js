// The side panel for one learner: its condition, and what it took from and gave to each of the others.

import { reasonLabel } from "../core/discards.js";
import { h } from "../core/dom.js";
import { formatAgo, formatCount, formatScore, MISSING, shortId, sumValues } from "../core/format.js";
import { pageUrl, urlWith } from "../core/route.js";
import { truncate } from "../core/text.js";
import { viewersNode } from "../core/viewer.js";
import { sortReasons } from "../parts/reasons.js";
import { panelSection, sidePanel } from "../parts/side-panel.js";
import { statusBadge } from "../parts/status.js";
import { emptyState, factList, peerName, selfReported, tag, untrustedText } from "../parts/widgets.js";
import { isUnverified, learnerStyle, unverifiedTag } from "./status.js";

const UNVERIFIED_WARNING = 'With accept = "signed" it checks no proofs, so any peer can send it any text.';

/** The side panel for the learner `id`. `learners` is the result of `indexLearners`. */
export function learnerDetail(id, learners, run) {
  const learner = learners.get(id);
  if (!learner) {
    return sidePanel("peer", id, "Learner", emptyState("No such learner", "This node has not heard of it."));
  }
  const style = learnerStyle(learner);
  const title = [
    h("span.mono", shortId(id)),
    learner.claims.name ? selfReported(truncate(learner.claims.name, 18)) : null,
    id === viewersNode(run.viewer) && tag("you", "accent"),
    unverifiedTag(learner),
  ];
  const hasRolloutsHere =
    learner.is_from_ledger ||
    learner.outgoing.some((flow) => flow.taker === run.sharing.learner && flow.taken);
  return sidePanel(
    "peer",
    id,
    title,
    h(
      "div.notice.condition-notice",
      { "data-tone": style.tone },
      statusBadge(style),
      h("p", learner.why),
      isUnverified(learner) && h("p", UNVERIFIED_WARNING),
    ),
    h(
      "div.actions",
      hasRolloutsHere && h("a.button", { href: pageUrl("rollouts", { peer: id }) }, "Its rollouts here"),
    ),
    panelSection("Took from", partnerList(learner.incoming, "sender", learners)),
    panelSection("Gave to", partnerList(learner.outgoing, "taker", learners)),
    panelSection("Training", trainingFacts(learner)),
    panelSection("Identity", identityFacts(learner)),
  );
}

/** Lists the learners at the other end of `flows`. `otherEnd` is the field that names them. */
function partnerList(flows, otherEnd, learners) {
  if (!flows.length) return h("p.note", "Nobody, as far as this node knows.");
  const item = (flow) => {
    const partner = learners.get(flow[otherEnd]);
    const name = partner.claims.name ? selfReported(peerName(partner, 24)) : null;
    const link = h("a", { href: urlWith({ peer: partner.id }) }, h("span.mono", shortId(partner.id)), name);
    const taken = formatCount(flow.taken);
    const reasons = sortReasons(flow.refused).map(
      ([reason, count]) => `${formatCount(count)} ${reasonLabel(reason).toLowerCase()}`,
    );
    return h(
      "li",
      { key: partner.id },
      h("div.peer-name", link),
      h("b", learners.get(flow.taker).is_from_ledger ? taken : selfReported(taken)),
      sumValues(flow.refused) > 0 && h("p.note", `Not taken: ${reasons.join(", ")}`),
    );
  };
  return h("ul.reasons", flows.toSorted((a, b) => b.taken - a.taken).map(item));
}

function trainingFacts(learner) {
  if (learner.model === null) return h("p.note", "It has not reported its status to this node.");
  const value = (text) =>
    text === MISSING || learner.is_from_ledger ? untrustedText(text) : selfReported(text);
  return factList([
    ["Model", value(learner.model)],
    ["Step", value(`${formatCount(learner.step)} of ${formatCount(learner.steps)}`)],
    ["Own reward", value(formatScore(learner.reward))],
    ["Held-out reward", value(formatScore(learner.eval_reward))],
    ["Takes groups that are", value(isUnverified(learner) ? "only signed" : "verified")],
  ]);
}

const identityFacts = ({ id, claims, seconds_since_seen: secondsSinceSeen }) =>
  factList([
    ["Id", h("span.mono.select-all", id)],
    claims.device ? ["Device", selfReported(claims.device)] : null,
    claims.software ? ["Software", selfReported(claims.software)] : null,
    ["Last seen", formatAgo(secondsSinceSeen)],
  ]);
