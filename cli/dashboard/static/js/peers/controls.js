// The owner's orders about a peer.

import { h } from "../core/dom.js";
import { field } from "../parts/basics.js";
import { askingButton, orderButton, whyNot } from "../parts/orders.js";

const named = (id) => h("p.mono.passage", id);

export function peerControls(peer, viewer) {
  if (!viewer.can_control) return whyNot(viewer);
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
  const question = { title: "Ban this peer?", body: [named(id), h("p", effect)], verb: "Ban", isGrave: true };
  return askingButton({ ...question, order: () => ({ kind: "ban", peer: id }) }, "Ban");
}

function revokeButton({ id, role }) {
  const effect =
    role === "trainer"
      ? "It stops being a trainer and loses its vote. The run then needs a quorum of the voters that remain."
      : "It can no longer work in a private run. To keep it out of an open one, ban it.";
  const question = { title: "Revoke this admission?", body: [named(id), h("p", effect)], verb: "Revoke" };
  return askingButton({ ...question, isGrave: true, order: () => ({ kind: "revoke", peer: id }) }, "Revoke");
}

const ROLES = [
  ["trainer", "As a trainer", "It is trusted with the run: it checks proofs, changes the weights and votes."],
  ["worker", "As a worker", "It may generate rollouts in a private run. An open run needs no admission."],
];

/** Without an id, the question asks for one. */
export function admitButton(id) {
  const choice = ([value, title, effect], place) =>
    h(
      "label.choice",
      h("input", { type: "radio", name: "role", value, checked: place === 0 }),
      h("span", h("strong", title), h("span.note", effect)),
    );
  const subject = id
    ? named(id)
    : field("Peer id", {
        name: "peer",
        required: true,
        placeholder: "What “rollswarm id” prints on its machine",
      });
  const question = {
    title: id ? "Admit this peer?" : "Admit a peer",
    body: [subject, h("fieldset.stack", h("legend.unseen", "Role"), ROLES.map(choice))],
    verb: "Admit",
    order: ({ peer = id, role }) => ({ kind: "admit", peer, role }),
  };
  return askingButton(question, id ? "Admit" : "Add a peer");
}
