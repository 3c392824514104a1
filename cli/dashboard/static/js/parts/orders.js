// Giving the owner's orders: the confirmation dialog, the wait for the commit, and the toast with the result.

import { postJson } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { refreshRun } from "../core/run.js";
import { button, iconButton, withFormValues, withInlineCode } from "./widgets.js";

const WAITING = "Waiting for the trainers to commit the order…";
const UNANSWERED = "The order may still have been committed, so check before you repeat it.";
const TOAST_SECONDS = { good: 8, bad: 20 };

/** The confirmation that the dialog shows, or null if it is closed. */
let openConfirmation = null;
let toast = null;
let isPending = false;

/** Shows a toast of `{ text, tone }`, or hides it for null. An outcome goes away by itself. */
function showToast(next) {
  toast = next;
  if (TOAST_SECONDS[next?.tone]) {
    setTimeout(() => {
      if (toast === next) showToast(null);
    }, 1000 * TOAST_SECONDS[next.tone]);
  }
  redraw();
}

/** Sends an order. An error shows in the dialog of its `confirmation` if that is open, or else in a toast. */
async function sendOrder(order, confirmation = null) {
  if (isPending) return;
  const isDialogOpen = () => confirmation !== null && confirmation === openConfirmation;
  isPending = true;
  if (confirmation) confirmation.error = null;
  showToast({ text: WAITING, tone: "accent" });
  try {
    const { message } = await postJson("orders", order);
    if (isDialogOpen()) closeDialog();
    showToast({ text: message, tone: "good" });
  } catch (error) {
    const text = error.status ? error.message : `${error.message} ${UNANSWERED}`;
    if (confirmation) confirmation.error = text;
    showToast(isDialogOpen() ? null : { text, tone: "bad" });
  }
  await refreshRun(); // Until then, the buttons would offer the same order again.
  isPending = false;
  redraw();
}

/** Makes a click handler ignore the second click of a double click, which may land on the next button. */
const onFirstClick = (handle) => (event) => {
  if (event.detail > 1) event.preventDefault();
  else handle?.();
};

/** A button that sends an order at once. */
export const orderButton = (order, ...content) =>
  button("", { isDisabled: isPending, onclick: onFirstClick(() => sendOrder(order)) }, content);

/** Opens a dialog to confirm an order. `makeOrder` builds it from the values of any fields in `body`. */
export function confirmOrder({ title, body, verb, makeOrder, isDangerous = false }) {
  openConfirmation = { title, body, verb, makeOrder, isDangerous, error: null };
  redraw();
}

/** A button that calls `confirmOrder`. */
export function confirmOrderButton(confirmation, ...content) {
  const onclick = onFirstClick(() => confirmOrder(confirmation));
  return button("", { isDisabled: isPending, onclick, "aria-haspopup": "dialog" }, content);
}

const closeDialog = () => document.querySelector("dialog")?.close();

function confirmationDialog(confirmation) {
  const { title, body, verb, makeOrder, isDangerous, error } = confirmation;
  const submitProps = { type: "submit", isDisabled: isPending, onclick: onFirstClick() };
  const onclose = () => {
    openConfirmation = null;
    redraw();
  };
  return h(
    "dialog.card",
    { "aria-labelledby": "question", mounted: (element) => element.showModal(), onclose },
    h(
      "form",
      { onsubmit: withFormValues((values) => sendOrder(makeOrder(values), confirmation)) },
      h("h2", { id: "question" }, title),
      h("div.stack", body),
      h("p.outcome", { role: "status", "data-tone": error && "bad" }, isPending ? WAITING : error),
      h(
        "div.actions",
        button("", { onclick: onFirstClick(closeDialog) }, isPending ? "Close" : "Cancel"),
        button(isDangerous ? ".danger" : ".primary", submitProps, verb),
      ),
    ),
  );
}

const toastNotice = ({ text, tone }) =>
  h(
    "div.notice",
    { "data-tone": tone },
    h("p", text),
    iconButton("close", "Dismiss", () => showToast(null)),
  );

/** The toast and the dialog, which belong at the end of every page. */
export const orderOverlays = () => [
  h("div.toast", { role: "status" }, toast && !openConfirmation && toastNotice(toast)),
  openConfirmation && confirmationDialog(openConfirmation),
];

/** The note that says why this viewer cannot give orders. */
export const noControlsNote = (viewer) =>
  viewer.why_not && h("p.note.why-not", withInlineCode(viewer.why_not));
