"""What a worker is asked for or a learner offers, what comes back, and why it may be discarded."""

import operator
from enum import StrEnum
from typing import Annotated, ClassVar

from pydantic import Field

from ...swarm.wire import Count, Document, Hash, Message, PeerId
from ..recipe import MAX_GROUP_SIZE, MAX_SEQUENCE, SINGLE_SOURCE, Level, SourceName, Temperature
from .tokens import Packed32

MAX_REPLY = 1 << 20
"""The longest reply in an offer, in characters."""

Name = Annotated[str, Field(max_length=64)]
StopIds = Annotated[tuple[Count, ...], Field(max_length=64)]


class Slot(Message):
    """One group's place in a step's batch.

    Sampling is seeded, so any worker fills it with the same tokens.
    """

    step: Count
    index: Count
    """The position in the batch. Resampled groups take positions from `groups_per_step` upwards."""
    task: Count
    """The task's position in its source's stream."""
    nonce: Hash
    """The value from which the slot's sampling seeds are derived."""
    version: Count
    """The policy version that samples the rollouts."""
    source: SourceName = SINGLE_SOURCE
    difficulty: Level | None = None

    def __hash__(self) -> int:
        return hash(self.nonce)

    @property
    def lag(self) -> int:
        """The staleness of the rollouts: how many versions they trail the policy that learns from them."""
        return self.step - 1 - self.version


class Prefix(Message):
    """The start of a prompt, given as a part of an earlier row's prompt and completion."""

    sequence: Hash
    """The SHA-256 of that prompt and completion."""
    length: Annotated[int, Field(ge=1, le=MAX_SEQUENCE)]
    """How many of their first tokens the prompt begins with."""


class Row(Message):
    """One completion to generate."""

    prompt: Annotated[Packed32, Field(min_length=4)]
    sample: Annotated[int, Field(ge=0, lt=1 << 32)]
    """With the job's nonce, it determines the sampling seed. It is the rollout's index in its group or, for
    the turn of an episode, a hash of that index and the request.
    """
    limit: Annotated[int, Field(ge=1, lt=MAX_SEQUENCE)]
    """The most tokens to generate."""
    prefix: Annotated[Prefix | None, Field(exclude_if=operator.not_)] = None
    """What comes before `prompt`. Only a signed lease has one, which is restored before the job is run."""


class Job(Message):
    """Everything that an inference engine needs in order to generate a group, or turns of its episodes."""

    nonce: Hash
    """The value from which each row's sampling seed is derived."""
    temperature: Temperature
    stop_ids: StopIds
    rows: Annotated[tuple[Row, ...], Field(min_length=1, max_length=MAX_GROUP_SIZE)]
    may_continue: Annotated[bool, Field(exclude_if=operator.not_)] = False
    """Whether later prompts may extend these rows, as in an episode. An engine then keeps their KV cache."""

    @property
    def key(self) -> tuple[bytes, int]:
        """What tells it from a run's other jobs. The jobs of one group's episodes share their nonce."""
        return self.nonce, self.rows[0].sample


class Lease(Document):
    """The assignment of one job of one slot to one worker. The trainer signs it."""

    KIND: ClassVar[str] = "lease"
    NEWEST_FORMAT: ClassVar[int] = 2
    """That of a lease in which a row has a prefix."""

    run: Hash
    epoch: Count = 0
    worker: PeerId
    serial: Count
    """A number that tells apart leases that are otherwise identical."""
    slot: Slot
    turn: Count = 0
    """The number of the job among those of its slot."""
    job: Job
    policy_hash: Hash | None = None
    """The hash of the slot's version, since the same number may mean other weights on another history."""


class Completion(Message):
    """The tokens sampled for one row, with their proof."""

    tokens: Packed32
    proof: Packed32
    """The raw logit of each sampled token, as float32."""


class Answer(Document):
    """A worker's response to a lease: a completion for each row, in order. The worker signs it."""

    KIND: ClassVar[str] = "answer"

    lease: Hash
    """The id of the signed lease."""
    completions: Annotated[tuple[Completion, ...], Field(max_length=MAX_GROUP_SIZE)]


class Reply(Message):
    """A completion as text, which a learner with another tokenizer can read."""

    text: Annotated[str, Field(max_length=MAX_REPLY)]
    stopped: bool
    """Whether it ended by itself rather than at the token limit."""


class Offer(Document):
    """A group that a learner shares with other learners.

    It identifies its task by position, and has no field for the question, the expected answer or a reward.
    """

    KIND: ClassVar[str] = "offer"

    run: Hash
    chain: Hash
    """The sender's own chain, which holds the version that sampled the group."""
    version: Annotated[int, Field(ge=0, lt=1 << 60)]
    policy_hash: Hash
    task: Annotated[int, Field(ge=0, lt=1 << 60)]
    """The task's position in the run's source."""
    prompt: Annotated[Packed32, Field(min_length=4)]
    """The prompt in the sender's tokens, as the completions are. Both are read only to verify the offer."""
    completions: Annotated[tuple[Completion, ...], Field(max_length=MAX_GROUP_SIZE)]
    replies: Annotated[tuple[Reply, ...], Field(max_length=MAX_GROUP_SIZE)]
    """The text of each completion."""


class DiscardReason(StrEnum):
    """Why an answer or an offer was not trained on. Only the first three are signs of cheating."""

    WRONG_WEIGHTS = "wrong_weights"
    """The proof's logits are not those of the policy."""
    WRONG_DICE = "wrong_dice"
    """A token is not the one that the sampling seed selects."""
    MALFORMED = "malformed"
    """No honest sampler could have sent it."""
    INCONCLUSIVE = "inconclusive"
    """The proof is only just outside the tolerances, as honest arithmetic sometimes is."""
    BANNED = "banned"
    """The worker was banned, or lost its admission, before the group was trained on."""
    STALE = "stale"
    """It came late, when its slot no longer needed it."""
    DUPLICATE = "duplicate"
    """The lease had been answered already, or the offer's replies had been seen before."""
    # The rest apply only to offers.
    UNVERIFIED = "unverified"
    """The receiver could not run the sender's model at that version."""
    WRONG_QUESTION = "wrong_question"
    """The sender's prompt does not hold the task that it names, or holds much else."""
    UNUSABLE = "unusable"
    """The task or the offer is too large for the receiver."""
    FLAT = "flat"
    """By the receiver's rewards, the group has zero variance."""
    UNLIKELY = "unlikely"
    """The group has zero variance once the rollouts over `share.max_surprise` are dropped."""

    @property
    def label(self) -> str:
        """The reason in the words that people are shown, such as "wrong sampling seed"."""
        return self.label_of(self.value)

    @classmethod
    def label_of(cls, reason: str) -> str:
        """Return the label of a reason as the ledger stores it, even one that this release does not know."""
        labels: dict[str, str] = {
            cls.WRONG_DICE: "wrong sampling seed",
            cls.WRONG_QUESTION: "wrong prompt",
            cls.STALE: "late",
            cls.FLAT: "zero-variance",
        }
        return labels.get(reason, reason.replace("_", " "))


REJECTIONS = frozenset(
    {
        DiscardReason.WRONG_WEIGHTS,
        DiscardReason.WRONG_DICE,
        DiscardReason.MALFORMED,
        DiscardReason.INCONCLUSIVE,
    }
)
"""The reasons for which a proof failed. Only such work is shown as rejected, and any other as discarded."""
