"""Answers that the training pass verifies, where the version that it trains is the one that sampled them."""

from collections.abc import Mapping, Sequence
from functools import partial

from ...verify import Tolerance
from ..policy.packing import Packer
from ..records import Group, rollout_of
from .board import Delivery
from .checking import Finding, find
from .hearing import Hearing


class Claims:
    """One step's, by the index of their slots. They must have been screened."""

    def __init__(self, deliveries: Mapping[int, Delivery], tolerance: Tolerance, packer: Packer) -> None:
        self.deliveries = deliveries
        self.tolerance = tolerance
        answers = [(each.loan.lease.job, each.completions) for each in deliveries.values()]
        self._hearing = Hearing(answers, tolerance, partial(packer.policy.timesheet.doing, "verifying"))
        self.witness = self._hearing.witness
        """For the training pass. Raises Refuted at a completion that is not accepted."""
        self._packer = packer

    def findings(self) -> dict[int, Finding]:
        """Verify what the training pass had no need to run. Raises Refuted unless all are accepted."""
        with self._packer.policy.timesheet.doing("verifying"):
            observed = self._hearing.finish(self._packer)
        return {
            index: find(each, self.tolerance) for index, each in zip(self.deliveries, observed, strict=True)
        }

    def upheld(self, scored: Sequence[Group], findings: Mapping[int, Finding]) -> list[Group]:
        """The groups, with each that was only claimed replaced by the verifier's, under the same marks."""
        groups = []
        for group in scored:
            if (delivery := self.deliveries.get(group.slot.index)) is not None:
                verified = findings[group.slot.index].group(delivery.loan.lease, delivery.exhibit)
                rollouts = tuple(
                    ours.model_copy(update={"reward": theirs.reward, "cut": theirs.cut})
                    for ours, theirs in zip(verified.rollouts, group.rollouts, strict=True)
                )
                group = group.model_copy(update={"turns": verified.turns, "rollouts": rollouts})
            groups.append(group)
        return groups


def alleged(delivery: Delivery) -> Group:
    """What a claim would be as a group. It has no turn, and so cannot be credited or committed."""
    lease = delivery.loan.lease
    pairs = zip(lease.job.rows, delivery.completions, strict=True)
    rollouts = tuple(rollout_of(lease.job, row, each, bytes(len(each.tokens))) for row, each in pairs)
    return Group(slot=lease.slot, temperature=lease.job.temperature, turns=(), rollouts=rollouts)
