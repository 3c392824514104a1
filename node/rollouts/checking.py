"""From a worker's answer to rollouts that may be learned from, or to the reason why not."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...verify import Evidence, Outcome, Tolerance, flaw, judge
from ..policy.packing import Packer
from ..recipe import Verification
from ..records import (
    Completion,
    Exhibit,
    Group,
    Job,
    Lease,
    Refusal,
    Rollout,
    Trace,
    Turn,
    pack_halves,
    unpack_ids,
)
from .hearing import Hearing


@dataclass(frozen=True)
class Finding:
    """The verdict on a whole answer: that of its worst completion."""

    refusal: Refusal | None
    detail: str = ""
    evidence: tuple[Evidence, ...] = ()
    """For each completion that was examined; none if the answer was malformed."""
    rollouts: tuple[Rollout, ...] = ()
    """Only if it was accepted."""

    @property
    def rejected(self) -> bool:
        return self.refusal not in (None, Refusal.INCONCLUSIVE)

    @property
    def traces(self) -> tuple[Trace, ...]:
        return tuple(
            Trace(errors=pack_halves(each.errors), leads=pack_halves(each.leads)) for each in self.evidence
        )

    def group(self, lease: Lease, exhibit: Exhibit) -> Group:
        assert self.refusal is None, "nothing unverified is learned"
        turn = Turn(
            lease=exhibit.lease,
            answer=exhibit.answer,
            traces=self.traces,
            logit_error=max(each.logit_error for each in self.evidence),
            least_lead=min(each.least_lead for each in self.evidence),
        )
        return Group(
            slot=lease.slot, temperature=lease.job.temperature, turns=(turn,), rollouts=self.rollouts
        )


def tolerance_of(verification: Verification) -> Tolerance:
    return Tolerance(**verification.bounds)


def screen(job: Job, completions: Sequence[Completion], vocabulary: int) -> Finding | None:
    """All that can be said against an answer without the model."""
    if len(completions) != len(job.rows):
        return Finding(Refusal.MALFORMED, f"{len(completions)} completions for {len(job.rows)} rows")
    for row, completion in zip(job.rows, completions, strict=True):
        tokens = () if len(completion.tokens) % 4 else unpack_ids(completion.tokens)
        if why := flaw(
            tokens, completion.proof, limit=row.limit, stop_ids=job.stop_ids, vocabulary=vocabulary
        ):
            return Finding(Refusal.MALFORMED, f"sample {row.sample}: {why}")
    return None


def observe(packer: Packer, job: Job, completions: Sequence[Completion]) -> list[tuple[Evidence, Rollout]]:
    """The teacher-forced pass over a screened answer, by a packer whose policy is the leased version.

    A group is run alone, so its log-probabilities do not depend on what else had arrived.
    """
    return Hearing([(job, completions)]).finish(packer)[0]


def check(packer: Packer, job: Job, completions: Sequence[Completion], tolerance: Tolerance) -> Finding:
    malformed = screen(job, completions, packer.policy.vocabulary)
    return malformed or find(observe(packer, job, completions), tolerance)


def is_rejected(evidence: Sequence[Evidence], tolerance: Tolerance) -> bool:
    return any(judge(completion, tolerance).outcome is Outcome.REJECT for completion in evidence)


def find(observed: Sequence[tuple[Evidence, Rollout]], tolerance: Tolerance) -> Finding:
    evidence, rollouts = zip(*observed, strict=True)
    worst = max(
        (judge(each, tolerance) for each in evidence), key=lambda each: list(Outcome).index(each.outcome)
    )
    if worst.reason is None:
        return Finding(None, evidence=evidence, rollouts=rollouts)
    refusal = Refusal(worst.reason.value) if worst.outcome is Outcome.REJECT else Refusal.INCONCLUSIVE
    detail = f"mean logit error {worst.evidence.logit_error:.2g}, least lead {worst.evidence.least_lead:.2g}"
    return Finding(refusal, detail, evidence)
