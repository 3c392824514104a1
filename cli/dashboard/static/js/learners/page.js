import { h } from "../core/dom.js";
import { clock, Feed } from "../core/feed.js";
import { count, plural, words } from "../core/format.js";
import { adjust, param } from "../core/route.js";
import { card, field, outdated, waiting } from "../parts/basics.js";
import { time, weights } from "../trainers/page.js";
import { learnerDetail } from "./detail.js";
import { flowPicture } from "./flow.js";
import { isUnverified, reasonList } from "./looks.js";
import { learnerTable } from "./table.js";
import { byReason, refused, taken, tally } from "./tally.js";

const BEATS_A_FETCH = 2;
const FILTER_FROM = 8;

const feed = new Feed();
const ownWork = new Feed();

export function learnersPage(run) {
  const stamp = Math.floor(clock.beat / BEATS_A_FETCH);
  const [read, { data: work }] = [feed.read("learners", stamp), ownWork.read("trainers", run.height)];
  if (!read.data) return waiting(read, "the learners");
  const learners = tally(read.data);
  const selected = param("peer");
  const owner = run.viewer.node ? "this learner" : "the founder";
  const lists = h(
    "div.stack",
    flow(read.data, [...learners.values()], selected, owner),
    roster([...learners.values()], run),
    work && h("h2.part", words(owner)),
    work && h("div.columns", time(work), weights(work)),
  );
  return [outdated(read), h("div.split", lists, selected ? learnerDetail(selected, learners, run) : null)];
}

function flow(data, learners, selected, owner) {
  const unchecked = taken(learners.filter(isUnverified).flatMap((learner) => learner.inward));
  const unseen = data.left_out > 0 ? `, and ${count(data.left_out)} more that are not shown` : "";
  const figure = (name, value, label, tone) =>
    h(
      "div",
      { "data-total": name },
      h("dt", label),
      h(tone ? "dd.figure.toned" : "dd.figure", { "data-tone": tone }, count(value)),
    );
  const summary = h(
    "div.stack",
    h(
      "dl.totals",
      figure("taken", taken(data.flows), "Taken"),
      unchecked > 0 && figure("unverified", unchecked, "Unverified", "warn"),
      figure("refused", refused(data.flows), "Refused"),
    ),
    reasonList(byReason(data.flows), data.reasons),
    h("p.note", `What ${owner} took is from its ledger. The other counts are their takers' own word.`),
  );
  return card(
    "The flow of shared groups",
    h("p.note", plural(learners.length, "learner"), unseen),
    h("div.exchange", flowPicture(data, selected), summary),
  );
}

function roster(learners, run) {
  const text = param("q").trim().toLowerCase();
  const passes = ({ id, model, claims }) =>
    [id, model, claims.name].some((each) => each?.toLowerCase().includes(text));
  const oninput = (event) => adjust({ q: event.target.value, page: null });
  const filter = field("Filter", {
    type: "search",
    placeholder: "Id, name or model",
    value: param("q"),
    oninput,
  });
  const tools = (learners.length >= FILTER_FROM || text !== "") && h("div.tools", filter);
  return card("Every learner", tools, learnerTable(learners.filter(passes), run.viewer));
}
