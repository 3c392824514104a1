// A volunteer's way to their own node, which this browser then remembers.

import { h, redraw } from "../core/dom.js";
import { count } from "../core/format.js";
import { go } from "../core/route.js";
import { stored } from "../core/storage.js";
import { button, field, submitted } from "../parts/basics.js";

export const mine = stored("localStorage", "node");

let outcome = null;

/** The closest matches. A whole id comes first, since anyone may take any name, even another's id. */
function matches(peers, text) {
  const lower = text.toLowerCase();
  const name = (peer) => peer.claims.name?.toLowerCase();
  const tests = [
    (peer) => peer.id === text,
    (peer) => name(peer) === lower,
    (peer) => peer.id.toLowerCase().includes(lower) || name(peer)?.includes(lower),
  ];
  return tests.map((test) => peers.filter(test)).find((found) => found.length) ?? [];
}

function find(peers, text) {
  const found = matches(peers, text);
  outcome = null;
  if (found.length === 1) {
    mine.set(found[0].id);
    go({ peer: found[0].id, q: null, condition: null, page: null });
  } else if (found.length) {
    outcome = `${count(found.length)} peers match. Open yours in the table, and choose “This is my node”.`;
    go({ q: text, condition: null, page: null });
  } else {
    outcome = "No peer has that id or name. “rollswarm id” prints your node's id.";
  }
  redraw();
}

export const findMine = (peers) =>
  h(
    "form.finder",
    { role: "search", onsubmit: submitted(({ node }) => node && find(peers, node.replace(/^…/, ""))) },
    field("Find my node", { name: "node", placeholder: "Its id or name", value: mine.get(), required: true }),
    button("", { type: "submit" }, "Find"),
    h("p.note", { role: "status" }, outcome),
  );

export function mineButton(id) {
  const isMine = mine.get() === id;
  const onclick = () => {
    mine.set(isMine ? null : id);
    outcome = null;
    redraw();
  };
  return button("", { onclick }, isMine ? "Forget my node" : "This is my node");
}
