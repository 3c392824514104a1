"""The panel of a share run's learners, and the groups that flow between them.

It combines one learner's ledger with the statuses that the other learners report about themselves.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..report.live import MAX_LEARNERS, LearnerStatus, LiveReports
from ..report.status import PeerStatus, Status
from ..report.totals import Totals
from .moment import RunMoment
from .peers import OFFER_EXPLANATIONS, OTHER_REASON, PeerClassifier, claims_from
from .schema import Flow, LearnerRow, Learners


def build_learners(moment: RunMoment, totals: Totals) -> Learners:
    """Build the learners panel, which is empty for a joint run.

    No status can change what the ledger says about its own learner, or about the groups that it took.
    """
    watched = moment.learner
    if watched is None:
        return Learners(learners=[], flows=[], left_out=0, reasons={})
    polled = (moment.live_reports or LiveReports()).learners
    classifier = PeerClassifier(moment)
    in_ledger = {peer.id: peer for peer in moment.status.peers}
    # What each other learner says that it took: by receiver, and then by sender.
    reported = {
        receiver: {sender.peer: sender for sender in learner.status.senders}
        for receiver, learner in sorted(polled.items())
        if receiver != watched
    }
    only_named = (sender for senders in reported.values() for sender in senders)
    everyone = list(dict.fromkeys([watched, *reported, *in_ledger, *only_named]))
    shown = set(everyone[:MAX_LEARNERS])

    def build_row(peer: str) -> LearnerRow:
        condition, why = classifier.classify(in_ledger.get(peer) or PeerStatus(peer, "learner", 0, {}))
        learner = polled.get(peer)
        if peer == watched:
            progress = _progress_from_ledger(moment.status, totals)
        else:
            progress = _reported_progress(learner.status) if learner else {}
        return LearnerRow(
            id=peer,
            condition=condition,
            why=why,
            claims=claims_from(learner.status.profile if learner else None, moment.names.get(peer)),
            seconds_since_seen=learner.age if learner else None,
            is_from_ledger=peer == watched,
            **progress,
        )

    flows = [
        Flow(taker=receiver, sender=sender, taken=counts.accepted, refused=_known_reasons(counts.rejected))
        for receiver, senders in [(watched, in_ledger), *reported.items()]
        for sender, counts in senders.items()
        if receiver != sender
        and {receiver, sender} <= shown
        and (counts.accepted or any(counts.rejected.values()))
    ]
    return Learners(
        learners=[build_row(peer) for peer in [watched, *sorted(shown - {watched})]],
        flows=flows,
        left_out=len(everyone) - len(shown),
        reasons=OFFER_EXPLANATIONS,
    )


def _progress_from_ledger(status: Status, totals: Totals) -> dict[str, Any]:
    """Return the optional fields of the watched learner's `LearnerRow`."""
    return {
        "model": status.model,
        "accept": status.accept,
        "step": status.step,
        "steps": status.steps,
        "finished": status.finished,
        "reward": totals.reward,
        "eval_reward": totals.eval_reward,
    }


def _reported_progress(status: LearnerStatus) -> dict[str, Any]:
    """Return the optional fields of another learner's `LearnerRow`."""
    fields = status.model_dump(include={"model", "accept", "step", "steps", "reward", "eval_reward"})
    return fields | {"finished": status.is_done}


def _known_reasons(discards: Mapping[str, int]) -> dict[str, int]:
    """Drop zero counts, and merge unknown reasons into one, since a status could make up any number."""
    counts = Counter[str]()
    for reason, count in discards.items():
        counts[reason if reason in OFFER_EXPLANATIONS else OTHER_REASON] += count
    return {reason: count for reason, count in counts.items() if count > 0}
