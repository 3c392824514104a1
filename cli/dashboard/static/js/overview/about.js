// What the owner says of the run, and its invite.

import { h } from "../core/dom.js";
import { button, card, untrustedText, withInlineCode } from "../parts/widgets.js";

/** The run's name and description. */
export const aboutCard = ({ name, description }) =>
  card(
    name ? untrustedText(name) : "About this run",
    h("span.note", "In its owner's words"),
    description && h("p.description", { dir: "auto" }, description),
  );

/** The command with which a volunteer joins. */
export function inviteCard({ command, warning }) {
  const copy = ({ target }) => {
    getSelection().selectAllChildren(target.closest(".card").querySelector(".invite"));
    navigator.clipboard?.writeText(command); // Plain HTTP beyond loopback has none, so the selection must do.
  };
  return card(
    "Invite a volunteer",
    h("div.actions", button("", { onclick: copy }, "Copy")),
    h("code.invite", command),
    warning && h("p.note", withInlineCode(warning)),
  );
}
