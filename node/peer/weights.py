"""Moving a worker's policy between versions: downloading within its disk limit, and checking each hash."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

from ...swarm.broadcast.store import Blob, MissingShard, size_on_disk
from ...swarm.errors import Unreachable
from ...swarm.wire import MIB
from ..errors import NodeError
from ..policy.compute import Compute
from ..policy.loading import import_from_hub_cache
from ..policy.versions import Versions
from ..run.manifest import Probe
from ..run.resources import ResourceEstimate, format_size
from ..run.routes import Route, is_near, patches_between
from .connection import RETRY_SECONDS
from .node import Node
from .version_fetcher import VersionFetcher

_CATCH_UP_ATTEMPTS = 4
"""How often a late joiner tries to reach the newest version before it takes a lease in any case."""
_PREFETCHED_PATCHES = 4
"""When many steps are committed at once, only so many of the newest patches are prefetched."""


class _Proposal(NamedTuple):
    """A version that is not committed yet."""

    version: int
    patch: Blob
    """What makes it from the version before."""


class Weights:
    """A policy that can be moved to any committed version, with whatever downloads that takes.

    `move_to` ends by calling `on_new_version`, if the version has changed, and then `before_use`. Both run on
    the model thread. A learner also uses this class, for its copies of other learners' models.
    """

    def __init__(
        self,
        node: Node,
        versions: Versions,
        compute: Compute,
        max_disk: int | None,
        *,
        on_new_version: Callable[[], None] = lambda: None,
        before_use: Callable[[], None] = lambda: None,
    ) -> None:
        self.policy = versions.policy
        self._on_new_version = on_new_version
        self._before_use = before_use
        self._node = node
        self._run = node.run
        self._fetcher = VersionFetcher(node)
        self._versions = versions
        self._compute = compute
        self._max_disk = max_disk
        self._model = node.run.manifest.model
        self._estimate = ResourceEstimate.of(self._model)
        self._verified_version: int | None = None
        """The version that the policy is at, if its hash has been checked since it last moved."""
        self._announced_version: int | None = None
        """The version for which `on_new_version` last succeeded."""
        self._proposal: _Proposal | None = None
        """The uncommitted version that the policy is at, if any. `versions` then holds none."""
        self._in_use: Counter[Blob] = Counter()

    async def load(self) -> Probe:
        """Load the newest version that has a probe, and return the probe for the worker's self-check."""
        node = self._node
        run = self._run
        needs_first_weights = self._model.adapter or not run.snapshots.step
        if run.shards.missing(self._model.weights) and needs_first_weights:
            node.activity.doing("looking for the model in this machine's cache")
            async with self._room_for([self._model.weights]):
                await self._compute(import_from_hub_cache, self._model, run.shards)
        # A worker never opens the tokenizer. It holds one so that `rollswarm export` can copy it out.
        async with self._room_for([self._model.tokenizer]):
            await node.blobs.fetch(self._model.tokenizer, "the tokenizer")
        while True:
            snapshot = await self._fetcher.find_trainer_snapshot()
            if snapshot and snapshot.probe:
                version = snapshot.step
                probe = snapshot.probe
            else:
                version = 0
                probe = run.manifest.probe
            if await self.move_to(version):
                return probe

    async def catch_up(self) -> None:
        """Move to the version that the next step samples from, and again if the run has gone far ahead."""
        for _ in range(_CATCH_UP_ATTEMPTS):
            newest = self._run.state.version_for(self._run.state.step + 1)
            if await self.move_to(newest) and is_near(newest, self._run.state.step):
                return

    async def move_to(self, version: int) -> bool:
        """Make the policy ready to generate at `version`, saving a snapshot on the way if one is due.

        Returns False if no peer has a route to it now. It may have been pruned, so choose the version anew.
        """
        node = self._node
        run = self._run
        node.activity.doing(f"waiting for the commit of version {version}")
        await node.ledger_sync.committed.until(lambda: max(run.state.step, 0) >= version)
        snapshot_step = version - version % run.state.recipe.training.snapshot_every
        if run.lacks_snapshot(snapshot_step) and await self._try_routes(snapshot_step):
            node.activity.doing(f"keeping a snapshot of version {snapshot_step}")
            async with self._room_for([], extra_bytes=size_on_disk(self._estimate.version)):
                await self._compute(self._versions.save_snapshot)
        self._fetcher.timeout.begin_attempt()
        if not await self._try_routes(version):
            self._fetcher.timeout.raise_if_expired(f"version {version}")
            await node.connection.wait_to_retry()
            return False
        self._fetcher.timeout.reset()
        if self._announced_version != version:
            self._announced_version = None
            node.activity.doing(f"preparing the engine for version {version}")
            await self._compute(self._on_new_version)
            self._announced_version = version
        await self._compute(self._before_use)
        return True

    async def move_to_proposed(self, version: int, patch: Blob, policy_hash: bytes, proposer: str) -> bool:
        """Make the policy ready to generate at a version that is not committed yet, until the next move.

        `patch` makes it from the version before. Returns False unless that leads to `policy_hash`.
        """
        proposal = _Proposal(version, patch)
        if self._proposal == proposal:
            return True
        if not await self.move_to(version - 1):
            return False
        try:
            async with self._room_for([patch]):
                await self._node.blobs.fetch_once(patch, origins=[proposer])
                self._announced_version = None
                await self._compute(self._apply_proposal, proposal)
        except (Unreachable, MissingShard):
            self._verified_version = None
            return False
        if await self._compute(self.policy.hash) != policy_hash:
            await self._leave_proposal()
            return False
        await self._compute(self._on_new_version)
        return True

    async def prepare_range(self, first: int, last: int) -> bool:
        """Move near version `first`, and download the patches up to `last`. Returns whether that worked.

        It is for a caller that then moves the policy between those versions itself, without the network.
        """
        self._verified_version = None
        self._fetcher.timeout.reset()
        if not (is_near(self._versions.held, first) or await self._try_routes(first)):
            return False
        held = self._versions.held or 0
        patches = [patch for patch, _ in patches_between(self._run, min(held, first), max(held, last))]
        with suppress(Unreachable):
            async with self._room_for(patches):
                await self._fetcher.fetch_blobs(patches, "patches")
                return True
        return False

    def forget(self) -> None:
        """Stop trusting the policy's weights, as after a recovery, so that the next move loads them anew."""
        self._versions.forget()
        self._verified_version = None

    async def follow_rollback(self) -> None:
        """Move to the owner's last rollback, if we hold an older version.

        An idle worker calls this, so that it drops the unwanted weights even if no lease comes for long.
        """
        version = self._run.state.rolled_back
        if (self._verified_version or 0) < version and await self.move_to(version):
            policy_hash = self._run.ledger.commit_of(version).policy_hash.hex()
            self._node.activity.note(f"This node holds version {version}, with the hash {policy_hash}.")

    async def prefetch(self) -> None:
        """Download each patch as soon as it is committed, until cancelled, so that we can pass it on."""
        run = self._run
        while True:
            step = run.state.step
            await self._node.ledger_sync.committed.until(lambda: run.state.step > max(step, 0))  # noqa: B023
            start = max(step, run.state.step - _PREFETCHED_PATCHES, 0)
            await self._fetch_patches_after(start, wait=4 * RETRY_SECONDS)

    async def fetch_last_patches(self) -> None:
        """Download the patches that no lease needed, so that the final policy can be exported here."""
        held = self._proposal.version - 1 if self._proposal else self._versions.held
        if held is not None:
            self._node.activity.doing("fetching the last patches")
            await self._fetch_patches_after(held)

    def _apply_proposal(self, proposal: _Proposal) -> None:
        self._versions.forget()
        self.policy.apply_patch(partial(self._run.shards.stream, proposal.patch))
        self._proposal = proposal

    async def _leave_proposal(self) -> None:
        """Undo the patch of an uncommitted version, if the policy is at one."""
        if (proposal := self._proposal) is None:
            return
        self._proposal = None
        self._verified_version = None

        def undo() -> None:
            with self._versions.changing_to(proposal.version - 1):
                self.policy.apply_patch(partial(self._run.shards.stream, proposal.patch), undo=True)

        with suppress(MissingShard):  # No version is held then, so the next route loads a whole one.
            await self._compute(undo)

    async def _fetch_patches_after(self, start: int, wait: float = 0.0) -> None:
        """Download the patches from version `start` to the newest, stopping at one that is unavailable."""
        with suppress(Unreachable):
            for patch, _ in patches_between(self._run, start, max(self._run.state.step, start)):
                async with self._room_for([patch]):
                    await self._node.blobs.fetch_once(patch, wait=wait)

    async def _try_routes(self, version: int) -> bool:
        """Move to `version` by the first route that works. Returns False if none does."""
        await self._leave_proposal()
        if self._verified_version == version:
            return True
        self._verified_version = None
        for all_routes in (False, True):
            for route in await self._fetcher.find_routes(self._versions.held, version, all_routes=all_routes):
                # A route that failed halfway may have moved the policy away from this one's start.
                if route.load is None and route.start != self._versions.held:
                    continue
                with suppress(Unreachable, MissingShard):  # A damaged shard is fetched again.
                    await self._follow_route(route, version)
                    self._verified_version = version
                    return True
        return False

    async def _follow_route(self, route: Route, version: int) -> None:
        versions = self._versions
        activity = self._node.activity
        if route.initial_blobs:
            async with self._room_for(route.initial_blobs):
                await self._fetcher.fetch_blobs(route.initial_blobs, "the model")
                activity.doing(f"loading version {route.start}")
                await self._compute(versions.load_route_start, route)
                self._fetcher.keep_snapshot_of(route)
        while versions.held is not None and versions.held != version:
            patches, end = self._next_patches(versions.held, version)
            async with self._room_for(patches):
                await self._fetcher.fetch_blobs(patches, "patches")
                activity.doing(f"loading version {version}")
                await self._compute(versions.apply_patches_to, end)
        await self._compute(versions.checkout_verified, version)

    def _next_patches(self, start: int, version: int) -> tuple[list[Blob], int]:
        """Return the next few patches towards `version`, and the version that they lead to.

        Taking a few at a time means that a long history needs no more disk than a short one.
        """
        patches: list[Blob] = []
        end = start
        bytes_left = max(self._estimate.version // 4, MIB)
        for patch, reached in patches_between(self._run, start, version):
            bytes_left -= size_on_disk(patch.size)
            if bytes_left < 0 and patches:
                break
            patches.append(patch)
            end = reached
        return patches, end

    @asynccontextmanager
    async def _room_for(self, blobs: Sequence[Blob], extra_bytes: int = 0) -> AsyncIterator[None]:
        """Delete old shards until `blobs` will fit. Within the block, none of theirs is deleted."""
        largest = max((blob.size for blob in blobs if blob not in self._model.blobs), default=0)
        if largest > self._estimate.shards - self._estimate.model:
            raise NodeError(
                f"The run names a patch of {largest:,} bytes, which is more than its model can need."
            )
        self._in_use.update(blobs)
        try:
            if extra_bytes or any(map(self._run.shards.missing, blobs)):
                wanted_by_peers = self._node.blobs.wanted_by_peers
                await asyncio.to_thread(self._trim, list(self._in_use), extra_bytes, wanted_by_peers)
            yield
        finally:
            self._in_use -= Counter(blobs)

    def _trim(self, in_use: list[Blob], extra_bytes: int, wanted_by_peers: set[bytes]) -> None:
        """Delete shards until the missing parts of `in_use`, and `extra_bytes`, fit in the disk budget.

        The last to go are those that peers are downloading, and those that a late joiner would need.
        """
        run = self._run
        folder = self._node.folder
        budget = self._estimate.shards
        if self._max_disk is not None and folder is not None:
            budget = min(budget, self._max_disk - folder.size(beside=run.shards.folder))
        budget -= extra_bytes + sum(map(run.shards.missing_bytes, in_use))
        newest = run.snapshots.newest
        start_weights = newest.snapshot if newest else self._model.start
        start = newest.step if newest else 0
        later_patches = patches_between(run, start, max(run.state.step, start))
        preferred = wanted_by_peers.union(start_weights.shards, *(patch.shards for patch, _ in later_patches))
        keep = filter(None, (self._model.tokenizer, self._model.base, *in_use))
        used = run.shards.trim(budget, keep, preferred)
        if used is not None and used > budget and self._max_disk is not None:
            raise NodeError(
                f"The run needs {format_size(used - budget)} more disk than --max-disk allows. Raise that, "
                "or clear other runs out of this node's folder."
            )
