// How a learner and its refusals are shown, wherever they are.

import { h } from "../core/dom.js";
import { count, words } from "../core/format.js";
import { tag } from "../parts/basics.js";
import { CONDITIONS, looks } from "../parts/marks.js";

const FINISHED = looks([["finished", "tick", "good"]]).of("finished");

export const lookOf = ({ condition }) => (condition === "idle" ? FINISHED : CONDITIONS.of(condition));

export const isUnverified = (learner) => learner.accept === "signed";

export const unverifiedTag = (learner) => isUnverified(learner) && tag("unverified", "warn");

export function reasonList(counts, reasons) {
  const entry = ([reason, many]) =>
    h(
      "li",
      { key: reason, "data-reason": reason },
      h("strong", words(reason)),
      h("b", count(many)),
      h("p.note", reasons[reason]),
    );
  return h("ul.refusals", counts.map(entry));
}
