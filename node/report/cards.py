"""What a learner says of itself, to other learners and to dashboards. Its chain can prove the figures."""

from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field

from ...swarm.rpc import Rpc
from ...swarm.wire import KIB, Count, Hash, Message
from ..recipe import Accept
from ..records import Contribution
from ..run.folder import Run
from ..run.profile import Profile
from ..run.sync import ManifestRequest
from .series import totals
from .status import public_name

MAX_SENDERS = 64
MAX_LEARNERS = 128
"""That one dashboard asks for their cards, and shows."""


class Card(Message):
    chain: Hash
    model: Annotated[str, Field(max_length=1024)]
    profile: Profile
    accept: Accept
    step: Count
    steps: Count
    finished: bool
    reward: float | None
    """Of its own groups in the last step."""
    eval_reward: float | None
    senders: Annotated[tuple[Contribution, ...], Field(max_length=MAX_SENDERS)]
    """What it has taken and refused of others' groups in all, those that gave most first."""

    @property
    def is_done(self) -> bool:
        return self.finished or self.step >= self.steps

    @classmethod
    def of(cls, run: Run, profile: Profile) -> Self:
        state, figures = run.state, totals(run)
        assert state.recipe.share is not None, "only a learner has a card"
        others = (each for each in run.ledger.credit() if each.peer != run.manifest.trainer)
        return cls(
            chain=run.id,
            model=public_name(run.manifest.model),
            profile=profile,
            accept=state.recipe.share.accept,
            step=max(state.step, 0),
            steps=state.recipe.training.steps,
            finished=state.ended,
            reward=figures.reward,
            eval_reward=figures.eval_reward,
            senders=tuple(sorted(others, key=lambda each: -each.accepted)[:MAX_SENDERS]),
        )


CARD = Rpc("card", ManifestRequest, Card, max_reply=64 * KIB)
"""The request names the share run."""


@dataclass(frozen=True)
class Heard:
    """A learner's last card, timed by our own stopwatch."""

    card: Card
    age: float = 0.0
    waited: float = 0.0
    """For its next step, while it has answered."""
    has_stepped: bool = False
    """Whether it has made a step since it began to answer. Until then it may be replaying old ones."""
