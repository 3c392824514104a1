// API data that views read as they render. Reading starts the fetch, so only the open page costs anything.

import { getText, tokenState } from "./api.js";
import { redraw } from "./dom.js";

/** `ticks` rises each second while the tab is visible. `loading` counts the feeds that this render lacks. */
export const polling = { ticks: 0, loading: 0, isNeededWhileHidden: false };

const RETRY_TICKS = 3;

/** Advances `polling.ticks` and renders again, unless the tab is hidden and can catch up later. */
export function tick() {
  if (document.hidden && !polling.isNeededWhileHidden) return;
  polling.ticks++;
  redraw();
}

/** The latest reply from one part of the API. */
export class Feed {
  data = null;
  error = null;
  receivedAt = null;
  /** The path that `data` and `error` belong to. */
  #path = null;
  #text = null;
  #lastRequestKey = null;
  #retryAtTick = Infinity;
  #pendingRequest = null;

  constructor(timeoutSeconds = 30) {
    this.timeoutSeconds = timeoutSeconds;
  }

  /**
   * Returns `{ data, error, isLoading }` at once, and fetches if `path`, `version` or the token has changed.
   * While `isLoading`, the data are still those of the previous path.
   */
  read(path, version = null) {
    const requestKey = `${path} ${version} ${tokenState.changes}`;
    const isDue = requestKey !== this.#lastRequestKey || polling.ticks >= this.#retryAtTick;
    if (isDue && this.#pendingRequest?.path !== path) this.#fetch(path, requestKey);
    const isLoading = path !== this.#path;
    if (isLoading) polling.loading++;
    return { data: this.data, error: isLoading ? null : this.error, isLoading };
  }

  /** Whether a request is under way. */
  get isFetching() {
    return this.#pendingRequest !== null;
  }

  /** Fetches `path` again at once. */
  refresh(path) {
    return this.#fetch(path, this.#lastRequestKey);
  }

  /** Fetches `path`. The reply is ignored if a request for another path has begun meanwhile. */
  async #fetch(path, requestKey) {
    const request = { path };
    this.#pendingRequest = request;
    this.#lastRequestKey = requestKey;
    this.#retryAtTick = Infinity;
    try {
      const text = await getText(path, this.timeoutSeconds);
      if (this.#pendingRequest === request) this.#onReply(text);
    } catch (error) {
      if (this.#pendingRequest === request) this.#onError(error, path);
    }
    if (this.#pendingRequest !== request) return;
    this.#path = path;
    this.#pendingRequest = null;
    redraw();
  }

  #onReply(text) {
    // An unchanged reply keeps its objects, so that memoized views need not be built again.
    if (text !== this.#text) this.data = JSON.parse(text);
    this.#text = text;
    this.error = null;
    this.receivedAt = Date.now();
  }

  #onError(error, path) {
    const isTransient = !error.status || [410, 429].includes(error.status) || error.status >= 500;
    if (isTransient) this.#retryAtTick = polling.ticks + RETRY_TICKS;
    if (path !== this.#path || [403, 410].includes(error.status)) {
      this.data = null;
      this.#text = null;
    }
    this.error = error;
  }
}
