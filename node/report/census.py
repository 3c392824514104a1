"""Every peer of a run: its counts from the ledger, and its condition from the trainers' reports."""

from ..records import Refusal
from ..run.profile import Profile
from .conditions import Conditions, freshest, seconds_a_group
from .panels import Claims, PeerRow, Peers
from .scene import Scene
from .sightings import Sightings
from .status import Peer

REASONS: dict[str, str] = {
    Refusal.WRONG_WEIGHTS: (
        "The proof does not match the leased version: the model was quantized, altered or another version, "
        "or the hardware errs. This counts against the peer. `rollswarm doctor INVITE` tests a machine."
    ),
    Refusal.WRONG_DICE: (
        "A token was not the one that the lease's dice draw: the sampler was changed, or answers were "
        "picked. This counts against the peer."
    ),
    Refusal.MALFORMED: (
        "The answer lacks rows, or a completion ends where no sampler would end it. "
        "This counts against the peer."
    ),
    Refusal.INCONCLUSIVE: (
        "The proof was just outside the tolerances, as honest arithmetic is now and then. "
        "This counts against the peer only if it adds up over many groups."
    ),
    Refusal.STALE: (
        "The answer came too late: another worker had filled the slot, or the run had changed or ended. "
        "This is not held against the peer."
    ),
    Refusal.DUPLICATE: "The lease had been answered already. This is not held against the peer.",
    Refusal.BANNED: "The peer was banned, or lost its admission, before this work was trained on.",
}
_STRANGE_REASON = "A reason that this version of rollswarm does not know."
OTHER = "other"
_SHUNS = "The taker hears no more from that sender."
OFFER_REASONS: dict[str, str] = {
    Refusal.WRONG_WEIGHTS: f"The proof does not match the sender's committed weights. {_SHUNS}",
    Refusal.WRONG_DICE: f"A token was not the one that the run's dice draw. {_SHUNS}",
    Refusal.MALFORMED: f"The offer is not well formed, or its text is not what its tokens spell. {_SHUNS}",
    Refusal.INCONCLUSIVE: "The proof was just outside the tolerances, as honest arithmetic is now and then.",
    Refusal.UNVERIFIED: "The taker could not run the sender's model at that version, to check the proof.",
    Refusal.WRONG_QUESTION: "The sender's prompt does not hold the task that it names, or holds much else.",
    Refusal.DUPLICATE: "The taker had seen the same replies to that task already.",
    Refusal.UNUSABLE: "The task does not fit the taker's model.",
    Refusal.FLAT: "By the taker's own scoring all its rewards were equal, so it had nothing to teach.",
    Refusal.UNLIKELY: "The taker's own model would hardly have written the replies that it had to teach.",
    OTHER: _STRANGE_REASON,
}


def census(scene: Scene, *, private: bool) -> Peers:
    """A report may add a peer and change a condition, but never a count."""
    sightings, conditions, peers = scene.sightings or Sightings(), Conditions(scene), scene.status.peers
    in_ledger, total = {each.id for each in peers}, sum(each.accepted for each in peers)
    live = [*sightings.workers, *([sightings.me] if sightings.me and sightings.profile else [])]
    newcomers = [Peer(each, "worker", 0, {}) for each in dict.fromkeys(live) if each not in in_ledger]
    newcomers += [Peer(each, "learner", 0, {}) for each in sightings.learners if each not in in_ledger]

    def row(peer: Peer) -> PeerRow:
        condition, why = conditions.of(peer)
        seen = sightings.workers.get(peer.id, {})
        silences = [each.since_heard for each in seen.values() if each.since_heard is not None]
        seen_by = [trainer for trainer, each in seen.items() if each.is_in_touch]
        if peer.role == "trainer":
            silences, seen_by = [0.0] if sightings.is_reachable(peer.id) else [], sightings.hearing(peer.id)
        elif peer.id in sightings.learners:
            silences = [sightings.learners[peer.id].age]
        return PeerRow(
            id=peer.id,
            role=peer.role,
            condition=condition,
            why=why,
            accepted=peer.accepted,
            rejected=peer.rejected,
            share=peer.accepted / total if total else 0.0,
            banned=peer.banned,
            admitted=peer.admitted,
            voter=peer.voter,
            claims=claims_of(_profile_of(peer.id, sightings)),
            seconds_a_group=seconds_a_group(seen.values()),
            seconds_since_seen=min(silences, default=None),
            seen_by=seen_by,
            address=sightings.addresses.get(peer.id) if private else None,
        )

    given = {reason: _STRANGE_REASON for each in peers for reason in each.rejected}
    reasons = given | (OFFER_REASONS if scene.learner else REASONS)
    return Peers(peers=[*map(row, peers), *map(row, newcomers)], reasons=reasons)


def _profile_of(peer: str, sightings: Sightings) -> Profile | None:
    if peer in sightings.learners:
        return sightings.learners[peer].card.profile
    if peer in sightings.reports:
        return sightings.reports[peer].profile
    if peer == sightings.me and sightings.profile is not None:
        return sightings.profile
    return freshest(sightings.workers[peer].values()).profile if peer in sightings.workers else None


def claims_of(profile: Profile | None) -> Claims:
    if profile is None:
        return Claims()
    return Claims(
        name=profile.name,
        version=profile.version,
        policy_hash=profile.policy_hash.hex() if profile.policy_hash else None,
        device=profile.device,
        software=profile.software,
    )
