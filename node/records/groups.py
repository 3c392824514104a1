"""Verified rollouts, their groups and batches, and the signed evidence behind them."""

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated, Any, ClassVar, Self

import zstandard
from pydantic import Field

from ...swarm.errors import BadMessage
from ...swarm.wire import KIB, MIB, Count, Document, Message, Signed
from ..recipe import MAX_GROUP_SIZE, Temperature
from .prefixes import by_hash, with_whole_prompts
from .tokens import Packed32, PackedBfloat16, unpack_ids
from .work import Completion, DiscardReason, Job, Lease, Name, Row, Slot

MAX_EVIDENCE_ANSWERS = 32
"""The most signed answers in the evidence for one ban."""
MAX_EXPANDED = 1024 * MIB
"""The most bytes that a compressed batch may expand to. A larger batch is stored uncompressed."""
SMALLEST_SAVING = 32 * KIB
"""A batch that compression would shrink by less stays in format 1, which every release reads."""


class Segment(Message):
    """A span of a rollout's tokens that were either all given to the model or all sampled by it."""

    tokens: Packed32
    behaviour_logprobs: Packed32 | None = None
    """Each token's log-probability under the version that sampled it (TRL's old log-probs), as computed in
    the verification pass. None marks given tokens, which are masked from the loss.
    """
    after: Annotated[tuple[Count, Count] | None, Field(exclude_if=operator.not_)] = None
    """For given tokens that do not simply follow the turn before: an earlier turn of the rollout, and how
    many of the first tokens of its prompt and reply they follow.
    """
    origin: Annotated[tuple[Count, Count] | None, Field(exclude_if=operator.not_)] = None
    """For an episode's reply: which of the group's `turns` holds it, and in which row."""


class Ending(StrEnum):
    """Why an episode ended."""

    FINISHED = "finished"
    TURN_LIMIT = "turn_limit"
    CONTEXT_LIMIT = "context_limit"
    TOOL_FAILED = "tool_failed"
    ENVIRONMENT_FAILED = "environment_failed"
    AGENT_FAILED = "agent_failed"


FAILED_ENDINGS = {Ending.ENVIRONMENT_FAILED: "environment", Ending.AGENT_FAILED: "agent"}
"""The endings that leave an episode unscored, each with what failed."""


class Episode(Message):
    """The progress and outcome of a rollout that has tools, an environment or an agent."""

    ending: Ending | None = None
    """Why it ended, or None while it continues."""
    tool_calls: Count = 0
    tool_failures: Count = 0
    tool_timeouts: Count = 0
    """The calls that timed out, which `tool_failures` also counts."""
    turn_scores: Annotated[tuple[float, ...], Field(exclude_if=operator.not_)] = ()
    """What the environment or the agent gave for each turn, if it rewards single turns."""
    # The rest is never stored or sent. It is for the trainer that runs the episode and scores it.
    dialogue: Annotated[tuple[dict[str, str], ...], Field(exclude=True)] = ()
    """The messages after the prompt."""
    messages: Annotated[tuple[dict[str, Any], ...], Field(exclude=True)] = ()
    """With tools, the dialogue as TRL passes it to rewards, with the reasoning and the calls parsed."""
    answers: Annotated[tuple[str | None, ...], Field(exclude=True)] = ()
    """Each reply's final answer. None where its reasoning never ended."""
    answer_tokens: Annotated[int | None, Field(exclude=True)] = None
    """How many tokens the last answer takes, if reasoning came before it."""
    score: Annotated[float | None, Field(exclude=True)] = None
    """The sum of the environment's or the agent's rewards. None if it leaves that to the reward functions."""
    has_raised_at_limit: Annotated[bool, Field(exclude=True)] = False
    """Whether its agent raised at the turn limit or a full context, or its framework blamed the model."""
    failure: Annotated[str, Field(exclude=True)] = ""
    """The environment's or the agent's error message, if it failed."""
    tool_error: Annotated[str, Field(exclude=True)] = ""
    """The name and the error message of the tool whose failure ended it."""
    environment: Annotated[Any, Field(exclude=True)] = None
    """An `EnvironmentCopy` for the reward functions, if it was played with one of TRL's environments."""


class Rollout(Message):
    """One sampled attempt at a task: its tokens, their log-probabilities and its reward."""

    segments: tuple[Segment, ...]
    """The prompt and a completion, followed by an observation and a completion for each further turn.

    An episode that failed before its first turn has none.
    """
    stopped: bool
    """Whether it ended by itself, on a stop token, rather than at a limit."""
    reward: float | None = None
    """None until it is scored, and afterwards if it got no valid score."""
    cut: Count | None = None
    """How many tokens of the last segment are kept, if a stop string ends the rollout there."""
    episode: Episode | None = None

    @property
    def up_to_stop(self) -> Self:
        """The rollout up to its stop string, which is the part that is scored and trained on."""
        if self.cut is None:
            return self
        *earlier, last = self.segments
        kept_bytes = 4 * self.cut  # Ids and log-probabilities both take 4 bytes a token.
        logprobs = last.behaviour_logprobs or b""
        kept = {"tokens": last.tokens[:kept_bytes], "behaviour_logprobs": logprobs[:kept_bytes]}
        shortened = last.model_copy(update=kept)
        return self.model_copy(update={"segments": (*earlier, shortened), "stopped": True, "cut": None})

    @property
    def sampled_ids(self) -> tuple[int, ...]:
        """The ids of the tokens that the model sampled, over all turns."""
        sampled = (segment for segment in self.segments if segment.behaviour_logprobs is not None)
        return unpack_ids(b"".join(segment.tokens for segment in sampled))


def build_rollout(job: Job, row: Row, completion: Completion, logprobs: bytes) -> Rollout:
    """Build an unscored rollout from a row's completion and the verifier's log-probabilities for it."""
    segments = Segment(tokens=row.prompt), Segment(tokens=completion.tokens, behaviour_logprobs=logprobs)
    return Rollout(segments=segments, stopped=unpack_ids(completion.tokens)[-1] in job.stop_ids)


class ProofTrace(Message):
    """What the verifier measured on each token of one completion, for display. No verdict uses this copy."""

    errors: PackedBfloat16
    """How far each claimed logit was from the verifier's."""
    leads: PackedBfloat16
    """Each token's sampling margin: by how many logits it won the seeded sampling, or negative if it lost."""


class SignedAnswer(Message):
    """A lease and its answer, as they were signed."""

    lease: Signed
    answer: Signed
    traces: Annotated[tuple[ProofTrace, ...], Field(max_length=MAX_GROUP_SIZE)] = ()
    """A trace for each completion, once the answer has been verified."""
    sequences: Annotated[
        tuple[Packed32, ...], Field(max_length=MAX_GROUP_SIZE, exclude_if=operator.not_)
    ] = ()
    """Those that the lease's prefixes name. A group stores none, since its earlier turns hold them."""

    @property
    def whole_job(self) -> Job:
        """The lease's job with its whole prompts. Raises BadMessage."""
        return with_whole_prompts(Lease.decode(self.lease.body).job, by_hash(self.sequences))


class Turn(SignedAnswer):
    """An accepted answer, with the worst values that verification found in it."""

    logit_error: float
    """The largest mean logit error of any completion."""
    least_lead: float
    """The smallest sampling margin of any token."""


class Group(Message):
    """The rollouts of one task: a slot's verified ones, or another learner's in our own tokens."""

    slot: Slot
    temperature: Temperature
    turns: tuple[Turn, ...] = ()
    """The signed answers that produced the rollouts. Episodes have several, in the order of verification."""
    offer: Signed | None = None
    """For another learner's group, its signed offer, in place of `turns`."""
    rollouts: tuple[Rollout, ...]
    replaced: bool = False
    """Whether it had zero variance, and a resampled group is trained on in its place."""
    scores: Annotated[dict[Name, tuple[float | None, ...]], Field(max_length=65)] = {}
    """The unweighted score of each rollout, by reward function or environment."""
    advantage_scale: float = 1.0
    """The factor on its advantages that puts the sources of a mix on the same scale."""
    extra_columns: Annotated[dict[str, list[Any]], Field(exclude=True, repr=False)] = {}
    """What the rewards gave to `log_extra`. It may hold the answer, so no batch or message has it: see
    `run.extra_columns`.
    """

    @property
    def is_flat(self) -> bool:
        """Whether the group has zero variance: no two of its valid rewards differ."""
        return len({rollout.reward for rollout in self.rollouts} - {None}) < 2

    @property
    def worker(self) -> str:
        """The peer that generated the last turn."""
        return self.workers[-1]

    @property
    def workers(self) -> list[str]:
        """The peers that get credit for the group, one for each turn."""
        return [self.offer.signer] if self.offer else [turn.answer.signer for turn in self.turns]

    @property
    def has_episodes(self) -> bool:
        """Whether its rollouts were played with tools, an environment or an agent."""
        return any(rollout.episode for rollout in self.rollouts)

    def origins(self) -> list[list[tuple[int, int]]]:
        """List, for each turn of each rollout, which of `turns` holds its reply, and in which row.

        Without a recorded origin, turn n of every episode that got so far is in answer n, in their order.
        """
        row_counts = Counter[int]()

        def next_row(turn: int) -> tuple[int, int]:
            row_counts[turn] += 1
            return turn, row_counts[turn] - 1

        return [
            [reply.origin or next_row(turn) for turn, reply in enumerate(rollout.segments[1::2])]
            for rollout in self.rollouts
        ]

    def replies_as_turn(self, turn: int) -> tuple[Rollout, ...]:
        """Return the rollouts of one verified answer, marked as the rows of the episodes' answer `turn`."""

        def mark(row: int, rollout: Rollout) -> Rollout:
            prompt, reply = rollout.segments
            marked = reply.model_copy(update={"origin": (turn, row)})
            return rollout.model_copy(update={"segments": (prompt, marked)})

        return tuple(itertools.starmap(mark, enumerate(self.rollouts)))

    def with_rewards(self, rewards: Sequence[float | None]) -> Self:
        """Return a copy whose rollouts have these rewards."""
        pairs = zip(self.rollouts, rewards, strict=True)
        rollouts = tuple(rollout.model_copy(update={"reward": reward}) for rollout, reward in pairs)
        return self.model_copy(update={"rollouts": rollouts})


class StoredBatch(Document):
    """Format 2 of a batch: the bytes of format 1, as one zstd frame."""

    KIND: ClassVar[str] = "batch"

    format: Annotated[int, Field(ge=1)] = 2
    zstd: Annotated[bytes, Field(strict=True)] | None = None
    """None in a batch of format 1."""


class Batch(Document):
    """A step's scored groups in slot order: enough to replay the step or to verify it again."""

    KIND: ClassVar[str] = "batch"

    groups: tuple[Group, ...]
    left_out: tuple[Count, ...] = ()
    """The slot indices of any trainer whose gradient was not finite. Those groups were not trained on."""

    def encode_compactly(self) -> bytes:
        """Encode it for storage, with each prompt once.

        Every row has its prompt in the lease and again in the rollout. A lease's signature covers its exact
        bytes, so they are compressed rather than rewritten.
        """
        plain = self.encode()
        if len(plain) > MAX_EXPANDED:
            return plain
        compressed = StoredBatch(zstd=zstandard.compress(plain)).encode()
        # Release 0.1.0 would misread episodes, and format 2 tells it to upgrade.
        has_episodes = any(group.has_episodes for group in self.groups)
        return compressed if has_episodes or len(plain) - len(compressed) >= SMALLEST_SAVING else plain

    @classmethod
    def decode(cls, data: bytes, limit: int = MAX_EXPANDED) -> Self:
        """Parse either format. Raises BadMessage, also if it would expand to over `limit` bytes."""
        if (frame := StoredBatch.decode(data).zstd) is None:
            return super().decode(data)
        try:
            # zstd allocates whatever size a frame declares, so look at that first.
            if not 0 <= zstandard.frame_content_size(frame) <= limit:
                raise BadMessage(f"this batch does not expand to {limit:,} bytes or fewer")
            return super().decode(zstandard.decompress(frame))
        except zstandard.ZstdError as error:
            raise BadMessage(f"malformed Batch: {error}") from None

    @property
    def trained_groups(self) -> list[Group]:
        """The groups that are trained on, with each rollout cut at its stop string."""
        return [
            group.model_copy(update={"rollouts": tuple(rollout.up_to_stop for rollout in group.rollouts)})
            for group in self.groups
            if not group.replaced and group.slot.index not in self.left_out
        ]


class BanEvidence(Document):
    """The signed answers that prove that a worker cheated, in the order in which they were verified."""

    KIND: ClassVar[str] = "dossier"

    exhibits: Annotated[tuple[SignedAnswer, ...], Field(max_length=MAX_EVIDENCE_ANSWERS)]
    refusals: Annotated[tuple[DiscardReason | None, ...], Field(max_length=MAX_EVIDENCE_ANSWERS)] = ()
    """The verdict on each answer. None means that it was accepted, and is evidence only when pooled with the
    others.
    """
