// What surrounds every page: its name, the way to the others, and word of the connection.

import { access } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { count, duration } from "../core/format.js";
import { link } from "../core/route.js";
import { otherTheme, toggleTheme } from "../core/theme.js";
import { button, foreign, iconButton, tag, waiting } from "./basics.js";
import { badge, HEALTH } from "./marks.js";
import { orderViews } from "./orders.js";

const OUT_OF_TOUCH = { state: "unknown", sentence: "This page has lost touch with the run." };

export function shell(pages, page, feed) {
  const run = feed.data && feed.error ? { ...feed.data, health: OUT_OF_TOUCH } : feed.data;
  const content = run ? page.view(run) : waiting(feed, "the run");
  return [
    button(".skip", { onclick: () => document.querySelector("main").focus() }, "Skip to the content"),
    h("header.top", h("div.bar", brand(run), navigation(pages, page), standing(run))),
    h("div.notices", { role: "alert" }, run && feed.error && lost(feed), access.wasStale && staleToken()),
    h("main", { key: page.name, tabindex: -1 }, h("h1.unseen", page.title), content),
    footer(run),
    ...orderViews(),
  ];
}

const brand = (run) =>
  h(
    "div.brand",
    h("img", { src: "static/icon.svg", alt: "", width: 26, height: 26 }),
    h("strong", "rollswarm"),
    run && h("span.model", { title: run.model }, foreign(run.model)),
  );

function navigation(pages, current) {
  const item = (page) =>
    h("a", { href: link(page.name), "aria-current": page === current ? "page" : null }, page.title);
  return h("nav", { "aria-label": "Pages" }, pages.map(item));
}

const standing = (run) =>
  h(
    "div.standing",
    run?.viewer.is_public && tag("Public view"),
    run?.sharing?.accept === "signed" && h("span.tag.lasting", { "data-tone": "warn" }, "Unverified"),
    run && h("span.step", `Step ${count(Math.max(0, run.step))}`),
    run && badge(HEALTH.of(run.health.state)),
    iconButton(otherTheme(), `Use the ${otherTheme()} theme`, toggleTheme),
  );

function lost({ error, receivedAt }) {
  const age = h("span", { "aria-live": "off" }, duration((Date.now() - receivedAt) / 1000));
  const text = [h("strong", "Connection lost. "), error.message, " These figures are ", age, " old."];
  return h("div.notice", { "data-tone": "bad" }, h("p", text, " Trying again…"));
}

function staleToken() {
  const dismiss = () => {
    access.wasStale = false;
    redraw();
  };
  const text = "This is now the public view. For the full one, open the address that the dashboard printed.";
  return h(
    "div.notice",
    { "data-tone": "warn" },
    h("p", h("strong", "Your token is no longer valid. "), text),
    iconButton("close", "Dismiss", dismiss),
  );
}

const footer = (run) =>
  h(
    "footer.foot",
    run && h("span", "Run ", h("span.mono", { title: run.run_id }, run.run_id.slice(0, 12))),
    run && h("span", "Policy ", h("span.mono", { title: run.policy_hash }, run.policy_hash.slice(0, 12))),
    h("span.links", h("a", { href: "openapi.json" }, "API schema"), h("a", { href: "metrics" }, "Metrics")),
  );
