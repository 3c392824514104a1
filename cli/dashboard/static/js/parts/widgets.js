// The small components that every page is made of.

import { h } from "../core/dom.js";
import { formatCount, shortId } from "../core/format.js";
import { getIntParam, pageUrl, pushParams, replaceParams } from "../core/route.js";
import { toOneLine, truncate } from "../core/text.js";

/** SVG paths on a 16 × 16 grid. */
const ICONS = {
  close: "M4 4l8 8M12 4l-8 8",
  dark: "M13.5 9.6A5.8 5.8 0 0 1 6.4 2.5a5.8 5.8 0 1 0 7.1 7.1Z",
  light: `M5.2 8a2.8 2.8 0 1 0 5.6 0 2.8 2.8 0 1 0-5.6 0M8 1v1.5M8 13.5V15M1 8h1.5M13.5 8H15
    M3 3l1.1 1.1M11.9 11.9 13 13M3 13l1.1-1.1M11.9 4.1 13 3`,
  pause: "M5.5 3.5v9M10.5 3.5v9",
  play: "M5 3.2v9.6L12.5 8Z",
  back: "M2.8 2.8v3.4h3.4M3 6a5.3 5.3 0 1 1-.2 3",
  previous: "M10 3.5 5.5 8l4.5 4.5",
  next: "M6 3.5 10.5 8 6 12.5",
};

/** One of `ICONS`. */
export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": true }, h("path", { d: ICONS[name] }));

/** A button with classes such as ".primary". It is disabled by `aria-disabled`, so it keeps the focus. */
export function button(classes, { isDisabled, onclick, ...props }, ...content) {
  const state = isDisabled ? { "aria-disabled": true } : { onclick };
  return h(`button${classes}`, { type: "button", ...state, ...props }, content);
}

/** A button that shows only an icon. */
export const iconButton = (name, label, onclick, isDisabled = false) =>
  button(".square", { "aria-label": label, title: label, onclick, isDisabled }, icon(name));

/** Text from a peer or a model, on one line. Its writing direction cannot affect the text around it. */
export const untrustedText = (text) => h("bdi", toOneLine(text));

/** A sentence from the server, with the parts in backticks shown as code. */
export const withInlineCode = (text = "") =>
  text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

/** A block of monospaced text, such as a prompt or a completion. */
export const textBlock = (text) => h("div.text-block", { dir: "auto" }, text || h("i.muted", "Empty"));

/** A value that a peer reports about itself, styled to show that nothing has verified it. */
export const selfReported = (value) =>
  h("bdi.self-reported", { title: `Self-reported: ${value}` }, toOneLine(String(value)));

/** The footnote that explains the style of `selfReported`. */
export const selfReportedNote = () =>
  h("p.note", h("span.self-reported", "Dotted italics"), " are self-reported. Nothing checks them.");

/** A peer's short id, as a link to its details. */
export const peerLink = (id) => h("a.mono", { href: pageUrl("peers", { peer: id }), title: id }, shortId(id));

/** A small rounded label. */
export const tag = (text, tone = "quiet") => h("span.tag", { "data-tone": tone }, text);

/** A titled box. `aside` goes beside the title. */
export const card = (title, aside, ...content) =>
  h("section.card", h("header", h("h2", title), aside), content);

/** A card's main number, followed by a note. */
export const headline = (value, note) => h("p.headline", h("span.metric", value), " ", h("span.note", note));

/** The message that takes the place of a list or a chart with nothing in it. */
export const emptyState = (title, hint) => h("div.empty", h("strong", title), hint && h("p", hint));

/** What is shown until a feed has data: a loading message, or its error. */
export function loadingState({ error }, what) {
  if (error?.status === 403) return emptyState("Not in the public view", error.message);
  if (error?.status === 410) return emptyState("No run", error.message);
  if (error?.status === 503) return emptyState(`Waiting for ${what}`, error.message);
  if (error) return emptyState(`Could not load ${what}`, error.message);
  return h("div.empty.loading", { role: "status" }, `Loading ${what}…`);
}

/** A warning that a feed's data are old, if the server answered its last request with an error. */
export function outOfDateNotice({ data, error }) {
  if (!data || !error?.status) return null;
  return h("p.notice", { "data-tone": "warn" }, `This may be out of date. ${error.message}`);
}

/** A horizontal bar that is filled to `share`, from 0 to 1. */
export function meter(share, tone = "accent") {
  const filled = Math.min(1, Math.max(0, share || 0));
  const style = `width: ${(100 * filled).toFixed(1)}%`;
  return h("span.meter", { "aria-hidden": true, "data-tone": tone }, h("span", { style }));
}

/** A list of labelled values, from rows of `[label, ...content]`. Null and false rows are skipped. */
export function factList(rows) {
  const fact = ([label, ...content]) => h("div", h("dt", label), h("dd", content));
  return h(
    "dl.facts",
    rows.map((row) => row && fact(row)),
  );
}

/** A labelled input. */
export const inputField = (label, props) =>
  h("label.field", h("span", label), h("input", { autocomplete: "off", spellcheck: "false", ...props }));

/** Makes a form's `onsubmit` handler, which passes the trimmed values of its fields to `handle`. */
export const withFormValues = (handle) => (event) => {
  event.preventDefault();
  const entries = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
  handle(Object.fromEntries(entries));
};

/** Returns the rows on the page that the URL names, and the pager's buttons if there are several pages. */
export function paginate(rows, rowsPerPage) {
  const pages = Math.ceil(rows.length / rowsPerPage);
  const page = Math.max(1, Math.min(pages, getIntParam("page") ?? 1));
  const start = (page - 1) * rowsPerPage;
  const end = Math.min(rows.length, page * rowsPerPage);
  const range = `${formatCount(start + 1)}–${formatCount(end)} of ${formatCount(rows.length)}`;
  const pager = h(
    "div.pager",
    h("span", { role: "status" }, range),
    iconButton("previous", "Previous page", () => replaceParams({ page: page - 1 }), page === 1),
    iconButton("next", "Next page", () => replaceParams({ page: page + 1 }), page === pages),
  );
  return { rows: rows.slice(start, end), pager: pages > 1 && pager };
}

/** Returns the attributes of a column's cells. parts.css hides them in a table narrower than `minWidth`. */
export const columnProps = ({ isNumber, minWidth }) => ({
  class: isNumber && "number",
  "data-min-width": minWidth,
});

/** Returns a peer's self-reported name, or else its short id, in at most `maxLength` characters. */
export const peerName = (peer, maxLength) => truncate(peer.claims.name || shortId(peer.id), maxLength);

/** Handles a click in a diagram: it opens the peer whose id is in the clicked element's `data-node`. */
export function openClickedPeer({ target }) {
  const peer = target.closest("[data-node]")?.dataset.node;
  if (peer) pushParams({ peer });
}
