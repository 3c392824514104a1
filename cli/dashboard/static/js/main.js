import { takeTokenFromAddress } from "./core/api.js";
import { drawWith, patch, redraw } from "./core/dom.js";
import { beat, clock, Feed } from "./core/feed.js";
import { route } from "./core/route.js";
import { theme } from "./core/theme.js";
import { learnersPage } from "./learners/page.js";
import { overviewPage } from "./overview/page.js";
import { drawCharts, preloadCharts } from "./overview/plot.js";
import { shell } from "./parts/shell.js";
import { peersPage } from "./peers/page.js";
import { rolloutsPage } from "./rollouts/page.js";
import { trainersPage } from "./trainers/page.js";

/** `mode` is the only kind of run that has the page. A link to its `alias` leads to it too. */
const PAGES = [
  { name: "overview", title: "Overview", view: overviewPage },
  { name: "peers", title: "Peers", view: peersPage, mode: "joint" },
  { name: "learners", title: "Learners", view: learnersPage, mode: "share", alias: "peers" },
  { name: "rollouts", title: "Rollouts", view: rolloutsPage },
  { name: "trainers", title: "Trainers", view: trainersPage, mode: "joint" },
];

const overview = new Feed(8);
let shown;

function draw() {
  clock.awaited = 0;
  const { data: run } = overview.read("overview", clock.beat);
  const pages = PAGES.filter(({ mode }) => !mode || (run && mode === (run.sharing ? "share" : "joint")));
  const page = pages.find(({ name, alias }) => [name, alias].includes(route().page)) ?? pages[0];
  document.documentElement.dataset.theme = theme();
  patch(document.body, shell(pages, page, overview));
  if (!run) return;
  if (page !== shown) arrive(page);
  const hasData = clock.awaited === 0;
  if (!hasData) delete document.body.dataset.ready;
  drawCharts().then((hasCharts) => {
    if (hasData && hasCharts && page === shown && !clock.awaited) document.body.dataset.ready = page.name;
  });
}

function arrive(page) {
  delete document.body.dataset.ready;
  document.title = `${page.title} · rollswarm`;
  if (shown) {
    scrollTo(0, 0);
    document.querySelector("main").focus({ preventScroll: true });
  }
  shown = page;
}

addEventListener("hashchange", () => {
  takeTokenFromAddress();
  redraw();
});
document.addEventListener("visibilitychange", beat);
setInterval(beat, 1000);
takeTokenFromAddress();
drawWith(draw);
if (route().page === "overview") preloadCharts();
