"""A run's status and steps, from its ledger. Every peer that holds the ledger reports the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, Self

from ..recipe import Accept
from ..records import Commit, CommitKind, Contribution
from ..run.evals import with_late_scores
from ..run.folder import Run
from ..run.manifest import ModelInfo, folder_label
from ..run.state import ROLLED_BACK_TO, RunState
from .compute_use import ComputeUse
from .sources import SourceStatus, sources_of
from .totals import read_last_evaluation


class StepTiming(Enum):
    """When a running node announces a step. It does so twice while a held-out score is awaited."""

    PROMPT = auto()
    """At its commit, with its final metrics."""
    PROVISIONAL = auto()
    """At its commit, for people only: its score, or an earlier step's, is still to come."""
    DELAYED = auto()
    """Once that score has come or been given up, with its final metrics."""


@dataclass(frozen=True)
class Step:
    """A committed step, as a line of metrics.jsonl or of the screen."""

    step: int
    policy_hash: str
    patch_bytes: int
    trainers: tuple[str, ...]
    metrics: dict[str, int | float]
    timing: StepTiming = StepTiming.PROMPT

    @classmethod
    def of(cls, commit: Commit) -> Self | None:
        """Return the step that `commit` made, or None if it made no version."""
        if commit.kind not in (CommitKind.TRAIN, CommitKind.ROLLBACK):
            return None
        patch_bytes = commit.patch.size if commit.patch else 0
        return cls(
            commit.step,
            commit.policy_hash.hex(),
            patch_bytes,
            commit.members or commit.voters,
            commit.metrics,
        )

    @property
    def rolled_back_to(self) -> int | None:
        """The step whose weights were restored, if this step is a rollback."""
        step = self.metrics.get(ROLLED_BACK_TO)
        return None if step is None else int(step)

    @property
    def is_flat(self) -> bool:
        """Whether every group had zero variance, so that there was nothing to learn."""
        return self.metrics.get("flat_share") == 1 and not self.metrics.get("shared_groups")

    def to_json(self) -> dict[str, Any]:
        """Return the step as a line of metrics.jsonl, which always has a `reward`, if only a null one."""
        header = {
            "format": 1,
            "step": self.step,
            "policy_hash": self.policy_hash,
            "patch_bytes": self.patch_bytes,
            "trainers": list(self.trainers),
        }
        # The header comes twice, so that its keys are first and no metric can overwrite them.
        return header | {"reward": None} | self.metrics | header


@dataclass(frozen=True)
class PeerStatus:
    """One peer's role and contributions, as the ledger records them."""

    id: str
    role: Literal["trainer", "worker", "learner"]
    accepted: int
    """The number of its groups that were trained on."""
    rejected: dict[str, int]
    """The number that were not, by reason. This includes late and duplicate groups."""
    banned: str | None = None
    """The reason for its ban, or None if it is not banned."""
    admitted: bool = False
    voter: bool = False


@dataclass(frozen=True)
class Status:
    """A run's progress and peers, as `rollswarm status` shows them."""

    run_id: str
    model: str
    model_bytes: int
    step: int
    steps: int
    finished: bool
    private: bool
    policy_hash: str
    metrics: dict[str, int | float]
    """The metrics of the last step."""
    peers: list[PeerStatus]
    paused: bool = False
    epoch: int = 0
    """The generation of the history. It is 0 until the owner first recovers the run."""
    abandoned_steps: Sequence[int] = ()
    """The steps that this node had committed, and that a recovery abandoned."""
    connection: str | None = None
    """How a running node is connected, when read from its folder."""
    mode: Literal["joint", "share"] = "joint"
    """The kind of run. In a share run the status is that of one learner, which is the first of `peers`."""
    accept: Accept = "verified"
    sources: Sequence[SourceStatus] = ()
    """The sources of a mix, or a single source that has difficulty levels."""
    notices: Sequence[str] = ()
    """What is blocking a running trainer: a reward that is down, or a trainer that must upgrade."""
    evaluation: dict[str, int | float] | None = None
    """The newest evaluation on the way to the current weights: its `step`, and its held-out metrics."""
    compute: ComputeUse | None = None
    """Where recent steps' time went. `rollswarm status` adds it, since it takes several commits to read."""
    name: str | None = None
    description: str | None = None
    """What the owner says of the run, as does `name`. Both may hold any character, so a view escapes them."""
    stopped: str | None = None
    """Why the folder's node is not running, if it recorded that and the run has not ended."""

    @classmethod
    def of(cls, run: Run) -> Self:
        """Read a run's status from its ledger."""
        state = run.state
        share = state.recipe.share
        peers = _list_peers(state, run.ledger.credit())
        return cls(
            run_id=run.swarm.hex(),
            model=run.manifest.model.name,
            model_bytes=run.manifest.model.weights.size,
            step=max(state.step, 0),
            steps=state.recipe.training.steps,
            finished=state.ended,
            private=state.recipe.access.private,
            paused=state.paused,
            epoch=state.epoch,
            abandoned_steps=run.ledger.abandoned_steps(),
            policy_hash=state.policy_hash.hex(),
            metrics=run.ledger.commit_of(state.step).metrics if state.step >= 0 else {},
            peers=peers,
            evaluation=read_last_evaluation(run),
            mode="share" if share else "joint",
            accept=share.accept if share else "verified",
            sources=sources_of(state),
            name=state.recipe.name,
            description=state.recipe.description,
        )


def _list_peers(state: RunState, contributions: list[Contribution]) -> list[PeerStatus]:
    """List the trainers, then the contributors by accepted groups, then other admitted or banned peers."""
    ranked = sorted(contributions, key=lambda contribution: -contribution.accepted)
    credit = {contribution.peer: contribution for contribution in ranked}
    peers = dict.fromkeys([*state.by_seniority, *credit, *sorted({*state.admitted, *state.banned})])
    return [
        PeerStatus(
            id=peer,
            role=_role_of(peer, state),
            accepted=credit[peer].accepted if peer in credit else 0,
            rejected=credit[peer].rejected if peer in credit else {},
            banned=state.banned.get(peer),
            admitted=peer in state.admitted or peer in state.trainers,
            voter=peer in state.voters,
        )
        for peer in peers
    ]


def _role_of(peer: str, state: RunState) -> Literal["trainer", "worker", "learner"]:
    if state.recipe.share:
        return "learner"
    return "trainer" if peer in state.trainers else "worker"


def public_name(model: ModelInfo) -> str:
    """Return the model's name as others may see it, which for a folder is only the last part of the path."""
    return folder_label(model.name) if model.is_local else model.name


def history(run: Run) -> list[Step]:
    """Return every committed step, in order, each with its held-out score if that has come."""
    return [step for step in map(Step.of, with_late_scores(run.ledger.commits())) if step is not None]
