// Light or dark: the system's choice, unless the viewer has chosen the other.

import { redraw } from "./dom.js";
import { stored } from "./storage.js";

const choice = stored("localStorage", "theme");
const system = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (system.matches ? "dark" : "light");

export const theme = () => choice.get() ?? systemTheme();

export const otherTheme = () => (theme() === "dark" ? "light" : "dark");

export function toggleTheme() {
  choice.set(otherTheme() === systemTheme() ? null : otherTheme());
  redraw();
}

/** The one that the page wears now. It trails `theme()` until the next drawing. */
export const wornTheme = () => document.documentElement.dataset.theme;

const resolved = new Map();

/** A colour of the style sheet's, as `rgb(…)`. */
export function colour(name) {
  const key = `${wornTheme()} ${name}`;
  if (!resolved.has(key)) {
    const probe = document.head.appendChild(document.createElement("meta"));
    probe.style.color = `var(--${name})`;
    resolved.set(key, getComputedStyle(probe).color);
    probe.remove();
  }
  return resolved.get(key);
}

system.addEventListener("change", redraw);
