// Giving the owner's orders: the question beforehand, the wait, and the answer.

import { post } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { beat } from "../core/feed.js";
import { button, iconButton, prose, submitted } from "./basics.js";

const WAITING = "Waiting for the trainers to commit the order…";
const UNANSWERED = "The order may still have been given, so look before you repeat it.";
const TOAST_SECONDS = 8;

let question = null;
let toast = null;
let isPending = false;

function tell(next) {
  toast = next;
  if (next?.tone === "good") setTimeout(() => toast === next && tell(null), 1000 * TOAST_SECONDS);
  redraw();
}

/** Sends an order. One that `asked` for is answered in its dialog, if it fails while that is open. */
async function give(order, asked = null) {
  if (isPending) return;
  isPending = true;
  if (asked) asked.error = null;
  tell({ text: WAITING, tone: "accent" });
  try {
    const { message } = await post("orders", order);
    if (asked && asked === question) closeDialog();
    tell({ text: message, tone: "good" });
  } catch (error) {
    const text = error.status ? error.message : `${error.message} ${UNANSWERED}`;
    if (asked) asked.error = text;
    tell(asked && asked === question ? null : { text, tone: "bad" });
  }
  isPending = false;
  beat();
}

export const orderButton = (order, ...content) =>
  button("", { isDisabled: isPending, onclick: () => give(order) }, content);

/** Asks before an order. `order` makes it from the values of any fields in `body`. */
export function ask({ title, body, verb, order, isGrave = false }) {
  question = { title, body, verb, order, isGrave, error: null };
  redraw();
}

export const askingButton = (asked, ...content) =>
  button("", { isDisabled: isPending, onclick: () => ask(asked), "aria-haspopup": "dialog" }, content);

const closeDialog = () => document.querySelector("dialog")?.close();

function dialog(asked) {
  const onclose = () => {
    question = null;
    redraw();
  };
  const confirm = { type: "submit", isDisabled: isPending };
  return h(
    "dialog.card",
    { "aria-labelledby": "question", mounted: (element) => element.showModal(), onclose },
    h(
      "form",
      { onsubmit: submitted((values) => give(asked.order(values), asked)) },
      h("h2", { id: "question" }, asked.title),
      h("div.stack", asked.body),
      h(
        "p.outcome",
        { role: "status", "data-tone": asked.error && "bad" },
        isPending ? WAITING : asked.error,
      ),
      h(
        "div.actions",
        button("", { onclick: closeDialog }, isPending ? "Close" : "Cancel"),
        button(asked.isGrave ? ".grave" : ".primary", confirm, asked.verb),
      ),
    ),
  );
}

const toastView = ({ text, tone }) =>
  h(
    "div.notice",
    { "data-tone": tone },
    h("p", text),
    iconButton("close", "Dismiss", () => tell(null)),
  );

export const orderViews = () => [
  h("div.toast", { role: "status" }, toast && !question && toastView(toast)),
  question && dialog(question),
];

export const whyNot = (viewer) => viewer.why_not && h("p.note.why-not", prose(viewer.why_not));
