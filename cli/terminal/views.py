"""A run's state as rich renderables. Untrusted strings go in through `plain`, so none is read as markup."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ...node.peer.connection_text import describe_connection
from ...node.records import REJECTIONS, DiscardReason
from ...node.report.about import about_lines
from ...node.report.activity import Activity, ActivityState
from ...node.report.compute_use import ComputeUse
from ...node.report.format import (
    describe_episodes,
    describe_news,
    describe_source,
    describe_step,
    format_duration,
    format_progress,
    format_seconds,
    printable,
)
from ...node.report.status import PeerStatus, Status, Step
from ...node.run.resources import format_size
from ...node.run.state import BY_THE_OWNER, ROLLED_BACK_TO
from ...swarm.identity import short_id
from ..options import Steps

_LIVE_PEERS = 8
_LIVE_SOURCES = 4
"""The live view has one line for the task sources, which holds about this many."""
_BAR_WIDTH = 24
_FULL_TABLE_WIDTH = 110
"""The columns that the table of peers needs in order to be readable with whole peer ids."""


def plain(text: str, style: str = "") -> Text:
    """Wrap untrusted text for the terminal, with no markup and with its control characters escaped."""
    return Text(printable(text), style)


def about_block(name: str | None, description: str | None) -> list[Text]:
    """Build the lines that quote a run's name and description, and a blank one. Empty if it has neither."""
    lines = about_lines(name, description)
    return [plain(line) for line in (*lines, "")] if lines else []


def step_line(step: Step, status: Status | None) -> Text:
    """Build the line that shows a committed step and its metrics."""
    title, metrics = describe_news(step, status) or describe_step(step, status)
    return Text.assemble((title, "bold"), "  ", metrics)


def activity_line(state: ActivityState) -> str:
    """Describe what the node is doing and how far it has got, as in "downloading: 5 MB of 269 MB"."""
    if not state.total:
        return state.text
    if state.unit == "bytes":
        return f"{state.text}: {format_size(state.done)} of {format_size(state.total)}"
    if state.unit == "%":
        return f"{state.text}: {state.done / state.total:.0%}"
    return f"{state.text}: {state.done} of {state.total}"


def peers_table(
    status: Status, activity: Activity, *, limit: int | None = None, full_ids: bool = False
) -> Table:
    """Build the table of each peer's groups. It shows at most `limit` peers.

    Only groups whose proofs failed are "rejected". Any others that were not trained on are "discarded".
    """
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column("peer", no_wrap=True)
    table.add_column("role")
    table.add_column("accepted", justify="right")
    table.add_column("rejected")
    table.add_column("discarded")
    peers = _in_display_order(status.peers, activity)
    for peer in peers[:limit]:
        rejected, discarded = _describe_unused_groups(peer)
        table.add_row(
            plain(peer.id if full_ids else short_id(peer.id)),
            plain(_describe_role(peer, activity)),
            plain(_describe_accepted(peer)),
            plain(rejected, "yellow"),
            plain(discarded, "dim"),
        )
    if limit is not None and len(peers) > limit:
        table.add_row("", plain(f"and {len(peers) - limit} more", "dim"))
    return table


@dataclass(frozen=True)
class _PeersWithFullIds:
    """Every peer with its whole id: a table, or two lines for each peer if the terminal is too narrow."""

    status: Status
    activity: Activity

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if options.max_width >= _FULL_TABLE_WIDTH:
            yield peers_table(self.status, self.activity, full_ids=True)
            return
        for peer in _in_display_order(self.status.peers, self.activity):
            line = plain(f"  {_describe_role(peer, self.activity)}")
            if accepted := _describe_accepted(peer):
                line += plain(f"  accepted: {accepted}")
            rejected, discarded = _describe_unused_groups(peer)
            if rejected:
                line += plain(f"  rejected: {rejected}", "yellow")
            if discarded:
                line += plain(f"  discarded: {discarded}", "dim")
            yield plain(peer.id)
            yield line


def _in_display_order(peers: list[PeerStatus], activity: Activity) -> list[PeerStatus]:
    """Put the trainers first, and this node first among its kind."""
    return sorted(peers, key=lambda peer: (peer.role != "trainer", peer.id != activity.me))


def _describe_role(peer: PeerStatus, activity: Activity) -> str:
    role = "joining trainer" if peer.role == "trainer" and not peer.voter else peer.role
    label = "this node" if peer.id == activity.me else activity.labels.get(peer.id)
    if label:
        role += f" ({label})"
    if peer.banned:
        role += ", banned by the owner" if peer.banned == BY_THE_OWNER else ", banned"
    return role


def _describe_accepted(peer: PeerStatus) -> str:
    """Return the number of accepted groups, or nothing for a trainer that has generated none."""
    return "" if peer.role == "trainer" and not peer.accepted else str(peer.accepted)


def _describe_unused_groups(peer: PeerStatus) -> tuple[str, str]:
    """Describe a peer's rejected groups and its discarded ones, as in ("3 wrong weights", "2 late")."""
    rejected = []
    discarded = []
    for reason, count in peer.rejected.items():
        phrases = rejected if reason in REJECTIONS else discarded
        phrases.append(f"{count} {DiscardReason.label_of(reason)}")
    return ", ".join(rejected), ", ".join(discarded)


def sources_line(status: Status, limit: int | None = None) -> Text:
    """Build the line that lists at most `limit` task sources, the largest share first."""
    ranked = sorted(status.sources, key=lambda source: -source.share)
    parts = [describe_source(source) for source in ranked[:limit]]
    if len(ranked) > len(parts):
        parts.append(f"and {len(ranked) - len(parts)} more")
    return plain(", ".join(parts))


def status_view(status: Status, activity: Activity) -> RenderableType:
    """Build the view of `rollswarm status`, which a node also prints when its run ends."""
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="dim")
    facts.add_column(overflow="fold")
    facts.add_row("run", status.run_id)
    facts.add_row("model", plain(status.model))
    if status.mode == "share":
        facts.add_row("learner", f"{status.peers[0].id}; every metric here is this learner's own")
        if status.accept == "verified":
            facts.add_row("shared groups", plain("used only once their proofs are verified"))
        else:
            facts.add_row("shared groups", plain('UNVERIFIED: accept = "signed" checks no proof', "yellow"))
    facts.add_row("step", _describe_progress(status))
    if ROLLED_BACK_TO in status.metrics:
        facts.add_row("weights", f"those of step {status.metrics[ROLLED_BACK_TO]}, by the owner's rollback")
    if status.abandoned_steps:
        facts.add_row("abandoned", f"step {Steps.of(status.abandoned_steps)}, by the owner's recovery")
    if status.connection:
        facts.add_row("network", plain(describe_connection(status.connection)))
    if status.stopped:
        facts.add_row("stopped", plain(status.stopped, "yellow"))
    for notice in status.notices:
        facts.add_row("blocked", plain(notice, "yellow"))
    facts.add_row("policy", status.policy_hash)
    if "reward" in status.metrics:
        facts.add_row("reward", f"{status.metrics['reward']:.3f}")
    if evaluation := status.evaluation:
        when = "" if evaluation["step"] == status.step else f" at step {evaluation['step']}"
        facts.add_row("held out", f"{evaluation['eval_reward']:.3f}{when}")
    if episodes := describe_episodes(status.metrics):
        finished = status.metrics.get("episodes/finished", 0)
        count = status.metrics.get("episodes/count", 0)
        facts.add_row("episodes", ", ".join([f"{finished} of {count} finished", *episodes]))
    if status.sources:
        facts.add_row("sources", sources_line(status))
    if status.compute and status.compute.step_seconds:
        for title, text in _describe_compute(status.compute):
            facts.add_row(title, plain(text))
    return Group(
        *about_block(status.name, status.description), facts, "", _PeersWithFullIds(status, activity)
    )


def _describe_compute(use: ComputeUse) -> Iterator[tuple[str, str]]:
    """Yield the titles and texts of the rows that say where a step's time goes, and what limits it."""
    shares = ", ".join(
        f"{name} {seconds / use.step_seconds:.0%}" for name, seconds in _longest_first(use.phases)
    )
    yield "step time", f"{format_seconds(use.step_seconds)} (mean of {use.steps}): {shares}"
    if overlapping := _longest_first(use.overlapping):
        yield "meanwhile", ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in overlapping)
    if use.generating_seconds is not None:
        generating = f"about {format_seconds(use.generating_seconds)} a step on {use.workers} worker(s)"
        share = f"{use.generating_share:.0%} of the run's compute"
        yield "generating", f"{generating}, {share}; they are idle {use.worker_idle_share:.0%} of the time"
    yield "speed", use.advice


def _longest_first(timers: Mapping[str, float]) -> list[tuple[str, float]]:
    """List the timers that ran, each by its name in words."""
    ranked = sorted(timers.items(), key=lambda timer: -timer[1])
    return [(name.replace("_", " "), seconds) for name, seconds in ranked if seconds]


def _describe_progress(status: Status) -> str:
    parts = [format_progress(status.step, status.steps)]
    if status.finished:
        parts.append("ended")
    if status.paused:
        parts.append("paused by the owner")
    if status.private:
        parts.append("private")
    return ", ".join(parts)


def live_view(activity: Activity) -> RenderableType:
    """Build the view at the bottom of a running node's terminal: the peers, and two progress bars."""
    state = activity.now
    status = activity.status
    bars = Table.grid(padding=(0, 1))
    bars.add_column(min_width=_BAR_WIDTH)
    if status is not None:
        caption = plain(f"{format_progress(status.step, status.steps)} steps")
        if activity.connection:
            caption += plain(f"  network: {activity.connection}", "dim")
        if status.accept == "signed":
            caption += plain("  shared groups are unverified", "yellow")
        bars.add_row(ProgressBar(status.steps, status.step, _BAR_WIDTH), caption)
    elapsed = Text(f"  {format_duration(time.monotonic() - state.since)}", "dim")
    bars.add_row(ProgressBar(state.total, state.done, _BAR_WIDTH), plain(activity_line(state)) + elapsed)
    if status is None:
        return bars
    sources = [plain("sources: ", "dim") + sources_line(status, _LIVE_SOURCES)] if status.sources else []
    return Group("", peers_table(status, activity, limit=_LIVE_PEERS), "", *sources, bars)
