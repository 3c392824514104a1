// The table of a run's task sources. It is also the legend of their charts, and chooses which are charted.

import { h } from "../core/dom.js";
import { formatCount, formatNumber, formatPercent, formatScore, MISSING } from "../core/format.js";
import { getParam, pageUrl, replaceParams } from "../core/route.js";
import { card, meter, untrustedText } from "../parts/widgets.js";
import { LINE_COLOURS } from "./figure.js";

const COLUMNS = [
  { key: "weight", title: "Weight", minWidth: "small", format: formatNumber },
  {
    key: "share",
    title: "Share now",
    about: "Its share of the groups that are being planned: by its weight, as adjusted by the bandit if any",
    format: (share) => h("div.share", meter(share), h("span", formatPercent(share))),
  },
  {
    key: "top",
    title: "Top level",
    about: "The hardest difficulty level that is being sampled, and the source's range of levels",
    format: (top, { levels }) =>
      levels ? [formatCount(top), h("span.note", ` of ${levels.map(formatCount).join("–")}`)] : MISSING,
  },
  {
    key: "reward",
    title: "Reward",
    about: "The mean over its groups of the last 32 steps",
    format: formatScore,
  },
  {
    key: "flat_share",
    title: "Zero-variance",
    about: "The share of its groups of the last 32 steps whose rewards were all equal",
    minWidth: "medium",
    format: formatPercent,
  },
  {
    key: "eval_reward",
    title: "Held out",
    about: "Its newest held-out score",
    minWidth: "small",
    format: formatScore,
  },
];

/** Returns the name of the source that has each of `LINE_COLOURS`, or "". By default, the heaviest. */
export function chartedSources(sources) {
  const names = sources.map((source) => source.name);
  if (names.length <= LINE_COLOURS.length) return names;
  const heaviest = sources.toSorted((a, b) => b.weight - a.weight).map((source) => source.name);
  const requested = getParam("charted") ? getParam("charted").split(",") : heaviest;
  return LINE_COLOURS.map((_, index) => (names.includes(requested[index]) ? requested[index] : ""));
}

/** Adds a source to the charts, or removes it. The others keep their colours. */
function toggleCharted(name, charted) {
  const updated = charted.includes(name)
    ? charted.with(charted.indexOf(name), "")
    : charted.with(charted.indexOf(""), name); // With no colour free, the index is -1: the last one.
  replaceParams({ charted: updated.join(",") });
}

/** The card with the table of sources. */
export function sourcesCard(sources) {
  const charted = chartedSources(sources);
  const canChoose = sources.length > charted.length;
  const columns = COLUMNS.filter(({ key }) => sources.some((source) => source[key] !== null));
  const heading = ({ title, about, minWidth }) =>
    h("th.number", { scope: "col", title: about, "data-min-width": minWidth }, title);
  const row = (source) =>
    h(
      "tr",
      { key: source.name, "data-source": source.name },
      h("td", nameCell(source.name, charted, canChoose)),
      columns.map(({ key, minWidth, format }) =>
        h(
          "td.number",
          { "data-column": key, "data-value": source[key] ?? "", "data-min-width": minWidth },
          format(source[key], source),
        ),
      ),
    );
  return card(
    "Sources",
    canChoose &&
      h("p.note", `Choose up to ${charted.length} for the charts, by clicking the square before a name.`),
    h(
      "div.table.sources",
      h(
        "table",
        h("thead", h("tr", h("th", { scope: "col" }, "Source"), columns.map(heading))),
        h("tbody", sources.map(row)),
      ),
    ),
  );
}

function nameCell(source, charted, canChoose) {
  const colour = LINE_COLOURS[charted.indexOf(source)];
  const swatch = h("i", { style: colour && `background: var(--${colour}); border-color: transparent` });
  const toggleProps = {
    type: "button",
    "aria-label": `Chart ${source}`,
    "aria-pressed": colour !== undefined,
    onclick: () => toggleCharted(source, charted),
  };
  return h(
    "div.named",
    canChoose ? h("button.square", toggleProps, swatch) : swatch,
    h(
      "a",
      { href: pageUrl("rollouts", { source }), title: `The groups of ${source}` },
      untrustedText(source),
    ),
  );
}
