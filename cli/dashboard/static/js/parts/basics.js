// The small pieces that every page is made of.

import { h } from "../core/dom.js";
import { count, shortId } from "../core/format.js";
import { adjust, link, wholeParam } from "../core/route.js";
import { oneLine } from "../core/text.js";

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

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": true }, h("path", { d: ICONS[name] }));

/** It keeps the focus when it is disabled, as a disabled element would not. */
export function button(selector, { isDisabled, onclick, ...props }, ...content) {
  const state = isDisabled ? { "aria-disabled": true } : { onclick };
  return h(`button${selector}`, { type: "button", ...state, ...props }, content);
}

export const iconButton = (name, label, onclick, isDisabled = false) =>
  button(".square", { "aria-label": label, title: label, onclick, isDisabled }, icon(name));

/** Another's words, on one line and with a direction of their own. */
export const foreign = (text) => h("bdi", oneLine(text));

/** A sentence of the server's, with what it has in backticks as code. */
export const prose = (text = "") =>
  text.split("`").map((part, place) => (place % 2 ? h("code", part) : part));

export const passage = (text) => h("div.passage", { dir: "auto" }, text || h("i.muted", "Empty"));

export const claimed = (text) => h("bdi.claimed", { title: `Self-reported: ${text}` }, oneLine(String(text)));

export const claimsNote = () =>
  h("p.note", h("span.claimed", "Dotted italics"), " are self-reported. Nothing checks them.");

export const peerLink = (id) => h("a.mono", { href: link("peers", { peer: id }), title: id }, shortId(id));

export const tag = (text, tone = "quiet") => h("span.tag", { "data-tone": tone }, text);

export const card = (title, aside, ...content) =>
  h("section.card", h("header", h("h2", title), aside), content);

export const empty = (title, more) => h("div.empty", h("strong", title), more && h("p", more));

/** What stands in for a feed's data until there are some. */
export function waiting({ error }, what) {
  if (error?.status === 403) return empty("Not in the public view", error.message);
  if (error?.status === 503) return empty(`Waiting for ${what}`, error.message);
  if (error) return empty(`Could not load ${what}`, error.message);
  return h("div.empty.loading", { role: "status" }, `Loading ${what}…`);
}

export const outdated = ({ data, error }) =>
  data &&
  error?.status &&
  h("p.notice", { "data-tone": "warn" }, `This may be out of date. ${error.message}`);

export function meter(share, tone = "accent") {
  const style = `width: ${(100 * Math.min(1, Math.max(0, share || 0))).toFixed(1)}%`;
  return h("span.meter", { "aria-hidden": true, "data-tone": tone }, h("span", { style }));
}

export const facts = (rows) =>
  h(
    "dl.facts",
    rows.map((row) => row && h("div", h("dt", row[0]), h("dd", row.slice(1)))),
  );

export const field = (label, props) =>
  h("label.field", h("span", label), h("input", { autocomplete: "off", spellcheck: "false", ...props }));

export const submitted = (handle) => (event) => {
  event.preventDefault();
  handle(Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, value.trim()])));
};

/** The rows on the route's page, and the buttons that turn it. */
export function paged(rows, length) {
  const pages = Math.ceil(rows.length / length);
  const page = Math.max(1, Math.min(pages, wholeParam("page") ?? 1));
  const [start, end] = [(page - 1) * length, Math.min(rows.length, page * length)];
  const pager = h(
    "div.pager",
    h("span", { role: "status" }, `${count(start + 1)}–${count(end)} of ${count(rows.length)}`),
    iconButton("previous", "Previous page", () => adjust({ page: page - 1 }), page === 1),
    iconButton("next", "Next page", () => adjust({ page: page + 1 }), page === pages),
  );
  return { rows: rows.slice(start, end), pager: pages > 1 && pager };
}
