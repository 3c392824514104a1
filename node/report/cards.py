"""What a learner says of itself, to other learners and to dashboards. Its chain can prove the figures."""

from typing import Annotated, Literal, Self

from pydantic import Field

from ...swarm.rpc import Rpc
from ...swarm.wire import KIB, Count, Hash, Message
from ..records import CommitKind, Contribution
from ..run.folder import Run
from ..run.profile import Profile
from ..run.sync import ManifestRequest
from .series import totals

MAX_SENDERS = 64


class Card(Message):
    chain: Hash
    model: Annotated[str, Field(max_length=1024)]
    profile: Profile
    accept: Literal["verified", "signed"]
    step: Count
    steps: Count
    finished: bool
    reward: float | None
    """Of its own groups in the last step."""
    eval_reward: float | None
    senders: Annotated[tuple[Contribution, ...], Field(max_length=MAX_SENDERS)]
    """What it has taken and refused of others' groups in all, those that gave most first."""

    @classmethod
    def of(cls, run: Run, profile: Profile) -> Self:
        state, model = run.state, run.manifest.model
        assert state.recipe.share is not None, "only a learner has a card"
        others = (each for each in run.ledger.credit() if each.peer != run.manifest.trainer)
        last = run.ledger.recent(1, CommitKind.TRAIN)
        return cls(
            chain=run.id,
            model=model.name.rstrip("/").rpartition("/")[2] if model.is_local else model.name,
            profile=profile,
            accept=state.recipe.share.accept,
            step=max(state.step, 0),
            steps=state.recipe.training.steps,
            finished=state.ended,
            reward=last[0].metrics.get("reward") if last else None,
            eval_reward=totals(run).eval_reward,
            senders=tuple(sorted(others, key=lambda each: -each.accepted)[:MAX_SENDERS]),
        )


CARD = Rpc("card", ManifestRequest, Card, max_reply=64 * KIB)
"""The request names the share run."""
