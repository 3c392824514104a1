"""`rollswarm serve`: the OpenAI-compatible API for a run's newest version, which it keeps following."""

import asyncio
import os
import socket
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...swarm.broadcast.store import MissingShard, ShardStore
from ...swarm.identity import Identity
from ...swarm.timing import Notifier
from ..errors import NodeError
from ..http_server import is_loopback, listen
from ..lifecycle import race, supervise
from ..peer.follower import LedgerFollower
from ..peer.node import Node
from ..peer.observer import observe
from ..peer.weights import Weights
from ..planning.machine import build_for_inference
from ..policy.compute import Compute
from ..policy.loading import go_offline, quiet_libraries
from ..policy.versions import Versions
from ..report.activity import Activity
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.routes import is_near, rank_routes
from ..tasks.endpoint.generation import Generator
from ..tasks.endpoint.served_policy import ServedPolicy
from ..tasks.endpoint.server import Endpoint

DEFAULT_PORT = 8000
KEY_VARIABLE = "ROLLSWARM_API_KEY"
MIN_KEY_LENGTH = 16

_FOLDER_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5.0
_LAST_PATCH_SECONDS = 60.0
"""For how long the trainers of a run that has ended are asked to stay, so that we get its last version."""
_PARALLEL_LEDGER_REQUESTS = 2


async def serve(
    target: Folder | Invite,
    key: Identity | None,
    host: str,
    port: int | None,
    compute: Compute,
    activity: Activity,
) -> None:
    """Serve the run's newest version until cancelled. A private run's invite needs `key`.

    The API key, if any, is taken from the environment.
    """
    api_key = _pop_api_key(is_required=not is_loopback(host))
    quiet_libraries()
    go_offline()
    with listen("The API", host, port, DEFAULT_PORT) as listener:
        server = _Server(listener, api_key, compute, activity)
        if isinstance(target, Invite):
            await observe(target, key, activity, server.serve_from_swarm)
        else:
            with target.current_run() as run:
                await server.serve_from_folder(run)


@dataclass(frozen=True)
class _Server:
    """The API's socket and key, and where its model runs."""

    listener: socket.socket
    api_key: str | None
    compute: Compute
    activity: Activity

    async def serve_from_folder(self, run: Run) -> None:
        """Serve from another process's folder, which is only read."""
        run.shards = ShardStore(run.shards.folder, read_only=True)
        newest = await self._build_policy(run)
        try:
            await newest.load_from_disk()
        except MissingShard as error:
            raise NodeError(
                f"This node does not hold all of version {newest.step}: {error}. Serve from a trainer's "
                "folder, or from the run's invite."
            ) from None
        await self._serve(run, newest, _follow_folder(run, newest))

    async def serve_from_swarm(self, node: Node) -> None:
        """Serve from a scratch copy of the run, which peers keep up to date."""
        if node.run.manifest.recipe.share is not None:
            raise NodeError("In this run each peer trains a model of its own. Serve a learner's folder.")
        newest = await self._build_policy(node.run)
        weights = Weights(node, newest.versions, self.compute, max_disk=None)

        async def load_and_serve() -> None:
            await weights.load()
            await weights.move_to(newest.step)
            await newest.load_from_disk(newest.versions.held)
            await self._serve(node.run, newest, _follow_swarm(node, weights, newest))

        await supervise(load_and_serve(), _follow_ledger(node, newest))

    async def _build_policy(self, run: Run) -> "_NewestVersion":
        self.activity.doing("loading the model")
        policy = await self.compute(build_for_inference, run, self.compute.device)
        return _NewestVersion(run, Versions(policy, run), self.compute, self.activity)

    async def _serve(self, run: Run, newest: "_NewestVersion", following: Coroutine[Any, Any, None]) -> None:
        endpoint = Endpoint(self.activity.warn, self.listener, allows_any_host=self.api_key is not None)

        async def answer() -> None:
            endpoint.add(
                await self.compute(ServedPolicy, run, newest.versions, newest.generator), self.api_key
            )
            await endpoint.start()
            self._announce(endpoint.base_url)
            await newest.generator.run()

        try:
            await supervise(answer(), following)
        finally:
            await endpoint.close()

    def _announce(self, base_url: str) -> None:
        key = "any API key" if self.api_key is None else f"your {KEY_VARIABLE}"
        self.activity.note(f"Give OpenAI's clients {key} and this base URL:")
        self.activity.command(base_url)
        if not is_loopback(self.listener.getsockname()[0]):
            self.activity.warn("The API uses plain HTTP, so send its key only through a tunnel or TLS.")


class _NewestVersion:
    """A policy that is moved to the ledger's last version, between the generations of requests."""

    def __init__(self, run: Run, versions: Versions, compute: Compute, activity: Activity) -> None:
        self.versions = versions
        self.generator = Generator(versions, compute)
        self.loaded = Notifier()
        self._run = run
        self._compute = compute
        self._activity = activity

    @property
    def step(self) -> int:
        """The ledger's last version."""
        return max(self._run.state.step, 0)

    @property
    def is_held(self) -> bool:
        """Whether the policy is at that version."""
        return self.versions.held == self.step and not self.is_abandoned

    @property
    def is_abandoned(self) -> bool:
        """Whether the owner's recovery has removed the policy's version from the ledger."""
        version, policy_hash = self.versions.last_verified or (0, b"")
        if version == 0 or self.versions.held is None:
            return False
        return version > self.step or self._run.ledger.commit_of(version).policy_hash != policy_hash

    async def load_from_disk(self, version: int | None = None) -> None:
        """Move to a version, by default the last, and check its hash. Raises MissingShard."""
        version = self.step if version is None else version
        async with self.generator.paused():
            if self.is_abandoned:
                self.versions.forget()
            await self._compute(self.versions.checkout_verified, version)
        self._activity.doing(f"serving version {version}")
        self.loaded.notify()


async def _follow_folder(run: Run, newest: _NewestVersion) -> None:
    """Load each version that the folder's node commits, once its patches are there."""

    def can_load() -> bool:
        run.ledger.refresh()
        if newest.is_held:
            return False
        run.snapshots.reload()
        held = None if newest.is_abandoned else newest.versions.held
        route = rank_routes(run, held, newest.step)[0]
        return not any(map(run.shards.missing, route.blobs(run, newest.step)))

    while True:
        await asyncio.sleep(_FOLDER_POLL_SECONDS)
        if await asyncio.to_thread(can_load):
            with suppress(MissingShard):  # The node has just deleted it, and will have a snapshot instead.
                await newest.load_from_disk()


async def _follow_swarm(node: Node, weights: Weights, newest: _NewestVersion) -> None:
    """Download each version's patches while the version before it is served, and then load it."""

    async def catch_up() -> None:
        version = newest.step
        held = None if newest.is_abandoned else newest.versions.held
        if held is not None and is_near(held, version):
            is_ready = await weights.prepare_range(held, version)
        else:  # The patches between may be gone, so requests wait for whichever route there is.
            async with newest.generator.paused():
                if held is None:
                    weights.forget()
                is_ready = await weights.move_to(version)
        if is_ready:
            with suppress(MissingShard):  # A damaged shard is fetched again.
                await newest.load_from_disk(version)
        else:
            await node.connection.wait_to_retry()

    while True:
        await node.ledger_sync.committed.until(lambda: not newest.is_held)
        await node.ledger_sync.until_rewound(catch_up())


async def _follow_ledger(node: Node, newest: _NewestVersion) -> None:
    """Fetch new commits from peers, even after the run's end, since an amendment may reopen it."""
    while True:
        follower = LedgerFollower(node)
        await race(follower.run(_PARALLEL_LEDGER_REQUESTS), follower.until_ended())
        await newest.loaded.until(lambda: newest.is_held, _LAST_PATCH_SECONDS)
        await node.ledger_sync.acknowledge_end(*node.connected_trainers())
        await asyncio.sleep(_RETRY_SECONDS)


def _pop_api_key(is_required: bool) -> str | None:
    """Return the API key, if one is set, and remove it so that no child process inherits it."""
    api_key = os.environ.pop(KEY_VARIABLE, "")
    if not api_key and not is_required:
        return None
    if not api_key:
        raise NodeError(
            f"Other machines could use the API at that address. Set {KEY_VARIABLE} to a secret of at least "
            f"{MIN_KEY_LENGTH} characters, which clients then send as their API key."
        )
    if len(api_key) < MIN_KEY_LENGTH or not all("!" <= character <= "~" for character in api_key):
        raise NodeError(f"{KEY_VARIABLE} must be at least {MIN_KEY_LENGTH} ASCII characters, without spaces.")
    return api_key
