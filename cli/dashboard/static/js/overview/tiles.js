import { h } from "../core/dom.js";
import { change, count, duration, percent, score, size, total } from "../core/format.js";

export function tiles(run) {
  const step = (value) => count(Math.max(0, value));
  const all = [
    tile("step", "Step", run.step, step, `of ${count(run.steps)}`),
    tile("since", "Last step", run.seconds_since_step, duration, lastStepNote(run)),
    tile(
      "reward",
      run.sharing ? "Own reward" : "Training reward",
      run.reward,
      score,
      "mean of the last step",
    ),
    tile("eval_reward", "Held-out reward", run.eval_reward, score, heldOutNote(run)),
    tile("left", "Time left", run.seconds_left, duration, timeLeftNote(run)),
    run.sharing ? sharing(run) : swarm(run),
  ];
  return h("section", h("h2.unseen", "Figures"), h("dl.tiles", all));
}

/** A worker is lent one turn of a group at a time. */
const unit = (run) => (run.has_episodes ? "Turns" : "Groups");

const swarm = (run) => [
  tile("workers", "Workers", run.workers, count, run.workers === null ? "no trainer reports" : "at work now"),
  throughput(run),
  tile("accepted", `${unit(run)} accepted`, run.accepted, count, "with checked proofs"),
  refusals(`${unit(run)} refused`, run, run.accepted, "delivered"),
  tile("saved", "Download saved", run.bytes_saved, size, "for each worker"),
];

function sharing(run) {
  const { learners, accept, own_groups: own, shared_groups: shared } = run.sharing;
  const unverified = h("b.toned", { "data-tone": "warn" }, "unverified");
  return [
    tile("learners", "Learners", learners, count, learners === null ? "not known" : "at work now"),
    throughput(run),
    tile("own", "Own groups", own, count, "that it wrote itself"),
    tile("shared", "Shared groups", shared, count, accept === "signed" ? unverified : "taken from others"),
    refusals("Offers refused", run, shared, "looked at"),
  ];
}

const throughput = (run) => tile("throughput", "Throughput", run.tokens_per_second, count, "tokens a second");

function refusals(label, run, accepted, verb) {
  const rejected = total(run.rejected);
  const note = rejected ? `${percent(rejected / (rejected + accepted))} of all ${verb}` : "none so far";
  return tile("rejected", label, rejected, count, note);
}

const tile = (name, label, value, format, note) =>
  h(
    "div",
    { "data-tile": name, "data-value": value ?? "" },
    h("dt", label),
    h("dd.figure", format(value)),
    h("dd.note", note),
  );

function lastStepNote(run) {
  if (run.seconds_since_step !== null) return "ago";
  return run.step > 0 ? "not known" : "none yet";
}

function heldOutNote({ eval_reward: newest, base_eval_reward: base }) {
  if (newest === null) return "not measured";
  if (base === null) return "the newest score";
  const tone = newest === base ? "quiet" : newest > base ? "good" : "bad";
  return [h("b.toned", { "data-tone": tone }, change(newest - base)), " since the start"];
}

function timeLeftNote(run) {
  if (run.finished) return "the run is over";
  if (run.paused) return "on hold";
  return run.seconds_left === null ? "no estimate" : "at the present pace";
}
