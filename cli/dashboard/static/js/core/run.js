// The overview of the run, which every page is built on.

import { Feed, polling } from "./feed.js";

const TIMEOUT_SECONDS = 8;

export const overviewFeed = new Feed(TIMEOUT_SECONDS);
const seriesFeed = new Feed();
let shownRunId;

/** Returns the newest overview, or null if there is none, and polls for the next. */
export function readRun() {
  const isClosing = overviewFeed.data?.viewer.is_closing;
  if (isClosing) readSeries(overviewFeed.data);
  // A closing dashboard exits at our next poll, so that waits until we have its last charts.
  if (!(isClosing && seriesFeed.isFetching)) overviewFeed.read("overview", polling.ticks);
  const run = overviewFeed.data;
  if (!run) return null;
  // Another run has taken this one's place, and nothing that the pages hold is true of it.
  if (run.run_id !== (shownRunId ??= run.run_id)) location.reload();
  // A dashboard that ends with its node can tell how that ended only for a few seconds.
  polling.isNeededWhileHidden = run.viewer.ends_with_node && !(run.viewer.is_closing && overviewFeed.error);
  return run;
}

/** Reads the feed of each metric over the whole run. */
export const readSeries = (run) => seriesFeed.read("series", run.height);

/** Fetches the overview now, and resolves once it is shown. */
export const refreshRun = () => overviewFeed.refresh("overview");
