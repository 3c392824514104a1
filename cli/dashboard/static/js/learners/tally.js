// The flows of shared groups, summed for each learner and for the whole run.

import { memo } from "../core/dom.js";
import { shortId, sum, total } from "../core/format.js";
import { clip } from "../core/text.js";

export const nameOf = (learner, most) => clip(learner.claims.name || shortId(learner.id), most);

export const taken = (flows) => sum(flows.map((flow) => flow.taken));

export const refused = (flows) => sum(flows.map((flow) => total(flow.refused)));

/** Pairs of a reason and a count, the commonest first. */
export function byReason(flows) {
  const counts = new Map();
  for (const [reason, many] of flows.flatMap((flow) => Object.entries(flow.refused))) {
    counts.set(reason, (counts.get(reason) ?? 0) + many);
  }
  return [...counts].sort(([, one], [, other]) => other - one);
}

/** Each learner by its id, with the flows into it and out of it. */
export const tally = memo(({ learners, flows }) => {
  const all = new Map(learners.map((learner) => [learner.id, { ...learner, inward: [], outward: [] }]));
  for (const flow of flows) {
    all.get(flow.taker).inward.push(flow);
    all.get(flow.sender).outward.push(flow);
  }
  return all;
});
