"""The vocabulary of a run: frozen, free of torch, and the same on the wire as on disk."""

import math
import struct
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ..swarm.shards import Blob
from ..swarm.wire import Count, Document, Hash, Message, PeerId, Signed, derive
from .recipe import LONE, MAX_GROUP_SIZE, MAX_SEQUENCE, MAX_SOURCES, Level, Recipe, SourceName, Temperature

MAX_CONTRIBUTIONS = 8192
MAX_VOTERS = 64
MAX_EXHIBITS = 32
MAX_REPLY = 1 << 20

Words = Annotated[bytes, Field(strict=True, max_length=4 * MAX_SEQUENCE)]
"""Little-endian 32-bit values, one for each token: ids, logits or log-probabilities."""
Halves = Annotated[bytes, Field(strict=True, max_length=2 * MAX_SEQUENCE)]
"""Little-endian bfloat16 values, one for each token."""
Name = Annotated[str, Field(max_length=64)]
Role = Literal["trainer", "worker"]
StopIds = Annotated[tuple[Count, ...], Field(max_length=64)]


def pack_ids(ids: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(ids)}I", *ids)


def unpack_ids(words: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(words) // 4}I", words)


def unpack_floats(words: bytes) -> tuple[float, ...]:
    return struct.unpack_from(f"<{len(words) // 4}f", words)


def pack_halves(values: Sequence[float]) -> bytes:
    """Rounded toward zero, so that what was within a tolerance stays so."""
    return memoryview(struct.pack(f"<{len(values)}f", *values)).cast("H")[1::2].tobytes()


def unpack_halves(halves: bytes) -> tuple[float, ...]:
    words = bytearray(4 * (count := len(halves) // 2))
    words[2::4], words[3::4] = halves[: 2 * count : 2], halves[1::2]
    return unpack_floats(bytes(words))


class Slot(Message):
    """One place in a step's batch. Whoever fills it, the tokens are the same."""

    step: Count
    index: Count
    task: Count
    """The task's place in the source's stream."""
    nonce: Hash
    version: Count
    source: SourceName = LONE
    difficulty: Level | None = None

    @property
    def lag(self) -> int:
        """By how many versions its rollouts trail the policy that learns from them."""
        return self.step - 1 - self.version


class Row(Message):
    prompt: Annotated[Words, Field(min_length=4)]
    sample: Annotated[int, Field(ge=0, lt=1 << 32)]
    limit: Annotated[int, Field(ge=1, lt=MAX_SEQUENCE)]


class Job(Message):
    """All that an engine needs in order to generate."""

    nonce: Hash
    temperature: Temperature
    stop_ids: StopIds
    rows: Annotated[tuple[Row, ...], Field(min_length=1, max_length=MAX_GROUP_SIZE)]

    def next_turn(self, prompts: Mapping[int, bytes]) -> Self | None:
        """For the samples whose episodes go on, each with all of its tokens so far. None if none does."""
        limit = self.rows[0].limit
        rows = tuple(Row(prompt=prompt, sample=sample, limit=limit) for sample, prompt in prompts.items())
        return (
            self.model_copy(update={"nonce": derive("next turn", self.nonce), "rows": rows}) if rows else None
        )


class Lease(Document):
    """One turn of one slot, lent to one worker. The trainer signs it."""

    KIND: ClassVar[str] = "lease"

    run: Hash
    epoch: Count = 0
    worker: PeerId
    serial: Count
    """Tells apart leases that are otherwise alike."""
    slot: Slot
    turn: Count = 0
    job: Job


class Completion(Message):
    tokens: Words
    proof: Words


class Answer(Document):
    """A completion for each row of a lease, in order. The worker signs it."""

    KIND: ClassVar[str] = "answer"

    lease: Hash
    completions: Annotated[tuple[Completion, ...], Field(max_length=MAX_GROUP_SIZE)]


class Reply(Message):
    text: Annotated[str, Field(max_length=MAX_REPLY)]
    stopped: bool


class Offer(Document):
    """A learner's group, for other learners. It names its task, and holds no question, answer or reward."""

    KIND: ClassVar[str] = "offer"

    run: Hash
    chain: Hash
    version: Annotated[int, Field(ge=0, lt=1 << 60)]
    policy_hash: Hash
    task: Annotated[int, Field(ge=0, lt=1 << 60)]
    """Its place in the run's source."""
    prompt: Annotated[Words, Field(min_length=4)]
    """In the sender's tokens, as the completions are. Only a verifier reads either."""
    completions: Annotated[tuple[Completion, ...], Field(max_length=MAX_GROUP_SIZE)]
    replies: Annotated[tuple[Reply, ...], Field(max_length=MAX_GROUP_SIZE)]
    """What the completions spell."""


class Refusal(StrEnum):
    """Why an answer or an offer was not trained on. Only the first three are signs of cheating."""

    WRONG_WEIGHTS = "wrong_weights"
    WRONG_DICE = "wrong_dice"
    MALFORMED = "malformed"
    INCONCLUSIVE = "inconclusive"
    BANNED = "banned"
    STALE = "stale"
    DUPLICATE = "duplicate"
    # Of offers alone:
    UNVERIFIED = "unverified"
    WRONG_QUESTION = "wrong_question"
    UNUSABLE = "unusable"
    FLAT = "flat"
    UNLIKELY = "unlikely"


class Segment(Message):
    tokens: Words
    behaviour_logprobs: Words | None = None
    """From the verifier's pass. None marks tokens that were given, not sampled: they bear no loss."""


class Ending(StrEnum):
    FINISHED = "finished"
    TURN_LIMIT = "turn_limit"
    CONTEXT_LIMIT = "context_limit"
    TOOL_FAILED = "tool_failed"
    ENVIRONMENT_FAILED = "environment_failed"


class Episode(Message):
    """What became of a rollout that has tools or an environment."""

    ending: Ending | None = None
    """None while it goes on."""
    tool_calls: Count = 0
    tool_failures: Count = 0
    tool_timeouts: Count = 0
    """These are among the failures."""
    # The rest is never stored or sent. It is for the trainer that plays the episode and scores it.
    dialogue: Annotated[tuple[dict[str, str], ...], Field(exclude=True)] = ()
    """The messages after the prompt."""
    score: Annotated[float, Field(exclude=True)] = 0.0
    """The sum of the environment's rewards."""
    failure: Annotated[str, Field(exclude=True)] = ""
    """The environment's."""


class Rollout(Message):
    segments: tuple[Segment, ...]
    """The prompt and a completion. In an episode, then an observation and a completion for each turn more."""
    stopped: bool
    """Whether it ended by itself, on a stop token, rather than at a limit."""
    reward: float | None = None
    """None until it is scored, and afterwards if it got no valid score."""
    cut: Count | None = None
    """How many tokens of its last segment count, if a stop string ends it there."""
    episode: Episode | None = None

    @property
    def kept(self) -> Self:
        """What is scored and learned from: the rollout as far as its stop string."""
        if self.cut is None:
            return self
        *earlier, last = self.segments
        size, logprobs = 4 * self.cut, last.behaviour_logprobs or b""
        segments = (*earlier, Segment(tokens=last.tokens[:size], behaviour_logprobs=logprobs[:size]))
        return self.model_copy(update={"segments": segments, "stopped": True, "cut": None})

    @property
    def sampled_ids(self) -> tuple[int, ...]:
        sampled = (segment for segment in self.segments if segment.behaviour_logprobs is not None)
        return unpack_ids(b"".join(segment.tokens for segment in sampled))


def rollout_of(job: Job, row: Row, completion: Completion, logprobs: bytes) -> Rollout:
    segments = Segment(tokens=row.prompt), Segment(tokens=completion.tokens, behaviour_logprobs=logprobs)
    return Rollout(segments=segments, stopped=unpack_ids(completion.tokens)[-1] in job.stop_ids)


def going_on(rollouts: Sequence[Rollout]) -> dict[int, bytes]:
    """By sample, the tokens of each episode that waits for its next turn."""
    return {
        sample: b"".join(segment.tokens for segment in rollout.segments)
        for sample, rollout in enumerate(rollouts)
        if rollout.episode and rollout.episode.ending is None
    }


class Trace(Message):
    """The verifier's evidence on one completion, for people to read. No verdict rests on this copy."""

    errors: Halves
    leads: Halves


class Exhibit(Message):
    """A lease and its answer, as they were signed."""

    lease: Signed
    answer: Signed
    traces: Annotated[tuple[Trace, ...], Field(max_length=MAX_GROUP_SIZE)] = ()
    """For each completion, once the verifier has seen it."""


class Turn(Exhibit):
    """An accepted exhibit, with the worst that the verifier saw in it."""

    logit_error: float
    least_lead: float


class Group(Message):
    """A slot's verified rollouts, or another learner's in our own tokens."""

    slot: Slot
    temperature: Temperature
    turns: tuple[Turn, ...] = ()
    offer: Signed | None = None
    """In place of turns, for another learner's."""
    rollouts: tuple[Rollout, ...]
    replaced: bool = False
    """It was flat, and a refill is learned from in its place."""
    scores: Annotated[dict[Name, tuple[float | None, ...]], Field(max_length=65)] = {}
    """By reward function or environment: its score for each rollout, before its weight."""
    advantage_scale: float = 1.0
    """What its advantages are multiplied by, so that the sources of a mix weigh alike."""

    @property
    def is_flat(self) -> bool:
        return len({each.reward for each in self.rollouts} - {None}) < 2

    @property
    def worker(self) -> str:
        """Who finished it."""
        return self.workers[-1]

    @property
    def workers(self) -> list[str]:
        """Who gets credit: one for each turn."""
        return [self.offer.signer] if self.offer else [turn.answer.signer for turn in self.turns]

    def scored(self, rewards: Sequence[float | None]) -> Self:
        pairs = zip(self.rollouts, rewards, strict=True)
        rollouts = tuple(rollout.model_copy(update={"reward": reward}) for rollout, reward in pairs)
        return self.model_copy(update={"rollouts": rollouts})


class Batch(Document):
    """A step's scored groups in slot order: enough to replay the step or to verify it again."""

    KIND: ClassVar[str] = "batch"

    groups: tuple[Group, ...]
    left_out: tuple[Count, ...] = ()
    """The slots of any trainer whose gradient was not finite. Nothing was learned from them."""

    @property
    def learned(self) -> list[Group]:
        return [
            group.model_copy(update={"rollouts": tuple(each.kept for each in group.rollouts)})
            for group in self.groups
            if not group.replaced and group.slot.index not in self.left_out
        ]


class Dossier(Document):
    """The answers that prove a worker a cheat, in the order in which they were judged."""

    KIND: ClassVar[str] = "dossier"

    exhibits: Annotated[tuple[Exhibit, ...], Field(max_length=MAX_EXHIBITS)]
    refusals: Annotated[tuple[Refusal | None, ...], Field(max_length=MAX_EXHIBITS)] = ()
    """For each exhibit. None if it was accepted, and counts only with the others."""


class Ban(Message):
    """A trainer's ban. The owner's is an order, and needs no evidence."""

    peer: PeerId
    reason: Name
    evidence: Blob
    """A Dossier."""


class OrderKind(StrEnum):
    AMEND = "amend"
    ADMIT = "admit"
    REVOKE = "revoke"
    BAN = "ban"
    UNBAN = "unban"
    RECOVER = "recover"
    PAUSE = "pause"
    RESUME = "resume"
    ROLLBACK = "rollback"

    def require(self, named: set[str]) -> None:
        """Raise ValueError unless these are just the fields that such an order has."""
        needs = {
            OrderKind.AMEND: {"recipe"},
            OrderKind.ADMIT: {"peer", "role"},
            OrderKind.RECOVER: {"peer", "parent"},
            OrderKind.PAUSE: set[str](),
            OrderKind.RESUME: set[str](),
            OrderKind.ROLLBACK: {"step"},
        }.get(self, {"peer"})
        if named != needs:
            wanted = " and ".join(sorted(needs)) or "its run"
            raise ValueError(f"an order to {self} names {wanted}, and nothing else")


class Order(Document):
    """A change to the run. The owner signs it, and it acts once committed."""

    KIND: ClassVar[str] = "order"

    run: Hash
    epoch: Count = 0
    """That of the commit that holds it. Only a recovery names a new one."""
    sequence: Count
    """Counts from 1, so that no order acts twice."""
    kind: OrderKind
    recipe: Recipe | None = None
    peer: PeerId | None = None
    role: Role | None = None
    """What an admitted peer may be."""
    parent: Hash | None = None
    """The commit from which a recovery goes on, with `peer` as the only voter."""
    step: Count | None = None
    """The version whose weights a rollback brings back."""

    @model_validator(mode="after")
    def _has_what_its_kind_needs(self) -> Self:
        fields = ("recipe", "peer", "role", "parent", "step")
        self.kind.require({name for name in fields if getattr(self, name) is not None})
        return self


class CommitKind(StrEnum):
    TRAIN = "train"
    ORDER = "order"
    ROLLBACK = "rollback"
    END = "end"


class Aim(Message):
    """What the curriculum wants of one source in one step."""

    favour: Annotated[float, Field(ge=0, le=1e12)] = 1.0
    """The bandit's factor on its weight."""
    top: Level = 0
    """The hardest level to draw, if the source's own lowest is not higher."""


class Mean(Message):
    """A running mean."""

    count: Count = 0
    value: float = 0.0

    def after(self, value: float, memory: float = math.inf) -> Self:
        """Once there are more values than `memory`, the old ones fade."""
        count = self.count + 1
        return type(self)(count=count, value=self.value + (value - self.value) / min(count, memory))


class Strand(Message):
    """The curriculum's state for one source. Each mean is over groups."""

    drawn: Count = 0
    aims: Annotated[tuple[Aim, ...], Field(min_length=1, max_length=65)] = (Aim(),)
    """One for each open step. A step keeps its own while later commits come, since workers are on it."""
    promise: Mean = Mean()
    """Of the size of advantages, in their group's standard deviations. A flat group counts as 0."""
    variance: Mean = Mean()
    """Of rewards, within the groups that are not flat."""
    at_top: Mean = Mean()
    """Of rewards at the top level, since that was last judged."""


class SourceState(Message):
    drawn: Count = 0
    """How many tasks the run has taken from its sources."""
    strands: Annotated[dict[SourceName, Strand], Field(max_length=MAX_SOURCES)] = {}


class Contribution(Message):
    """What one worker delivered since the commit before, in groups. Each turn counts as one."""

    peer: PeerId
    accepted: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    rejected: Annotated[dict[Name, Annotated[int, Field(ge=0, lt=1 << 32)]], Field(max_length=16)] = {}


class Commit(Document):
    """One link of a ledger. Step 0 is the base model, with no patch and no batch."""

    KIND: ClassVar[str] = "commit"

    chain: Hash
    epoch: Count = 0
    height: Count
    parent: Hash
    kind: CommitKind
    step: Annotated[int, Field(ge=-1, lt=1 << 62)]
    """-1 for an order that comes before step 0."""
    policy_hash: Hash
    patch: Blob | None = None
    batch: Blob | None = None
    voters: Annotated[tuple[PeerId, ...], Field(min_length=1, max_length=MAX_VOTERS)]
    """Who decides the next commit, the oldest first."""
    round: Hash | None = None
    """Of the attempts at a step, the one that made it."""
    members: Annotated[tuple[PeerId, ...], Field(max_length=MAX_VOTERS)] = ()
    """The trainers of that round."""
    orders: Annotated[tuple[Signed, ...], Field(max_length=64)] = ()
    bans: Annotated[tuple[Ban, ...], Field(max_length=64)] = ()
    source: SourceState = SourceState()
    contributions: Annotated[tuple[Contribution, ...], Field(max_length=MAX_CONTRIBUTIONS)] = ()
    metrics: Annotated[dict[Name, int | float], Field(max_length=512)] = {}
