"""Carrying out the owner's orders, such as a pause, an amendment or a rollback, by committing them.

Each order is a task of its own, which takes as long as it takes. Its sender gives it a random *ticket*, and
asks by that ticket until it has an outcome. A pause, an amendment and a rollback go in between two steps.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from ...swarm.errors import BadMessage, Refused
from ...swarm.privacy import without_paths
from ...swarm.wire import Signed
from ..errors import NodeError
from ..lifecycle import EXPECTED_ERRORS, explain, race
from ..owner.orders import ENDED_MESSAGE, require_rollback
from ..peer.node import Node
from ..peer.version_fetcher import VersionFetcher
from ..policy.compute import Compute
from ..policy.versions import Versions
from ..recipe import Recipe
from ..records import Commit, Order, OrderKind
from ..report.activity import Phase
from ..report.metrics import with_commit_time
from ..run.protocol import MAX_EXPLANATION, ORDER, WITHDRAW, OrderOutcome, OrderSubmission
from ..run.releases import require_known
from ..run.state import RunState
from .consensus import Consensus
from .membership import Membership

_QUORUM_SECONDS = 2.0
"""How long an order waits for a quorum: trainers that have just started are still finding each other."""
_STEP_TIMEOUT = 10.0
"""How many seconds a pause waits for a step that is being committed. To drop that would cost a replay."""
_REPLY_SECONDS = 1.0
"""How long a request waits for the order's outcome, before its sender is told what the order waits for."""
_VOTE_TIMEOUT = 3.0
"""How many seconds a withdrawal waits for a vote that is under way."""
_MAX_TICKETS = 64
"""How many finished orders are remembered."""


@dataclass
class _OrderJob:
    """One order that is being carried out, or was."""

    order: Signed
    first_height: int
    """No commit before this one holds the order."""
    doing: str | None = "checking the order"
    """What to tell its sender. None while it waits for whatever the trainer is doing."""
    is_withdrawn: asyncio.Event = field(default_factory=asyncio.Event)
    result: asyncio.Future[OrderOutcome] = field(default_factory=asyncio.Future)

    @property
    def is_running(self) -> bool:
        """Whether it has neither finished nor been withdrawn."""
        return not (self.result.done() or self.is_withdrawn.is_set())


@dataclass
class _Rollback:
    """A rollback to `step` that waits for the trainer's main loop, which alone may move the policy."""

    order: Signed
    step: int
    error: Exception | None = None
    attempt: asyncio.Task[None] | None = None


class OrderHandler:
    """Takes the owner's orders, checks them, commits them, and tells their senders the outcome."""

    def __init__(
        self,
        node: Node,
        membership: Membership,
        consensus: Consensus,
        versions: Versions,
        compute: Compute,
        preloaded: Callable[[Recipe], AbstractAsyncContextManager[None]],
    ) -> None:
        """Entering `preloaded` raises NodeError if this trainer could not go on under a recipe."""
        self._node = node
        self._run = node.run
        self._membership = membership
        self._consensus = consensus
        self._versions = versions
        self._compute = compute
        self._preloaded = preloaded
        self._jobs: dict[bytes, _OrderJob] = {}
        """The running and the latest finished orders, by their senders' tickets."""
        self._new_jobs = asyncio.Queue[_OrderJob]()
        self._rollback: _Rollback | None = None
        self._orders_holding_steps = 0

    @property
    def owes_rollback(self) -> bool:
        """Whether a rollback waits for the main loop to call `roll_back`."""
        return self._rollback is not None

    async def serve(self) -> None:
        """Answer requests to take an order or to withdraw one."""
        gate = self._run.require_access
        await self._node.handle(ORDER, lambda _peer, submission: self.take(submission), gate)
        await self._node.handle(WITHDRAW, lambda _peer, submission: self.withdraw(submission), gate)

    async def run(self) -> None:
        """Carry out each order that arrives, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._run_job(await self._new_jobs.get()))

    async def take(self, signed: Signed) -> OrderOutcome:
        """Start on an order, or say how it stands. Raises Refused only to a sender without a ticket."""
        if not isinstance(signed, OrderSubmission) or signed.ticket is None:
            return await self._take_without_ticket(signed)
        try:
            job = self._job_for(signed.order, signed.ticket)
        except BadMessage as error:
            return self._invalid_order_outcome(signed, error)
        return await self._wait_for_outcome(job, _REPLY_SECONDS)

    async def withdraw(self, submission: OrderSubmission) -> OrderOutcome:
        """Stop work on an order, and say what became of it. Its ticket starts nothing after this."""
        try:
            job = self._job_for(submission.order, submission.ticket or submission.id)
        except BadMessage as error:
            return self._invalid_order_outcome(submission, error)
        job.is_withdrawn.set()
        return await self._wait_for_outcome(job, WITHDRAW.wait)

    async def roll_back(self) -> None:
        """Try once to commit the rollback that is owed. Another trainer's step may still get in first.

        The policy must be at the ledger's last step.
        """
        rollback = self._rollback
        assert rollback is not None, "none is owed"
        attempt = asyncio.create_task(self._try_rollback(rollback))
        rollback.attempt = attempt
        try:
            await asyncio.wait([attempt])
        finally:
            attempt.cancel()
        if self._rollback is rollback and (rollback.error or self._is_number_used(rollback.order)):
            self._end_rollback()
        if not attempt.cancelled():
            attempt.result()

    async def _take_without_ticket(self, signed: Signed) -> OrderOutcome:
        """Serve a sender that gives no ticket, and so expects a failure as Refused."""
        order = Signed(body=signed.body, signer=signed.signer, signature=signed.signature)
        job = self._job_for(order, order.id)
        outcome = await self._wait_for_outcome(job, ORDER.wait)
        if job.result.done():
            self._jobs.pop(order.id, None)  # The owner may give the same order again.
        if outcome.failure is not None:
            doubt = (
                "it may still be committed, as `rollswarm status` will show: " if outcome.may_commit else ""
            )
            raise Refused(doubt + outcome.failure)
        return outcome

    def _invalid_order_outcome(self, signed: Signed, error: BadMessage) -> OrderOutcome:
        """Report an order that is not the owner's next. If its number is used, it may be in the ledger."""
        return OrderOutcome(failure=_explanation(str(error)), may_commit=self._is_number_used(signed))

    def _job_for(self, order: Signed, ticket: bytes) -> _OrderJob:
        """Find the ticket's job, or start one. Raises BadMessage unless a new order is the owner's next."""
        job = self._jobs.get(ticket)
        if job is not None and job.order == order:
            return job
        self._run.state.open_next_order(order)
        job = next(
            (other for other in self._jobs.values() if other.is_running and other.order == order), None
        )
        if job is None:
            job = _OrderJob(order, self._run.state.height + 1)
            self._new_jobs.put_nowait(job)
        self._jobs[ticket] = job
        finished = [known for known, other in self._jobs.items() if other.result.done()]
        for old_ticket in finished[:-_MAX_TICKETS]:
            del self._jobs[old_ticket]
        return job

    async def _wait_for_outcome(self, job: _OrderJob, timeout: float) -> OrderOutcome:
        """Return the job's outcome, or after `timeout` seconds what it is waiting for."""
        await asyncio.wait([job.result], timeout=timeout)
        if job.result.done():
            return job.result.result()
        return OrderOutcome(doing=_explanation(job.doing or self._node.activity.now.text))

    async def _run_job(self, job: _OrderJob) -> None:
        """Execute an order, and set its outcome by whether the ledger holds it in the end."""
        try:
            if not job.is_withdrawn.is_set():
                await race(self._execute(job), job.is_withdrawn.wait())
            failure = "it was withdrawn" if job.is_withdrawn.is_set() else "another order came first"
        except EXPECTED_ERRORS as error:
            failure = explain(error).removesuffix(".")
        run = self._run
        head = run.state.head
        may_win_vote = self._consensus.withdraw(job.order)
        if may_win_vote and self._membership.has_quorum:
            await self._node.ledger_sync.committed.until(lambda: run.state.head != head, _VOTE_TIMEOUT)
        if any(job.order in commit.orders for commit in run.ledger.commits(job.first_height)):
            job.result.set_result(OrderOutcome(height=run.state.height))
        else:
            may_commit = may_win_vote and run.state.head == head
            job.result.set_result(OrderOutcome(failure=_explanation(failure), may_commit=may_commit))

    async def _execute(self, job: _OrderJob) -> None:
        order = self._run.state.open_next_order(job.order)
        if order.kind is OrderKind.RECOVER:
            raise Refused("a recovery cannot be sent: run `rollswarm recover` on a stopped trainer's folder")
        job.doing = "waiting for a quorum"
        await self._require_quorum()
        if order.step is not None:  # Only a rollback names a step.
            job.doing = None
            await self._await_rollback(job.order, order.step)
            return
        self._run.state.build_order_commit(
            job.order
        )  # Fail before any slow work if the order is not allowed.
        if order.recipe is not None:
            self._require_amendable(job.order, order.recipe)
            job.doing = "checking the amendment against its tasks and rewards"
        async with nullcontext() if order.recipe is None else self._preloaded(order.recipe):
            await self._commit(job, holds_steps=order.kind in (OrderKind.PAUSE, OrderKind.AMEND))
        if order.peer is not None:
            self._node.activity.note(f"The owner's order: {order.kind} {order.peer}.")
        elif order.recipe is not None:
            self._node.activity.note("The owner has amended the run.")

    def _require_amendable(self, signed: Signed, recipe: Recipe) -> None:
        require_known(signed.body, "The amendment", "on the trainer")
        if self._run.state.ended:
            raise NodeError("The run has ended. Start `rollswarm train` with the new file to open it again.")
        if recipe.access.private and not self._run.state.recipe.access.private:
            raise NodeError(
                "A run is made private by starting `rollswarm train` again, which admits its local workers."
            )

    async def _commit(self, job: _OrderJob, *, holds_steps: bool) -> None:
        """Commit an order. With `holds_steps`, nobody leads a new round until that is done."""
        membership = self._membership
        if holds_steps:
            self._orders_holding_steps += 1
        self._update_holding_steps()
        try:
            job.doing = "waiting for the step that is being committed"
            await membership.changed.until(lambda: not (holds_steps and membership.round), _STEP_TIMEOUT)
            job.doing = "waiting for the trainers' votes"
            await self._run_with_quorum(
                self._consensus.commit(lambda state: state.build_order_commit(job.order))
            )
        finally:
            if holds_steps:
                self._orders_holding_steps -= 1
            self._update_holding_steps()

    async def _await_rollback(self, signed: Signed, step: int) -> None:
        """Leave a rollback for the main loop, and wait until it is committed or has failed."""
        if self._run.state.ended:
            raise NodeError(ENDED_MESSAGE)
        if self._rollback is not None:
            raise Refused(f"it is still carrying out a rollback to step {self._rollback.step}")
        rollback = _Rollback(signed, step)
        self._rollback = rollback
        self._update_holding_steps()
        try:
            await self._run_with_quorum(
                self._membership.changed.until(
                    lambda: self._rollback is not rollback or self._run.state.ended
                )
            )
            if self._rollback is rollback:
                raise NodeError(ENDED_MESSAGE)
        finally:
            if self._rollback is rollback:
                self._end_rollback()
            if rollback.attempt is not None:  # Until it has unwound, it may still propose.
                await asyncio.wait([rollback.attempt])
        if rollback.error is not None:
            raise rollback.error

    async def _try_rollback(self, rollback: _Rollback) -> None:
        """Make the patch from the ledger's last step back to the rollback's, and propose it."""
        run = self._run
        step = rollback.step
        start = run.state.step
        doing = f"rolling back to step {step}"

        def build(state: RunState) -> Commit | None:
            if state.step != start or state.ended:
                return None
            commit = state.build_rollback_commit(rollback.order, patch, policy_hash)
            return commit.model_copy(update={"metrics": with_commit_time(commit.metrics)})

        try:
            run.state.open_next_order(rollback.order)
            require_rollback(run, step)
            await VersionFetcher(self._node).fetch_version(start, step)
            self._node.activity.doing(f"{doing}: making the patch", Phase.HANDLING_ORDER)
            patch = await self._compute(self._versions.build_rollback_patch, start, step)
            policy_hash = run.ledger.commit_of(step).policy_hash
            await self._consensus.commit_with_status(f"{doing}: committing", Phase.COMMITTING, build)
        except EXPECTED_ERRORS as error:
            rollback.error = error

    def _end_rollback(self) -> None:
        rollback = self._rollback
        self._rollback = None
        if rollback is not None and rollback.attempt is not None:
            rollback.attempt.cancel()
        self._update_holding_steps()

    def _is_number_used(self, signed: Signed) -> bool:
        """Return whether the ledger holds an order with this one's sequence number: itself, or another."""
        return self._run.state.orders >= Order.decode(signed.body).sequence

    async def _run_with_quorum(self, work: Coroutine[Any, Any, object]) -> None:
        """Do `work`, but raise Refused once the quorum is lost."""

        async def watch() -> None:
            while True:
                await self._membership.changed.until(lambda: not self._membership.has_quorum)
                await self._require_quorum()

        await race(work, watch())

    async def _require_quorum(self) -> None:
        await self._membership.changed.until(lambda: self._membership.has_quorum, _QUORUM_SECONDS)
        if not self._membership.has_quorum:
            raise Refused(f"there is no quorum: {self._membership.shortfall}")

    def _update_holding_steps(self) -> None:
        self._membership.set_holding_steps(self._orders_holding_steps > 0 or self.owes_rollback)


def _explanation(text: str) -> str:
    """Make text fit to send: without this machine's paths, and cut to the protocol's limit."""
    return without_paths(text).encode(errors="replace")[:MAX_EXPLANATION].decode(errors="ignore")
