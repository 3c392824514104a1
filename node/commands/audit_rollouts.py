"""Verifying again the rollouts and bans that a trainer committed, from the signed answers alone."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ...swarm.errors import BadMessage
from ...swarm.wire import derive
from ...verify import Suspicion
from ..inference.packing import Packer
from ..learner.offers import own_slots
from ..recipe import MAX_TURNS, Verification
from ..records import (
    Answer,
    Ban,
    BanEvidence,
    Batch,
    Commit,
    Completion,
    Group,
    Job,
    Lease,
    Offer,
    Rollout,
    Row,
    Segment,
    SignedAnswer,
    Slot,
    sequences_of,
    split_turns,
    turn_seeds,
    unpack_floats,
    unpack_ids,
    with_whole_prompts,
)
from ..rollouts.calibration import OVERFLOW_DRIFT, honest_drift
from ..rollouts.plan import job_for, plan, resample_slot
from ..rollouts.verification import GroupVerdict, tolerance_of, verify_answer
from ..run.state import RunState

PackerAt = Callable[[int], Packer]
"""Returns a packer whose policy is the given version."""

_LOGPROB_TOLERANCE = 0.01
"""How far, absolutely and relatively, a stored log-probability may be from the recomputed one."""
_BAN_TOLERANCE_SCALE = 0.8
"""Ban evidence is checked against tighter tolerances than the trainer's, which makes it easier to confirm.

Our arithmetic is not the trainer's, and a cheat may stay right at the limit so that its ban looks unfounded.
"""
_MAX_REPEATS = 2 * MAX_TURNS
"""How often an agent may have made one request, counting those that it gave up on."""
_NOT_SIGNED = "what was trained on is not what the worker signed"
_WRONG_JOB = "its lease is not the job of its slot"


class _VerifiedAnswer(NamedTuple):
    job: Job
    """With its whole prompts."""
    rollouts: tuple[Rollout, ...]


def recheck_step(
    before: RunState, commit: Commit, batch: Batch, stop_ids: tuple[int, ...], packer_at: PackerAt
) -> None:
    """Raise BadMessage unless `batch` is honest work on the plan of the step that follows `before`.

    The commit's credit and mean reward must also agree with the batch.
    """
    if before.recipe.share is None:
        groups = _require_planned_groups(before, commit.step, batch)
    else:
        groups = _require_learner_groups(before, batch)
    # A trainer that issued some of the leases may have been revoked since.
    before = replace(before, trainers=before.trainers + commit.members)
    for group in groups:
        try:
            _recheck_group(before, group, stop_ids, packer_at)
        except BadMessage as error:
            raise BadMessage(f"group {group.slot.index}: {error}") from None

    credited = {credit.peer: credit.accepted for credit in commit.contributions if credit.accepted}
    if Counter(worker for group in batch.groups for worker in group.workers) != credited:
        raise BadMessage("its credit does not go to the workers who signed its groups")
    rewards = [rollout.reward for group in groups for rollout in group.rollouts if rollout.reward is not None]
    if rewards and not math.isclose(fmean(rewards), commit.metrics.get("reward", math.nan)):
        raise BadMessage("its reward is not the mean of its rollouts' rewards")


def recheck_ban(before: RunState, ban: Ban, evidence: BanEvidence, packer_at: PackerAt) -> None:
    """Raise BadMessage unless the banned peer's own signed answers prove that it cheated."""
    tolerance = tolerance_of(before.verification).scaled(_BAN_TOLERANCE_SCALE)
    signed_answers = evidence.exhibits
    if len({signed.lease.id for signed in signed_answers}) < len(signed_answers):
        raise BadMessage(f"the evidence against {ban.peer} repeats an answer")
    suspicion = Suspicion()
    for signed in signed_answers:
        lease, completions = _open_signed_answer(before, signed)
        if lease.worker != ban.peer or lease.slot.version > before.step:
            raise BadMessage(f"the evidence against {ban.peer} is not its work")
        packer = packer_at(lease.slot.version)
        job = signed.whole_job
        _require_runnable(job, packer)
        verdict = verify_answer(packer, job, completions, tolerance)
        suspicion = suspicion.after(verdict.evidence, tolerance)
    if not suspicion.proven:
        raise BadMessage(f"the evidence against {ban.peer} does not prove that it cheated")


def _require_planned_groups(before: RunState, step: int, batch: Batch) -> Sequence[Group]:
    """Return the batch's groups, which must fill the step's plan and then the slots that were resampled."""
    resampled = [resample_slot(before, group.slot) if group.is_flat else None for group in batch.groups]
    slots = [*plan(before, step), *filter(None, resampled)]
    is_as_planned = [group.slot for group in batch.groups] == slots and all(
        group.replaced == (new_slot is not None) and not group.offer
        for group, new_slot in zip(batch.groups, resampled, strict=True)
    )
    if not is_as_planned:
        raise BadMessage("its groups are not the slots of the plan")
    return batch.groups


def _require_learner_groups(before: RunState, batch: Batch) -> Sequence[Group]:
    """Return a learner's own groups, which must be of its own slots.

    Shared groups are only checked against their senders' signatures. Their proofs need the senders' models.
    """
    own_groups = [group for group in batch.groups if group.offer is None]
    slots = dict(enumerate(own_slots(before, before.recipe.training.groups_per_step)))
    if any(group.slot != slots.get(group.slot.index) for group in own_groups):
        raise BadMessage("its own groups are not of the learner's slots")
    if any(group.offer and group.offer.open(Offer).task != group.slot.task for group in batch.groups):
        raise BadMessage("a shared group is not for the task that its sender signed")
    return own_groups


def _recheck_group(state: RunState, group: Group, stop_ids: tuple[int, ...], packer_at: PackerAt) -> None:
    """Check each answer against its proof, and each turn of each rollout against the row that it came from.

    What an environment or an agent put into a prompt cannot be checked, so it is taken on the trainer's word.
    So is which requests an agent made, and which replies it waited for.
    """
    sampling = state.recipe.sampling
    if len(group.rollouts) != sampling.group_size or not all(map(_segments_alternate, group.rollouts)):
        raise BadMessage(_NOT_SIGNED)
    packer = packer_at(group.slot.version)
    try:
        answers = _recheck_answers(state, group, stop_ids, packer)
    finally:
        packer.drop_cached(lambda slot: slot == group.slot)
    has_agent = group.slot.source in (state.recipe.agent_sources or ())
    all_origins = group.origins()
    used_rows = Counter(origin for origins in all_origins for origin in origins)
    for sample, (rollout, origins) in enumerate(zip(group.rollouts, all_origins, strict=True)):
        for (prompt, reply), (turn, row) in zip(split_turns(rollout), origins, strict=True):
            if turn >= len(answers) or row >= len(answers[turn].rollouts) or used_rows[turn, row] > 1:
                raise BadMessage("it has a turn without an answer of its own")
            job, verified = answers[turn]
            seeds = _allowed_seeds(job, job.rows[row], sample, _MAX_REPEATS if has_agent else 1)
            if job.rows[row].sample not in seeds:
                raise BadMessage(_WRONG_JOB)
            is_signed = _reply_matches(
                rollout, reply, verified[row], may_be_cut=has_agent or bool(sampling.stop)
            )
            if prompt != job.rows[row].prompt or not is_signed:
                raise BadMessage(_NOT_SIGNED)

    rows = [(job.nonce, row) for job, _ in answers for row in job.rows]
    if len(set(rows)) < len(rows) or not (has_agent or len(rows) == len(used_rows)):
        raise BadMessage("it has answers that repeat others, or that no rollout uses")
    has_own_limits = any(row.limit != sampling.max_tokens for _, row in rows)
    has_branches = any(segment.after for rollout in group.rollouts for segment in rollout.segments)
    if (has_own_limits or has_branches) and not has_agent:
        raise BadMessage(_WRONG_JOB)


def _recheck_answers(
    state: RunState, group: Group, stop_ids: tuple[int, ...], packer: Packer
) -> list[_VerifiedAnswer]:
    """Check that each of a group's leases has the run's settings, and that each answer's proof passes."""
    sampling = state.recipe.sampling
    sequences: dict[bytes, bytes] = {}
    answers: list[_VerifiedAnswer] = []
    for turn in group.turns:
        lease, completions = _open_signed_answer(state, turn)
        job = with_whole_prompts(lease.job, sequences)
        expected = job_for(group.slot, unpack_ids(job.rows[0].prompt), sampling, stop_ids)
        if job.may_continue and group.has_episodes:
            rows = tuple(row for row in job.rows if row.limit <= sampling.max_tokens)
            expected = expected.model_copy(update={"rows": rows, "may_continue": True})
        elif answers and group.has_episodes:  # Release 0.1.0 gave each turn of a group a nonce of its own.
            nonce = derive("next turn", answers[-1].job.nonce)
            expected = expected.model_copy(update={"rows": job.rows, "nonce": nonce})
        elif answers:
            raise BadMessage(f"it has {len(group.turns)} turns, and its rollouts do not")
        if lease.slot != group.slot or job != expected or group.temperature != job.temperature:
            raise BadMessage(_WRONG_JOB)
        _require_runnable(job, packer)
        verdict = _verify_leniently(packer, group.slot, job, completions, state.verification)
        if verdict.discard_reason is not None:
            raise BadMessage(f"its proof fails ({verdict.detail})")
        sequences |= sequences_of(job, completions)
        answers.append(_VerifiedAnswer(job, verdict.rollouts))
    return answers


def _allowed_seeds(job: Job, row: Row, sample: int, repeats: int) -> Iterable[int]:
    """Return the seeds that rollout `sample` gets if it makes a row's request so many times."""
    if not job.may_continue:
        return [sample]
    return itertools.islice(turn_seeds(sample, row.prompt, row.limit), repeats)


def _verify_leniently(
    packer: Packer, slot: Slot, job: Job, completions: Sequence[Completion], verification: Verification
) -> GroupVerdict:
    """Verify an answer, and fail it only if it is far worse than our own honest work on the same job.

    Our arithmetic is not the trainer's, so an answer that the trainer rightly accepted may look worse here.
    """
    tolerance = tolerance_of(verification)
    verdict = verify_answer(packer, job, completions, tolerance.doubtful, slot)
    if verdict.discard_reason is None or not verdict.evidence:
        return verdict
    drift = honest_drift(packer, [job], verification)
    if drift == OVERFLOW_DRIFT:
        return verdict
    return verify_answer(packer, job, completions, tolerance.scaled(drift).doubtful)


def _open_signed_answer(state: RunState, signed: SignedAnswer) -> tuple[Lease, tuple[Completion, ...]]:
    """Check who signed a lease and its answer, and return the lease and the completions."""
    lease = signed.lease.open(Lease)
    answer = signed.answer.open(Answer)
    if signed.lease.signer not in state.trainers or lease.run != state.chain:
        raise BadMessage("a lease is not from a trainer of this run")
    if signed.answer.signer != lease.worker or answer.lease != signed.lease.id:
        raise BadMessage("an answer is not its worker's answer to its lease")
    return lease, answer.completions


def _require_runnable(job: Job, packer: Packer) -> None:
    if not packer.policy.can_run(job):
        raise BadMessage("a lease does not fit the model")


def _segments_alternate(rollout: Rollout) -> bool:
    """Return whether given and sampled segments alternate. Only an episode may have any number of pairs."""
    is_sampled = [segment.behaviour_logprobs is not None for segment in rollout.segments]
    turns = len(is_sampled) // 2 if rollout.episode else 1
    return is_sampled == [False, True] * turns and (turns > 0 or rollout.reward is None)


def _reply_matches(stored: Rollout, trained: Segment, verified: Rollout, *, may_be_cut: bool) -> bool:
    """Return whether a reply that was trained on is the completion that the worker signed.

    With `may_be_cut`, an episode's may end early, at a stop string. A plain rollout is always stored whole.
    """
    _, signed = verified.segments
    size = len(trained.tokens) if stored.episode and may_be_cut else len(signed.tokens)
    recomputed_logprobs = (signed.behaviour_logprobs or b"")[:size]
    stored_logprobs = trained.behaviour_logprobs or b""
    return (
        size > 0
        and trained.tokens == signed.tokens[:size]
        and len(stored_logprobs) == len(recomputed_logprobs)
        and (stored.episode is not None or stored.stopped == verified.stopped)
        and np.allclose(
            unpack_floats(stored_logprobs),
            unpack_floats(recomputed_logprobs),
            rtol=_LOGPROB_TOLERANCE,
            atol=_LOGPROB_TOLERANCE,
        )
    )
