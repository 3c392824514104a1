"""The panels that a dashboard shows, exactly as its JSON API returns them.

The names of these classes and fields are part of the API, and their docstrings become its OpenAPI
descriptions. Any string may hold text that a peer chose, so show it only as text.
"""

from enum import StrEnum
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ..recipe import Accept
from ..records import Ending
from ..report.compute_use import ComputeUse


class Panel(BaseModel):
    """The base class of the API's replies and their parts."""

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )

    @cached_property
    def encoded(self) -> bytes:
        """The panel as JSON, which is encoded once for all viewers."""
        return self.model_dump_json().encode()


# The overview.


class Health(Panel):
    """The state of the run, in one word and one sentence."""

    state: Literal["training", "starting", "paused", "finished", "stopped", "troubled", "stalled", "unknown"]
    """`stopped`: the folder's node or every trainer has stopped. `unknown`: they do not answer."""
    sentence: str

    @property
    def is_healthy(self) -> bool:
        """Whether a health check should pass."""
        return self.state not in ("stopped", "stalled", "unknown")


class Alert(Panel):
    """A problem with the run, and how to fix it."""

    kind: Literal[
        "no_step",
        "no_quorum",
        "no_worker",
        "slow_reward",
        "node_stopped",
        "missing_trainer",
        "no_signal",
        "failing_reward",
        "failing_tools",
        "failing_environment",
        "refusals",
        "late_worker",
        "filling_disk",
        "unverified",
        "no_sharing",
    ]
    """`no_signal`: nearly all groups have zero variance. `refusals`: many groups are failing verification."""
    severity: Literal["warning", "critical"]
    text: str
    remedy: str
    peer: str | None = None
    """The id of the peer that it concerns, if there is just one."""
    error: str | None = None
    """The error with which the folder's node stopped. The public view has none."""


class Viewer(Panel):
    """What the sender of the request may see and do."""

    node: str | None
    """The id of the node that this dashboard runs in, or whose folder it reads."""
    is_public: bool
    """Whether the request had no token. The public view has no held-out tasks, addresses or controls."""
    can_control: bool
    """Whether it may give orders as the run's owner."""
    why_not: str | None
    """Why it may not give orders."""
    ends_with_node: bool = False
    """Whether the dashboard runs inside a node, as under `train --dashboard`."""
    is_closing: bool = False
    """Whether that node has stopped, so that the dashboard is about to."""
    reopen_command: str | None = None
    """The command that shows that node's folder again. None in the public view, or if it is temporary."""


class InviteText(Panel):
    """The run's invite."""

    command: str
    """The command with which a volunteer joins."""
    warning: str | None
    """Says who can use it, unless anyone on the internet can."""


class Sharing(Panel):
    """One learner's part in a share run, where each learner trains its own model and exchanges rollouts."""

    learner: str
    """The learner whose ledger the dashboard reads: the folder's, or with an invite the run's creator."""
    accept: Accept
    """Which shared groups it takes. `signed` means that it checks no proofs."""
    learners: int | None
    """The number of active learners, including this one. None if this node is not connected to the swarm."""
    own_groups: int
    """The number of groups that it generated itself."""
    shared_groups: int
    """The number of groups that it took from other learners."""


class SourceRow(Panel):
    """One source of tasks."""

    name: str
    weight: float
    share: float
    """Its share of the groups that are being planned: by its weight, as adjusted by the bandit if any."""
    levels: tuple[int, int] | None
    """Its lowest and highest difficulty levels."""
    top: int | None
    """The hardest level that is being sampled."""
    reward: float | None
    """The mean reward of its groups in the last 32 steps, or in those of them since a rollback."""
    flat_share: float | None
    """The share of those groups that had zero variance."""
    eval_reward: float | None
    """Its newest held-out score."""


class Overview(Panel):
    """The run's health, alerts and totals."""

    run_id: str
    name: str | None
    description: str | None
    """What the owner says of the run, as does `name`."""
    invite: InviteText | None
    """None in the public view, since an invite holds addresses."""
    model: str
    sharing: Sharing | None
    """Set only for a share run, in which case every other field describes that one learner."""
    health: Health
    alerts: list[Alert]
    viewer: Viewer
    step: int
    """The last committed step."""
    steps: int
    """The step at which the run ends."""
    height: int
    """The position of the last commit in the ledger. It changes whenever the ledger does."""
    policy_hash: str
    paused: bool
    finished: bool
    seconds_since_step: float | None
    seconds_left: float | None
    reward: float | None
    """The newest mean training reward, ignoring steps that were rolled back."""
    eval_reward: float | None
    """The newest held-out score, ignoring steps that were rolled back."""
    evaluated_step: int | None
    """The step that `eval_reward` comes from."""
    base_eval_reward: float | None
    """The base model's held-out score."""
    tokens_per_second: float | None
    workers: int | None
    """The number of active workers. None if no trainer reports."""
    compute: ComputeUse
    """Where recent steps' time went, and whether another worker or trainer would shorten them."""
    accepted: int
    """The number of groups that were accepted, over the whole run. With `has_episodes`, that of leases."""
    rejected: dict[str, int]
    """The number of groups that were not trained on, by reason.

    Only `wrong_weights`, `wrong_dice` (wrong sampling seed), `malformed` and `inconclusive` are failed
    proofs. The others, such as `stale` (late) and `duplicate`, were only discarded.
    """
    patch_bytes: int
    """The total size of all weight patches so far."""
    bytes_saved: int
    """The download that patches have saved each worker, compared with fetching every version whole."""
    sources: list[SourceRow]
    """Empty if the run has a single source without difficulty levels."""
    has_episodes: bool
    """Whether any step had multi-turn episodes. If so, the counts of work are of each lease of a group."""


# Metrics over time.


class Line(Panel):
    """One metric's values, and the step of each."""

    steps: list[int]
    values: list[float]


class Series(Panel):
    """Every metric over the whole run."""

    stride: int
    """The most steps that a point averages. No point spans a rollback, or an end of an `undone` range."""
    lines: dict[str, Line]
    """The lines, by their keys in metrics.jsonl.

    There are also `patch_bytes`, `tokens_per_second`, `sources/NAME/share` (a source's share of the groups),
    and `per_episode/NAME` for each count `episodes/NAME`.
    """
    latest: dict[str, float]
    """Each line's value in the newest step that has it and was not undone. It is not averaged."""
    rollbacks: dict[int, int]
    """For each rollback, its own step and the step whose weights it restored."""
    undone: list[tuple[int, int]]
    """The first and the last step of each range that a rollback undid, and no later one brought back."""


# Peers, learners and trainers.


class Condition(StrEnum):
    """How a peer is doing."""

    WORKING = "working"
    IDLE = "idle"
    """It is connected, but there is no work for it."""
    SLOW = "slow"
    OUT_OF_DATE = "out_of_date"
    """It is behind the run, or is still loading the model."""
    UNREACHABLE = "unreachable"
    DISHONEST = "dishonest"
    """Its proofs fail."""
    BANNED = "banned"
    """The owner has banned it, which needs no evidence, or has not admitted it to a private run."""
    UNKNOWN = "unknown"
    """No trainer reports on it, as after the run's end."""


class Claims(Panel):
    """What a peer says about itself. Nothing verifies it."""

    name: str | None = None
    """For a peer that has left, the last name that it gave."""
    version: int | None = None
    """The policy version that it holds."""
    policy_hash: str | None = None
    device: str | None = None
    software: str | None = None


class PeerRow(Panel):
    """One peer's condition and contribution."""

    id: str
    role: Literal["trainer", "worker", "learner"]
    condition: Condition
    why: str
    """The cause of its condition, as a sentence."""
    accepted: int
    """The number of its groups that were accepted. In a run with episodes, that of its leases."""
    rejected: dict[str, int]
    """The number that were not trained on, by reason: failed proofs, but also late and duplicate groups."""
    share: float
    """Its share of all accepted work."""
    banned: str | None
    """The reason for its ban, or None if it is not banned."""
    admitted: bool
    """Whether the owner has admitted it."""
    voter: bool
    """Whether it is a trainer that votes on commits."""
    claims: Claims
    seconds_a_group: float | None
    """The seconds that it takes for each lease, which is a group unless the run has episodes."""
    seconds_since_seen: float | None
    seen_by: list[str]
    """The trainers that are in touch with it."""
    address: str | None = None
    """Its network address, if this node knows it. The public view never has it."""


class Peers(Panel):
    """Every peer of the run."""

    peers: list[PeerRow]
    reasons: dict[str, str]
    """An explanation of each reason for not training on a group."""
    left_out: int = 0
    """The most connected workers that a trainer's report had no room for. `peers` may lack them."""


class LearnerRow(Panel):
    """One learner of a share run.

    Unless `is_from_ledger`, the fields from `model` on are self-reported, and are None until it answers.
    """

    id: str
    condition: Condition
    why: str
    """The cause of its condition, as a sentence."""
    claims: Claims
    seconds_since_seen: float | None
    is_from_ledger: bool
    """Whether it is the learner whose ledger the dashboard reads."""
    model: str | None = None
    accept: Accept | None = None
    step: int | None = None
    steps: int | None = None
    finished: bool | None = None
    reward: float | None = None
    """The mean reward of its own groups in its last step."""
    eval_reward: float | None = None


class Flow(Panel):
    """What one learner did with the groups that another offered. Like its row, this may be self-reported."""

    taker: str
    """The id of the receiver."""
    sender: str
    taken: int
    """The number of groups that the receiver trained on."""
    refused: dict[str, int]
    """The number that it did not, by reason: failed proofs, but also duplicate and zero-variance groups."""


class Learners(Panel):
    """The learners of a share run, and the groups that flow between them."""

    learners: list[LearnerRow]
    """The learner whose ledger the dashboard reads comes first."""
    flows: list[Flow]
    left_out: int
    """The number of further learners that the ledger or a learner's status names."""
    reasons: dict[str, str]
    """An explanation of each reason for not training on an offered group."""


class TrainerRow(Panel):
    """One trainer."""

    id: str
    name: str | None
    voter: bool
    reachable: bool | None
    """Whether this node or another trainer can reach it, or None if that is unknown."""
    leads: bool
    """Whether it is the leader of the trainers."""
    step: int | None
    doing: str | None
    """What it says that it is doing. The public view never has it."""
    free_disk: int | None
    """Its free disk space, in bytes."""


class Spread(Panel):
    """How many workers hold one policy version."""

    version: int
    workers: int
    """The number of workers that report this as their newest version."""


class Trainers(Panel):
    """The trainers, their quorum, and the newest weights."""

    trainers: list[TrainerRow]
    has_quorum: bool | None
    quorum: str
    """The state of the quorum, as a sentence."""
    epoch: int
    """The generation of the history, which rises when the owner recovers the run. It is not a data epoch."""
    version: int
    """The newest policy version, which is the last committed step."""
    oldest_current_version: int
    """The oldest version with which a worker is not out of date."""
    policy_hash: str
    model_bytes: int
    patch_bytes: int
    """The size of the newest version's patch."""
    spread: list[Spread]
    """The number of workers on each policy version, the newest first."""
    step_seconds: dict[str, float]
    """The mean seconds that recent steps spent on each activity: the overview's `compute.phases`."""


# Rollouts: groups, their tokens and proofs, and answers to held-out tasks.


class GroupRow(Panel):
    """A summary of one group: the rollouts of one task."""

    step: int
    index: int
    """Its position in its step."""
    worker: str
    version: int
    """The policy version that generated it."""
    prompt: str
    """The end of its prompt, at most 200 characters."""
    rewards: list[float | None]
    """Each rollout's reward, or None for one that was not scored."""
    reward: float | None
    """The mean of those rewards."""
    use: Literal["learned", "flat", "replaced", "left_out"]
    """Its part in the update.

    `flat`: it had zero variance. `replaced`: it had zero variance, and a resampled group took its place.
    `left_out`: it was left out because a gradient was not finite.
    """
    is_shared: bool
    """Whether another learner generated it. If so, `worker` and `version` are that sender's."""
    workers: list[str]
    """Every worker that generated one of its turns. `worker` generated the last."""
    source: str
    difficulty: int | None
    turns: int | None
    """The number of turns in its longest episode, if it has episodes."""


class Groups(Panel):
    """The result of a search for groups."""

    groups: list[GroupRow]
    steps: list[int]
    """The steps that were searched."""
    note: str | None
    """Why some or all of the groups are missing."""
    names: dict[str, str] = {}
    """The self-reported names of these groups' workers, by peer id."""


class Token(Panel):
    """One sampled token, with what verification measured on it."""

    text: str
    logit: float | None
    """Its logit, according to the worker's proof."""
    logit_error: float | None
    """How far the verifier's logit is from that."""
    lead: float | None
    """Its sampling margin: by how many logits it won the seeded sampling. If negative, it lost."""
    logprob: float | None
    doubtful: bool
    """Whether its measurements are outside the tolerances."""


class Move(Panel):
    """One turn of one episode."""

    turn: int
    """Its number, from 0."""
    given: str
    """The observation that the model read before this turn.

    The first turn has none, unless an agent gave it another prompt than the group's.
    """
    tokens: int
    """How many of the sample's tokens belong to this turn."""
    lease: int
    """The `turn` of the `TurnRow` whose answer holds it."""
    kept_tokens: int | None = None
    """If an agent did not extend the turn before: how many tokens of an earlier one come before `given`."""
    reward: float | None = None
    """What the environment or the agent gave for this turn, if it rewards single turns."""


class Outcome(Panel):
    """How an episode ended, and how its tool calls went."""

    ending: Ending | None
    tool_calls: int
    tool_failures: int
    tool_timeouts: int
    """Timeouts are also counted in `tool_failures`."""
    error: str | None = None
    """The error of the environment, tool or agent that ended it, without URLs, folders and keys.

    Only the trainer that played the episode has it, and the public view never does.
    """


class Sample(Panel):
    """One rollout."""

    index: int
    """Its position in its group."""
    text: str
    """What the model sampled, in all turns. Observations are in `moves`."""
    tokens: list[Token]
    """The tokens of `text`."""
    moves: list[Move] = []
    """An episode's turns. Ban evidence has only the verified turn, with the earlier ones in its `given`."""
    outcome: Outcome | None = None
    stopped: bool
    """Whether it came to its own end, rather than being truncated."""
    reward: float | None
    scores: dict[str, float | None]
    """Each reward function's score, before weighting."""
    extra_columns: dict[str, str] = {}
    """What the rewards gave to `log_extra`, with JSON for what is not text. Empty in the public view."""


class TurnRow(Panel):
    """One lease of a group of episodes, which has its own worker and proof."""

    turn: int
    worker: str
    rollouts: int
    """The number of turns that it holds."""
    logit_error: float | None
    """The largest mean logit error of any completion."""
    least_lead: float | None
    """The smallest sampling margin of any token."""


class Transcript(Panel):
    """One group in full: its prompt, its rollouts, and the result of verifying them."""

    step: int
    index: int
    worker: str
    version: int
    source: str | None
    """The task's source, or None unless the run has a mix of them."""
    difficulty: int | None
    prompt: str
    samples: list[Sample]
    turns: list[TurnRow]
    """The leases, if the rollouts are episodes."""
    verdict: str
    """`accepted`, `unverified` for a shared group that was taken unchecked, or why it was rejected."""
    is_shared: bool = False
    """Whether another learner generated it. If so, it has this learner's tokens and logprobs only."""
    logit_error: float | None
    """The largest mean logit error of any completion, in any turn."""
    least_lead: float | None
    """The smallest sampling margin of any token, in any turn."""
    tolerances: dict[str, float]
    """The limits that applied when it was verified."""


class Transcripts(Panel):
    """The evidence for a ban: the groups for which the trainers banned a peer."""

    transcripts: list[Transcript]
    note: str | None
    """Why there are none, or that the ban has been lifted."""
    was_banned: bool = False
    """Whether the trainers have ever banned the peer, even if the owner has lifted that ban."""


class Sitting(Panel):
    """One policy version's answer to a held-out task."""

    step: int
    completion: str
    reward: float | None
    skipped: int = 0
    """The number of evaluated versions that are left out between the answer before and this one."""
    can_show_skipped: bool = False
    """Whether this node holds some of those, which a request for that range of versions returns."""
    rolled_back_to: int | None = None
    """The step that was restored, if the run was rolled back since the answer before."""


class HeldOut(Panel):
    """One held-out task, as successive policy versions answered it."""

    task: int
    """The task's index, from 0."""
    tasks: int
    """The number of held-out tasks."""
    prompt: str | None
    sittings: list[Sitting]
    """The answers of the evaluated versions, oldest first."""
    note: str | None
    """Why there are no answers, or that some are left out."""
