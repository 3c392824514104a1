// The JSON API, and the token that opens its private side.

import { stored } from "./storage.js";

const token = stored("sessionStorage", "token");

export const access = { wasStale: false, changes: 0 };

function setToken(value) {
  token.set(value);
  access.wasStale = value === null;
  access.changes++;
}

export function takeTokenFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return;
  setToken(/^[!-~]+$/.test(given) ? given : null);
  history.replaceState(null, "", "#/");
}

class Failure extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

async function request(path, options) {
  const sent = token.get();
  const headers = { ...options.headers, ...(sent && { Authorization: `Bearer ${sent}` }) };
  let response, text;
  try {
    response = await fetch(`api/v1/${path}`, { ...options, headers, cache: "no-store" });
    text = await response.text();
  } catch {
    throw new Failure("The dashboard's server does not answer.");
  }
  if (response.ok) return text;
  if (response.status === 401 && sent) {
    if (token.get() === sent) setToken(null);
    if (options.method !== "POST") return request(path, options);
  }
  throw new Failure(detail(text) ?? `The server answered with status ${response.status}.`, response.status);
}

function detail(text) {
  try {
    const { detail } = JSON.parse(text);
    return typeof detail === "string" ? detail : null;
  } catch {
    return null;
  }
}

export const getText = (path, seconds) => request(path, { signal: AbortSignal.timeout(1000 * seconds) });

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  return JSON.parse(await request(path, { method: "POST", headers, body: JSON.stringify(body) }));
}
