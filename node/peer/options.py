"""The settings that a node's own user chooses. Unlike the run's recipe, peers never need to agree on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...swarm.address import Address
from ..run.resources import ResourceLimits

if TYPE_CHECKING:
    from ..ranks.coordinator import RankCoordinator
    from .node import Node

MAX_NAME = 64
"""The longest `Options.name`."""


@dataclass(frozen=True)
class Options:
    """A node's local settings, most of which are command-line flags."""

    listen: Sequence[Address] = ()
    """The addresses to bind. By default they are chosen from the invite."""
    announce: Sequence[Address] = ()
    """Addresses at which peers can dial this node, such as a forwarded port."""
    peers: Sequence[Address] = ()
    """Peers to dial besides those of the invite."""
    device: str = "auto"
    threads: int | None = None
    upnp: bool = False
    """Whether to ask the router to forward a port."""
    caps: ResourceLimits = ResourceLimits()  # noqa: RUF009 (frozen)
    """The user's limits on memory, disk and upload."""
    engine: str = "auto"
    """The inference engine that a worker generates with."""
    tensor_parallel: int = 1
    """How many GPUs vLLM shards the model over."""
    name: str | None = None
    """What dashboards call this node."""
    watchers: Sequence[Callable[["Node"], None]] = ()
    """Callbacks, such as a dashboard's. Each is called on the event loop once the node holds the run."""
    coordinator: "RankCoordinator | None" = None
    """Under torchrun, the ranks that a trainer is sharded over."""

    def root_cause(self, error: BaseException) -> BaseException:
        """Return why the node is ending with `error`. torchrun signals the others when a rank dies."""
        if self.coordinator is not None and self.coordinator.heartbeats.lost.done():
            return self.coordinator.heartbeats.lost.result()
        return error
