"""Why a run does not advance, from made-up moments, folders and phases."""

import asyncio
from dataclasses import replace

import pytest

from kit.moments import SECOND, STEP, TRAINER, WORKER, commit, moment, report, seen, steps, verdict
from kit.runs import state
from rollswarm.node.errors import EpisodesFailed, NodeError, RewardsFailed
from rollswarm.node.lifecycle import supervise
from rollswarm.node.monitor.alerts import find_alerts
from rollswarm.node.monitor.health import assess_health
from rollswarm.node.monitor.moment import WatchedNode, seconds_per_step
from rollswarm.node.owner.orders import rollback_warning
from rollswarm.node.report.activity import Phase
from rollswarm.node.report.live import LiveReports
from rollswarm.node.report.status import PeerStatus
from rollswarm.node.run.folder import Folder, NodeProcess
from rollswarm.node.run.stop_record import StopCause, StopRecord, recording_stop
from rollswarm.node.trainer.step_wait import StepWait

KILLED = NodeProcess(is_running=False, stop=StopRecord(cause=StopCause.KILLED, written_at=0))
SILENT = frozenset({TRAINER})


def in_folder(process, live_reports, node=TRAINER, role="trainer", **changes):
    return replace(moment(), node=WatchedNode(node, role, process), live_reports=live_reports, **changes)


def with_second_trainer(seen_from):
    peers = [*seen_from.status.peers, PeerStatus(SECOND, "trainer", 0, {}, voter=True)]
    return replace(seen_from, status=replace(seen_from.status, peers=peers))


def headline(seen_from):
    return assess_health(seen_from, find_alerts(seen_from)).sentence


@pytest.mark.parametrize(
    ("error", "cause", "message"),
    [
        (RewardsFailed("It is down."), "rewards", "It is down."),
        (EpisodesFailed("It raised."), "episodes", "It raised."),
        (NodeError("No \udc80 room."), "error", "No ? room."),
        (OSError(28, "No space left", "shard"), "error", "shard cannot be used: No space left."),
        (KeyError("oops"), "bug", "KeyError: 'oops'"),
    ],
)
async def test_a_folder_records_the_error_of_its_node_or_of_a_task_beside_it(tmp_path, error, cause, message):
    folder = Folder(tmp_path)

    async def fail():
        raise error

    async def node(work):
        with folder.locked(), recording_stop(folder.stop_file):
            assert folder.read_process().is_running
            await supervise(work)

    for make in (lambda: node(fail()), lambda: supervise(node(asyncio.Event().wait()), fail())):
        with pytest.raises(type(error)):
            await make()
        stop = folder.read_process().stop
        assert (stop.cause, stop.message) == (cause, message)
        folder.stop_file.unlink()


def test_an_order_that_locks_a_stopped_folder_and_a_damaged_record_tell_no_lie(tmp_path):
    folder = Folder(tmp_path)
    with pytest.raises(KeyboardInterrupt), recording_stop(folder.stop_file):
        raise KeyboardInterrupt
    with folder.locked():
        assert folder.read_process().stop.cause is StopCause.REQUESTED
    folder.stop_file.write_text("{")
    assert folder.read_process() == NodeProcess(is_running=False)


def test_a_trainer_that_is_loading_is_not_lost_until_it_has_answered_or_taken_too_long():
    started = NodeProcess(is_running=True, started_at=10)
    assert verdict(in_folder(started, None)) == ("starting", [])
    assert verdict(in_folder(started, LiveReports(silent=SILENT, answered_at={TRAINER: 5}))) == (
        "starting",
        [],
    )
    lost = ("unknown", ["no_step"])
    assert verdict(in_folder(started, LiveReports(silent=SILENT, answered_at={TRAINER: 15}))) == lost
    assert verdict(in_folder(started, LiveReports(silent=SILENT), now=1000)) == lost


def test_a_stopped_workers_folder_does_not_speak_for_the_run():
    stopped = in_folder(KILLED, None, node=SECOND, role="worker")
    assert headline(stopped).startswith("This folder ends at step 10 of 100: this worker was killed")
    assert "rollswarm dashboard INVITE" in find_alerts(stopped)[0].remedy


def test_a_dead_trainers_folder_follows_the_others_through_a_pause_and_to_the_end():
    def others(**live):
        return with_second_trainer(in_folder(KILLED, LiveReports(**live)))

    assert verdict(others()) == ("unknown", ["node_stopped"])
    paused = others(reports={SECOND: report(step=40, doing=Phase.PAUSED)}, silent=SILENT)
    assert headline(paused) == "The owner has paused the run at step 40 of 100."
    ended = others(silent=frozenset({TRAINER, SECOND}), stops={SECOND: StopCause.ENDED})
    assert headline(ended) == "The other trainers have finished the run. This folder ends at step 10 of 100."


def test_a_private_runs_refusal_is_not_taken_for_a_dead_trainer():
    shut_out = replace(moment(), live_reports=LiveReports(silent=SILENT, is_shut_out=True))
    assert verdict(shut_out) == ("unknown", []) and "--key" in headline(shut_out)
    killed = with_second_trainer(in_folder(KILLED, shut_out.live_reports))
    assert verdict(killed)[0] == "stopped" and "was killed" in headline(killed)


@pytest.mark.parametrize(
    ("phase", "workers", "cause"),
    [
        (Phase.SCORING, [], "a reward function has not returned"),
        (Phase.WAITING_FOR_EPISODES, [seen()], "an environment or an agent has not returned"),
        (Phase.WAITING_FOR_WORKERS, [seen(failing="wrong_weights")], "no worker's proofs pass"),
        (Phase.LEARNING, [seen()], "last reported activity is: learning"),
    ],
)
def test_a_stall_is_blamed_on_what_any_trainer_waits_for(phase, workers, cause):
    stuck = report(doing=phase, waited=25).model_copy(update={"workers": workers})
    assert cause in headline(moment(stuck))


def test_a_reward_that_hangs_in_a_long_step_or_the_first_is_warned_of_before_the_stall():
    hanging = report(doing=Phase.SCORING, waited=25, since_phase=25)
    first = moment(hanging, recent=[], step=0)
    assert verdict(first) == ("starting", []) and "25 s for a reward function" in headline(first)
    assert verdict(moment(report(doing=Phase.SCORING, since_phase=121), recent=[], step=0))[1] == [
        "slow_reward"
    ]
    assert verdict(moment(hanging, recent=steps(pace=600))) == ("troubled", ["slow_reward"])
    assert verdict(moment(hanging, recent=steps(pace=600, **{"time/scoring": 30}))) == ("training", [])


def test_an_evaluation_that_waits_long_for_its_rewards_says_so_and_is_a_stall_only_much_later():
    def scoring(seconds):
        return moment(report(doing=Phase.SCORING_EVALUATION, waited=seconds, since_phase=seconds))

    assert headline(scoring(5)).startswith("Training: ")
    assert verdict(scoring(600)) == ("training", [])
    assert "an evaluation has waited 25 s for a reward function" in headline(scoring(25))
    assert verdict(scoring(1000)) == ("stalled", ["no_step"])
    assert "a reward function has not returned" in headline(scoring(1000))


def test_a_new_run_that_evaluates_its_base_model_does_not_blame_the_workers():
    evaluating = report(doing=Phase.EVALUATING, step=-1).model_copy(update={"workers": []})
    assert headline(moment(evaluating, recent=[], step=0)) == "Starting: the base model is being evaluated."


def test_a_worker_that_loads_its_model_raises_no_alert_for_a_long_time():
    def waiting(seconds, **status):
        told = report(doing=Phase.WAITING_FOR_WORKERS, waited=seconds, since_phase=seconds)
        return moment(told.model_copy(update={"workers": [seen(is_ready=False)]}), **status)

    assert verdict(waiting(300)) == verdict(waiting(300, recent=[], step=0)) == ("starting", [])
    assert verdict(waiting(1000)) == ("stalled", ["no_step"])
    banned = PeerStatus(WORKER, "worker", 0, {}, banned="wrong_weights")
    assert verdict(waiting(300, worker=banned)) == ("stalled", ["no_step"])


@pytest.mark.parametrize(
    ("leader", "follower", "cause"),
    [
        ({"doing": Phase.COMMITTING, "waited": 5}, {"doing": Phase.WAITING_FOR_TRAINERS}, None),
        ({"doing": Phase.ALL_REDUCING}, {"doing": Phase.SAVING_CHECKPOINT}, None),
        ({"doing": Phase.ALL_REDUCING}, {"doing": Phase.SCORING}, "a reward function"),
        ({"doing": Phase.COLLECTING}, {"doing": Phase.CONFIG_MISMATCH, "is_ready": False}, "the workers"),
        (
            {"doing": Phase.COLLECTING},
            {"doing": Phase.CATCHING_UP, "is_ready": False, "waited": 1},
            "the workers",
        ),
    ],
)
def test_one_trainers_slow_work_is_no_stall_and_an_idle_one_neither_hides_nor_explains_one(
    leader, follower, cause
):
    reports = {
        TRAINER: report(**{"waited": 125, "leads": True} | leader),
        SECOND: report(**{"waited": 125} | follower),
    }
    both = with_second_trainer(replace(moment(), live_reports=LiveReports(reports)))
    assert cause in headline(both) if cause else verdict(both) == ("training", [])


def test_a_dashboard_that_never_gets_through_does_not_stay_healthy():
    running = NodeProcess(is_running=True)
    assert verdict(in_folder(running, None, unpolled_since=0, now=30)) == ("starting", [])
    assert verdict(in_folder(running, None, unpolled_since=0, now=90)) == ("unknown", [])


def test_a_rare_evaluation_is_part_of_the_pace():
    recent = [commit(step, 10 * step) for step in range(1, 21)] + [commit(21, 400, evaluation_wait=190)]
    assert seconds_per_step(moment(recent=recent)) == 19.5


def test_a_report_from_before_the_order_to_resume_is_no_stall():
    assert verdict(moment(report(doing=Phase.PAUSED, waited=35))) == ("training", [])


@pytest.mark.parametrize(("reward", "blames_max_tokens"), [(0.5, False), (0, True)])
def test_a_constant_reward_is_named_before_any_truncation(reward, blames_max_tokens):
    [alert] = find_alerts(moment(recent=steps(flat_share=1, truncated_share=1, reward=reward)))
    assert alert.remedy.startswith(f"Every rollout scored {reward}")
    assert ("max_tokens" in alert.remedy) == blames_max_tokens


def test_a_wait_counts_towards_a_stall_only_while_it_lasts():
    wait = StepWait(0)
    wait.observe(Phase.COLLECTING, 100)
    wait.observe(Phase.EVALUATING, 103)
    assert (wait.seconds(400), wait.seconds_in_phase(400)) == (300, 297)
    wait.observe(Phase.COMMITTING, 400)
    assert wait.seconds(402) == 5


@pytest.mark.parametrize(
    ("durations", "pace"),
    [([2, 600], 2), ([2, 2, 600, 2], 2), ([1, 9] * 8, 5), ([2] * 10 + [90, 2] * 2 + [2] * 8, 2)],
)
def test_the_pace_leaves_out_a_rare_wait_and_keeps_a_regular_one(durations, pace):
    recent = [commit(STEP + index, sum(durations[:index])) for index in range(len(durations) + 1)]
    assert seconds_per_step(moment(recent=recent)) == pace


@pytest.mark.parametrize(("step", "warns"), [(4, False), (5, True), (6, True)])
def test_a_rollback_that_leaves_no_step_to_train_is_warned_of(step, warns):
    assert bool(rollback_warning(state(step, steps=6))) == warns
