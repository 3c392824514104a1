// The address holds the page and its selections, as in `#/peers?peer=ID&sort=-accepted`.

import { redraw } from "./dom.js";

export function route() {
  const [, page, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { page: page || "overview", params: new URLSearchParams(query) };
}

export const param = (name) => route().params.get(name) ?? "";

export const wholeParam = (name) => (/^\d{1,12}$/.test(param(name)) ? Number(param(name)) : null);

export function query(params) {
  const given = Object.entries(params).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const link = (page, params = {}) => `#/${page === "overview" ? "" : page}${query(params)}`;

/** A link to this page, with some selections changed. */
export function linkWith(changes) {
  const { page, params } = route();
  return link(page, { ...Object.fromEntries(params), ...changes });
}

export function go(changes) {
  location.hash = linkWith(changes);
}

/** As `go`, but with no entry in the history. */
export function adjust(changes) {
  history.replaceState(null, "", linkWith(changes));
  redraw();
}
