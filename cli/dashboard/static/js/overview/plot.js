// Drawing the charts with uPlot, on the screen and on paper. index.html loads the library.

import { h } from "../core/dom.js";
import { appliedTheme } from "../core/theme.js";
import { buildFigure } from "./figure.js";
import { updateTooltip } from "./tooltip.js";

/** A printed chart is drawn before the paper is laid out, so it has a fixed size. pages.css scales it. */
const ON_PAPER = { width: 330, height: 130 };
const MAIN_ON_PAPER = { width: 690, height: 220 };
const PIXEL_RATIO_ON_PAPER = 3;

/** The latest description of each chart, by its key. */
const chartsByKey = new Map();
/** For each element with a drawing: the chart and the appearance that it shows, and the viewer's zoom. */
const drawings = new Map();
/** Whether the viewer is dragging out a zoom, which a new drawing would interrupt. */
let isDragging = false;
let isPrinting = false;

/** The element in which `drawCharts` will draw `chart`. Its property `plot` is then the uPlot object. */
export function plotArea(chart, ariaLabel) {
  chartsByKey.set(chart.key, chart);
  return h("div.plot", h("div", { "data-chart": chart.key, role: "img", "aria-label": ariaLabel }));
}

/** Draws every chart whose data, theme or size has changed, whether or not it is on screen. */
export function drawCharts() {
  for (const element of drawings.keys()) if (!element.isConnected) erase(element);
  if (isDragging || !window.uPlot) return;
  const elements = [...document.querySelectorAll("[data-chart]")];
  // Measuring between the drawings would lay the page out again for each.
  const appearances = elements.map(appearanceOf);
  elements.forEach((element, index) => draw(element, appearances[index]));
}

const chartOf = (element) => chartsByKey.get(element.dataset.chart);

function appearanceOf(element) {
  if (isPrinting) {
    const size = chartOf(element).isMain ? MAIN_ON_PAPER : ON_PAPER;
    return { theme: "light", ...size, scale: PIXEL_RATIO_ON_PAPER / devicePixelRatio };
  }
  const { clientWidth: width, clientHeight: height } = element.parentElement;
  return { theme: appliedTheme(), width, height, scale: 1 };
}

/** Replaces an element's drawing if it is out of date. The viewer's zoom and cursor carry over. */
function draw(element, appearance) {
  const chart = chartOf(element);
  const last = drawings.get(element);
  const drawing = { chart, look: JSON.stringify(appearance), zoom: last?.zoom };
  if (last?.chart === chart && last.look === drawing.look) return;
  const cursor = element.plot?.cursor;
  if (last) erase(element);

  const { options, data } = buildFigure(chart, appearance);
  Object.assign(options.scales.x, drawing.zoom);
  options.hooks.setScale = [(plot) => (drawing.zoom = zoomOf(plot))];
  options.hooks.setCursor = [(plot) => updateTooltip(plot, chart)];
  if (cursor?.left >= 0 && !isPrinting) {
    options.hooks.ready = [(plot) => plot.setCursor({ left: cursor.left, top: cursor.top })];
  }
  element.plot = new window.uPlot(options, data, element);
  drawings.set(element, drawing);
}

/** Returns the range of steps that a plot shows, or null if that is all of them. */
function zoomOf({ scales, data: [steps] }) {
  const { min, max } = scales.x;
  return min > steps[0] || max < steps.at(-1) ? { min, max } : null;
}

function erase(element) {
  element.plot.ctx.canvas.width = 0; // Safari limits the memory of canvases, and is slow to collect them.
  element.plot.destroy();
  drawings.delete(element);
}

function setPrinting(value) {
  isPrinting = value;
  isDragging = false;
  drawCharts();
}

function endDrag() {
  isDragging = false;
}

addEventListener("resize", drawCharts);
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
addEventListener("pointerdown", (event) => {
  isDragging = event.button === 0 && event.target.closest("[data-chart]") !== null;
});
addEventListener("pointerup", endDrag);
addEventListener("pointercancel", endDrag);
