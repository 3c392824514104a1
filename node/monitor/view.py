"""The dashboard's view of a run: it builds and caches the panels, and passes on the owner's orders."""

import asyncio
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from ...swarm.broadcast.store import Blob
from ...swarm.errors import Unreachable
from ...swarm.identity import Identity
from ..errors import NodeError
from ..lifecycle import supervise
from ..owner.client import order_offline, send_order
from ..owner.orders import NO_ORDERS_MESSAGE
from ..records import Commit, OrderKind, Role
from ..report.format import printable
from ..report.peer_names import PeerNames
from ..report.status import Status, public_name
from ..report.totals import Totals, read_totals
from ..run.folder import Folder, Run
from ..run.invite import Invite
from .archive import Archive
from .learners import build_learners
from .moment import RunMoment, WatchedNode, recent_commits
from .names import remember_names
from .overview import build_overview
from .peers import build_peers
from .schema import Learners, Overview, Peers, Series, Trainers, Viewer
from .series import build_series
from .trainers import build_trainers

if TYPE_CHECKING:
    from ..peer.node import Node
    from .pollers import LearnerPoller, TrainerPoller

PANEL_CACHE_SECONDS = 1.0
"""How long a panel is reused, unless the ledger changes first."""
_FETCH_TIMEOUT = 10.0

T = TypeVar("T")


@dataclass(frozen=True)
class HostNode:
    """The node in whose process a dashboard runs."""

    keeps_folder: bool = True
    """False if its folder is temporary, as the demo's is."""
    has_stopped: bool = False


@dataclass(frozen=True)
class _LedgerSummary:
    """What the ledger says at one head. Each part is read once, however many viewers ask."""

    run: Run
    head: bytes
    status: Status
    recent: list[Commit]
    totals: Totals

    @cached_property
    def series(self) -> Series:
        """The metrics over time, which are read only if someone asks."""
        return build_series(self.run)


@dataclass(frozen=True)
class _PanelCache:
    """The panels that have been built from one moment, and their inputs."""

    summary: _LedgerSummary
    moment: RunMoment
    created_at: float
    panels: dict[Hashable, Any] = field(default_factory=dict)


class RunView:
    """A run as one node sees it, in the form of the dashboard's panels.

    Any thread may read the panels. `private=True` adds what the public view leaves out.
    """

    def __init__(
        self,
        run: Run,
        folder: Folder | None = None,
        key: Identity | None = None,
        clock: Callable[[], float] = time.monotonic,
        invite: Invite | None = None,
    ) -> None:
        """The run is watched through a node's `folder`, or else by its `invite`.

        Orders are signed with `key`, or else with the folder's owner key.
        """
        self.run = run
        self.archive = Archive(run, self._fetch_blob)
        self._folder = folder
        self._node_id = folder.identity().id if folder is not None and folder.key.exists() else None
        self._role = (folder.load_state().role if folder else None) or "node"
        self._invite = invite
        self._key = key
        self._names = PeerNames(run)
        self._node: Node | None = None
        self._poller: TrainerPoller | LearnerPoller | None = None
        self._unpolled_since = time.time()
        self._summary: _LedgerSummary | None = None
        self._cache: _PanelCache | None = None
        self._clock = clock
        self._lock = threading.RLock()

    async def poll_through(self, node: "Node") -> None:
        """Poll the swarm through `node` until cancelled. Meanwhile, orders and fetches go through it too."""
        from .pollers import LearnerPoller, TrainerPoller

        self._poller = LearnerPoller(node) if self.run.state.recipe.share else TrainerPoller(node)
        self._node = node
        try:
            await supervise(self._poller.run(), remember_names(self._names, self._poller.live_reports))
        finally:
            self._node = None
            self._poller = None
            self._unpolled_since = time.time()

    def overview(self, *, private: bool, host: HostNode | None = None) -> Overview:
        """Return the run's health, alerts and totals. `host` is any node that the dashboard runs in."""
        why_not = self._why_no_orders() if private else "This is the public view, which is read-only."
        if private and host is not None and host.has_stopped:
            why_not = "This dashboard has stopped with its node."
        viewer = Viewer(
            node=self._node_id,
            is_public=not private,
            can_control=not why_not,
            why_not=why_not,
            ends_with_node=host is not None,
            is_closing=host is not None and host.has_stopped,
            reopen_command=self._reopen_command() if private and host and host.keeps_folder else None,
        )
        key = (Overview, private, why_not, host)
        return self._cached_panel(
            key, lambda moment, totals: build_overview(moment, totals, viewer, self._read_invite())
        )

    def series(self) -> Series:
        """Return each metric over the whole run."""
        return self._read_ledger().series

    def peers(self, *, private: bool) -> Peers:
        """Return every peer's condition and contribution."""
        return self._cached_panel((Peers, private), lambda moment, _: build_peers(moment, private=private))

    def trainers(self, *, private: bool) -> Trainers:
        """Return the trainers, their quorum, and where a step's time goes."""
        key = (Trainers, private)
        return self._cached_panel(key, lambda moment, _: build_trainers(moment, private=private))

    def learners(self) -> Learners:
        """Return a share run's learners, and the groups that they have exchanged."""
        return self._cached_panel(Learners, build_learners)

    def names(self) -> dict[str, str]:
        """Return the self-reported name of each peer that has one, even if it has left."""
        return self._cached_panel("names", lambda moment, _: moment.names)

    def status(self) -> Status:
        """Return the run's status from its ledger, with no path in the model's name."""
        return self._read_ledger().status

    async def give_order(
        self, kind: OrderKind, peer: str | None, role: Role | None, step: int | None
    ) -> None:
        """Give an order as the run's owner, and return once it is committed."""
        owner = self._owner_key()
        if self._node is not None and (self._folder is None or self._folder.is_running()):
            await send_order(self._node, owner, kind, peer=peer, role=role, step=step)
            return
        is_committed = self._folder is not None and await asyncio.to_thread(
            order_offline, self._folder, owner, kind, peer=peer, role=role, step=step
        )
        if not is_committed:
            raise NodeError("That order needs a running trainer. Start this folder's node, and try again.")
        await asyncio.to_thread(self.run.ledger.refresh)

    def _owner_key(self) -> Identity:
        """Return the key that signs orders, or raise NodeError with the reason why none can be given."""
        if self.run.state.recipe.share is not None:
            raise NodeError(NO_ORDERS_MESSAGE)
        key = self._key
        if key is None and self._folder is not None and self._folder.owner_key.exists():
            key = Identity.load(self._folder.owner_key)
        if key is None or key.id != self.run.state.owner:
            raise NodeError("The controls need the owner's key: start `rollswarm dashboard` with --key FILE.")
        return key

    def _why_no_orders(self) -> str | None:
        try:
            self._owner_key()
        except NodeError as error:
            return str(error)
        return None

    def _reopen_command(self) -> str | None:
        if self._folder is None:
            return None
        return f"rollswarm dashboard {shlex.quote(printable(str(self._folder.path.absolute())))}"

    def _read_invite(self) -> Invite | None:
        if self._folder is None:
            return self._invite
        with suppress(OSError, ValueError, NodeError):  # Its node has not been online yet.
            return Invite.parse(self._folder.invite.read_text())
        return None

    def _read_ledger(self) -> _LedgerSummary:
        """Return the ledger's summary, which is read again only when its head has moved."""
        with self._lock:
            run = self.run
            state = run.state
            if self._summary is None or self._summary.head != state.head:
                status = replace(Status.of(run), model=public_name(run.manifest.model))
                # The file may hold later commits. A page that saw their height would not fetch them again.
                recent = recent_commits(run.ledger, state.height)
                self._summary = _LedgerSummary(run, state.head, status, recent, read_totals(run, status.step))
            return self._summary

    def _cached_panel(self, key: Hashable, build: Callable[[RunMoment, Totals], T]) -> T:
        """Return the panel that is cached under `key`, building it if it is missing or out of date."""
        with self._lock:
            summary = self._read_ledger()
            now = self._clock()
            cache = self._cache
            if cache is None or cache.summary is not summary or now - cache.created_at >= PANEL_CACHE_SECONDS:
                cache = self._cache = _PanelCache(summary, self._current_moment(summary), now)
            if key not in cache.panels:
                cache.panels[key] = build(cache.moment, summary.totals)
            return cache.panels[key]

    def _current_moment(self, summary: _LedgerSummary) -> RunMoment:
        poller = self._poller  # Read once, since the event loop may clear it at any time.
        folder = self._folder
        usage = shutil.disk_usage(folder.path) if folder else None
        return RunMoment(
            status=summary.status,
            recipe=self.run.state.recipe,
            recent=summary.recent,
            live_reports=poller.live_reports() if poller else None,
            now=time.time(),
            disk=(usage.free, usage.total) if usage else None,
            remembered_names=self._names.read(),
            node=WatchedNode(self._node_id, self._role, folder.read_process()) if folder else None,
            unpolled_since=None if poller else self._unpolled_since,
        )

    async def _fetch_blob(self, blob: Blob) -> None:
        if self._node is None:
            raise Unreachable("this folder's node is not running")
        await asyncio.wait_for(self._node.blobs.fetch_once(blob), _FETCH_TIMEOUT)
