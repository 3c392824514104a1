"""Turning other learners' offers into groups that this one may learn from, and rating their senders.

`OfferSelector._build_group` is the path of one offer.
"""

import logging
import random
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from cachetools import FIFOCache

from ...swarm.errors import BadMessage
from ...swarm.wire import KIB, Signed, derive
from ..errors import NodeError
from ..inference.pack import TokenSequence
from ..inference.packing import Packer
from ..optim.objective import compute_advantages
from ..recipe import Share
from ..records import Contribution, DiscardReason, Group, Offer, Reply, Rollout, Segment, Slot, pack_ids
from ..rollouts.credit import PendingCredit
from ..run.folder import Run
from ..tasks.task import Task, hash_prompt
from ..training.context import TrainingContext
from .offers import slot_of
from .sender_model import SenderModel

CHEATING = (DiscardReason.WRONG_WEIGHTS, DiscardReason.WRONG_DICE, DiscardReason.MALFORMED)
"""The reasons for which an offer's sender is blocked."""
TRIES_PER_GROUP = 3
"""How many of a sender's offers are looked at in a step, for each that may be taken."""

_MAX_SENDERS = 1 << 16
_NEW_SENDER_REPUTATION = 0.8
_BLOCKED_REPUTATION = -1.0
_REPUTATION_SMOOTHING = 0.2
_RANK_JITTER = 0.2
_MAX_SEEN_OFFERS = 1 << 14
_BYTES_PER_TOKEN = 72
"""What an offer may spend on each token that its replies may have: an id, a logit and its text."""

log = logging.getLogger(__name__)


class SenderReputations:
    """What this learner thinks of each sender. It is the learner's own view, and binds nobody else."""

    def __init__(self, seed: bytes, past_credit: Iterable[Contribution] = ()) -> None:
        """`past_credit` is from our ledger, so that a cheat stays blocked after a restart."""
        self._random = random.Random(seed)
        self._reputations = FIFOCache[str, float](_MAX_SENDERS)
        for credit in past_credit:
            if any(credit.rejected.get(reason) for reason in CHEATING):
                self.block(credit.peer)

    def block(self, sender: str) -> None:
        """Take no more offers from a sender."""
        self._reputations[sender] = _BLOCKED_REPUTATION

    def is_blocked(self, sender: str) -> bool:
        """Return whether a sender has been caught cheating."""
        return self.reputation(sender) < 0

    def reputation(self, sender: str) -> float:
        """Return the recent share of a sender's best rollouts that our policy could have written.

        A useless offer counts as a share of 0.
        """
        try:  # Not `get`, which looks twice: the event loop reads this while the model thread writes.
            return self._reputations[sender]
        except KeyError:
            return _NEW_SENDER_REPUTATION

    def update(self, sender: str, plausible_share: float) -> None:
        """Move a sender's reputation towards the share of its latest offer."""
        before = self.reputation(sender)
        self._reputations[sender] = before + _REPUTATION_SMOOTHING * (plausible_share - before)

    def ranked(self, senders: Iterable[str]) -> list[str]:
        """List the senders that are not blocked, the best first. Some jitter lets near equals take turns."""
        allowed = sorted(sender for sender in senders if not self.is_blocked(sender))
        return sorted(
            allowed, key=lambda sender: -self.reputation(sender) - _RANK_JITTER * self._random.random()
        )


@dataclass
class OfferQueue:
    """One sender's offers that have not been looked at, the oldest first."""

    offers: deque[Signed] = field(default_factory=deque)
    model: SenderModel | None = None
    """The model to verify them against, if we hold it."""


class _Discarded(Exception):
    """An offer will not be learned from."""

    def __init__(self, reason: DiscardReason) -> None:
        self.reason = reason


class OfferSelector:
    """Chooses the offers that a step learns from.

    Its methods run on the model thread, with the policy at the ledger's last step.
    """

    def __init__(
        self, run: Run, context: TrainingContext, packer: Packer, pending_credit: PendingCredit
    ) -> None:
        self.reputations = SenderReputations(
            derive("trust", run.manifest.trainer, run.state.step), run.ledger.credit()
        )
        self._run = run
        self._context = context
        self._packer = packer
        self._pending_credit = pending_credit
        self._seen = FIFOCache[bytes, None](_MAX_SEEN_OFFERS)
        """The content hashes of recent offers."""

    def pick(self, queues: Mapping[str, OfferQueue], share: Share) -> list[Group]:
        """Take as many groups from `queues` as `share` allows, from the best senders first."""
        max_groups, max_per_sender = share.quota(self._run.state.recipe.training)
        groups: list[Group] = []
        for sender in self.reputations.ranked(queues):
            queue = queues[sender]
            enough = min(len(groups) + max_per_sender, max_groups)
            for _ in range(TRIES_PER_GROUP * max_per_sender):
                if not queue.offers or len(groups) == enough:
                    break
                try:
                    groups.append(self._build_group(sender, queue.offers.popleft(), queue.model, share))
                except _Discarded as discarded:
                    self._on_discarded(sender, queue, discarded.reason)
        return groups

    def mark_seen(self, offer: Offer) -> None:
        """Treat any later offer with this one's task and replies as a duplicate."""
        self._seen[_content_hash(offer, self._context.suite.source.at(offer.task))] = None

    def _on_discarded(self, sender: str, queue: OfferQueue, reason: DiscardReason) -> None:
        self._pending_credit.count_refusal(sender, reason)
        if reason in CHEATING:
            self.reputations.block(sender)
            queue.offers.clear()
        elif reason is not DiscardReason.UNLIKELY:  # `_drop_implausible` has rated that one already.
            self.reputations.update(sender, 0.0)

    def _build_group(self, sender: str, signed: Signed, model: SenderModel | None, share: Share) -> Group:
        """Verify an offer, put it in our own tokens, and score it with our rewards. Raises _Discarded."""
        state = self._run.state
        context = self._context
        offer = self._open(sender, signed)
        try:
            task = context.suite.source.at(offer.task)
            prompt = pack_ids(context.prompts.encode(task))
        except NodeError as error:  # Such as a task that is too long for our model.
            log.info("cannot use task %d: %r", offer.task, str(error))
            raise _Discarded(DiscardReason.UNUSABLE) from None
        if self._is_oversized(signed, offer, prompt):
            raise _Discarded(DiscardReason.UNUSABLE)
        content_hash = _content_hash(offer, task)
        if content_hash in self._seen:
            raise _Discarded(DiscardReason.DUPLICATE)
        if share.accept == "verified":
            self._verify(offer, task, model)
        self._seen[content_hash] = None  # Only now, or a forged copy could shut the true one out.

        retokenized = (self._retokenize(task, prompt, reply) for reply in offer.replies)
        rollouts = [rollout for rollout in retokenized if rollout is not None]
        if len(rollouts) < 2:
            raise _Discarded(DiscardReason.FLAT)
        rollouts, surprises = self._add_logprobs(rollouts)
        slot = Slot(
            step=state.step + 1,
            index=0,
            task=offer.task,
            nonce=slot_of(offer, state.recipe.training.seed).nonce,
            version=state.step,
        )
        group = Group(slot=slot, temperature=state.recipe.sampling.temperature, rollouts=(), offer=signed)
        [scores] = context.suite.score([(task, rollouts)], context.prompts, state.step)
        group = scores.applied_to(group)
        if group.is_flat:
            raise _Discarded(DiscardReason.FLAT)
        return self._drop_implausible(
            sender, group, [surprise <= share.max_surprise for surprise in surprises]
        )

    def _open(self, sender: str, signed: Signed) -> Offer:
        """Decode an offer, and check that it is the sender's own, of this run, and of the right size."""
        try:
            offer = signed.open(Offer)
        except BadMessage:
            raise _Discarded(DiscardReason.MALFORMED) from None
        group_size = self._run.state.recipe.sampling.group_size
        if signed.signer != sender or offer.run != self._run.swarm or len(offer.replies) != group_size:
            raise _Discarded(DiscardReason.MALFORMED)
        return offer

    def _is_oversized(self, signed: Signed, offer: Offer, own_prompt: bytes) -> bool:
        """Return whether an offer would cost far more to verify, run or keep than a group of our own."""
        sampling = self._run.state.recipe.sampling
        max_prompt_bytes = 8 * len(own_prompt) + 2 * KIB
        max_reply_bytes = sampling.group_size * (sampling.max_tokens + 1) * _BYTES_PER_TOKEN
        max_bytes = len(offer.prompt) + max_reply_bytes + KIB
        return len(offer.prompt) > max_prompt_bytes or len(signed.body) > max_bytes

    def _verify(self, offer: Offer, task: Task, model: SenderModel | None) -> None:
        if model is None:
            raise _Discarded(DiscardReason.UNVERIFIED)
        system_prompt = self._context.suite.settings.tasks.system
        with self._context.policy.timers.measure("verifying"):
            if (reason := model.verify(offer, task, system_prompt, self._run.state.recipe)) is not None:
                raise _Discarded(reason)

    def _retokenize(self, task: Task, prompt: bytes, reply: Reply) -> Rollout | None:
        """Put a reply in our own tokens, cut at our own limit. None if our policy has no tokens for it."""
        max_tokens = self._run.state.recipe.sampling.max_tokens
        stop_ids = self._run.manifest.model.stop_ids
        ids = self._context.prompts.encode_reply(task, reply.text, stop_ids if reply.stopped else ())
        ids = ids[:max_tokens]
        if not ids or max(ids) >= self._context.policy.vocab_size:
            return None
        segments = Segment(tokens=prompt), Segment(tokens=pack_ids(ids), behaviour_logprobs=b"")
        return Rollout(segments=segments, stopped=ids[-1] in stop_ids)

    @torch.no_grad()
    def _add_logprobs(self, rollouts: list[Rollout]) -> tuple[list[Rollout], list[float]]:
        """Return the rollouts with our policy's log-probabilities, and the surprise of each.

        A rollout's surprise is the most by which a token's surprisal exceeds our entropy at its position.
        """
        temperature = self._run.state.recipe.sampling.temperature
        sequences = [TokenSequence.of_rollout(rollout) for rollout in rollouts]
        with self._context.policy.timers.measure("verifying"):
            outputs = self._packer.retry_on_oom(
                lambda: [
                    pack.compute_logprobs(temperature, entropy=True)
                    for pack in self._packer.forward(sequences)
                ]
            )
        per_rollout = (
            pair for output in outputs for pair in zip(output.logprobs, output.entropies or (), strict=True)
        )
        with_logprobs = []
        surprises = []
        for rollout, (logprobs, entropies) in zip(rollouts, per_rollout, strict=True):  # Both are [tokens].
            prompt, reply = rollout.segments
            packed_logprobs = logprobs.cpu().numpy().astype("<f4").tobytes()
            segments = prompt, Segment(tokens=reply.tokens, behaviour_logprobs=packed_logprobs)
            with_logprobs.append(rollout.model_copy(update={"segments": segments}))
            surprises.append(float((-logprobs - entropies).max()))
        return with_logprobs, surprises

    def _drop_implausible(self, sender: str, group: Group, plausible: list[bool]) -> Group:
        """Remove the rollouts that our policy would hardly have written, and rate the sender.

        Only rollouts with a positive advantage count in the rating, since those are what it would teach us.
        """
        advantages = compute_advantages([rollout.reward for rollout in group.rollouts])
        reinforced = [index for index, advantage in enumerate(advantages) if advantage > 0]
        kept = [index for index, is_plausible in enumerate(plausible) if is_plausible]
        self.reputations.update(sender, len(set(reinforced).intersection(kept)) / max(len(reinforced), 1))
        scores = {name: tuple(values[index] for index in kept) for name, values in group.scores.items()}
        rollouts = tuple(group.rollouts[index] for index in kept)
        columns = {
            name: [values[index] for index in kept]
            for name, values in group.extra_columns.items()
            if len(values) == len(plausible)
        }
        group = group.model_copy(update={"rollouts": rollouts, "scores": scores, "extra_columns": columns})
        if group.is_flat:
            raise _Discarded(DiscardReason.UNLIKELY)
        return group


def _content_hash(offer: Offer, task: Task) -> bytes:
    """Hash an offer's question and replies, so that a group is recognized whoever signs it."""
    return derive(hash_prompt(task.prompt).to_bytes(8), *sorted(reply.text for reply in offer.replies))
