"""Where a trainer verifies rollouts: each answer gets a verdict, and a proven cheat gets a ban.

`Verifier.verify` is the entry. The forward pass and the checks are in `rollouts.verification`.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...swarm.identity import Identity, short_id
from ...verify import Tolerance
from ..errors import NodeError
from ..inference.packing import Packer
from ..optim.one_pass import OnePassGradient
from ..policy.compute import Compute
from ..policy.versions import Versions
from ..records import Answer, Ban, BanEvidence, DiscardReason, Group, Job, Lease, SignedAnswer
from ..rollouts.calibration import generate_honestly, honest_drift
from ..rollouts.drift import DEAD_BAND
from ..rollouts.lease_table import LeaseTable, PendingAnswer
from ..rollouts.reputation import Reputation
from ..rollouts.verification import (
    GroupVerdict,
    VerificationPass,
    check_form,
    decide_verdict,
    is_rejected,
    tolerance_of,
    verify_answer,
)
from ..run.folder import Run

MANY_BANS = 1024
"""Beyond this, a key with no accepted work is only backed off: keys are free, and bans stay in the ledger."""
_NEAR_THE_LIMIT = 0.85
"""The share of the usual error beyond which a worker's errors call for a measurement of the drift."""
_JOBS_TO_REGENERATE = 3
_UNBOUNDED = Tolerance(logit_error=math.inf, margin=math.inf)
"""For our own rollouts, which are honest whatever their errors."""


@dataclass
class Verifier:
    """Checks workers' answers against the policy version that their leases name."""

    run: Run
    identity: Identity
    lease_table: LeaseTable
    versions: Versions
    packer: Packer
    compute: Compute
    clock: Callable[[], float]
    warn: Callable[[str], None]
    _suspects_drift: bool = False

    async def verify(
        self, answer: PendingAnswer, gradient: OnePassGradient | None = None, reserve: float = 0.0
    ) -> Ban | None:
        """Verify one answer with a forward pass. Returns a ban if that proved its worker a cheat.

        With `gradient`, that keeps the pass for training, if the answer is accepted and can fill its slot.
        `reserve` is as in `OnePassGradient.forward`.
        """
        started = self.clock()
        lease = answer.record.lease
        was_trusted = answer.record.is_trusted
        tolerance = tolerance_of(self.run.state.verification)
        is_turn = lease.job.may_continue
        if not (self.lease_table.is_in_step(lease) if is_turn else self.lease_table.is_open(lease)):
            gradient = None
        verdict = check_form(lease.job, answer.completions, self.packer.policy.vocab_size)
        if verdict is None:
            compute = self.compute.urgently if is_turn else self.compute
            verdict = await compute(self._check_proofs, answer, tolerance, gradient, reserve)
        if verdict.rejected and verdict.evidence and self._should_regenerate(answer.worker, tolerance):
            own_tolerance = await self._tolerance_from_own_rollouts([lease.job], lease.slot.version)
            if not is_rejected(verdict.evidence, own_tolerance):
                verdict = replace(verdict, discard_reason=DiscardReason.INCONCLUSIVE)
                tolerance = own_tolerance
        ban = await self._record_verdict(answer, verdict, tolerance)
        if verdict.discard_reason is DiscardReason.INCONCLUSIVE or not was_trusted:
            self.lease_table.charge_untrusted_time(self.clock() - started, self.clock())
        return ban

    async def _record_verdict(
        self, answer: PendingAnswer, verdict: GroupVerdict, tolerance: Tolerance
    ) -> Ban | None:
        """Fill or free the answer's slot, and update its worker's reputation. Returns a ban if one is due."""
        table = self.lease_table
        lease = answer.record.lease
        table.apply_verdict(answer, verdict, tolerance, self.clock())
        if verdict.discard_reason is not None:
            self.warn(
                f"Rejected a group of step {lease.slot.step} from {short_id(lease.worker)}: "
                f"{verdict.discard_reason.label} ({verdict.detail})."
            )
        is_near_the_limit = self._is_near_the_limit(lease.worker, tolerance)
        if is_near_the_limit or verdict.discard_reason is DiscardReason.INCONCLUSIVE:
            self._suspects_drift = True
        if verdict.discard_reason is not None and verdict.evidence and table.is_disputed(lease, self.clock()):
            table.fill(lease, await self.compute(self._generate_ourselves, lease))
        return await self._ban_if_proven(lease, verdict)

    def take_drift_request(self) -> bool:
        """Return whether some worker's errors have neared the tolerances since the last call."""
        is_requested = self._suspects_drift
        self._suspects_drift = False
        return is_requested

    def _check_proofs(
        self,
        answer: PendingAnswer,
        tolerance: Tolerance,
        gradient: OnePassGradient | None,
        reserve: float,
    ) -> GroupVerdict:
        lease = answer.record.lease
        timed = partial(self.packer.policy.timers.measure, "verifying")
        check = VerificationPass(lease.job, answer.completions, timed)
        self.versions.checkout(lease.slot.version)
        turn = lease.turn if lease.job.may_continue else None
        if gradient is not None:
            temperature = lease.job.temperature
            gradient.forward(lease.slot, check.sequences, temperature, check.proof_checker, turn, reserve)
        with timed():
            verdict = decide_verdict(check.finish(self.packer, lease.slot), tolerance)
        if gradient is not None and verdict.discard_reason is not None:
            gradient.drop_from_turn(lease.slot, turn or 0)
        return verdict

    def _should_regenerate(self, worker: str, tolerance: Tolerance) -> bool:
        """Return whether to check a rejection by doing the job ourselves, which costs far more than a pass.

        Honest errors grow gradually, or for every worker at once. A ban gets such a check in any case.
        """
        table = self.lease_table
        if not table.has_trusted_worker(self.clock(), besides=worker):
            return True
        return table.reputations.has_accepted_work(worker) and self._is_near_the_limit(worker, tolerance)

    def _is_near_the_limit(self, worker: str, tolerance: Tolerance) -> bool:
        return self.lease_table.reputations[worker].recent_error > _NEAR_THE_LIMIT * tolerance.usual_error

    async def _tolerance_from_own_rollouts(self, jobs: list[Job], version: int) -> Tolerance:
        """Do a suspect's jobs ourselves, and return the tolerances that our own work on them needs.

        The owner's ceiling does not apply: this may spare a worker, and accepts nothing.
        """
        verification = self.run.state.verification

        def measure() -> float:
            self.versions.checkout(version)
            with self.packer.policy.timers.measure("verifying"):
                return honest_drift(self.packer, jobs, verification)

        factor = await self.compute(measure)
        if factor > DEAD_BAND:
            self._suspects_drift = True
        return tolerance_of(verification).scaled(factor)

    def _generate_ourselves(self, disputed: Lease) -> Group:
        """Fill a slot ourselves. Sampling is deterministic, so honest workers would fail on it every time."""
        self.versions.checkout(disputed.slot.version)
        [completions] = generate_honestly(self.packer, [disputed.job], "exact")
        verdict = verify_answer(self.packer, disputed.job, completions, _UNBOUNDED)
        if verdict.discard_reason is not None:
            raise NodeError(
                f"Version {disputed.slot.version} cannot generate: {verdict.detail}. Training has diverged. "
                "Go back with `rollswarm rollback`, and lower training.learning_rate."
            )
        lease = disputed.model_copy(update={"worker": self.identity.id})
        signed_lease = lease.sign(self.identity)
        answer = Answer(lease=signed_lease.id, completions=completions).sign(self.identity)
        return verdict.to_group(lease, SignedAnswer(lease=signed_lease, answer=answer))

    async def _ban_if_proven(self, lease: Lease, verdict: GroupVerdict) -> Ban | None:
        """Review a worker whose cheat score has passed the limit, against our own errors on its jobs."""
        reputations = self.lease_table.reputations
        reputation = reputations[lease.worker]
        is_worth_a_ban = reputations.has_accepted_work(lease.worker) or len(self.run.state.banned) < MANY_BANS
        if not (reputation.suspicion.proven and is_worth_a_ban):
            return None
        if verdict.evidence:
            latest = list(reputation.suspicious_answers)[-_JOBS_TO_REGENERATE:]
            jobs = [signed.whole_job for signed, _ in latest]
            reputation.reassess(
                await self._tolerance_from_own_rollouts(jobs or [lease.job], lease.slot.version)
            )
        else:
            reputation.reassess(tolerance_of(self.run.state.verification))
        if not reputation.suspicion.proven:
            return None
        return await self.compute(self._store_evidence, lease.worker, reputation)

    def _store_evidence(self, worker: str, reputation: Reputation) -> Ban:
        answers = reputation.suspicious_answers
        evidence = BanEvidence(
            exhibits=tuple(
                signed.model_copy(update={"traces": verdict.traces}) for signed, verdict in answers
            ),
            refusals=tuple(verdict.discard_reason for _, verdict in answers),
        )
        blob = self.run.shards.write([evidence.encode()])
        return Ban(peer=worker, reason=_ban_reason(reputation).value, evidence=blob)


def _ban_reason(reputation: Reputation) -> DiscardReason:
    """Name the kind of cheating that contributed most to the worker's cheat score."""
    suspicion = reputation.suspicion
    rejections = Counter(
        verdict.discard_reason
        for _, verdict in reputation.suspicious_answers
        if verdict.rejected and verdict.discard_reason
    )
    if rejections and suspicion.rejections >= max(suspicion.error, suspicion.loss):
        return rejections.most_common(1)[0][0]
    return DiscardReason.WRONG_WEIGHTS if suspicion.error >= suspicion.loss else DiscardReason.WRONG_DICE
