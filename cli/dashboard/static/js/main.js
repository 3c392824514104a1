// The entry point: it lists the pages, and renders the one that the URL names.

import { shareTokenWithTabs, takeTokenFromUrl } from "./core/api.js";
import { patch, redraw, startRendering } from "./core/dom.js";
import { polling, tick } from "./core/feed.js";
import { currentRoute } from "./core/route.js";
import { overviewFeed, readRun } from "./core/run.js";
import { preferredTheme } from "./core/theme.js";
import { learnersPage } from "./learners/page.js";
import { overviewPage } from "./overview/page.js";
import { drawCharts } from "./overview/plot.js";
import { pageFrame } from "./parts/frame.js";
import { peersPage } from "./peers/page.js";
import { rolloutsPage } from "./rollouts/page.js";
import { trainersPage } from "./trainers/page.js";

/** A page with a `mode` exists only in that kind of run. A link to its `alias` leads to it too. */
const PAGES = [
  { name: "overview", title: "Overview", view: overviewPage },
  { name: "peers", title: "Peers", view: peersPage, mode: "joint" },
  { name: "learners", title: "Learners", view: learnersPage, mode: "share", alias: "peers" },
  { name: "rollouts", title: "Rollouts", view: rolloutsPage },
  { name: "trainers", title: "Trainers", view: trainersPage, mode: "joint" },
];

let shownPage;

/** Renders the whole page. `body[data-ready]` names the page once its data and charts are all there. */
function render() {
  polling.loading = 0;
  const run = readRun();
  const pages = pagesOf(run);
  const page = pages.find(({ name, alias }) => [name, alias].includes(currentRoute().page)) ?? pages[0];
  document.documentElement.dataset.theme = preferredTheme();
  patch(document.body, pageFrame(pages, page, overviewFeed));
  if (!run) return;
  if (page !== shownPage) enterPage(page);
  drawCharts();
  if (polling.loading === 0) document.body.dataset.ready = page.name;
  else delete document.body.dataset.ready;
}

/** Returns the pages that this kind of run has. Until the run is known, those that every run has. */
function pagesOf(run) {
  if (!run) return PAGES.filter((page) => !page.mode);
  const mode = run.sharing ? "share" : "joint";
  return PAGES.filter((page) => !page.mode || page.mode === mode);
}

/** Sets the title, and resets the scroll and the focus as loading a new page would. */
function enterPage(page) {
  document.title = `${page.title} · rollswarm`;
  if (shownPage) {
    scrollTo(0, 0);
    document.querySelector("main").focus({ preventScroll: true });
  }
  shownPage = page;
}

addEventListener("hashchange", () => {
  takeTokenFromUrl();
  redraw();
});
document.addEventListener("visibilitychange", tick);
new Worker(new URL("core/clock.js", import.meta.url)).onmessage = tick;
takeTokenFromUrl();
shareTokenWithTabs();
startRendering(render);
