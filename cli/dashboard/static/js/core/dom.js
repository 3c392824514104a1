// Views describe elements, and `patch` changes only what differs from the last description, so focus,
// selection and scroll outlive a refresh. Strings only ever become text nodes and attribute values.

import { visible } from "./text.js";

const SVG = "http://www.w3.org/2000/svg";
const described = new WeakMap();
const childrenOf = new WeakMap();

/** `h("a.button", { href }, "Text")`. Properties are optional; `key` names an element among its siblings. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const props = isProps(rest[0]) ? rest.shift() : {};
  return new View(tag, classes.length ? { ...props, class: classes.join(" ") } : props, rest.flat(Infinity));
}

class View {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

const isProps = (value) => value?.constructor === Object;
const isAbsent = (value) => value === null || value === undefined || value === false;

export function patch(parent, views) {
  const before = childrenOf.get(parent) ?? new Map();
  const after = new Map();
  views.forEach((view, place) => {
    if (isAbsent(view)) return;
    const name = `${view.tag} ${view.props?.key === undefined ? place : `key ${view.props.key}`}`;
    const key = after.has(name) ? `${place} ${name}` : name;
    const node = before.get(key) ?? create(view, parent);
    update(node, view);
    after.set(key, node);
  });
  for (const [key, node] of before) if (!after.has(key)) node.remove();
  childrenOf.set(parent, after);
  arrange(parent, [...after.values()]);
}

function create(view, parent) {
  if (!(view instanceof View)) return new Text();
  const isSvg = view.tag === "svg" || parent.namespaceURI === SVG;
  const node = isSvg ? document.createElementNS(SVG, view.tag) : document.createElement(view.tag);
  if (view.props.mounted) queueMicrotask(() => view.props.mounted(node));
  return node;
}

function update(node, view) {
  const last = described.get(node);
  if (last === view) return;
  described.set(node, view);
  if (!(view instanceof View)) {
    node.data = visible(String(view));
    return;
  }
  patch(node, view.children);
  for (const name in { ...last?.props, ...view.props }) {
    if (last?.props[name] !== view.props[name]) assign(node, name, view.props[name]);
  }
}

function assign(node, name, value) {
  if (name === "key" || name === "mounted") return;
  if (name.startsWith("on")) node[name] = value;
  else if (name === "value" && node.matches("input, select")) node.value = value ?? "";
  else if (name.startsWith("aria-") && value === false) node.setAttribute(name, "false");
  else if (isAbsent(value)) node.removeAttribute(name);
  else node.setAttribute(name, visible(String(value)));
}

/** Moving a node drops its focus and selection, so the others move round the one that has either. */
function arrange(parent, nodes) {
  let next = parent.firstChild;
  let held;
  for (const node of nodes) {
    if (node !== next && node.isConnected) held ??= inUse(nodes);
    if (node === next || node === held) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function inUse(nodes) {
  const holder = (inner) => nodes.find((node) => node.contains(inner));
  return holder(document.activeElement) ?? holder(getSelection().anchorNode) ?? false;
}

/** A function that repeats its last answer for an object while its other arguments stay the same. */
export function memo(make) {
  const made = new WeakMap();
  return (subject, ...rest) => {
    if (!made.get(subject)?.rest.every((each, place) => each === rest[place])) {
      made.set(subject, { rest, answer: make(subject, ...rest) });
    }
    return made.get(subject).answer;
  };
}

let draw;
let isDue = false;

export function drawWith(drawing) {
  draw = drawing;
  redraw();
}

export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    draw();
  });
}
