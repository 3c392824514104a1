// One held-out task, as each examined version answered it.

import { h } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { change, count, score } from "../core/format.js";
import { adjust, wholeParam } from "../core/route.js";
import { card, empty, iconButton, outdated, paged, passage, waiting } from "../parts/basics.js";

const VERSIONS_A_PAGE = 20;
const TITLE = "The same task, version by version";
/** An exam keeps an episode as text, with this before each line that the model was given. */
const GIVEN = /((?:^→ .*(?:\n|$))+)/m;

const feed = new Feed();
let tasks = 0;

export function heldOut(run) {
  if (run.viewer.is_public) {
    const remedy = "To see them, open the address with the token, which the dashboard printed as it started.";
    return card(TITLE, null, empty("Held-out tasks are not public", remedy));
  }
  const task = wholeParam("task") ?? 0;
  const read = feed.read(`held-out/${task}`, run.height);
  tasks = read.data?.tasks ?? tasks;
  const content = read.data ? sittings(read, run.has_episodes) : waiting(read, "the task");
  return card(TITLE, tasks > 0 && chooser(task), outdated(read), content);
}

function chooser(task) {
  const turnTo = (next) => adjust({ task: Math.max(0, Math.min(tasks - 1, next)), page: null });
  const onchange = ({ target }) => turnTo(Math.round(target.valueAsNumber || 1) - 1);
  return h(
    "div.pager",
    h("label", "Task ", h("input", { type: "number", min: 1, max: tasks, value: task + 1, onchange })),
    h("span", `of ${count(tasks)}`),
    iconButton("previous", "Previous task", () => turnTo(task - 1), task === 0),
    iconButton("next", "Next task", () => turnTo(task + 1), task >= tasks - 1),
  );
}

function sittings({ data: { prompt, sittings, note }, isLoading }, hasEpisodes) {
  const ordered = sittings.toSorted((one, other) => one.step - other.step);
  const { rows, pager } = paged(
    ordered.map((each, place) => sitting(each, ordered[place - 1], hasEpisodes)),
    VERSIONS_A_PAGE,
  );
  return h(
    "div.stack",
    { "aria-busy": isLoading },
    prompt !== null && h("section", h("h3", "Prompt"), passage(prompt)),
    hasEpisodes && rows.length > 0 && h("p.note", "An arrow begins what a tool or the environment gave."),
    rows.length ? h("ol.sittings", rows) : empty("No answers yet", note ?? "No version has been examined."),
    pager && h("footer", pager),
  );
}

function sitting({ step, completion, reward }, before, hasEpisodes) {
  const gain = reward !== null && Number.isFinite(before?.reward) ? reward - before.reward : 0;
  return h(
    "li",
    { key: step },
    h("h3", step ? `Version ${count(step)}` : "Base model"),
    h(
      "p.note",
      reward === null ? "Not scored" : `Reward ${score(reward)} `,
      gain !== 0 && h("b.toned", { "data-tone": gain > 0 ? "good" : "bad" }, change(gain)),
    ),
    passage(hasEpisodes && completion ? dialogue(completion) : completion),
  );
}

const dialogue = (text) => text.split(GIVEN).map((part, place) => (place % 2 ? h("span.given", part) : part));
