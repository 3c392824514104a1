// Requests to the JSON API, and the token that unlocks its private view.

import { redraw } from "./dom.js";
import { storedValue } from "./storage.js";

const PRINTABLE_ASCII = /^[!-~]+$/;

const token = storedValue("sessionStorage", "token");

/** Tabs pass the token to each other, since storage that they share would keep it on disk. */
const otherTabs = new BroadcastChannel("rollswarm.token");
const TAB_ID = String(Math.random());

/** Whether the last token turned out to be invalid, and how often the token has changed. */
export const tokenState = { wasInvalid: false, changes: 0 };

/** Stores a token. Null drops one that is invalid. */
function setToken(value) {
  token.set(value);
  tokenState.wasInvalid = value === null;
  tokenState.changes++;
}

/** Gives our token to tabs that ask for one, and asks for one if we have none, as when a link opened us. */
export function shareTokenWithTabs() {
  let isAsking = !token.get();
  otherTabs.onmessage = async ({ data }) => {
    if (data === null) {
      if (token.get()) otherTabs.postMessage(token.get());
    } else if (isAsking && (await isValid(data)) && !token.get()) {
      isAsking = false;
      setToken(data);
      redraw();
    }
  };
  if (isAsking) otherTabs.postMessage(null);
}

/** Returns whether the server takes a token. A hidden tab may still hold that of an earlier start. */
function isValid(candidate) {
  const reply = fetch("healthz", { method: "HEAD", headers: { Authorization: `Bearer ${candidate}` } });
  return reply.then(({ status }) => status !== 401).catch(() => false);
}

/** Moves a `#token=…` from the URL into session storage, so that it stays out of history and shared links. */
export function takeTokenFromUrl() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return;
  setToken(PRINTABLE_ASCII.test(given) ? given : null);
  history.replaceState(null, "", "#/");
}

/** A failed request. `status` is the HTTP status, or null if the server did not answer. */
class ApiError extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

/** Sends a request and returns the reply's text. A read with an invalid token is repeated without it. */
async function request(path, options) {
  const sentToken = token.get();
  const headers = { ...options.headers, "X-Rollswarm-Tab": TAB_ID };
  if (sentToken) headers.Authorization = `Bearer ${sentToken}`;
  let response;
  let text;
  try {
    response = await fetch(`api/v1/${path}`, { ...options, headers, cache: "no-store" });
    text = await response.text();
  } catch {
    throw new ApiError("The dashboard's server does not answer.");
  }
  if (response.ok) return text;
  if (response.status === 401 && sentToken) {
    if (token.get() === sentToken) setToken(null);
    if (options.method !== "POST") return request(path, options);
  }
  const message = parseErrorDetail(text) ?? `The server answered with status ${response.status}.`;
  throw new ApiError(message, response.status);
}

function parseErrorDetail(text) {
  try {
    const { detail } = JSON.parse(text);
    return typeof detail === "string" ? detail : null;
  } catch {
    return null;
  }
}

/** Gets a path under /api/v1 as unparsed text. */
export const getText = (path, timeoutSeconds) =>
  request(path, { signal: AbortSignal.timeout(1000 * timeoutSeconds) });

/** Posts JSON to a path under /api/v1, and returns the parsed reply. */
export async function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return JSON.parse(await request(path, { method: "POST", headers, body: JSON.stringify(body) }));
}
