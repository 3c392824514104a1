// The light or dark theme. It follows the system's, unless the viewer has chosen the other.

import { redraw } from "./dom.js";
import { storedValue } from "./storage.js";

const chosenTheme = storedValue("localStorage", "theme");
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const systemTheme = () => (prefersDark.matches ? "dark" : "light");

/** Returns the theme that the page should have: "light" or "dark". */
export const preferredTheme = () => chosenTheme.get() ?? systemTheme();

/** Returns the theme that the toggle would switch to. */
export const otherTheme = () => (preferredTheme() === "dark" ? "light" : "dark");

/** Switches theme. Switching to the system's theme forgets the viewer's choice. */
export function toggleTheme() {
  chosenTheme.set(otherTheme() === systemTheme() ? null : otherTheme());
  redraw();
}

/** Returns the theme that the page has now, which differs from the preferred one until the next render. */
export const appliedTheme = () => document.documentElement.dataset.theme;

const resolvedColours = new Map();

/** Returns the style sheet's colour `--name` in `theme`, as `rgb(…)`. */
export function resolveColour(name, theme) {
  const key = `${theme} ${name}`;
  if (!resolvedColours.has(key)) {
    // Only an element's computed style resolves `light-dark()`.
    const probe = document.head.appendChild(document.createElement("meta"));
    probe.style.colorScheme = theme;
    probe.style.color = `var(--${name})`;
    resolvedColours.set(key, getComputedStyle(probe).color);
    probe.remove();
  }
  return resolvedColours.get(key);
}

prefersDark.addEventListener("change", redraw);
