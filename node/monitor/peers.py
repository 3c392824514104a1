"""The peers panel: each peer's counts from the ledger, and its condition from the live reports.

A condition, such as "slow" or "unreachable", comes with a sentence that gives its cause.
"""

from collections import Counter
from collections.abc import Collection
from statistics import median_low

from ..records import DiscardReason
from ..report.activity import Phase
from ..report.format import format_duration
from ..report.live import LiveReports, WorkerStatus
from ..report.status import PeerStatus
from ..run.protocol import Profile
from ..run.state import BY_THE_OWNER
from .moment import RunMoment, seconds_per_step
from .names import newest_profile
from .schema import Claims, Condition, PeerRow, Peers

CHEATING_REASONS = (DiscardReason.WRONG_WEIGHTS, DiscardReason.WRONG_DICE, DiscardReason.MALFORMED)

# A slow worker takes this many times as long for a group as the median worker, and this many seconds more.
SLOW_FACTOR = 3.0
SLOW_MARGIN_SECONDS = 1.0

SPARE_VERSIONS = 2
"""How many versions a worker may trail the oldest one that is leased, before it is out of date."""

# A worker with no lease is still working if it answered within this many steps' time, or this many seconds.
RECENT_ANSWER_STEPS = 2
RECENT_ANSWER_SECONDS = 10.0

# A worker is nearly always late if both this number and this share of its recent answers were late.
MIN_LATE_ANSWERS = 4
LATE_SHARE = 0.8

ANSWER_EXPLANATIONS: dict[str, str] = {
    DiscardReason.WRONG_WEIGHTS: (
        "The proof does not match the leased version: the model was quantized, altered or another version, "
        "or the hardware is faulty. This counts against the peer. `rollswarm doctor INVITE` tests a machine."
    ),
    DiscardReason.WRONG_DICE: (
        "A token was not the one that the lease's sampling seed selects: the sampler was changed, or "
        "completions were cherry-picked. This counts against the peer."
    ),
    DiscardReason.MALFORMED: (
        "The answer is missing completions, or one ends where no sampler would end it. "
        "This counts against the peer."
    ),
    DiscardReason.INCONCLUSIVE: (
        "The proof was just outside the tolerances, which rounding sometimes causes on an honest machine. "
        "This counts against the peer only if it adds up over many answers."
    ),
    DiscardReason.STALE: (
        "The answer came too late: another worker had filled the slot, or the run had changed or ended. "
        "This does not count against the peer."
    ),
    DiscardReason.DUPLICATE: "The lease had been answered already. This does not count against the peer.",
    DiscardReason.BANNED: "The peer was banned, or lost its admission, before this work was trained on.",
}
"""What each reason for not training on a worker's answer means."""

OTHER_REASON = "other"
_UNKNOWN_EXPLANATION = "A reason that this version of rollswarm does not know."
_SENDER_IGNORED = "The receiver ignores that sender from then on."
OFFER_EXPLANATIONS: dict[str, str] = {
    DiscardReason.WRONG_WEIGHTS: (
        f"The proof does not match the sender's committed weights. {_SENDER_IGNORED}"
    ),
    DiscardReason.WRONG_DICE: f"A token was not the one that the sampling seed selects. {_SENDER_IGNORED}",
    DiscardReason.MALFORMED: (
        f"The offer is not well formed, or its text does not match its tokens. {_SENDER_IGNORED}"
    ),
    DiscardReason.INCONCLUSIVE: (
        "The proof was just outside the tolerances, which rounding sometimes causes on an honest machine."
    ),
    DiscardReason.UNVERIFIED: (
        "The receiver could not run the sender's model at that version, so it could not check the proof."
    ),
    DiscardReason.WRONG_QUESTION: (
        "The sender's prompt does not contain the task that it names, or contains too much other text."
    ),
    DiscardReason.DUPLICATE: "The receiver had already seen the same completions for that task.",
    DiscardReason.UNUSABLE: "The task or the offer is too large for the receiver.",
    DiscardReason.FLAT: "The receiver gave all its completions the same reward, so it has no gradient.",
    DiscardReason.UNLIKELY: (
        "Some completions were too unlikely under the receiver's policy (share.max_surprise), "
        "and the rest had zero variance."
    ),
    OTHER_REASON: _UNKNOWN_EXPLANATION,
}
"""What each reason for not training on another learner's offer means."""

Diagnosis = tuple[Condition, str]
"""A peer's condition, and a sentence that gives its cause."""


def build_peers(moment: RunMoment, *, private: bool) -> Peers:
    """Build the peers panel. A live report may add a peer or change a condition, but never a count."""
    live_reports = moment.live_reports or LiveReports()
    classifier = PeerClassifier(moment)
    peers = moment.status.peers
    all_accepted = sum(peer.accepted for peer in peers)

    def build_row(peer: PeerStatus) -> PeerRow:
        condition, why = classifier.classify(peer)
        statuses = live_reports.workers.get(peer.id, {}).values()
        return PeerRow(
            id=peer.id,
            role=peer.role,
            condition=condition,
            why=why,
            accepted=peer.accepted,
            rejected=peer.rejected,
            share=peer.accepted / all_accepted if all_accepted else 0.0,
            banned=peer.banned,
            admitted=peer.admitted,
            voter=peer.voter,
            claims=claims_from(_find_profile(peer.id, live_reports), moment.names.get(peer.id)),
            seconds_a_group=_seconds_per_group(statuses),
            seconds_since_seen=_seconds_since_seen(peer, live_reports),
            seen_by=_trainers_in_touch(peer, live_reports),
            address=live_reports.addresses.get(peer.id) if private else None,
        )

    rows = [build_row(peer) for peer in [*peers, *_peers_not_in_ledger(peers, live_reports)]]
    fallbacks = {reason: _UNKNOWN_EXPLANATION for peer in peers for reason in peer.rejected}
    explanations = OFFER_EXPLANATIONS if moment.learner else ANSWER_EXPLANATIONS
    return Peers(peers=rows, reasons=fallbacks | explanations, left_out=live_reports.left_out)


class PeerClassifier:
    """The rules that give each peer its condition at one moment. The first rule that fits decides."""

    def __init__(self, moment: RunMoment) -> None:
        self._status = moment.status
        self._live_reports = moment.live_reports or LiveReports()
        self._late_workers = late_workers(moment)
        self._newly_credited = newly_credited_workers(moment)
        step_seconds = seconds_per_step(moment) or 0
        self._recent_answer_seconds = max(RECENT_ANSWER_STEPS * step_seconds, RECENT_ANSWER_SECONDS)
        self._max_versions_behind = max_versions_behind(moment)
        self._median_seconds = _median_seconds_per_group(self._live_reports)

    def classify(self, peer: PeerStatus) -> Diagnosis:
        """Return a peer's condition and its cause."""
        if peer.role == "learner":
            return self._classify_learner(peer)
        if peer.role == "trainer":
            return self._classify_trainer(peer)
        return self._classify_worker(peer)

    def _classify_learner(self, peer: PeerStatus) -> Diagnosis:
        live_reports = self._live_reports
        # Only our own ledger can mark a learner as dishonest, since another's status could lie about it.
        if reason := _cheating_reason(peer):
            why = f"One of its offers was rejected ({DiscardReason.label_of(reason)}), so no more are taken."
            return Condition.DISHONEST, why
        polled = live_reports.learners.get(peer.id)
        if peer.id == self._status.peers[0].id:  # The learner whose ledger this is.
            is_finished = self._status.finished
        else:
            is_finished = polled is not None and polled.status.is_done
        if is_finished:
            return Condition.IDLE, "It has finished all its steps."
        if peer.id in live_reports.silent:
            return Condition.UNREACHABLE, "It does not answer this node."
        if polled is not None:
            return Condition.WORKING, "It answers, and has steps left to take."
        if live_reports.me:
            return Condition.UNKNOWN, "It has not been polled yet."
        return Condition.UNKNOWN, "This dashboard is not connected to the trainers."

    def _classify_trainer(self, peer: PeerStatus) -> Diagnosis:
        live_reports = self._live_reports
        is_reachable = live_reports.is_reachable(peer.id)
        if self._status.finished or is_reachable is None:
            return self._unknown()
        if not is_reachable:
            nor_others = ", and no other trainer receives its heartbeats" if live_reports.reports else ""
            return Condition.UNREACHABLE, f"It does not answer this node{nor_others}."
        if any(peer.id in report.outdated for report in live_reports.reports.values()):
            why = "It cannot train with the others until it upgrades rollswarm."
            return Condition.OUT_OF_DATE, why
        if self._status.paused:
            return Condition.IDLE, "The run is paused."
        report = live_reports.reports.get(peer.id)
        if report is None and peer.id in live_reports.busy:
            return Condition.WORKING, "It answers, but too many peers are asking it for reports."
        if report is None:
            return Condition.WORKING, "The other trainers can reach it, though this node cannot."
        if not report.has_quorum:
            return Condition.IDLE, "It is waiting for a quorum of trainers."
        if report.phase is Phase.WAITING_FOR_REWARD:
            return Condition.IDLE, "It is waiting for a reward function that is down."
        if not report.is_ready and self._status.step:
            return Condition.OUT_OF_DATE, "It cannot take part in a step yet."
        if report.leads:
            return Condition.WORKING, "It is the leader of this step."
        return Condition.WORKING, "It takes part in the run's steps."

    def _classify_worker(self, peer: PeerStatus) -> Diagnosis:
        if peer.banned == BY_THE_OWNER:
            return Condition.BANNED, "The run's owner has banned it."
        if peer.banned is not None:
            reason = DiscardReason.label_of(peer.banned)
            return Condition.DISHONEST, f"The trainers banned it on the evidence of its proofs ({reason})."
        statuses = self._live_reports.workers.get(peer.id, {}).values()
        if failures := [status.failing for status in statuses if status.failing]:
            why = (
                f"One of its recent proofs failed ({DiscardReason.label_of(failures[0])}). "
                "More failures will get it banned, and accepted work will clear it."
            )
            return Condition.DISHONEST, why
        in_touch = [status for status in statuses if status.is_in_touch]
        if in_touch and not self._status.finished:
            return self._classify_connected_worker(peer, in_touch)
        return self._classify_absent_worker(peer, statuses)

    def _classify_absent_worker(self, peer: PeerStatus, statuses: Collection[WorkerStatus]) -> Diagnosis:
        """Classify a worker that no trainer is in touch with, or any worker after the run's end."""
        live_reports = self._live_reports
        reason = _cheating_reason(peer)
        if reason and not peer.accepted:
            why = f"Its proofs failed ({DiscardReason.label_of(reason)}), and none of its work was accepted."
            return Condition.DISHONEST, why
        if self._status.finished or not live_reports.reports:
            return self._unknown()
        if not statuses:
            if peer.id == live_reports.me and live_reports.profile is not None:  # It is this very node.
                return self._classify_connected_worker(peer, [])
            if peer.id in self._newly_credited:
                return Condition.WORKING, "It has just delivered rollouts."
            if live_reports.left_out:
                return Condition.UNKNOWN, "The trainers have more workers than their reports have room for."
        if silences := [status.since_heard or 0 for status in statuses if status.is_connected]:
            why = f"It is connected, but has been silent for {format_duration(min(silences))}."
            return Condition.UNREACHABLE, why
        return Condition.UNREACHABLE, "No trainer is connected to it."

    def _classify_connected_worker(self, peer: PeerStatus, statuses: list[WorkerStatus]) -> Diagnosis:
        """Classify a worker by its statuses from the trainers that are in touch with it."""
        if not any(status.is_ready for status in statuses):
            if self._status.private and not peer.admitted:
                return Condition.BANNED, "The run is private, and the owner has not admitted it."
            why = "It has not asked for work yet: it is fetching or loading the model."
            return Condition.OUT_OF_DATE, why
        has_leases = any(status.owes for status in statuses)
        if self._status.paused and not has_leases:
            return Condition.IDLE, "The run is paused."
        behind = min((status.behind for status in statuses if status.owes), default=0)
        if behind > self._max_versions_behind:
            why = f"It was {behind} versions behind when it took its lease, and must catch up to answer it."
            return Condition.OUT_OF_DATE, why
        if why := self._why_slow(peer, statuses):
            return Condition.SLOW, why
        if has_leases:
            return Condition.WORKING, "It is generating rollouts for its leases."
        answer_ages = [status.since_answer for status in statuses if status.since_answer is not None]
        if any(age < self._recent_answer_seconds for age in answer_ages):
            return Condition.WORKING, "It has just delivered rollouts, and is asking for more work."
        return Condition.IDLE, "It is asking for work, and the trainers have none for it now."

    def _why_slow(self, peer: PeerStatus, statuses: list[WorkerStatus]) -> str | None:
        """Return why a worker counts as slow, or None if it does not."""
        if any(status.is_overdue for status in statuses):
            return "It holds a lease that is overdue. It is not penalized for that."
        seconds = _seconds_per_group(statuses)
        median = self._median_seconds
        if seconds is not None and seconds > max(SLOW_FACTOR * median, median + SLOW_MARGIN_SECONDS):
            return (
                f"It takes {seconds:.1f} s per lease and the median worker takes {median:.1f} s, "
                "so it gets fewer leases."
            )
        if peer.id in self._late_workers:
            late, total = self._late_workers[peer.id]
            return f"{late} of its last {total} answers came late, when they were no longer needed."
        return None

    def _unknown(self) -> Diagnosis:
        if self._status.finished:
            return Condition.UNKNOWN, "The run has ended."
        return Condition.UNKNOWN, "This node has no report from any trainer."


def max_versions_behind(moment: RunMoment) -> int:
    """Return by how many versions a worker may trail the newest, before it is out of date."""
    return moment.recipe.training.max_lag + SPARE_VERSIONS


def late_workers(moment: RunMoment) -> dict[str, tuple[int, int]]:
    """Map each worker that is nearly always late to its recent late and total answers, the worst first."""
    late = Counter[str]()
    total = Counter[str]()
    for commit in moment.recent:
        for contribution in commit.contributions:
            late[contribution.peer] += contribution.rejected.get(DiscardReason.STALE, 0)
            total[contribution.peer] += contribution.accepted + sum(contribution.rejected.values())
    return {
        peer: (count, total[peer])
        for peer, count in late.most_common()
        if count >= max(MIN_LATE_ANSWERS, LATE_SHARE * total[peer])
    }


def newly_credited_workers(moment: RunMoment) -> set[str]:
    """Return the workers of the steps that are newer than every trainer's report."""
    reported_step = max((report.step for report in moment.trainer_reports), default=moment.status.step)
    newer = [commit for commit in moment.recent if commit.step > reported_step]
    return {contribution.peer for commit in newer for contribution in commit.contributions}


def claims_from(profile: Profile | None, name: str | None) -> Claims:
    """Convert what a peer says about itself to the form that the API gives. `name` is its last known one."""
    if profile is None:
        return Claims(name=name)
    return Claims(
        name=name,
        version=profile.version,
        policy_hash=profile.policy_hash.hex() if profile.policy_hash else None,
        device=profile.device,
        software=profile.software,
    )


def _cheating_reason(peer: PeerStatus) -> DiscardReason | None:
    """Return the first of `CHEATING_REASONS` for which the ledger has rejected a peer's work, if any."""
    return next((reason for reason in CHEATING_REASONS if peer.rejected.get(reason)), None)


def _seconds_per_group(statuses: Collection[WorkerStatus]) -> float | None:
    """Return a worker's best time for a group. If it serves several trainers, it seems slower to each."""
    times = (status.seconds_a_group for status in statuses if status.seconds_a_group is not None)
    return min(times, default=None)


def _median_seconds_per_group(live_reports: LiveReports) -> float:
    """Return the median time for a group among workers that are in touch and fail no proofs, or else 0."""
    times: list[float] = []
    for by_trainer in live_reports.workers.values():
        healthy = [status for status in by_trainer.values() if status.is_in_touch and not status.failing]
        if (seconds := _seconds_per_group(healthy)) is not None:
            times.append(seconds)
    return median_low(times) if times else 0.0


def _peers_not_in_ledger(peers: list[PeerStatus], live_reports: LiveReports) -> list[PeerStatus]:
    """List the workers and learners that only live reports know of, with counts of zero."""
    in_ledger = {peer.id for peer in peers}
    workers = list(live_reports.workers)
    if live_reports.me and live_reports.profile and live_reports.me not in live_reports.workers:
        workers.append(live_reports.me)
    return [
        *(PeerStatus(peer, "worker", 0, {}) for peer in workers if peer not in in_ledger),
        *(PeerStatus(peer, "learner", 0, {}) for peer in live_reports.learners if peer not in in_ledger),
    ]


def _seconds_since_seen(peer: PeerStatus, live_reports: LiveReports) -> float | None:
    if peer.role == "trainer":
        return 0.0 if live_reports.is_reachable(peer.id) else None
    if peer.id in live_reports.learners:
        return live_reports.learners[peer.id].age
    statuses = live_reports.workers.get(peer.id, {}).values()
    return min((status.since_heard for status in statuses if status.since_heard is not None), default=None)


def _trainers_in_touch(peer: PeerStatus, live_reports: LiveReports) -> list[str]:
    if peer.role == "trainer":
        return live_reports.trainers_in_touch_with(peer.id)
    return [
        trainer for trainer, status in live_reports.workers.get(peer.id, {}).items() if status.is_in_touch
    ]


def _find_profile(peer: str, live_reports: LiveReports) -> Profile | None:
    """Return a peer's profile: from the peer itself if possible, and else from its trainers."""
    if peer in live_reports.learners:
        return live_reports.learners[peer].status.profile
    if peer in live_reports.reports:
        return live_reports.reports[peer].profile
    if peer == live_reports.me and live_reports.profile is not None:
        return live_reports.profile
    if peer in live_reports.workers:
        return newest_profile(live_reports.workers[peer].values())
    return None
