// The buttons for the owner's orders about a peer: ban, unban, admit and revoke.

import { h } from "../core/dom.js";
import { confirmOrderButton, noControlsNote, orderButton } from "../parts/orders.js";
import { inputField } from "../parts/widgets.js";

/** The first is the default, and so is the one that grants the least. */
const ROLES = [
  ["worker", "As a worker", "It may generate rollouts in a private run. An open run needs no admission."],
  [
    "trainer",
    "As a trainer",
    "It is trusted with the run: it verifies proofs, updates the weights and votes.",
  ],
];

const fullId = (id) => h("p.mono.text-block", id);

/** The buttons for the orders that apply to `peer`, or the reason why this viewer can give none. */
export function peerControls(peer, viewer) {
  if (!viewer.can_control) return noControlsNote(viewer);
  const isBanned = peer.banned !== null;
  return h(
    "div.actions",
    isBanned ? orderButton({ kind: "unban", peer: peer.id }, "Unban") : banButton(peer),
    peer.role !== "trainer" && !isBanned && admitButton(peer.id),
    peer.admitted && revokeButton(peer),
  );
}

function banButton({ id }) {
  const effect = `The trainers take no more work from this key, and drop what it has delivered that is not yet
    trained on. Its past contribution stays. You can lift the ban at any time.`;
  const confirmation = {
    title: "Ban this peer?",
    body: [fullId(id), h("p", effect)],
    verb: "Ban",
    isDangerous: true,
    makeOrder: () => ({ kind: "ban", peer: id }),
  };
  return confirmOrderButton(confirmation, "Ban");
}

function revokeButton({ id, role }) {
  const effect =
    role === "trainer"
      ? "It stops being a trainer and loses its vote. The run then needs a quorum of the voters that remain."
      : "It can no longer work in a private run. To keep it out of an open one, ban it.";
  const confirmation = {
    title: "Revoke this admission?",
    body: [fullId(id), h("p", effect)],
    verb: "Revoke",
    isDangerous: true,
    makeOrder: () => ({ kind: "revoke", peer: id }),
  };
  return confirmOrderButton(confirmation, "Revoke");
}

/** The button that admits the peer `id`. If `id` is null, its dialog asks for one. */
export function admitButton(id) {
  const roleChoice = ([role, title, effect], index) =>
    h(
      "label.choice",
      h("input", { type: "radio", name: "role", value: role, checked: index === 0 }),
      h("span", h("strong", title), h("span.note", effect)),
    );
  const idField = inputField("Peer id", {
    name: "peer",
    required: true,
    placeholder: "What “rollswarm id” prints on its machine",
  });
  const roleChoices = h("fieldset.stack", h("legend.visually-hidden", "Role"), ROLES.map(roleChoice));
  const confirmation = {
    title: id ? "Admit this peer?" : "Admit a peer",
    body: [id ? fullId(id) : idField, roleChoices],
    verb: "Admit",
    makeOrder: ({ peer = id, role }) => ({ kind: "admit", peer, role }),
  };
  return confirmOrderButton(confirmation, id ? "Admit" : "Add a peer");
}
