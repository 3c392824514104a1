// The diagram of who took how many groups from whom: arrows among a few learners, and a matrix among many.
// A learner's side panel has the same facts, for a keyboard or a screen reader.

import { countByKind, describeKinds } from "../core/discards.js";
import { h, memoize } from "../core/dom.js";
import { pluralize } from "../core/format.js";
import { statusShape } from "../parts/status.js";
import { openClickedPeer, peerName } from "../parts/widgets.js";
import { isUnverified, learnerStyle } from "./status.js";
import { indexLearners } from "./totals.js";

const MAX_LEARNERS_FOR_ARROWS = 3;
/** With more flows than this, an element for each would take the browser seconds. */
const MAX_FLOWS_FOR_ELEMENTS = 1000;
const MERGED_SHADES = 20;

// Lengths are in the SVG's units.
const WIDTH = 400;
const NODE_RADIUS = 17;
/** The room above and below the nodes, for their names. */
const NODE_MARGIN = 46;
/** The room beside the matrix, for the learners' names or else for the axes' titles. */
const NAMES_MARGIN = 76;
const AXES_MARGIN = 18;
const MIN_CELL_FOR_NAMES = 12;
const MIN_CELL_FOR_COUNTS = 30;
/** The share of a cell's side that its square fills. */
const CELL_FILL = 0.9;

const compactNumber = new Intl.NumberFormat("en", { notation: "compact" });
const round = (value) => value.toFixed(1);
const pathPoint = ({ x, y }) => `${round(x)} ${round(y)}`;
const positionProps = ({ x, y }) => ({ x: round(x), y: round(y) });

/** The diagram with its key. `panel` is the API's learners panel, and `selected` a learner's id or "". */
export const flowDiagram = memoize((panel, selected) => {
  const learners = indexLearners(panel);
  const maxTaken = panel.flows.reduce((max, flow) => Math.max(max, flow.taken), 1);
  const flowTone = (flow) => {
    if (!flow.taken) return "quiet";
    return isUnverified(learners.get(flow.taker)) ? "warn" : "accent";
  };
  const flowProps = (flow) => ({
    key: `${flow.taker} ${flow.sender}`,
    "data-flow": `${flow.sender} ${flow.taker}`,
    "data-node": flow.taker,
    "data-tone": flowTone(flow),
    "data-faint": learners.has(selected) && flow.taker !== selected && flow.sender !== selected,
  });
  const describe = (flow) => {
    const receiver = peerName(learners.get(flow.taker), 40);
    const sender = peerName(learners.get(flow.sender), 40);
    const taken = `${receiver} took ${pluralize(flow.taken, "group")} from ${sender}`;
    const notTaken = describeKinds(countByKind(flow.refused));
    return notTaken ? `${taken}. Not taken: ${notTaken}` : taken;
  };
  const hasArrows = learners.size <= MAX_LEARNERS_FOR_ARROWS;
  const draw = hasArrows ? drawArrows : drawMatrix;
  const { viewBox, content } = draw(panel, selected, { maxTaken, flowProps, describe });
  const props = {
    viewBox: viewBox.join(" "),
    role: "img",
    "aria-label": `The flow of shared groups among the ${pluralize(learners.size, "learner")} in the table`,
    onclick: openClickedPeer,
  };
  const key = [
    hasArrows
      ? "An arrow runs from a sender to the learner that took its groups."
      : "Each row took groups from each column, in the table's order. A stronger colour means more.",
    panel.learners.some(isUnverified) && " Amber groups were taken unverified.",
    panel.flows.some((flow) => !flow.taken) && " Grey means that none was taken.",
  ];
  return h("div", h(hasArrows ? "svg.map.flow.few" : "svg.map.flow", props, content), h("p.note.key", key));
});

/** Draws the learners in a row or a triangle, with an arrow for each flow. */
function drawArrows({ learners, flows }, selected, { maxTaken, flowProps, describe }) {
  const isRow = learners.length <= 2;
  const radiusX = learners.length > 1 ? 145 : 0;
  const radiusY = isRow ? 0 : 115;
  const bend = isRow ? 56 : 22;
  const nodes = new Map(
    learners.map((learner, index) => {
      const angle = 2 * Math.PI * (index / learners.length) - (isRow ? Math.PI / 2 : 0);
      return [learner.id, { learner, x: radiusX * Math.sin(angle), y: -radiusY * Math.cos(angle) }];
    }),
  );
  const geometryOf = (flow) => arrowGeometry(nodes.get(flow.sender), nodes.get(flow.taker), bend);
  const arrow = (flow) => {
    const { shaft, head } = geometryOf(flow);
    const width = round(1.2 + 2.8 * (flow.taken / maxTaken));
    const paths = [h("path.shaft", { d: shaft, "stroke-width": width }), h("path.head", { d: head })];
    return h("g", flowProps(flow), paths, h("title", describe(flow)));
  };
  const countLabel = (flow) =>
    h(
      "text.amount",
      { ...flowProps(flow), "data-flow": null, ...positionProps(geometryOf(flow).label) },
      compactNumber.format(flow.taken),
    );
  const node = ({ learner, x, y }) => {
    const isTopNode = y < -1;
    return h(
      "g",
      { key: learner.id, "data-node": learner.id, transform: `translate(${pathPoint({ x, y })})` },
      h(learner.id === selected ? "circle.node.selected" : "circle.node", { r: NODE_RADIUS }),
      statusShape(learnerStyle(learner), { transform: "scale(7)" }),
      h(
        learner.claims.name ? "text.named" : "text",
        { y: isTopNode ? -NODE_RADIUS - 9 : NODE_RADIUS + 17 },
        peerName(learner, 13),
      ),
    );
  };
  const ys = [...nodes.values()].map(({ y }) => y);
  const top = Math.min(...ys) - NODE_MARGIN;
  const bottom = Math.max(...ys) + NODE_MARGIN;
  return {
    viewBox: [-WIDTH / 2, top, WIDTH, bottom - top],
    content: [h("g", flows.map(arrow)), h("g", flows.map(countLabel)), h("g", [...nodes.values()].map(node))],
  };
}

/** Returns the point at `distance` from `start`, on the way to `end`. */
function moveTowards(start, end, distance) {
  const share = distance / Math.hypot(end.x - start.x, end.y - start.y);
  return { x: start.x + share * (end.x - start.x), y: start.y + share * (end.y - start.y) };
}

/** Moves `point` by `distance` to the left of the direction from `start` to `end`. */
function moveLeft(point, start, end, distance) {
  const share = distance / Math.hypot(end.x - start.x, end.y - start.y);
  return { x: point.x + share * (end.y - start.y), y: point.y - share * (end.x - start.x) };
}

/** Returns an arrow's paths and its label's position. It bends left, so opposite arrows stay apart. */
function arrowGeometry(from, to, bend) {
  const midpoint = { x: (from.x + to.x) / 2, y: (from.y + to.y) / 2 };
  const control = moveLeft(midpoint, from, to, bend);
  const start = moveTowards(from, control, NODE_RADIUS + 4);
  const tip = moveTowards(to, control, NODE_RADIUS + 4);
  const end = moveTowards(to, control, NODE_RADIUS + 14);
  const barbs = [-5, 5].map((distance) => pathPoint(moveLeft(end, control, to, distance)));
  const bezier = (axis, t) =>
    (1 - t) ** 2 * start[axis] + 2 * t * (1 - t) * control[axis] + t * t * end[axis];
  return {
    shaft: `M${pathPoint(start)}Q${pathPoint(control)} ${pathPoint(end)}`,
    head: `M${pathPoint(tip)}L${barbs.join("L")}Z`,
    label: { x: bezier("x", 0.58), y: bezier("y", 0.58) },
  };
}

/** Draws a heat map, with a row for each receiver and a column for each sender. */
function drawMatrix(panel, selected, { maxTaken, flowProps, describe }) {
  const { learners, flows } = panel;
  const hasNames = (WIDTH - NAMES_MARGIN) / learners.length >= MIN_CELL_FOR_NAMES;
  const margin = hasNames ? NAMES_MARGIN : AXES_MARGIN;
  const side = WIDTH - margin;
  const cell = side / learners.length;
  const filled = CELL_FILL * cell;
  const offsets = new Map(learners.map(({ id }, index) => [id, index * cell]));
  const cornerOf = (flow) => ({ x: offsets.get(flow.sender), y: offsets.get(flow.taker) });
  const shadeOf = (flow) => (flow.taken ? Math.sqrt(flow.taken / maxTaken) : 0.3);
  const square = (flow) => {
    const corner = cornerOf(flow);
    const centre = { x: corner.x + filled / 2, y: corner.y + filled / 2 };
    const shade = shadeOf(flow);
    const size = { width: round(filled), height: round(filled), rx: round(0.12 * cell) };
    const countSelector = shade > 0.75 ? "text.within.deep" : "text.within";
    return h(
      "g",
      flowProps(flow),
      h(
        "rect.cell",
        { ...positionProps(corner), ...size, style: `--shade: ${shade.toFixed(2)}` },
        h("title", describe(flow)),
      ),
      cell >= MIN_CELL_FOR_COUNTS &&
        h(countSelector, positionProps(centre), compactNumber.format(flow.taken)),
    );
  };
  const squares =
    flows.length <= MAX_FLOWS_FOR_ELEMENTS
      ? flows.map(square)
      : [mergedSquares(flows, filled, { cornerOf, shadeOf, flowProps }), pointerArea(panel, side, describe)];
  const nameLabels = (learner) => {
    const offset = round(offsets.get(learner.id) + filled / 2);
    const nameClass = learner.claims.name ? ".named" : "";
    const name = peerName(learner, 11);
    return h(
      "g",
      { key: learner.id, "data-node": learner.id },
      h(`text.row${nameClass}`, { x: -6, y: offset }, name),
      h(`text.column${nameClass}`, { transform: `translate(${offset} -6) rotate(-90)` }, name),
    );
  };
  const axisTitles = [
    h("text", { x: side / 2, y: -7 }, "Sender"),
    h("text", { transform: `translate(-7 ${side / 2}) rotate(-90)` }, "Receiver"),
  ];
  const band = (x, y, width, height) => h("rect.halo", { x, y, width, height });
  const highlight = (offset) => h("g.bands", band(0, offset, side, filled), band(offset, 0, filled, side));
  return {
    viewBox: [-margin, -margin, WIDTH, WIDTH],
    content: [
      h("rect.core", { width: side, height: side, rx: 3 }),
      h("path.links", { d: `M0 0L${side} ${side}` }),
      h("g", squares),
      h("g", hasNames ? learners.map(nameLabels) : axisTitles),
      offsets.has(selected) && highlight(offsets.get(selected)),
    ],
  };
}

/** Draws the matrix's squares as one path for each colour. */
function mergedSquares(flows, size, { cornerOf, shadeOf, flowProps }) {
  const outline = `h${round(size)}v${round(size)}h${round(-size)}z`;
  const paths = new Map();
  for (const flow of flows) {
    const { "data-tone": tone, "data-faint": isFaint } = flowProps(flow);
    const shade = Math.round(MERGED_SHADES * shadeOf(flow)) / MERGED_SHADES;
    const key = `${tone} ${isFaint} ${shade}`;
    if (!paths.has(key)) {
      paths.set(key, { key, "data-tone": tone, "data-faint": isFaint, style: `--shade: ${shade}`, d: "" });
    }
    paths.get(key).d += `M${pathPoint(cornerOf(flow))}${outline}`;
  }
  return [...paths.values()].map((props) => h("path.cell", props));
}

/** A clear square over merged squares. It has the tooltip and the learner of the one under the pointer. */
function pointerArea({ learners, flows }, side, describe) {
  const onmousemove = ({ currentTarget: area, clientX, clientY }) => {
    const box = area.getBoundingClientRect();
    const learnerAt = (distance) => learners[Math.floor((learners.length * distance) / box.width)]?.id;
    const sender = learnerAt(clientX - box.left);
    const taker = learnerAt(clientY - box.top);
    const flow = flows.find((flow) => flow.sender === sender && flow.taker === taker);
    area.dataset.node = flow?.taker ?? "";
    area.firstChild.textContent = flow ? describe(flow) : "";
  };
  const props = { key: "pointer", width: side, height: side, fill: "transparent", onmousemove };
  return h("rect.pointer-area", props, h("title"));
}
