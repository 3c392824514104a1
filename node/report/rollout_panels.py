"""The panels that show rollouts: groups, their tokens and evidence, and held-out answers."""

from typing import Literal

from ..records import Ending
from .panels import Panel


class GroupRow(Panel):
    step: int
    index: int
    worker: str
    version: int
    prompt: str
    """Its end, at most 200 characters."""
    rewards: list[float | None]
    reward: float | None
    """Their mean."""
    use: Literal["learned", "flat", "replaced", "left_out"]
    is_shared: bool
    """Whether another learner wrote it. Then `worker` and `version` are that sender's."""
    workers: list[str]
    """All who wrote a turn of it. `worker` wrote the last."""
    source: str
    difficulty: int | None
    turns: int | None
    """Of its longest episode, if it has episodes."""


class Groups(Panel):
    groups: list[GroupRow]
    steps: list[int]
    """Those that were searched."""
    note: str | None
    """Why some or all are missing."""


class Token(Panel):
    text: str
    logit: float | None
    """As the worker's proof has it."""
    logit_error: float | None
    """How far the verifier's is from that."""
    lead: float | None
    """By how much the token won its draw. Below zero, it lost."""
    logprob: float | None
    doubtful: bool
    """Whether its evidence is outside the tolerances."""


class Move(Panel):
    """One turn of one episode."""

    turn: int
    """From 0."""
    given: str
    """What the model read before it, and did not write in this turn. The first turn follows the prompt."""
    tokens: int
    """How many of its sample's are this turn's."""


class Outcome(Panel):
    ending: Ending | None
    tool_calls: int
    tool_failures: int
    tool_timeouts: int
    """These are among the failures."""


class Sample(Panel):
    index: int
    """Its place in its group."""
    text: str
    tokens: list[Token]
    """Like `text`, only what was sampled, and of every turn."""
    moves: list[Move] = []
    """Of an episode. As evidence for a ban, only the turn that was judged, with the earlier ones as given."""
    outcome: Outcome | None = None
    stopped: bool
    reward: float | None
    scores: dict[str, float | None]
    """Each reward function's, before its weight."""


class TurnRow(Panel):
    turn: int
    worker: str
    rollouts: int
    """How many episodes were still going on."""
    logit_error: float | None
    least_lead: float | None


class Transcript(Panel):
    step: int
    index: int
    worker: str
    version: int
    source: str | None
    """None unless the run has a mix."""
    difficulty: int | None
    prompt: str
    samples: list[Sample]
    turns: list[TurnRow]
    """Those of episodes, each with a proof of its own. The figures below are the worst of them."""
    verdict: str
    """`accepted`; `unverified` for a shared group that was taken unchecked; or a refusal's reason."""
    is_shared: bool = False
    """Then it is in this learner's tokens, and has no evidence but this learner's log-probabilities."""
    logit_error: float | None
    least_lead: float | None
    tolerances: dict[str, float]


class Transcripts(Panel):
    """The refused groups for which a peer was banned."""

    transcripts: list[Transcript]
    note: str | None


class Sitting(Panel):
    step: int
    completion: str
    reward: float | None


class HeldOut(Panel):
    """One held-out task, as each examined version answered it."""

    task: int
    tasks: int
    prompt: str | None
    sittings: list[Sitting]
    note: str | None
    """Why there are none."""
