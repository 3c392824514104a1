"""Keeping a `RunView` up to date: inside a node, from a node's folder, or with only an invite."""

import asyncio
import importlib
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ...swarm.identity import Identity
from ..lifecycle import EXPECTED_ERRORS, race, supervise
from ..owner.client import invite_from_folder
from ..report.activity import Activity
from ..run.folder import Folder, Run
from ..run.invite import Invite
from .view import RunView

if TYPE_CHECKING:
    from ..peer.node import Node

Show = Callable[[RunView | None], None]
"""A callback that receives the view once a run has been opened, and None if that run is deleted."""

_FOLDER_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5.0
_PARALLEL_LEDGER_REQUESTS = 2

log = logging.getLogger(__name__)


async def watch(target: Folder | Invite, key: Identity | None, activity: Activity, show: Show) -> None:
    """Pass a view of the run to `show`, and keep it up to date until cancelled."""
    if isinstance(target, Folder):
        await _watch_folder(target, key, show)
        return
    from ..peer.observer import observe

    async def watch_through(node: "Node") -> None:
        view = RunView(node.run, key=key, invite=target)
        show(view)
        await supervise(view.poll_through(node), _follow_ledger(node))

    await observe(target, key, activity, watch_through)


class InProcessWatcher:
    """A watcher for a node's `Options.watchers`. It polls the swarm through that node's own connections.

    The node closes its ledger as it stops. The watcher then opens the folder by itself, until `close`.
    """

    def __init__(self, show: Show) -> None:
        self._show = show
        self._nodes = asyncio.Queue["Node"]()
        self._is_offline = asyncio.Event()
        self._reopened: tuple[Run, Folder] | None = None

    def __call__(self, node: "Node") -> None:
        """Receive the node, once it has opened its run."""
        node.connection.resources.callback(self._reopen, node)
        self._nodes.put_nowait(node)

    async def watch(self) -> None:
        """Wait for the node, show a view of its run, and poll until the node goes offline."""
        node = await self._nodes.get()
        if not self._is_offline.is_set():
            view = RunView(node.run, node.folder)
            self._show(view)
            await race(view.poll_through(node), self._is_offline.wait())

    def show_end(self) -> None:
        """Show a new view of the stopped node's folder, with nothing cached from before it stopped."""
        if self._reopened is not None:
            self._show(RunView(*self._reopened))

    def close(self) -> None:
        """Close the folder's ledger."""
        if self._reopened is not None:
            self._reopened[0].ledger.close()

    def _reopen(self, node: "Node") -> None:
        self._is_offline.set()
        with suppress(*EXPECTED_ERRORS):  # The node may be stopping because its folder is damaged.
            if node.folder is not None and (run := node.folder.find_run(node.run.id)):
                self._reopened = run, node.folder
                self.show_end()


async def _watch_folder(folder: Folder, key: Identity | None, show: Show) -> None:
    """Show the folder's run, and then each one that takes its place."""
    run = folder.current_run()
    while True:
        with run:
            view = RunView(run, folder, key)
            show(view)
            await race(_refresh_until_replaced(run, folder), _poll_while_trainers_may_run(view, folder, key))
            show(None)
        run = await _wait_for_run(folder)


async def _wait_for_run(folder: Folder) -> Run:
    while True:
        await asyncio.sleep(_FOLDER_POLL_SECONDS)
        with suppress(*EXPECTED_ERRORS):
            # Opening a run whose folder is still being deleted or copied would create files in it.
            if _find_ledger(folder) is not None:
                return folder.current_run()


async def _refresh_until_replaced(run: Run, folder: Folder) -> None:
    """Pick up the commits that the folder's node writes, until the folder holds another ledger or none."""
    opened = _find_ledger(folder)
    while opened is not None and opened[0] == run.path and _find_ledger(folder) == opened:
        await asyncio.to_thread(run.ledger.refresh)
        await asyncio.sleep(_FOLDER_POLL_SECONDS)


def _find_ledger(folder: Folder) -> tuple[Path, int] | None:
    """Return the path of the folder's current run and its ledger's inode, which a restored backup changes."""
    with suppress(*EXPECTED_ERRORS):
        if path := folder.current_run_path():
            return path, (path / "ledger.sqlite").stat().st_ino
    return None


async def _poll_while_trainers_may_run(view: RunView, folder: Folder, key: Identity | None) -> None:
    """Connect to the swarm while the folder's node runs, or is a trainer that others may go on without."""
    node_id = folder.identity().id if folder.key.exists() else None

    def should_poll() -> bool:
        state = view.run.state
        has_other_trainers = node_id in state.trainers and len(state.trainers) > 1 and not state.ended
        return (folder.is_running() or has_other_trainers) and folder.invite.exists()

    async def wait_until(*, polling: bool) -> None:
        while should_poll() != polling:
            await asyncio.sleep(_FOLDER_POLL_SECONDS)

    while True:
        await wait_until(polling=True)
        try:
            await race(_connect_and_poll(view, folder, key), wait_until(polling=False))
        except EXPECTED_ERRORS as error:
            log.info("lost the swarm: %r", str(error))
            await asyncio.sleep(_RETRY_SECONDS)


async def _connect_and_poll(view: RunView, folder: Folder, key: Identity | None) -> None:
    """Join the swarm as a read-only peer. A private run needs an admitted key, such as the owner's."""
    # The import takes seconds, in which the event loop must go on serving pages.
    await asyncio.to_thread(importlib.import_module, "..peer.observer", __package__)
    from ..peer.connection import visit
    from ..peer.node import Node
    from ..peer.observer import ReadOnlyLedger

    if key is None and view.run.state.recipe.access.private and folder.owner_key.exists():
        key = Identity.load(folder.owner_key)
    async with visit(invite_from_folder(folder), key or Identity()) as connection:
        silent = Activity()
        node = Node.attach(view.run, connection, silent, ReadOnlyLedger(view.run, connection, silent))
        await connection.run_connected(view.poll_through(node))


async def _follow_ledger(node: "Node") -> None:
    """Fetch new commits from peers, even after the run's end, since an amendment may reopen it."""
    from ..peer.follower import LedgerFollower

    while True:
        follower = LedgerFollower(node)
        await race(follower.run(_PARALLEL_LEDGER_REQUESTS), follower.until_ended())
        await node.ledger_sync.acknowledge_end(*node.connected_trainers())
        await asyncio.sleep(_RETRY_SECONDS)
