// One learner: how it stands, and what it took from and gave to each of the others.

import { h } from "../core/dom.js";
import { ago, count, NONE, score, shortId, total } from "../core/format.js";
import { link, linkWith } from "../core/route.js";
import { clip } from "../core/text.js";
import { claimed, empty, facts, foreign, tag } from "../parts/basics.js";
import { badge } from "../parts/marks.js";
import { panel } from "../parts/panel.js";
import { isUnverified, lookOf, unverifiedTag } from "./looks.js";
import { byReason, nameOf } from "./tally.js";

const UNCHECKED = 'With accept = "signed" it checks no proofs, so any peer can hand it any text.';

export function learnerDetail(id, learners, run) {
  const learner = learners.get(id);
  if (!learner)
    return panel("peer", id, "Learner", empty("No such learner", "This node has not heard of it."));
  const look = lookOf(learner);
  const title = [
    h("span.mono", shortId(id)),
    learner.claims.name ? claimed(clip(learner.claims.name, 18)) : null,
    id === run.viewer.node && tag("you", "accent"),
    unverifiedTag(learner),
  ];
  const isInLedger =
    learner.is_from_ledger ||
    learner.outward.some((flow) => flow.taker === run.sharing.learner && flow.taken);
  return panel(
    "peer",
    id,
    title,
    h(
      "div.notice.verdict",
      { "data-tone": look.tone },
      badge(look),
      h("p", learner.why),
      isUnverified(learner) && h("p", UNCHECKED),
    ),
    h(
      "div.actions",
      isInLedger && h("a.button", { href: link("rollouts", { peer: id }) }, "Its rollouts here"),
    ),
    section("Took from", partners(learner.inward, "sender", learners)),
    section("Gave to", partners(learner.outward, "taker", learners)),
    section("Training", training(learner)),
    section("Identity", identity(learner)),
  );
}

const section = (title, content) => h("section", h("h3", title), content);

function partners(flows, end, learners) {
  if (!flows.length) return h("p.note", "Nobody, as far as this node has heard.");
  const entry = (flow) => {
    const partner = learners.get(flow[end]);
    const name = partner.claims.name ? claimed(nameOf(partner, 24)) : null;
    const reasons = byReason([flow]).map(([reason, many]) => `${count(many)} ${reason.replaceAll("_", " ")}`);
    return h(
      "li",
      { key: partner.id },
      h(
        "div.who",
        h("a", { href: linkWith({ peer: partner.id }) }, h("span.mono", shortId(partner.id)), name),
      ),
      h("b", learners.get(flow.taker).is_from_ledger ? count(flow.taken) : claimed(count(flow.taken))),
      total(flow.refused) > 0 && h("p.note", `Refused: ${reasons.join(", ")}`),
    );
  };
  return h("ul.refusals", flows.toSorted((one, other) => other.taken - one.taken).map(entry));
}

function training(learner) {
  if (learner.model === null) return h("p.note", "It has said nothing of itself to this node.");
  const own = (text) => (text === NONE || learner.is_from_ledger ? foreign(text) : claimed(text));
  return facts([
    ["Model", own(learner.model)],
    ["Step", own(`${count(learner.step)} of ${count(learner.steps)}`)],
    ["Own reward", own(score(learner.reward))],
    ["Held-out reward", own(score(learner.eval_reward))],
    ["Takes groups that are", own(isUnverified(learner) ? "only signed" : "verified")],
  ]);
}

const identity = ({ id, claims: { device, software }, seconds_since_seen: since }) =>
  facts([
    ["Id", h("span.mono.whole", id)],
    device ? ["Device", claimed(device)] : null,
    software ? ["Software", claimed(software)] : null,
    ["Last seen", ago(since)],
  ]);
