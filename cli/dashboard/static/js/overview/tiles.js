// The tiles of headline metrics on the Overview page.

import { countByKind, describeKinds } from "../core/discards.js";
import { h } from "../core/dom.js";
import {
  formatChange,
  formatCount,
  formatDuration,
  formatPercent,
  formatScore,
  formatSize,
  sumValues,
} from "../core/format.js";

/** The grid of tiles. The second row differs between a joint run and a share run. */
export function metricTiles(run) {
  const formatStep = (step) => formatCount(Math.max(0, step));
  const rewardLabel = run.sharing ? "Own reward" : "Training reward";
  const tiles = [
    tile("step", "Step", run.step, formatStep, stepNote(run)),
    tile("since", "Last step", run.seconds_since_step, formatDuration, lastStepNote(run)),
    tile("reward", rewardLabel, run.reward, formatScore, "mean of the last step"),
    tile("eval_reward", "Held-out reward", run.eval_reward, formatScore, heldOutNote(run)),
    tile("left", "Time left", run.seconds_left, formatDuration, timeLeftNote(run)),
    run.sharing ? shareRunTiles(run) : jointRunTiles(run),
  ];
  return h("section", h("h2.visually-hidden", "Headline metrics"), h("dl.tiles", tiles));
}

function jointRunTiles(run) {
  // A group of episodes takes many leases, and the ledger counts those.
  const unit = run.has_episodes ? "Leases" : "Groups";
  return [
    tile(
      "workers",
      "Workers",
      run.workers,
      formatCount,
      run.workers === null ? "no trainer reports" : "active now",
    ),
    throughputTile(run),
    tile("accepted", `${unit} accepted`, run.accepted, formatCount, "with verified proofs"),
    rejectedTile(`${unit} rejected`, run, run.accepted),
    tile("saved", "Download saved", run.bytes_saved, formatSize, "per worker, by patches"),
  ];
}

function shareRunTiles(run) {
  const { learners, accept, own_groups: own, shared_groups: shared } = run.sharing;
  const sharedNote =
    accept === "signed" ? h("b.toned", { "data-tone": "warn" }, "unverified") : "taken from others";
  return [
    tile("learners", "Learners", learners, formatCount, learners === null ? "not known" : "active now"),
    throughputTile(run),
    tile("own", "Own groups", own, formatCount, "that it generated itself"),
    tile("shared", "Shared groups", shared, formatCount, sharedNote),
    rejectedTile("Offers rejected", run, shared),
  ];
}

const throughputTile = (run) =>
  tile("throughput", "Throughput", run.tokens_per_second, formatCount, "tokens per second");

/** The number of failed proofs. Its note lists the groups that were not trained on for other reasons. */
function rejectedTile(label, run, accepted) {
  const { rejected, ...others } = countByKind(run.rejected);
  const share = formatPercent(rejected / (accepted + sumValues(run.rejected)));
  const otherCounts = describeKinds(others);
  const note = [
    rejected ? `failed proofs, ${share} of all` : "no failed proofs",
    otherCounts !== "" && h("div", `Unused: ${otherCounts}`),
  ];
  return tile("rejected", label, rejected, formatCount, note);
}

const tile = (name, label, value, format, note) =>
  h(
    "div",
    { "data-tile": name, "data-value": value ?? "" },
    h("dt", label),
    h("dd.metric", format(value)),
    h("dd.note", note),
  );

/** A rollback counts as a step, and so can take a run beyond its last. */
const stepNote = ({ step, steps }) =>
  step > steps ? `${formatCount(steps)} were planned` : `of ${formatCount(steps)}`;

function lastStepNote(run) {
  if (run.seconds_since_step !== null) return "ago";
  return run.step > 0 ? "not known" : "none yet";
}

function heldOutNote({ eval_reward: newest, evaluated_step: step, base_eval_reward: base }) {
  if (newest === null) return "not measured";
  if (step === 0) return "before training";
  if (base === null) return `at step ${formatCount(step)}`;
  let tone = "quiet";
  if (newest > base) tone = "good";
  if (newest < base) tone = "bad";
  return [h("b.toned", { "data-tone": tone }, formatChange(newest - base)), ` by step ${formatCount(step)}`];
}

function timeLeftNote(run) {
  if (run.finished) return "the run has finished";
  if (run.paused) return "paused";
  return run.seconds_left === null ? "no estimate" : "at the current rate";
}
