// A row's detail: beside its list, or over it on a phone.

import { h } from "../core/dom.js";
import { go } from "../core/route.js";
import { iconButton } from "./basics.js";

/** `name` is the route's parameter that holds the selection, `key`. */
export function panel(name, key, title, ...content) {
  const close = () => {
    document.querySelector("tbody a[aria-current]")?.focus({ preventScroll: true });
    go({ [name]: null });
  };
  const props = {
    key,
    tabindex: -1,
    "aria-labelledby": "panel-title",
    mounted: (element) => element.focus({ preventScroll: true }),
    onkeydown: (event) => void (event.key === "Escape" && close()),
  };
  const header = h("header", h("h2", { id: "panel-title" }, title), iconButton("close", "Close", close));
  return h("aside.card.panel", props, header, content);
}

/** Lets a click anywhere in a row do what its link does, unless it ends a selection of text. */
export const opensOnClick = (changes) => (event) => {
  if (!event.target.closest("a") && getSelection().isCollapsed) go(changes);
};
