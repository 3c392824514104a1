// A small virtual DOM. Views describe elements with `h`, and `patch` changes only what differs from the last
// description, so focus, selection and scroll survive a refresh. Strings only ever become text nodes and
// attribute values, never markup.

import { revealHidden } from "./text.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** For each DOM node, the view that it was last updated to. */
const lastViews = new WeakMap();
/** For each element, its child nodes by key. */
const keyedChildren = new WeakMap();

/**
 * Describes an element, as in `h("a.button", { href }, "Text")`. The properties are optional.
 *
 * `key` identifies an element among its siblings, and `mounted` is called with it once it has been created.
 * Children may be nested in arrays, and null, undefined and false are skipped.
 */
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

/** Makes the children of `parent` match `views`, reusing nodes with the same tag and key or index. */
export function patch(parent, views) {
  const before = keyedChildren.get(parent) ?? new Map();
  const after = new Map();
  views.forEach((view, index) => {
    if (isAbsent(view)) return;
    const identity = view.props?.key === undefined ? index : `key ${view.props.key}`;
    let key = `${view.tag} ${identity}`;
    if (after.has(key)) key = `${index} ${key}`; // Two siblings were given the same key.
    const node = before.get(key) ?? createNode(view, parent);
    updateNode(node, view);
    after.set(key, node);
  });
  for (const [key, node] of before) if (!after.has(key)) node.remove();
  keyedChildren.set(parent, after);
  orderChildren(parent, [...after.values()]);
}

function createNode(view, parent) {
  if (!(view instanceof View)) return new Text();
  const isSvg = view.tag === "svg" || parent.namespaceURI === SVG_NAMESPACE;
  const node = isSvg ? document.createElementNS(SVG_NAMESPACE, view.tag) : document.createElement(view.tag);
  if (view.props.mounted) queueMicrotask(() => view.props.mounted(node));
  return node;
}

function updateNode(node, view) {
  const last = lastViews.get(node);
  if (last === view) return;
  lastViews.set(node, view);
  if (!(view instanceof View)) {
    node.data = revealHidden(String(view));
    return;
  }
  patch(node, view.children);
  for (const name in { ...last?.props, ...view.props }) {
    if (last?.props[name] !== view.props[name]) setProp(node, name, view.props[name]);
  }
}

function setProp(node, name, value) {
  if (name === "key" || name === "mounted") return;
  if (name.startsWith("on")) node[name] = value;
  else if (name === "style") node.style.cssText = value || ""; // The security policy forbids the attribute.
  else if (name === "value" && node.matches("input, select")) node.value = value ?? "";
  else if (name.startsWith("aria-") && value === false) node.setAttribute(name, "false");
  else if (isAbsent(value)) node.removeAttribute(name);
  else node.setAttribute(name, revealHidden(String(value)));
}

/** Puts `nodes` in order. Moving a node drops its focus and selection, so the one with either stays put. */
function orderChildren(parent, nodes) {
  let next = parent.firstChild;
  let pinned;
  for (const node of nodes) {
    if (node !== next && node.isConnected) pinned ??= findNodeInUse(nodes);
    if (node === next || node === pinned) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Returns the node that holds the focus or the selection. Otherwise returns false, which `??=` keeps. */
function findNodeInUse(nodes) {
  const containing = (inner) => nodes.find((node) => node.contains(inner));
  return containing(document.activeElement) ?? containing(getSelection().anchorNode) ?? false;
}

/** Caches a function's last result for each object in its first argument, while the others stay the same. */
export function memoize(compute) {
  const cache = new WeakMap();
  return (object, ...args) => {
    const isCached = cache.get(object)?.args.every((arg, index) => arg === args[index]);
    if (!isCached) cache.set(object, { args, result: compute(object, ...args) });
    return cache.get(object).result;
  };
}

let renderPage;
let isRenderQueued = false;

/** Sets the function that renders the page, and queues its first call. */
export function startRendering(render) {
  renderPage = render;
  redraw();
}

/** Queues a render of the whole page. Several calls in a row cause only one. */
export function redraw() {
  if (isRenderQueued) return;
  isRenderQueued = true;
  queueMicrotask(() => {
    isRenderQueued = false;
    renderPage();
  });
}
