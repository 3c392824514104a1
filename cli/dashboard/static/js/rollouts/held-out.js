// One held-out task, as each evaluated version answered it.

import { h } from "../core/dom.js";
import { Feed } from "../core/feed.js";
import { formatChange, formatCount, pluralize, scoreChange, scoreFormatter } from "../core/format.js";
import { getIntParam, replaceParams, toQuery, urlWith } from "../core/route.js";
import {
  card,
  emptyState,
  iconButton,
  loadingState,
  outOfDateNotice,
  paginate,
  textBlock,
} from "../parts/widgets.js";

const VERSIONS_PER_PAGE = 20;
const TITLE = "The same task, version by version";
const NOT_HELD = "Another trainer evaluated them, or they had other tasks.";
/** An evaluation stores an episode as text, with "→ " before each line of an observation. */
const OBSERVATION_LINES = /((?:^→ .*(?:\n|$))+)/m;

const heldOutFeed = new Feed();
/** The number of held-out tasks, which is remembered so that the pager stays while a request fails. */
let taskCount = 0;

/** The card that shows the held-out task that the URL names. */
export function heldOutView(run) {
  if (run.viewer.is_public) {
    const remedy = "To see them, open the address with the token, which the dashboard printed as it started.";
    return card(TITLE, null, emptyState("Held-out tasks are not public", remedy));
  }
  const task = getIntParam("task") ?? 0;
  const range = { first: getIntParam("first"), last: getIntParam("last") };
  const reply = heldOutFeed.read(`held-out/${task}${toQuery(range)}`, run.height);
  taskCount = reply.data?.tasks ?? taskCount;
  const content = reply.data ? answerList(reply, run.has_episodes) : loadingState(reply, "the task");
  return card(TITLE, taskCount > 0 && taskPager(task), outOfDateNotice(reply), rangeNote(range), content);
}

/** Says which versions the URL is limited to, with a link back to all of them. */
function rangeNote({ first, last }) {
  if (first === null && last === null) return null;
  const end = last === null ? "the newest" : formatCount(last);
  const link = h("a", { href: urlWith({ first: null, last: null, page: null }) }, "Show all versions");
  return h("p.note.version-range", `Only versions ${formatCount(first ?? 0)} to ${end}. `, link);
}

/** The controls that choose a task. They count from 1, while the URL and the API count from 0. */
function taskPager(task) {
  const showTask = (next) => replaceParams({ task: Math.max(0, Math.min(taskCount - 1, next)), page: null });
  const onchange = ({ target }) => showTask(Math.round(target.valueAsNumber || 1) - 1);
  return h(
    "div.pager",
    h("label", "Task ", h("input", { type: "number", min: 1, max: taskCount, value: task + 1, onchange })),
    h("span", `of ${formatCount(taskCount)}`),
    iconButton("previous", "Previous task", () => showTask(task - 1), task === 0),
    iconButton("next", "Next task", () => showTask(task + 1), task >= taskCount - 1),
  );
}

function answerList({ data, isLoading }, hasEpisodes) {
  const answers = data.sittings.toSorted((a, b) => a.step - b.step);
  const formatReward = scoreFormatter(answers.map((answer) => answer.reward));
  const items = answers.map((answer, index) => [
    answer.skipped > 0 && skippedItem(answer, answers[index - 1]),
    answerItem(answer, answers[index - 1], formatReward, hasEpisodes),
  ]);
  const { rows, pager } = paginate(items, VERSIONS_PER_PAGE);
  return h(
    "div.stack",
    { "aria-busy": isLoading },
    data.prompt !== null && h("section", h("h3", "Prompt"), textBlock(data.prompt)),
    hasEpisodes &&
      rows.length > 0 &&
      h("p.note", "An arrow marks an observation from a tool or the environment."),
    rows.length > 0 && data.note !== null && h("p.note", { role: "status" }, data.note),
    rows.length
      ? h("ol.evaluations", rows)
      : emptyState("No answers yet", data.note ?? "No version has been evaluated."),
    pager && h("footer", pager),
  );
}

/** The gap between two answers. A change in reward goes here, since any version in it may have made it. */
function skippedItem(answer, previous) {
  const change = changeSince(previous, answer);
  const range = `From ${versionName(previous.step)} to ${versionName(answer.step)}`;
  const href = urlWith({ first: previous.step, last: answer.step, page: null });
  return h(
    "li.skipped",
    { key: `before ${answer.step}` },
    h(
      "p.note",
      `${pluralize(answer.skipped, "evaluated version")} not shown. `,
      change && [`${range}, the reward changed by `, change, ". "],
      answer.can_show_skipped ? h("a", { href }, "Show them") : NOT_HELD,
    ),
  );
}

function answerItem(answer, previous, formatReward, hasEpisodes) {
  const { step, completion, reward, skipped, rolled_back_to: restored } = answer;
  const change = !skipped && changeSince(previous, answer);
  return h(
    "li",
    { key: step, "data-version": step },
    h("h3", step ? `Version ${formatCount(step)}` : "Base model"),
    h(
      "div.note",
      h("p", reward === null ? "Not scored" : `Reward ${formatReward(reward)}`),
      change && h("p", change, ` since ${versionName(previous.step)}`),
      restored !== null && h("p", `After a rollback to ${versionName(restored)}`),
    ),
    textBlock(hasEpisodes && completion ? highlightObservations(completion) : completion),
  );
}

const versionName = (step) => (step ? `version ${formatCount(step)}` : "the base model");

/** The change in reward between two answers, or null if there is none or one is not scored. */
function changeSince(previous, answer) {
  if (!Number.isFinite(previous?.reward) || answer.reward === null) return null;
  const gain = scoreChange(previous.reward, answer.reward);
  return gain === 0 ? null : h("b.toned", { "data-tone": gain > 0 ? "good" : "bad" }, formatChange(gain));
}

// Splitting on a capturing group puts the matches at the odd indices.
const highlightObservations = (text) =>
  text.split(OBSERVATION_LINES).map((part, index) => (index % 2 ? h("span.observation", part) : part));
