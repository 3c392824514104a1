"""The one way in which a command starts a node: take its folder, go online, and attach to the run."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..errors import NodeError
from ..lifecycle import log_to
from ..report.activity import Activity
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.stop_record import recording_stop
from .connection import Connection
from .listening import listen
from .node import Node
from .options import Options

NodeRole = Literal["trainer", "worker", "learner", "relay"]

T = TypeVar("T")


@dataclass(frozen=True)
class OpenNode:
    """A node that holds its folder's lock, and is not online yet."""

    folder: Folder
    role: NodeRole
    options: Options
    activity: Activity
    invite: Invite | None

    async def run_online(self, run_id: bytes, main: Callable[[Connection], Coroutine[Any, Any, T]]) -> T:
        """Listen, and run `main` while staying connected to the run's swarm."""
        seeds = self.invite.seeds if self.invite else ()
        is_relay = self.role == "relay"
        async with listen(
            self.folder, run_id, seeds, self.options, self.activity, is_relay=is_relay
        ) as connection:
            return await connection.run_connected(main(connection))

    def attach(self, run: Run, connection: Connection) -> Node:
        """Become a node of `run`, and hand that to the user's watchers, such as a dashboard."""
        node = Node.attach(run, connection, self.activity)
        for watcher in self.options.watchers:
            watcher(node)
        return node


@contextmanager
def open_node(
    home: Path, role: NodeRole, options: Options, activity: Activity, invite: Invite | None = None
) -> Iterator[OpenNode]:
    """Lock the folder `home`, log to it, and record there why the node stops.

    Without an `invite`, the node creates or resumes its own run.
    Raises NodeError if the folder belongs to a node that this role must not take the place of.
    """
    folder = Folder(home)
    with folder.locked():
        log_to(folder.log)
        if invite is None:
            _require_own_folder(folder, role)
        else:
            _require_joinable_folder(folder, role, invite)
        with recording_stop(folder.stop_file, options.root_cause):
            yield OpenNode(folder, role, options, activity, invite)


def _require_own_folder(folder: Folder, role: NodeRole) -> None:
    """Refuse a folder that `rollswarm train` cannot use."""
    state = folder.load_state()
    if role == "learner" and (state.role not in (None, role) or state.chain):
        raise NodeError(f"{folder.path} is the folder of another run's node. Name another --dir.")
    if state.role not in (None, role):
        raise NodeError(f"{folder.path} is a {state.role}'s folder. Give the run its own, with --dir.")


def _require_joinable_folder(folder: Folder, role: NodeRole, invite: Invite) -> None:
    """Refuse a folder whose trained weights `rollswarm join` would put at risk."""
    state = folder.load_state()
    if state.role not in ("trainer", "learner"):
        return
    home = folder.path
    is_another_run = state.run != invite.run.hex()
    if role == "worker":
        raise NodeError(
            f"{home} is a {state.role}'s folder. Add --role {state.role}, or name another --home."
        )
    if role == "relay":
        raise NodeError(f"{home} is a {state.role}'s folder. Name another --home.")
    if role == "trainer" and is_another_run:
        raise NodeError(f"{home} is the folder of another run's {state.role}. Name another --home.")
    if role == "learner" and (state.role == "trainer" or is_another_run):
        raise NodeError(f"{home} holds what another run has trained. Name another --home.")
    if role == "learner" and not state.chain:
        raise NodeError(f"{home} is the folder of this run's creator. Start that with `rollswarm train`.")
