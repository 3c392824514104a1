"""What a dashboard shows, as its JSON API gives it. Every string may hold a peer's text."""

from enum import StrEnum
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict

from ..recipe import Accept


class Panel(BaseModel):
    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )

    @cached_property
    def encoded(self) -> bytes:
        """Its JSON, made once for all who ask."""
        return self.model_dump_json().encode()


class Health(Panel):
    state: Literal["training", "starting", "paused", "finished", "stopped", "troubled", "stalled", "unknown"]
    """`stopped`: the folder's node is not running. `unknown`: no trainer answers, or not the learner."""
    sentence: str

    @property
    def is_well(self) -> bool:
        return self.state not in ("stopped", "stalled", "unknown")


class Alert(Panel):
    kind: Literal[
        "no_step",
        "no_quorum",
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
    severity: Literal["warning", "critical"]
    text: str
    remedy: str
    peer: str | None = None


class Viewer(Panel):
    node: str | None
    """The node that this dashboard runs in, or whose folder it reads."""
    is_public: bool
    """Without the token: no held-out task, no address and no control."""
    can_control: bool
    why_not: str | None
    """What the controls lack."""


class Sharing(Panel):
    learner: str
    """Whose chain the dashboard reads: the folder's learner, or by invite the founder."""
    accept: Accept
    """`signed` means that it checks no proofs."""
    learners: int | None
    """How many are at work, itself among them. None if this node is not in the swarm."""
    own_groups: int
    shared_groups: int


class SourceRow(Panel):
    name: str
    weight: float
    share: float
    """Of the groups that are planned now: its part of the weights, as any bandit tilts them."""
    levels: tuple[int, int] | None
    """Its lowest level and its highest."""
    top: int | None
    """The hardest that is drawn now."""
    reward: float | None
    """Like `flat_share`, over its groups of the last 32 steps, or of those since a rollback."""
    flat_share: float | None
    eval_reward: float | None


class Overview(Panel):
    run_id: str
    model: str
    sharing: Sharing | None
    """Of a share run, in which every other figure here is one learner's."""
    health: Health
    alerts: list[Alert]
    viewer: Viewer
    step: int
    steps: int
    height: int
    """The last commit's. It changes whenever the ledger does."""
    policy_hash: str
    paused: bool
    finished: bool
    seconds_since_step: float | None
    seconds_left: float | None
    reward: float | None
    eval_reward: float | None
    """The newest held-out score. Like `reward`, it passes over steps that were rolled back."""
    base_eval_reward: float | None
    tokens_per_second: float | None
    workers: int | None
    """How many are at work. None without a trainer's report."""
    accepted: int
    """Groups, summed over the ledger."""
    rejected: dict[str, int]
    patch_bytes: int
    """Of every patch so far."""
    bytes_saved: int
    """For each worker, against downloading every version whole."""
    sources: list[SourceRow]
    """Empty if the run has one source, with no levels."""
    has_episodes: bool
    """Whether a recent step had any. Then each turn of a group counts as one in `accepted`."""


class Line(Panel):
    steps: list[int]
    values: list[float]


class Series(Panel):
    stride: int
    """How many steps each point is the mean of."""
    lines: dict[str, Line]
    """By the keys of metrics.jsonl, and `patch_bytes`, `tokens_per_second`, `sources/NAME/share` of the
    groups, and `per_episode/NAME` for each count in `episodes/NAME`."""
    rollbacks: dict[int, int]
    """The step that each rollback made, and the step whose weights it has."""


class Condition(StrEnum):
    WORKING = "working"
    IDLE = "idle"
    """Connected, with no work to be had."""
    SLOW = "slow"
    OUT_OF_DATE = "out_of_date"
    UNREACHABLE = "unreachable"
    DISHONEST = "dishonest"
    """Its proofs fail."""
    BANNED = "banned"
    """By the owner, which needs no evidence."""
    UNKNOWN = "unknown"
    """No trainer's report is to be had, as after the run's end."""


class Claims(Panel):
    """What a peer says of itself. Nothing checks it."""

    name: str | None = None
    version: int | None = None
    """Of the policy that it holds."""
    policy_hash: str | None = None
    device: str | None = None
    software: str | None = None


class PeerRow(Panel):
    id: str
    role: Literal["trainer", "worker", "learner"]
    condition: Condition
    why: str
    """The condition's cause, as a sentence."""
    accepted: int
    rejected: dict[str, int]
    share: float
    """Of all accepted groups."""
    banned: str | None
    admitted: bool
    voter: bool
    claims: Claims
    seconds_a_group: float | None
    """As a trainer has timed it."""
    seconds_since_seen: float | None
    seen_by: list[str]
    """The trainers that are in touch with it."""
    address: str | None = None
    """If this node knows it. Never in the public view."""


class Peers(Panel):
    peers: list[PeerRow]
    reasons: dict[str, str]
    """What each reason for a refusal means."""


class LearnerRow(Panel):
    """From `model` on, it is the learner's own word unless `is_from_ledger`, and None without its card."""

    id: str
    condition: Condition
    why: str
    claims: Claims
    seconds_since_seen: float | None
    is_from_ledger: bool
    model: str | None = None
    accept: Accept | None = None
    step: int | None = None
    steps: int | None = None
    finished: bool | None = None
    reward: float | None = None
    """Of its own groups in its last step."""
    eval_reward: float | None = None


class Flow(Panel):
    """What one learner did with another's offers, in groups. It is the taker's word, as its row is."""

    taker: str
    sender: str
    taken: int
    refused: dict[str, int]


class Learners(Panel):
    learners: list[LearnerRow]
    """The one whose ledger this is comes first."""
    flows: list[Flow]
    left_out: int
    """Further learners that the ledger or a card names."""
    reasons: dict[str, str]
    """What each reason for a refusal means."""


class TrainerRow(Panel):
    id: str
    name: str | None
    voter: bool
    reachable: bool | None
    leads: bool
    step: int | None
    doing: str | None
    """In its own words. Never in the public view."""
    free_disk: int | None
    """Bytes."""


class Spread(Panel):
    version: int
    workers: int
    """How many say that this is the newest that they hold."""


class Trainers(Panel):
    trainers: list[TrainerRow]
    has_quorum: bool | None
    quorum: str
    """As a sentence."""
    epoch: int
    version: int
    policy_hash: str
    model_bytes: int
    patch_bytes: int
    """Of the newest version."""
    spread: list[Spread]
    """The newest version first."""
    step_seconds: dict[str, float]
    """Where the time of a recent step went, on average, by chore."""
