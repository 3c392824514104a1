// Data that a view reads as it draws. Reading is what fetches, so only the open page costs anything.

import { access, getText } from "./api.js";
import { redraw } from "./dom.js";

/** `beat` rises each second while the tab shows. `awaited` counts what this drawing still lacks. */
export const clock = { beat: 0, awaited: 0 };

const RETRY_BEATS = 3;

export function beat() {
  if (document.hidden) return;
  clock.beat++;
  redraw();
}

export class Feed {
  data = null;
  error = null;
  receivedAt = null;
  #path = null;
  #text = null;
  #asked = null;
  #retryAt = Infinity;
  #pending = null;

  /** `patience` is how many seconds an answer may take. */
  constructor(patience = 30) {
    this.patience = patience;
  }

  /** Fetches again whenever `stamp` changes. While `isLoading`, the data are those of the last path. */
  read(path, stamp = null) {
    const wish = `${path} ${stamp} ${access.changes}`;
    const isDue = wish !== this.#asked || clock.beat >= this.#retryAt;
    if (isDue && this.#pending?.path !== path) this.#fetch(path, wish);
    const isLoading = path !== this.#path;
    if (isLoading) clock.awaited++;
    return { data: this.data, error: isLoading ? null : this.error, isLoading };
  }

  async #fetch(path, wish) {
    const mine = (this.#pending = { path });
    this.#asked = wish;
    this.#retryAt = Infinity;
    try {
      const text = await getText(path, this.patience);
      if (this.#pending === mine) this.#accept(text);
    } catch (error) {
      if (this.#pending === mine) this.#fail(error, path);
    }
    if (this.#pending !== mine) return;
    this.#path = path;
    this.#pending = null;
    redraw();
  }

  #accept(text) {
    if (text !== this.#text) this.data = JSON.parse(text);
    this.#text = text;
    this.error = null;
    this.receivedAt = Date.now();
  }

  #fail(error, path) {
    const mayPass = !error.status || error.status === 429 || error.status >= 500;
    if (mayPass) this.#retryAt = clock.beat + RETRY_BEATS;
    if (path !== this.#path || error.status === 403) this.data = this.#text = null;
    this.error = error;
  }
}
