"""One moment of a run, as one node sees it. Health, alerts and peers follow from this alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..recipe import Recipe
from ..records import Commit
from .sightings import Sightings
from .status import Status

RECENT_COMMITS = 32


@dataclass(frozen=True)
class Scene:
    status: Status
    recipe: Recipe
    recent: Sequence[Commit]
    """The ledger's last commits, the oldest first."""
    sightings: Sightings | None
    """None if we are not in the swarm: the folder's node is not running."""
    now: float
    """Unix time."""
    disk: tuple[int, int] | None = None
    """Free and total bytes, where the folder that we read is."""
