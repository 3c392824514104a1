"""One moment of a run, as one node sees it. Health, alerts and peers follow from this alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..recipe import Recipe
from ..records import Commit, CommitKind
from ..run.ledger import Ledger
from .sightings import Sightings
from .status import Status

RECENT_COMMITS = 32


def recent_commits(ledger: Ledger) -> list[Commit]:
    """The last commits, and the last steps too, which a row of orders would crowd out. The oldest first."""
    found = [
        *ledger.recent(RECENT_COMMITS),
        *ledger.recent(RECENT_COMMITS, CommitKind.TRAIN),
        *ledger.recent(1, CommitKind.ROLLBACK),
    ]
    return [commit for _, commit in sorted({each.height: each for each in found}.items())]


@dataclass(frozen=True)
class Scene:
    status: Status
    recipe: Recipe
    recent: Sequence[Commit]
    sightings: Sightings | None
    """None if we are not in the swarm: the folder's node is not running."""
    now: float
    """Unix time."""
    disk: tuple[int, int] | None = None
    """Free and total bytes, where the folder that we read is."""

    @property
    def learner(self) -> str | None:
        """In a share run, the one whose chain the ledger is."""
        return self.status.peers[0].id if self.status.mode == "share" else None

    @property
    def has_folder(self) -> bool:
        """Without one, the ledger is that of the invite."""
        return self.disk is not None
