import { h } from "../core/dom.js";
import { link, param } from "../core/route.js";
import { groups } from "./groups.js";
import { heldOut } from "./held-out.js";

export function rolloutsPage(run) {
  const isHeldOut = param("view") === "held-out";
  const tab = (title, params, isCurrent) =>
    h("a", { href: link("rollouts", params), "aria-current": isCurrent || null }, title);
  return [
    h(
      "nav.segments",
      { "aria-label": "Kinds of rollout" },
      tab("Training groups", {}, !isHeldOut),
      tab("Held-out tasks", { view: "held-out" }, isHeldOut),
    ),
    isHeldOut ? heldOut(run) : groups(run),
  ];
}
