"""A worker's side of the lease protocol: asking trainers for leases, and delivering the answers."""

import asyncio
import logging
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from cachetools import LRUCache

from ...swarm.errors import BadMessage, SwarmError
from ...swarm.identity import Identity
from ...swarm.wire import MIB, Signed
from ..peer.ledger_sync import LedgerChange
from ..peer.node import Node
from ..recipe import Numerics
from ..records import (
    BYTES_PER_ID,
    REJECTIONS,
    Answer,
    Completion,
    DiscardReason,
    Job,
    Lease,
    by_hash,
    sequences_of,
    with_whole_prompts,
)
from ..rollouts.protocol import (
    ANSWER,
    LEASE,
    MAX_PROMPT_BYTES,
    SEQUENCES,
    EvalPiece,
    LeaseRequest,
    SequenceRequest,
)
from ..rollouts.scheduler import MAX_HELD
from ..run.protocol import Profile
from ..run.releases import WORKER_SECTIONS, require_known_settings
from .evaluation import EvalAssignment

_POLL_CYCLE_SECONDS = 0.5
"""The time in which an idle worker asks each of several trainers once."""
_LONG_POLL_SECONDS = 4.5
"""How long a worker's only trainer may hold its request while there is no work."""
_COMMIT_TIMEOUT = 10.0
"""Seconds for which leases wait for the commit of their version. After a fork it never comes."""
_COMMITS_SHOWN = 16
"""Only so many of a page's last commits are searched for rejections to warn of."""
_PARALLEL_DELIVERIES = 8
"""How many answers, and how many requests for sequences, may be on their way to one trainer at once."""
_SEQUENCE_BYTES = 64 * MIB
"""How much of the episodes that it has generated a worker remembers, for leases that continue them."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assignment:
    """A lease that this worker holds, with its id and the trainer that issued it."""

    trainer: str
    id: bytes
    lease: Lease
    """With its whole prompts."""


class LeaseClient:
    """Gets leases from a run's trainers in turn, and delivers the answers.

    Each trainer has at most one open request of ours, so one that is slow is passed over. `can_run` says
    whether a job fits the model, and `profile` gives what each request says about this worker.
    """

    def __init__(
        self,
        node: Node,
        identity: Identity,
        can_run: Callable[[Job], bool],
        profile: Callable[[], Profile] = Profile,
    ) -> None:
        self._node = node
        self._identity = identity
        self._can_run = can_run
        self._profile = profile
        self._numerics = node.run.state.recipe.verification.numerics
        self._was_rejected = False
        self._requests: dict[str, asyncio.Task[list[Assignment]]] = {}
        self._deliveries: set[asyncio.Task[None]] = set()
        self._delivery_limits = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_PARALLEL_DELIVERIES)
        )
        self._holding = defaultdict[str, set[bytes]](set)
        """The leases that we owe each trainer. One stays here until its answer has arrived, or is lost."""
        self._evaluation: EvalAssignment | None = None
        """A piece of an evaluation that has come, and is not begun. No request is sent meanwhile."""
        self._sequences = LRUCache[bytes, bytes](_SEQUENCE_BYTES, len)
        self._last_asked_at: dict[str, float] = {}
        self._idle_text = "waiting for a lease"
        """What the screen says while there is no work, going by the last request."""
        node.ledger_sync.subscribe(self._warn_of_rejections)

    async def run(self) -> None:
        """Wait until cancelled, and then cancel the open requests and deliveries."""
        try:
            await asyncio.Event().wait()
        finally:
            for task in (*self._requests.values(), *self._deliveries):
                task.cancel()

    def switch_numerics(self, numerics: Numerics) -> None:
        """Ask from now on for leases under these numerics, and drop the requests that named the old ones."""
        self._numerics = numerics
        for request in self._requests.values():
            request.cancel()
        self._requests.clear()

    async def assignments(self, rows: int, is_idle: Callable[[], bool]) -> list[Assignment]:
        """Ask the trainers until one has work, and return its leases, which are all of one version.

        The caller must `deliver` or `give_up` each. `rows` is the engine's batch size. While `is_idle`
        holds, the screen shows what the worker is waiting for.

        It returns no leases once a piece of an evaluation has come and no request is open. The caller must
        then `take_evaluation`.
        """
        node = self._node
        requests_sent = 0
        while True:
            if assignments := self._take_replies():
                return assignments
            if self._evaluation is not None:
                if not self._requests:
                    return []
                await asyncio.wait(self._requests.values(), return_when=asyncio.FIRST_COMPLETED)
                continue
            diverged = node.ledger_sync.diverged_trainers
            trainers = [trainer for trainer in node.connected_trainers() if trainer not in diverged]
            if is_idle():
                node.activity.doing(self._describe_wait(has_trainer=bool(trainers)))
            if free := [trainer for trainer in trainers if self._may_ask(trainer)]:
                require_known_settings(node.run, WORKER_SECTIONS)
                self._send_request(
                    self._next_in_turn(free), rows, _hold_seconds(len(trainers), requests_sent)
                )
                requests_sent += 1
            if trainers and self._requests:
                await asyncio.wait(
                    self._requests.values(), timeout=_POLL_CYCLE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            else:
                await node.connection.wait_to_retry()

    def deliver(self, assignment: Assignment, completions: tuple[Completion, ...]) -> None:
        """Send a lease's answer to its trainer, in the background."""
        if assignment.lease.job.may_continue:
            self._sequences.update(sequences_of(assignment.lease.job, completions))
        delivery = asyncio.create_task(self._send_answer(assignment, completions))
        self._deliveries.add(delivery)
        delivery.add_done_callback(self._deliveries.remove)

    def give_up(self, assignments: Iterable[Assignment]) -> None:
        """Stop holding these leases. Their trainers learn of it from our next request."""
        for assignment in assignments:
            self._holding[assignment.trainer].discard(assignment.id)

    def take_evaluation(self) -> EvalAssignment:
        """Return the piece for which `assignments` has stopped. Ask for no leases until it is answered."""
        evaluation = self._evaluation
        assert evaluation is not None, "`assignments` returns no leases only if a piece has come"
        self._evaluation = None
        return evaluation

    def take_rejection(self) -> bool:
        """Return whether a proof of ours has been rejected since the last call."""
        if not self._was_rejected:  # The model thread calls this, so a write here could erase a new one.
            return False
        self._was_rejected = False
        return True

    def _take_replies(self) -> list[Assignment]:
        """Clear finished requests until one has leases of the current epoch, and return those."""
        for trainer in [trainer for trainer, request in self._requests.items() if request.done()]:
            assignments = self._requests.pop(trainer).result()
            if assignments and assignments[0].lease.epoch == self._node.run.state.epoch:
                self._holding[trainer].update(assignment.id for assignment in assignments)
                return assignments
        return []

    def _describe_wait(self, *, has_trainer: bool) -> str:
        node = self._node
        if has_trainer:
            return "paused by the owner" if node.run.state.paused else self._idle_text
        if node.ledger_sync.diverged_trainers:
            return "waiting for the owner: this node holds another history of the run than its trainer"
        return f"waiting for a trainer to come back{node.connection.failure_details}"

    def _may_ask(self, trainer: str) -> bool:
        """Return whether to send a trainer a request. Answers that it is slow to take must not pile up."""
        return trainer not in self._requests and len(self._holding[trainer]) < MAX_HELD

    def _next_in_turn(self, trainers: list[str]) -> str:
        """Pick the trainer that was asked longest ago. Those never asked come first, in a random order."""
        return min(trainers, key=lambda trainer: self._last_asked_at.get(trainer, random.random() - 1))

    def _send_request(self, trainer: str, rows: int, hold_seconds: float) -> None:
        request = LeaseRequest(
            run=self._node.run.id,
            rows=rows,
            holding=tuple(self._holding[trainer]),
            hold=hold_seconds,
            profile=self._profile(),
            numerics=self._numerics,
            lease_format=Lease.NEWEST_FORMAT,
        )
        self._last_asked_at[trainer] = time.monotonic()
        self._requests[trainer] = asyncio.create_task(self._request_leases(trainer, request))

    async def _request_leases(self, trainer: str, request: LeaseRequest) -> list[Assignment]:
        try:
            reply = await self._node.network.call(trainer, LEASE, request)
            if reply.rest:
                self._was_rejected = True
                self._idle_text = "backing off: the trainer rejected our last proof"
            else:
                self._idle_text = "waiting for a lease"
            assignments = await self._open_leases(trainer, reply.leases)
            if reply.evaluation is not None:
                self._keep_piece(trainer, reply.evaluation)
            return assignments if await self._matches_ledger(trainer, assignments) else []
        except SwarmError as error:
            self._idle_text = f"waiting for a trainer ({error})"
            await self._node.connection.wait_to_retry()
            return []

    async def _open_leases(self, trainer: str, signed_leases: tuple[Signed, ...]) -> list[Assignment]:
        """Check the signatures and contents of a trainer's leases. Raises BadMessage."""
        leases = {signed.id: signed.open(Lease) for signed in signed_leases}
        for signed in signed_leases:
            lease = leases[signed.id]
            if (signed.signer, lease.run, lease.worker) != (trainer, self._node.run.id, self._identity.id):
                raise BadMessage("it sent a lease that is not from it, to us, for this run")
        if len({lease.slot.version for lease in leases.values()}) > 1:
            raise BadMessage("it sent leases of several versions at once")
        rows = [row for lease in leases.values() for row in lease.job.rows]
        if BYTES_PER_ID * sum(row.prefix.length for row in rows if row.prefix) > MAX_PROMPT_BYTES:
            raise BadMessage("it sent leases whose prompts are too long together")
        limit = asyncio.Semaphore(_PARALLEL_DELIVERIES)
        return await asyncio.gather(*(self._assign(trainer, *entry, limit) for entry in leases.items()))

    async def _assign(
        self, trainer: str, lease_id: bytes, lease: Lease, limit: asyncio.Semaphore
    ) -> Assignment:
        """Restore a lease's whole prompts, asking for the earlier turns unless we generated them."""
        sequences: Mapping[bytes, bytes] = self._sequences
        if any(row.prefix and row.prefix.sequence not in sequences for row in lease.job.rows):
            async with limit:
                reply = await self._node.network.call(trainer, SEQUENCES, SequenceRequest(lease=lease_id))
            sequences = by_hash(reply.sequences)
        job = with_whole_prompts(lease.job, sequences)
        if not self._can_run(job):
            raise BadMessage("it sent a lease that does not fit the model")
        return Assignment(trainer, lease_id, lease.model_copy(update={"job": job}))

    def _keep_piece(self, trainer: str, piece: EvalPiece) -> None:
        """Check a piece of an evaluation, and keep it for `take_evaluation`. Raises BadMessage."""
        if not all(len(job.rows) == 1 and self._can_run(job) for job in piece.jobs):
            raise BadMessage("it sent an evaluation that does not fit the model")
        self._evaluation = EvalAssignment(self._node, trainer, piece)

    async def _matches_ledger(self, trainer: str, assignments: list[Assignment]) -> bool:
        """Wait for the commit of the leases' version, and return whether it has the hash that they name."""
        if not assignments:
            return True
        node = self._node
        run = node.run
        lease = assignments[0].lease
        version = lease.slot.version

        def has_version() -> bool:
            return run.state.epoch == lease.epoch and run.state.step >= version

        await node.ledger_sync.committed.until(
            lambda: has_version() or run.state.epoch > lease.epoch, _COMMIT_TIMEOUT
        )
        if not has_version():
            return False
        allowed_hashes = (None, run.ledger.commit_of(version).policy_hash)
        if any(assignment.lease.policy_hash not in allowed_hashes for assignment in assignments):
            node.ledger_sync.mark_diverged(trainer)
        return trainer not in node.ledger_sync.diverged_trainers

    async def _send_answer(self, assignment: Assignment, completions: tuple[Completion, ...]) -> None:
        answer = Answer(lease=assignment.id, completions=completions).sign(self._identity)
        try:
            async with self._delivery_limits[assignment.trainer]:
                await self._node.network.call(assignment.trainer, ANSWER, answer)
        except SwarmError as error:  # The trainer will lease the slot again.
            log.info("an answer did not reach %s: %r", assignment.trainer, str(error))
        finally:
            self.give_up([assignment])

    def _warn_of_rejections(self, change: LedgerChange) -> None:
        """Warn of our groups that new commits count as not trained on, unless only late or duplicate."""
        for commit in change.commits[-_COMMITS_SHOWN:]:
            counts = next(
                (credit.rejected for credit in commit.contributions if credit.peer == self._node.id), {}
            )
            for reason in counts.keys() - {DiscardReason.STALE, DiscardReason.DUPLICATE}:
                self._was_rejected = True
                outcome = "rejected" if reason in REJECTIONS else "discarded"
                label = DiscardReason.label_of(reason)
                self._node.activity.warn(
                    f"By step {commit.step}, {counts[reason]} more of our groups were {outcome}: {label}."
                )


def _hold_seconds(trainer_count: int, requests_sent: int) -> float:
    """Return how long a trainer may hold a request while it waits for work to come up."""
    if trainer_count == 1:
        return _LONG_POLL_SECONDS
    if requests_sent < trainer_count:  # Another trainer may have work now, so ask each before waiting.
        return 0.0
    return _POLL_CYCLE_SECONDS / trainer_count
