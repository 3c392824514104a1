// The sources of a mix as they stand now. The table is also the key to their charts.

import { h } from "../core/dom.js";
import { count, NONE, number, percent, score } from "../core/format.js";
import { adjust, link, param } from "../core/route.js";
import { card, foreign, meter } from "../parts/basics.js";
import { COLOURS } from "./figure.js";

/** For each colour, the source that is drawn in it, or "". At first they are those of most weight. */
export function charted(sources) {
  const names = sources.map((each) => each.name);
  if (names.length <= COLOURS.length) return names;
  const heaviest = sources.toSorted((one, other) => other.weight - one.weight).map((each) => each.name);
  const wished = param("charted") ? param("charted").split(",") : heaviest;
  return COLOURS.map((_, place) => (names.includes(wished[place]) ? wished[place] : ""));
}

/** The others keep their colours. If none is free, it takes the last. */
function toggle(name, chosen) {
  const place = chosen.includes(name) ? chosen.indexOf(name) : chosen.indexOf("");
  adjust({ charted: chosen.with(place, chosen.includes(name) ? "" : name).join(",") });
}

const COLUMNS = [
  { key: "weight", title: "Weight", needs: "small", format: number },
  {
    key: "share",
    title: "Share now",
    about: "Of the groups that are planned now: its part of the weights, as any bandit tilts them",
    format: (share) => h("div.share", meter(share), h("span", percent(share))),
  },
  {
    key: "top",
    title: "Top level",
    about: "The hardest that is drawn now, and the levels that it has",
    format: (top, { levels }) =>
      levels ? [count(top), h("span.note", ` of ${levels.map(count).join("–")}`)] : NONE,
  },
  { key: "reward", title: "Reward", about: "Over its groups of the last 32 steps", format: score },
  {
    key: "flat_share",
    title: "Flat",
    about: "Its groups of the last 32 steps whose rewards were all equal",
    needs: "medium",
    format: percent,
  },
  { key: "eval_reward", title: "Held out", about: "The newest score", needs: "small", format: score },
];

export function sourcesTable(sources) {
  const chosen = charted(sources);
  const isChoice = sources.length > chosen.length;
  const columns = COLUMNS.filter(({ key }) => sources.some((each) => each[key] !== null));
  const heading = ({ title, about, needs }) =>
    h("th.number", { scope: "col", title: about, "data-needs": needs }, title);
  const row = (source) =>
    h(
      "tr",
      { key: source.name, "data-source": source.name },
      h("td", name(source.name, chosen, isChoice)),
      columns.map(({ key, needs, format }) =>
        h(
          "td.number",
          { "data-column": key, "data-value": source[key] ?? "", "data-needs": needs },
          format(source[key], source),
        ),
      ),
    );
  return card(
    "Sources",
    isChoice && h("p.note", `Choose up to ${chosen.length} for the charts, by the mark before a name.`),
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

function name(source, chosen, isChoice) {
  const colour = COLOURS[chosen.indexOf(source)];
  const swatch = h("i", { style: colour && `background: var(--${colour}); border-color: transparent` });
  const props = {
    type: "button",
    "aria-label": `Chart ${source}`,
    "aria-pressed": colour !== undefined,
    onclick: () => toggle(source, chosen),
  };
  return h(
    "div.named",
    isChoice ? h("button.square", props, swatch) : swatch,
    h("a", { href: link("rollouts", { source }), title: `The groups of ${source}` }, foreign(source)),
  );
}
