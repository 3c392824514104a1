"""The trainer's judgement: each answer gets its verdict, and a proven cheat its ban."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakSet

from ...swarm.identity import Identity, short_id
from ...verify import Tolerance
from ...verify.calibration import HEADROOM, drift
from ..errors import NodeError
from ..policy.compute import Compute
from ..policy.packing import Packer
from ..policy.versions import Versions
from ..records import Answer, Ban, Dossier, Exhibit, Group, Lease, Refusal
from ..run.folder import Run
from .board import Board, Delivery
from .calibration import generate_honestly, honest_evidence
from .checking import Finding, check, screen, tolerance_of
from .standing import Standing

MANY_BANS = 1024
"""Beyond this, a key that never delivered is only rested: keys are free, and a ban stays in the ledger."""


@dataclass
class Examiner:
    run: Run
    identity: Identity
    board: Board
    versions: Versions
    packer: Packer
    compute: Compute
    clock: Callable[[], float]
    warn: Callable[[str], None]
    _well_formed: WeakSet[Delivery] = field(default_factory=WeakSet)

    async def judge(self, delivery: Delivery) -> Ban | None:
        """Conclude one delivery. Returns a ban to commit, if that proved its worker a cheat."""
        started, trusted = self.clock(), delivery.loan.trusted
        tolerance = tolerance_of(self.run.state.recipe.verification)
        finding = self.screen(delivery) or await self.compute(self._check, delivery, tolerance)
        ban = await self.conclude(delivery, finding, tolerance)
        if finding.refusal is Refusal.INCONCLUSIVE or not trusted:
            self.board.charge(self.clock() - started, self.clock())
        return ban

    def screen(self, delivery: Delivery) -> Finding | None:
        """What is wrong with its form, if anything."""
        if delivery in self._well_formed:
            return None
        if (
            finding := screen(delivery.loan.lease.job, delivery.completions, self.packer.policy.vocabulary)
        ) is None:
            self._well_formed.add(delivery)
        return finding

    async def conclude(self, delivery: Delivery, finding: Finding, tolerance: Tolerance) -> Ban | None:
        board, lease = self.board, delivery.loan.lease
        board.conclude(delivery, finding, tolerance, self.clock())
        if finding.refusal is not None:
            self.warn(
                f"Refused a group of step {lease.slot.step} from {short_id(lease.worker)}: "
                f"{finding.refusal.replace('_', ' ')} ({finding.detail})."
            )
        if finding.refusal is Refusal.INCONCLUSIVE and board.is_disputed(lease, self.clock()):
            board.fill(lease, await self.compute(self._settle, lease, tolerance))
        return await self._prosecute(lease, finding, tolerance)

    def _check(self, delivery: Delivery, tolerance: Tolerance) -> Finding:
        lease = delivery.loan.lease
        self.versions.reach(lease.slot.version)
        with self.packer.policy.timesheet.doing("verifying"):
            return check(self.packer, lease.job, delivery.completions, tolerance)

    def _settle(self, disputed: Lease, tolerance: Tolerance) -> Group:
        """Fill a slot ourselves. Where honest arithmetic is inconclusive once, it would be so for ever."""
        [completions] = generate_honestly(self.packer, [disputed.job], "exact")
        finding = check(self.packer, disputed.job, completions, tolerance.doubtful)
        if finding.refusal is not None:
            raise NodeError(
                f"This trainer's own rollouts fail the run's tolerances ({finding.detail}). "
                "Put the lines that `rollswarm calibrate` prints in the run file, and start again."
            )
        lease = disputed.model_copy(update={"worker": self.identity.id})
        signed = lease.sign(self.identity)
        answer = Answer(lease=signed.id, completions=completions).sign(self.identity)
        return finding.group(lease, Exhibit(lease=signed, answer=answer))

    async def _prosecute(self, lease: Lease, finding: Finding, tolerance: Tolerance) -> Ban | None:
        standing = self.board.roster[lease.worker]
        is_worth_it = self.board.roster.is_veteran(lease.worker) or len(self.run.state.banned) < MANY_BANS
        if not (standing.suspicion.proven and is_worth_it):
            return None
        # Honest errors can grow as the policy trains, so do the suspect's last job as a control.
        factor = 1.0
        if finding.evidence:
            numerics = self.run.state.recipe.verification.numerics
            factor = drift(await self.compute(honest_evidence, self.packer, [lease.job], numerics), tolerance)
        standing.review(tolerance.scaled(factor))
        if standing.suspicion.proven:
            return await self.compute(self._file, lease.worker, standing)
        if factor > HEADROOM:
            self.warn(
                f"Not banning {short_id(lease.worker)}: honest arithmetic here errs {factor:.1f} times "
                "what the tolerances expect. Amend them with `rollswarm calibrate RUN.toml --dir DIR`."
            )
        return None

    def _file(self, worker: str, standing: Standing) -> Ban:
        dossier = Dossier(
            exhibits=tuple(
                exhibit.model_copy(update={"traces": finding.traces})
                for exhibit, finding in standing.exhibits
            ),
            refusals=tuple(finding.refusal for _, finding in standing.exhibits),
        )
        suspicion = standing.suspicion
        rejections = Counter(each.refusal for _, each in standing.exhibits if each.rejected and each.refusal)
        if suspicion.rejections >= max(suspicion.error, suspicion.loss):
            reason = rejections.most_common(1)[0][0]
        else:
            reason = Refusal.WRONG_WEIGHTS if suspicion.error >= suspicion.loss else Refusal.WRONG_DICE
        return Ban(peer=worker, reason=reason.value, evidence=self.run.shards.write([dossier.encode()]))
