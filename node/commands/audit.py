"""`rollswarm audit`: verifying a run's whole history, trusting nothing but the run id.

It checks the ledger's signatures, rebuilds each version to its hash, and verifies the rollouts and the ban
evidence again. Start at `_Auditor.audit`. The checks of rollouts and bans are in `audit_rollouts`.
"""

import json
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ...swarm.broadcast.store import Blob, MissingShard, ShardStore
from ...swarm.errors import BadMessage, SwarmError
from ...swarm.identity import Identity
from ..errors import NodeError
from ..inference.packing import Packer
from ..peer.node import Node
from ..peer.observer import PROGRESS_TIMEOUT, observe
from ..planning.machine import build_for_inference
from ..policy.compute import Compute
from ..policy.loading import go_offline, import_from_hub_cache, quiet_libraries
from ..policy.versions import Versions
from ..records import Ban, BanEvidence, Batch, Commit, CommitKind
from ..report.activity import Activity
from ..report.status import Step
from ..run.evals import with_late_scores
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.state import RunState
from .audit_rollouts import recheck_ban, recheck_step
from .swarm_fetcher import SwarmFetcher

Fetch = Callable[[Blob], Awaitable[None]]
"""Fetches a blob, unless it is known that no peer has it. Raises SwarmError if that cannot be found out."""


@dataclass
class Audit:
    """What an audit found. The fields are the keys of `audit --json`."""

    commits: int = 0
    """The number of commits whose links and signatures are valid."""
    versions: list[int] = field(default_factory=list)
    """The steps whose weights were rebuilt to their hash."""
    rollouts: list[int] = field(default_factory=list)
    """The steps whose rollouts were verified again."""
    bans: int = 0
    """The number of bans whose evidence holds."""
    unchecked: dict[str, list[int]] = field(default_factory=dict)
    """The steps that were not fully checked, by what was skipped and why, as in "the rollouts: pruned"."""
    altered: list[tuple[int, str]] = field(default_factory=list)
    """Each failed check, as its step and a description."""
    incomplete: str | None = None
    """Why something that is available, or may be, went unchecked. An audit passes only if this is None."""


async def audit(
    target: Folder | Invite,
    key: Identity | None,
    steps: Container[int] | None,
    compute: Compute,
    activity: Activity,
) -> Audit:
    """Check the ledger, every version and every ban, and the rollouts of `steps` (None for all)."""
    quiet_libraries()
    go_offline()

    async def audit_from_swarm(node: Node) -> Audit:
        await compute(import_from_hub_cache, node.run.manifest.model, node.run.shards)
        await node.discovery.changed.until(lambda: node.discovery.refresh_count)
        fetcher = SwarmFetcher(node, PROGRESS_TIMEOUT)
        await fetcher.adopt_newest_snapshot()
        return await _Auditor(node.run, fetcher.fetch, compute, activity).audit(steps, None)

    async def fetch_nothing(_: Blob) -> None:
        pass

    if isinstance(target, Invite):
        return await observe(target, key, activity, audit_from_swarm)
    with target.current_run() as run:
        run.shards = ShardStore(run.shards.folder, read_only=True)
        with run.shards.reading():
            return await _Auditor(run, fetch_nothing, compute, activity).audit(steps, target.metrics)


class _Auditor:
    """One pass over a run's commits, in order, which collects its findings in an `Audit`."""

    def __init__(self, run: Run, fetch: Fetch, compute: Compute, activity: Activity) -> None:
        self._run = run
        self._fetch = fetch
        self._compute = compute
        self._activity = activity
        self._result = Audit()
        self._first_rebuilt = 0
        self._last_rebuilt = -1
        """Every version from `_first_rebuilt` to this one has been rebuilt to its hash."""
        self._has_base = True
        """False if the run trains an adapter, and its base model is not available."""
        self._versions: Versions
        self._packer: Packer

    async def audit(self, steps: Container[int] | None, metrics_file: Path | None) -> Audit:
        """Run every check. Only the rollouts of `steps` are verified, or all of them if that is None."""
        self._activity.doing("checking the ledger's chain and signatures")
        # Read this first. A running node writes it after the ledger, so it is then never ahead of ours.
        metrics_lines = []
        if metrics_file is not None and metrics_file.exists():
            metrics_lines = metrics_file.read_text(errors="replace").splitlines(keepends=True)
        chain, violation = await self._compute(self._run.ledger.verify_history)
        self._result.commits = len(chain)
        if violation is not None:
            self._result.altered.append(violation)
            return self._result
        self._check_metrics([commit for _, commit in chain], metrics_lines)
        await self._load_model()
        for done, (before, commit) in enumerate(chain):
            progress = self._activity.doing("rebuilding versions and verifying rollouts", unit="%")
            progress(done, len(chain))
            if commit.kind in (CommitKind.TRAIN, CommitKind.ROLLBACK):
                await self._check_version(commit)
            if commit.kind is CommitKind.TRAIN and commit.step and (steps is None or commit.step in steps):
                _, last_commit = chain[-1]
                await self._check_rollouts(before, commit, last_commit.step)
            await self._check_bans(before, commit)
        return self._result

    async def _load_model(self) -> None:
        """Build the policy, and check the tokenizer and an adapter's base model against their hashes."""
        model = self._run.manifest.model
        policy = await self._compute(build_for_inference, self._run, self._compute.device)
        self._versions = Versions(policy, self._run)
        self._packer = Packer(policy)
        await self._check_blob(0, "the tokenizer", model.tokenizer, lambda: None)
        if model.base is not None:
            self._has_base = await self._check_blob(0, "the base model", model.base, self._versions.load_base)

    def _check_metrics(self, commits: list[Commit], lines: list[str]) -> None:
        """Compare metrics.jsonl with the ledger, and record the first line that differs."""
        expected = [step.to_json() for step in map(Step.of, with_late_scores(commits)) if step is not None]
        # A line lacks its late score if release 0.1 wrote it, or an order given while the score was awaited.
        as_committed = [step.to_json() for step in map(Step.of, commits) if step is not None]
        complete_lines = (line for line in lines if line.endswith("\n"))
        for step, line in enumerate(complete_lines):
            with suppress(ValueError, IndexError):
                if json.loads(line) in (expected[step], as_committed[step]):
                    continue
            self._result.altered.append((step, "its line in metrics.jsonl is not what the ledger says"))
            return

    async def _check_version(self, commit: Commit) -> None:
        """Rebuild the commit's version, from the previous one or from a snapshot, and check its hash."""
        step = commit.step
        blob = commit.patch or self._run.manifest.model.start
        has_previous = self._last_rebuilt == step - 1
        newest = self._run.snapshots.newest
        if not has_previous and newest is not None and newest.step == step:
            # The patches that led here were pruned, so start again from the snapshot.
            blob = newest.snapshot
            self._first_rebuilt = step
        can_rebuild = self._has_base and (has_previous or self._first_rebuilt == step)
        if not can_rebuild:
            await self._check_blob(step, "the version", blob, None)
            self._flag_if_skipped(blob, step - 1)
        elif await self._check_blob(
            step, "the version", blob, lambda: self._versions.checkout_verified(step)
        ):
            self._last_rebuilt = step
            self._result.versions.append(step)

    async def _check_rollouts(self, before: RunState, commit: Commit, last_step: int) -> None:
        blob = commit.batch
        if blob is None:
            self._result.altered.append((commit.step, "its commit names no rollouts"))
            return

        def recheck() -> None:
            batch = Batch.decode(self._run.shards.read(blob))
            recheck_step(before, commit, batch, self._run.manifest.model.stop_ids, self._packer_at)

        may_be_pruned = commit.step <= last_step - before.recipe.training.keep_rollouts
        version = before.version_for(commit.step)
        has_version = self._first_rebuilt <= version <= self._last_rebuilt
        check = recheck if has_version else None
        if await self._check_blob(commit.step, "the rollouts", blob, check, may_be_pruned):
            self._result.rollouts.append(commit.step)
        elif not has_version:
            self._flag_if_skipped(blob, version)

    async def _check_bans(self, before: RunState, commit: Commit) -> None:
        # The evidence may come from any version so far, so checking it takes all of them.
        started_from_base = self._first_rebuilt == 0
        has_versions = started_from_base and self._last_rebuilt >= commit.step
        for ban in commit.bans:
            check = partial(self._recheck_ban, before, ban) if has_versions else None
            if await self._check_blob(commit.step, "a ban", ban.evidence, check):
                self._result.bans += 1
            if started_from_base and not has_versions:
                self._flag_if_skipped(ban.evidence, commit.step)

    def _recheck_ban(self, before: RunState, ban: Ban) -> None:
        evidence = BanEvidence.decode(self._run.shards.read(ban.evidence))
        recheck_ban(before, ban, evidence, self._packer_at)

    def _flag_if_skipped(self, blob: Blob, version: int) -> None:
        """Mark the audit incomplete if we have `blob`, but could not rebuild the version that it needs.

        Versions before the newest snapshot are exempt, since a node may prune those.
        """
        if blob.shards and not self._run.shards.missing(blob) and version >= self._run.snapshots.step:
            self._mark_incomplete(
                f"Version {version} could not be rebuilt, so what depends on it was not checked. "
                "Audit a trainer that holds every patch."
            )

    async def _check_blob(
        self,
        step: int,
        subject: str,
        blob: Blob,
        check: Callable[[], object] | None,
        may_be_pruned: bool = False,
    ) -> bool:
        """Fetch `blob`, verify its hashes and run `check`. Returns whether all three succeeded.

        Otherwise `subject` is recorded as altered or as unchecked. `check` is None if the version that it
        would need was not rebuilt.
        """
        try:
            await self._fetch(blob)
        except SwarmError as error:
            self._mark_unchecked(step, subject, "peers were busy or out of reach")
            self._mark_incomplete(
                f"Peers were busy or out of reach ({error}). Try again, or audit a trainer's folder."
            )
            return False
        try:
            if self._run.shards.missing(blob):
                self._mark_unchecked(step, subject, "pruned" if may_be_pruned else "not held")
                return False
            await self._compute(self._verify_hashes, blob)
            if check is None:
                self._mark_unchecked(step, subject, "no rebuilt version to check with")
                return False
            await self._compute(check)
        except MissingShard:
            self._result.altered.append((step, f"a shard of {subject} does not match its hash"))
            return False
        except (BadMessage, NodeError) as error:
            self._result.altered.append((step, f"{subject}: {error}"))
            return False
        return True

    def _verify_hashes(self, blob: Blob) -> None:
        """Read every shard of `blob`. The store raises MissingShard for one that does not match its hash."""
        for _ in self._run.shards.stream(blob):
            pass

    def _mark_unchecked(self, step: int, subject: str, reason: str) -> None:
        self._result.unchecked.setdefault(f"{subject}: {reason}", []).append(step)

    def _mark_incomplete(self, reason: str) -> None:
        """Record why the audit is incomplete. The first reason is kept."""
        if self._result.incomplete is None:
            self._result.incomplete = reason

    def _packer_at(self, version: int) -> Packer:
        self._versions.checkout(version)
        return self._packer
