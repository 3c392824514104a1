// What surrounds every page: the header with its navigation, notices about the connection, and the footer.

import { tokenState } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { formatCount, formatDuration } from "../core/format.js";
import { pageUrl } from "../core/route.js";
import { otherTheme, toggleTheme } from "../core/theme.js";
import { orderOverlays } from "./orders.js";
import { HEALTH, statusBadge } from "./status.js";
import { button, emptyState, iconButton, loadingState, tag, untrustedText } from "./widgets.js";

const DISCONNECTED = "This page has lost its connection to the dashboard.";
const NODE_GONE = "The node that serves this page does not answer: it was killed, hangs, or is out of reach.";
const SHORT_HASH_LENGTH = 12;

/** The whole body of the document, with `page` in it. A page's view is called with the API's overview. */
export function pageFrame(pages, page, overviewFeed) {
  const { data, error } = overviewFeed;
  const isClosing = Boolean(data?.viewer.is_closing);
  const isDisconnected = Boolean(data && error) && !isClosing;
  const run = isDisconnected ? asDisconnected(data, error) : data;
  const content = run ? page.view(run) : withoutRun(overviewFeed);
  return [
    button(".skip", { onclick: () => document.querySelector("main").focus() }, "Skip to the content"),
    h("header.top", h("div.bar", brand(run), navigation(pages, page), runState(run))),
    h(
      "div.notices",
      { role: "alert" },
      isClosing && closedNotice(run.viewer),
      isDisconnected && disconnectedNotice(overviewFeed),
      tokenState.wasInvalid && invalidTokenNotice(),
    ),
    h("main", { key: page.name, tabindex: -1 }, h("h1.visually-hidden", page.title), content),
    footer(run),
    ...orderOverlays(),
  ];
}

/** The last overview, without what it said of the present. */
function asDisconnected(run, error) {
  const sentence = run.viewer.ends_with_node && !error.status ? NODE_GONE : DISCONNECTED;
  return {
    ...run,
    health: { state: "unknown", sentence },
    alerts: [],
    viewer: { ...run.viewer, can_control: false },
    workers: null,
    seconds_left: null,
    seconds_since_step: null,
  };
}

function withoutRun(overviewFeed) {
  if (!overviewFeed.error || overviewFeed.error.status) return loadingState(overviewFeed, "the run");
  return emptyState("The dashboard does not answer", "The terminal that started it says why it stopped.");
}

const reopenCommand = (viewer) => h("code", viewer.reopen_command ?? "rollswarm dashboard DIR");

/** The notice that the dashboard has ended with its node. A temporary folder cannot be shown again. */
function closedNotice(viewer) {
  const canReopen = viewer.is_public || viewer.reopen_command;
  const text = [
    h("strong", "This dashboard has stopped with its node. "),
    canReopen ? ["To go on browsing the run: ", reopenCommand(viewer)] : "Its folder was a temporary one.",
  ];
  return h("div.notice", { "data-notice": "closed", "data-tone": "quiet" }, h("p", text));
}

const brand = (run) =>
  h(
    "div.brand",
    h("img", { src: "static/icon.svg", alt: "", width: 26, height: 26 }),
    h("strong", "rollswarm"),
    run && h("span.model", { title: run.model }, untrustedText(run.name ?? run.model)),
  );

function navigation(pages, current) {
  const item = (page) =>
    h("a", { href: pageUrl(page.name), "aria-current": page === current ? "page" : null }, page.title);
  return h("nav", { "aria-label": "Pages" }, pages.map(item));
}

const runState = (run) =>
  h(
    "div.run-state",
    run?.viewer.is_public && tag("Public view"),
    run?.sharing?.accept === "signed" && h("span.tag.always-shown", { "data-tone": "warn" }, "Unverified"),
    run && h("span.step", `Step ${formatCount(Math.max(0, run.step))}`),
    run && statusBadge(HEALTH.of(run.health.state)),
    iconButton(otherTheme(), `Use the ${otherTheme()} theme`, toggleTheme),
  );

function disconnectedNotice({ data: { viewer }, error, receivedAt }) {
  // A screen reader should not announce the age again every second.
  const age = h("span", { "aria-live": "off" }, formatDuration((Date.now() - receivedAt) / 1000));
  const text = [h("strong", "Connection lost. "), error.message, " These numbers are ", age, " old."];
  const remedy = viewer.ends_with_node
    ? [" To see whether the node stopped, and why: ", reopenCommand(viewer)]
    : " The run itself may be going on.";
  const props = { "data-notice": "disconnected", "data-tone": "bad" };
  return h("div.notice", props, h("p", text, " Trying again…", !error.status && remedy));
}

function invalidTokenNotice() {
  const dismiss = () => {
    tokenState.wasInvalid = false;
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

const shortHash = (hash) => h("span.mono", { title: hash }, hash.slice(0, SHORT_HASH_LENGTH));

const footer = (run) =>
  h(
    "footer.foot",
    run && h("span", "Run ", shortHash(run.run_id)),
    run && h("span", "Policy ", shortHash(run.policy_hash)),
    h("span.links", h("a", { href: "openapi.json" }, "API schema"), h("a", { href: "metrics" }, "Metrics")),
  );
