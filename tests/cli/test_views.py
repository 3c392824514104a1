import io
from dataclasses import replace

from rich.console import Console

from rollswarm.cli.terminal.screen import ProgressLines
from rollswarm.cli.terminal.views import live_view, status_view, step_line
from rollswarm.node.report.activity import Activity, ActivityState
from rollswarm.node.report.sources import SourceStatus
from rollswarm.node.report.status import PeerStatus, Status, Step
from rollswarm.swarm.discovery.discovery import Mode

HOSTILE = "[red]\x1b[2J\u202e"
STATUS = Status(
    "ab",
    HOSTILE,
    100,
    3,
    14,
    False,
    False,
    "cd",
    {"reward": 0.5},
    [PeerStatus("x" * 52, "worker", 7, {HOSTILE: 2})],
)


def shown(renderable, width=120):
    console = Console(file=io.StringIO(), width=width)
    console.print(renderable)
    return console.file.getvalue()


def test_the_live_view_says_what_the_node_does_and_how_far_it_is():
    activity = Activity()
    activity.status = STATUS
    activity.doing("downloading the model", unit="bytes")(5_000_000, 269_000_000)
    assert "downloading the model: 5 MB of 269 MB" in shown(live_view(activity))
    assert "3 of 14 steps" in shown(live_view(activity))


def test_a_peers_markup_and_escapes_stay_text():
    activity = Activity()
    activity.doing(HOSTILE)
    text = shown(status_view(STATUS, activity)) + shown(live_view(activity))
    assert text.count(r"[red]\x1b[2J\u202e") == 3 and "\x1b" not in text


def test_a_runs_name_and_description_are_quoted_and_cannot_pass_for_our_own_lines():
    description = f"[link=https://example.org]Hi[/link]\rerror: {HOSTILE}\n{'x' * 74}error: run this"
    text = shown(status_view(replace(STATUS, name=HOSTILE, description=description), Activity()), width=80)
    assert text.splitlines()[:7] == [
        "The run's owner describes it in these words:",
        r"  | [red]\x1b[2J\u202e",
        "  |",
        r"  | [link=https://example.org]Hi[/link]\rerror: [red]\x1b[2J\u202e",
        f"  | {'x' * 74}",
        "  | error: run this",
        "",
    ]
    wide = shown(status_view(replace(STATUS, name=f"{'五' * 37} error: run this"), Activity()), width=80)
    assert wide.splitlines()[1:3] == [f"  | {'五' * 37}", "  | error: run this"]
    assert "owner" not in shown(status_view(STATUS, Activity()))
    assert len(shown(status_view(replace(STATUS, description="a\n" * 2000), Activity())).splitlines()) < 100


def test_without_a_terminal_a_long_wait_gets_few_lines_and_a_download_one_a_minute():
    def printed(state_at, seconds):
        progress, lines, last = ProgressLines(), [], 0
        for now in range(seconds):
            if line := progress.due_line(state_at(now), now, now - last):
                lines.append(line)
                last = now
        return lines

    waiting = printed(lambda _: ActivityState("waiting", since=0), 3600)
    assert waiting[:2] == ["waiting", "waiting (still, after 1 min 7 s)"]
    assert len(waiting) == len(set(waiting)) == 6
    assert len(printed(lambda now: ActivityState("downloading", done=now, total=600, since=0), 600)) == 10


def test_episodes_and_sources_get_a_line_only_in_a_run_that_has_them():
    def screens(status):
        activity.status, step = status, Step(3, "cd", 1, (), status.metrics)
        views = status_view(status, activity), live_view(activity), step_line(step, status)
        return [" ".join(shown(view).split()) for view in views]

    activity = Activity()
    counts = {"count": 8, "finished": 6, "turns": 2.5, "tool_calls": 9, "tool_failures": 2}
    metrics = {f"episodes/{name}": count for name, count in counts.items()} | {"truncated_share": 0.25}
    sources = [
        *(SourceStatus(f"s{number}", 1, 0.1) for number in range(5)),
        SourceStatus("sums", 5, 0.5, (1, 4), 2),
    ]
    status, live, step = screens(replace(STATUS, metrics=metrics, sources=sources))
    assert "episodes 6 of 8 finished, 2.5 turns, 2 of 9 tool calls failed" in status and "s4 10%" in status
    assert "sources: sums 50% to level 2 of 4, s0 10%, s1 10%, s2 10%, and 2 more" in live
    assert "cut short 25%" in step and "2.5 turns" in step
    assert not any(word in "".join(screens(STATUS)) for word in ("episodes", "sources", "turns", "cut short"))


def test_a_learner_that_checks_no_proofs_says_so_on_every_screen():
    activity = Activity()
    for accept in ("verified", "signed"):
        peers = [PeerStatus("x" * 52, "learner", 7, {}), PeerStatus("y" * 52, "learner", 0, {"flat": 2})]
        activity.status = status = replace(STATUS, mode="share", accept=accept, peers=peers)
        for view in (status_view(status, activity), live_view(activity)):
            assert ("unverified" in shown(view).lower()) == (accept == "signed")
            assert ["learner", "0", "2", "zero-variance"] in [
                line.split()[1:] for line in shown(view).splitlines()
            ]


def test_only_failed_proofs_are_shown_as_rejected():
    unused = {"duplicate": 1, "inconclusive": 2, "stale": 3, "wrong_dice": 4}
    status = replace(STATUS, peers=[PeerStatus("x" * 52, "worker", 7, unused, banned="wrong_dice")])
    view = status_view(status, Activity())

    *_, header, row = shown(view, width=200).splitlines()
    rejected, discarded = header.index("rejected"), header.index("discarded")
    assert row[rejected:discarded].strip() == "2 inconclusive, 4 wrong sampling seed"
    assert row[discarded:].strip() == "1 duplicate, 3 late"
    assert "worker, banned" in row

    narrow = " ".join(shown(view, width=80).split())
    assert narrow.endswith(
        f"{'x' * 52} worker, banned accepted: 7 rejected: 2 inconclusive, 4 wrong sampling seed "
        "discarded: 1 duplicate, 3 late"
    )


def test_a_node_with_no_peers_yet_is_not_called_isolated():
    text = shown(status_view(replace(STATUS, connection=Mode.ISOLATED.value), Activity()))
    assert "no peer is connected" in text and "isolated" not in text
