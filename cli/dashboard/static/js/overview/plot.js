// Plotly is large and slow to start, so it loads after the first paint and draws what is in sight first.

import { h } from "../core/dom.js";
import { wornTheme } from "../core/theme.js";
import { figure } from "./figure.js";

const PLOTLY = "vendor/plotly.min.js";

const wanted = new Map();
const drawn = new Map();
let library = null;
let drawing = null;
let isDragging = false;

/** The place where `drawCharts` will draw a chart. */
export function plot(chart, label) {
  wanted.set(chart.key, chart);
  return h("div.plot", h("div", { "data-chart": chart.key, role: "img", "aria-label": label }));
}

/** Resolves once the charts in sight are up to date, or to false if they cannot be drawn. */
export function drawCharts() {
  drawing ??= drawInSight().finally(() => (drawing = null));
  return drawing;
}

const pause = () => new Promise((resolve) => setTimeout(resolve));
const hosts = () => [...document.querySelectorAll("[data-chart]")];
const chartOf = (host) => wanted.get(host.dataset.chart);
const looksOf = ({ parentElement: box }) => `${wornTheme()} ${box.clientWidth} ${box.clientHeight}`;

function isDue(host) {
  const last = drawn.get(host);
  if (last && last.looks !== looksOf(host)) return true;
  const { top, bottom } = host.getBoundingClientRect();
  return last?.chart !== chartOf(host) && (chartOf(host).isMain || (top < innerHeight && bottom > 0));
}

async function drawInSight() {
  forgetRemoved();
  if (!document.querySelector(".history")) return true;
  if (!(await (library ??= load()))) return false;
  const done = new Set();
  const next = () => !isDragging && hosts().find((each) => !done.has(each) && isDue(each));
  for (let host = next(); host; host = next()) {
    done.add(host);
    await draw(host);
    await pause();
  }
  drawAheadSoon();
  return true;
}

let ahead;

/** Gives each chart that is out of sight a first drawing, so that scrolling and printing find no gaps. */
function drawAheadSoon() {
  clearTimeout(ahead);
  ahead = setTimeout(() => {
    const host = hosts().find((each) => !drawn.has(each));
    if (host) draw(host).then(drawAheadSoon);
  }, 100);
}

function draw(host) {
  const { clientWidth, clientHeight } = host.parentElement;
  drawn.set(host, { chart: chartOf(host), looks: looksOf(host) });
  return window.Plotly.react(host, figure(chartOf(host), clientWidth, clientHeight));
}

function forgetRemoved() {
  for (const host of drawn.keys()) {
    if (host.isConnected) continue;
    window.Plotly.purge(host);
    drawn.delete(host);
  }
}

/** Fetches Plotly without running it. */
export function preloadCharts() {
  document.head.append(
    Object.assign(document.createElement("link"), { rel: "preload", as: "script", href: PLOTLY }),
  );
}

/** Resolves to whether Plotly came. If it did not, the charts say so and the next drawing tries again. */
async function load() {
  await pause();
  const script = Object.assign(document.createElement("script"), { src: PLOTLY });
  const came = await new Promise((resolve) => {
    script.onload = () => resolve(true);
    script.onerror = () => resolve(false);
    document.head.append(script);
  });
  script.remove();
  document.body.toggleAttribute("data-without-charts", !came);
  if (!came) library = null;
  return came;
}

addEventListener("scroll", drawCharts, { passive: true });
addEventListener("resize", drawCharts);
addEventListener("pointerdown", ({ button, target }) => {
  isDragging = button === 0 && target.closest("[data-chart]") !== null;
});
addEventListener("pointerup", () => (isDragging = false));
addEventListener("pointercancel", () => (isDragging = false));
