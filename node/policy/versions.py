"""One model in memory that can be moved to any committed version, by applying and undoing patches."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...swarm.broadcast.store import SHARD_SIZE, Blob, MissingShard
from ..errors import NodeError, TransientError
from ..run.evals import best_step
from ..run.folder import Run
from ..run.manifest import Probe
from ..run.routes import Route, is_near, patches_between, rank_routes
from ..run.snapshots import BestVersion, Snapshot
from .model import Policy

_HASH_BYTES = 32


class Versions:
    """A policy, and the record of which version its weights are. Version N is the weights after step N."""

    def __init__(self, policy: Policy, run: Run) -> None:
        self.policy = policy
        self.last_verified: tuple[int, bytes] | None = None
        """The version that was last compared with the ledger, and the hash that it had."""
        self.move_seconds = 0.0
        """How long `checkout` took when it last had to move the weights."""
        self._run = run
        self._held: int | None = None

    @property
    def held(self) -> int | None:
        """The version that the policy's weights are, or None if it has none yet or a change broke off."""
        return self._held

    def checkout(self, version: int) -> Policy:
        """Move the policy to `version` and return it, using only what is on disk. Raises MissingShard."""
        if self._held != version:
            started = time.monotonic()
            with self._run.shards.reading():
                if not (is_near(self._held, version) and self._has_patches_to(version)):
                    self.load_route_start(rank_routes(self._run, self._held, version)[0])
                self.apply_patches_to(version)
            self.move_seconds = time.monotonic() - started
        return self.policy

    def checkout_verified(self, version: int) -> Policy:
        """Move the policy to `version` and return it.

        Raises TransientError unless it has the committed hash.
        """
        policy_hash = self.checkout(version).hash()
        if policy_hash != self._hash_of(version):
            self.forget()
            self.policy.base_hash = None
            raise TransientError(
                f"Version {version}, rebuilt from its patches, does not have the hash in the ledger. "
                "Either this machine's memory is faulty or the run's trainers published a wrong patch."
            )
        self.last_verified = version, policy_hash
        return self.policy

    def load_base(self) -> None:
        """Load the base model under an adapter, if there is one and it is not loaded. Raises MissingShard."""
        base = self._run.manifest.model.base
        if base is not None and self.policy.base_hash is None:
            self.policy.load_base(self._run.shards.stream(base))

    def load_route_start(self, route: Route) -> None:
        """Load the version at which a route starts, unless the route starts from the held one."""
        if route.load is None:
            return
        with self.changing_to(route.start):
            self.load_base()
            self.policy.load(self._run.shards.stream(route.load))
            if route.merged_patch is not None:
                self.policy.apply_patch(partial(self._stream_merged_patch, route.merged_patch))

    def apply_patches_to(self, version: int) -> None:
        """Move from the held version to `version` one patch at a time, forwards or back."""
        start = self._held
        assert start is not None, "patches need a version to start from"
        for patch, reached in patches_between(self._run, start, version):
            with self.changing_to(reached):
                self.policy.apply_patch(partial(self._run.shards.stream, patch), undo=version < start)

    # For a trainer, which also changes the weights itself

    @contextmanager
    def changing_to(self, version: int) -> Iterator[None]:
        """Let the block change the weights into those of `version`. If it raises, no version is held."""
        self._held = None
        yield
        self._held = version

    def adopt_if_matching(self, version: int) -> bool:
        """Hold `version` if the weights, which the caller has overwritten, have its committed hash."""
        self._held = None
        if self.policy.hash() != self._hash_of(version):
            return False
        self._held = version
        return True

    @contextmanager
    def at_proposed(self, version: int, patch: Blob) -> Iterator[Policy]:
        """Give the policy the weights of a `version` that is not committed yet, within the block."""
        policy = self.checkout(version - 1)
        stream = partial(self._run.shards.stream, patch)
        self._held = None
        policy.apply_patch(stream)
        try:
            yield policy
        finally:
            with self.changing_to(version - 1):
                policy.apply_patch(stream, undo=True)

    def forget(self) -> None:
        """Stop trusting the weights, so that the next move loads them anew."""
        self._held = None

    def build_rollback_patch(self, start: int, version: int) -> Blob:
        """Store the one patch from `start` to an older version's weights. The policy ends up at `start`."""
        shards = self._run.shards
        try:
            with tempfile.TemporaryFile(dir=self._run.path) as start_weights:
                start_weights.writelines(self.checkout(start).serialize())
                start_weights.seek(0)
                pieces = iter(partial(start_weights.read, SHARD_SIZE), b"")
                patch = shards.write(self.checkout_verified(version).patch_from(pieces))
        except MissingShard:
            raise NodeError(
                f"The weights of step {version} are no longer on this trainer's disk. With --max-disk it "
                "keeps only the base model, the best step and the recent ones, so name one of those."
            ) from None
        with self.changing_to(start):
            self.policy.apply_patch(partial(shards.stream, patch), undo=True)
        self.checkout_verified(start)
        return patch

    # Snapshots

    def save_snapshot(self, probe: Probe | None = None) -> None:
        """Store the held version as the run's newest snapshot.

        A trainer passes a `probe`. The snapshot then also gets the best version so far, and a merged patch
        from the base model.
        """
        assert self._held, "version 0 is whole already"
        run = self._run
        step = self._held
        policy_hash = self._hash_of(step)
        best = merged = None
        if probe is not None:
            best = self._snapshot_best(step)
            if not self.policy.has_adapter:  # An adapter's merged patch would be as large as its snapshot.
                merged = self._store_merged_patch(policy_hash)
        snapshot = run.shards.write(self.policy.serialize())
        run.keep_snapshot(
            Snapshot(
                step=step, policy_hash=policy_hash, snapshot=snapshot, merged=merged, probe=probe, best=best
            )
        )

    def _snapshot_best(self, step: int) -> BestVersion | None:
        """Return a snapshot of the best version up to `step`. The policy is at `step` before and after."""
        run = self._run
        previous = run.snapshots.newest
        best = best_step(run, step)
        if not best:
            return None
        if previous and previous.best and previous.best.step == best:
            return previous.best
        try:
            return BestVersion(step=best, snapshot=run.shards.write(self.checkout_verified(best).serialize()))
        except MissingShard:
            return None
        finally:
            self.checkout(step)

    def _store_merged_patch(self, policy_hash: bytes) -> Blob:
        """Store the one patch from the base model to the held version."""
        shards = self._run.shards
        patch = self.policy.patch_from(shards.stream(self._run.manifest.model.weights))
        # Starting with the hash makes its shards differ from those of any step's patch, which outlives it.
        return shards.write(itertools.chain([policy_hash], patch))

    def _stream_merged_patch(self, blob: Blob) -> Iterator[bytes]:
        pieces = self._run.shards.stream(blob)
        yield next(pieces, b"")[_HASH_BYTES:]
        yield from pieces

    def _hash_of(self, version: int) -> bytes:
        run = self._run
        return run.ledger.commit_of(version).policy_hash if version else run.manifest.model.policy_hash

    def _has_patches_to(self, version: int) -> bool:
        return not any(
            self._run.shards.missing(patch)
            for patch, _ in patches_between(self._run, self._held or 0, version)
        )
