// Who took how many groups from whom: arrows among a few learners, and a grid among many.
// A learner's panel holds the same facts for a keyboard or a screen reader.

import { h, memo } from "../core/dom.js";
import { count, plural, total } from "../core/format.js";
import { go } from "../core/route.js";
import { shape } from "../parts/marks.js";
import { isUnverified, lookOf } from "./looks.js";
import { nameOf, tally } from "./tally.js";

const ARROWS_UP_TO = 3;
const WIDTH = 400;
const SEAT = 17;
const NAMES_FROM = 12;
const FIGURES_FROM = 30;

const compact = new Intl.NumberFormat("en", { notation: "compact" });
const round = (value) => value.toFixed(1);
const point = ({ x, y }) => `${round(x)} ${round(y)}`;
const placed = ({ x, y }) => ({ x: round(x), y: round(y) });

export const flowPicture = memo((data, selected) => {
  const learners = tally(data);
  const most = data.flows.reduce((top, flow) => Math.max(top, flow.taken), 1);
  const look = (flow) => ({
    key: `${flow.taker} ${flow.sender}`,
    "data-flow": `${flow.sender} ${flow.taker}`,
    "data-seat": flow.taker,
    "data-tone": !flow.taken ? "quiet" : isUnverified(learners.get(flow.taker)) ? "warn" : "accent",
    "data-faint": learners.has(selected) && flow.taker !== selected && flow.sender !== selected,
  });
  const tooltip = (flow) => {
    const [taker, sender] = [flow.taker, flow.sender].map((id) => nameOf(learners.get(id), 40));
    const refusals = `and refused ${count(total(flow.refused))}`;
    return h("title", `${taker} took ${plural(flow.taken, "group")} from ${sender}, ${refusals}`);
  };
  const isFew = learners.size <= ARROWS_UP_TO;
  const { box, content } = (isFew ? arrows : grid)(data, selected, { most, look, tooltip });
  const props = {
    viewBox: box.join(" "),
    role: "img",
    "aria-label": `The flow of shared groups among the ${plural(learners.size, "learner")} in the table`,
    onclick: open,
  };
  const key = [
    isFew
      ? "An arrow runs from a sender to the learner that took its groups."
      : "Each row took groups from each column, in the table's order. A stronger colour is more.",
    data.learners.some(isUnverified) && " Amber was taken unverified.",
    data.flows.some((flow) => !flow.taken) && " Grey was all refused.",
  ];
  return h("div", h(isFew ? "svg.map.flow.few" : "svg.map.flow", props, content), h("p.note.key", key));
});

function open({ target }) {
  const peer = target.closest("[data-seat]")?.dataset.seat;
  if (peer) go({ peer });
}

function arrows({ learners, flows }, selected, { most, look, tooltip }) {
  const isRow = learners.length <= 2;
  const [reach, rise] = [learners.length > 1 ? 145 : 0, isRow ? 0 : 115];
  const seats = new Map(
    learners.map((learner, place) => {
      const angle = 2 * Math.PI * (place / learners.length) - (isRow ? Math.PI / 2 : 0);
      return [learner.id, { learner, x: reach * Math.sin(angle), y: -rise * Math.cos(angle) }];
    }),
  );
  const curveOf = (flow) => curve(seats.get(flow.sender), seats.get(flow.taker), isRow ? 56 : 22);
  const arrow = (flow) => {
    const { line, head } = curveOf(flow);
    const width = round(1.2 + 2.8 * (flow.taken / most));
    const parts = [h("path.shaft", { d: line, "stroke-width": width }), h("path.head", { d: head })];
    return h("g", look(flow), parts, tooltip(flow));
  };
  const figure = (flow) =>
    h(
      "text.amount",
      { ...look(flow), "data-flow": null, ...placed(curveOf(flow).label) },
      compact.format(flow.taken),
    );
  const seat = ({ learner, x, y }) =>
    h(
      "g",
      { key: learner.id, "data-seat": learner.id, transform: `translate(${point({ x, y })})` },
      h(learner.id === selected ? "circle.seat.chosen" : "circle.seat", { r: SEAT }),
      shape(lookOf(learner), { transform: "scale(7)" }),
      h(
        learner.claims.name ? "text.named" : "text",
        { y: y < -1 ? -SEAT - 9 : SEAT + 17 },
        nameOf(learner, 13),
      ),
    );
  const heights = [...seats.values()].map(({ y }) => y);
  const [top, bottom] = [Math.min(...heights) - 46, Math.max(...heights) + 46];
  return {
    box: [-WIDTH / 2, top, WIDTH, bottom - top],
    content: [h("g", flows.map(arrow)), h("g", flows.map(figure)), h("g", [...seats.values()].map(seat))],
  };
}

/** It bends to its left, so that the two arrows of a pair keep apart. */
function curve(from, to, bend) {
  const along = (start, end, distance) => {
    const share = distance / Math.hypot(end.x - start.x, end.y - start.y);
    return { x: start.x + share * (end.x - start.x), y: start.y + share * (end.y - start.y) };
  };
  const aside = (at, start, end, distance) => {
    const share = distance / Math.hypot(end.x - start.x, end.y - start.y);
    return { x: at.x + share * (end.y - start.y), y: at.y - share * (end.x - start.x) };
  };
  const pull = aside({ x: (from.x + to.x) / 2, y: (from.y + to.y) / 2 }, from, to, bend);
  const start = along(from, pull, SEAT + 4);
  const [tip, end] = [SEAT + 4, SEAT + 14].map((distance) => along(to, pull, distance));
  const barbs = [-5, 5].map((distance) => point(aside(end, pull, to, distance)));
  const blend = (axis, t) => (1 - t) ** 2 * start[axis] + 2 * t * (1 - t) * pull[axis] + t * t * end[axis];
  return {
    line: `M${point(start)}Q${point(pull)} ${point(end)}`,
    head: `M${point(tip)}L${barbs.join("L")}Z`,
    label: { x: blend("x", 0.58), y: blend("y", 0.58) },
  };
}

function grid({ learners, flows }, selected, { most, look, tooltip }) {
  const hasNames = (WIDTH - 76) / learners.length >= NAMES_FROM;
  const margin = hasNames ? 76 : 18;
  const side = WIDTH - margin;
  const cell = side / learners.length;
  const places = new Map(learners.map(({ id }, place) => [id, place * cell]));
  const square = (flow) => {
    const at = { x: places.get(flow.sender), y: places.get(flow.taker) };
    const depth = flow.taken ? Math.sqrt(flow.taken / most) : 0.3;
    const size = { width: round(0.9 * cell), height: round(0.9 * cell), rx: round(0.12 * cell) };
    const centre = placed({ x: at.x + 0.45 * cell, y: at.y + 0.45 * cell });
    return h(
      "g",
      look(flow),
      h("rect.cell", { ...placed(at), ...size, style: `--depth: ${depth.toFixed(2)}` }, tooltip(flow)),
      cell >= FIGURES_FROM &&
        h(depth > 0.75 ? "text.within.deep" : "text.within", centre, compact.format(flow.taken)),
    );
  };
  const names = (learner) => {
    const [at, kind] = [round(places.get(learner.id) + 0.45 * cell), learner.claims.name ? ".named" : ""];
    const name = nameOf(learner, 11);
    return h(
      "g",
      { key: learner.id, "data-seat": learner.id },
      h(`text.row${kind}`, { x: -6, y: at }, name),
      h(`text.column${kind}`, { transform: `translate(${at} -6) rotate(-90)` }, name),
    );
  };
  const axes = [
    h("text", { x: side / 2, y: -7 }, "Sender"),
    h("text", { transform: `translate(-7 ${side / 2}) rotate(-90)` }, "Taker"),
  ];
  const at = places.get(selected);
  const band = (x, y, width, height) => h("rect.halo", { x, y, width, height });
  return {
    box: [-margin, -margin, WIDTH, WIDTH],
    content: [
      h("rect.core", { width: side, height: side, rx: 3 }),
      h("path.links", { d: `M0 0L${side} ${side}` }),
      h("g", flows.map(square)),
      h("g", hasNames ? learners.map(names) : axes),
      at !== undefined && h("g.bands", band(0, at, side, 0.9 * cell), band(at, 0, 0.9 * cell, side)),
    ],
  };
}
