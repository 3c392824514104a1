"""The trainer's side of the owner's orders. A pause and a rollback go between two steps."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ...swarm.errors import BadMessage, Refused
from ...swarm.wire import Signed
from ..errors import NodeError
from ..policy.compute import Compute
from ..policy.versions import Versions
from ..recipe import Recipe
from ..records import Commit, Order, OrderKind
from ..report.metrics import stamped
from ..run.chain import RunState
from ..run.orders import ORDER, Obeyed
from .lifecycle import explain, race
from .member import Member
from .owner import ENDED, require_rollback
from .stock import Stock
from .team import Team

_QUORUM_SECONDS = 2.0
"""For how long an order waits for a quorum: trainers that have just started are still finding each other."""
_DRAFT_SECONDS = 10.0
"""For how long a pause waits for a step that is being committed. To drop that would cost a replay."""


@dataclass
class _Rollback:
    order: Signed
    step: int
    refusal: str | None = None


class Obeying:
    def __init__(
        self,
        member: Member,
        team: Team,
        versions: Versions,
        compute: Compute,
        try_on: Callable[[Recipe], Awaitable[None]],
    ) -> None:
        """`try_on` raises NodeError if this trainer could not go on under a recipe."""
        self._member = member
        self._run = member.run
        self._team = team
        self._versions = versions
        self._compute = compute
        self._try_on = try_on
        self._rollback: _Rollback | None = None
        self._halts = 0
        member.obey = self.take

    @property
    def owes_rollback(self) -> bool:
        return self._rollback is not None

    async def serve(self) -> None:
        await self._member.link.network.serve(
            ORDER, lambda _peer, signed: self.take(signed), self._run.require_access
        )

    async def take(self, signed: Signed) -> Obeyed:
        """Raises Refused or BadMessage."""
        order = self._run.state.open_next(signed)
        if order.kind is OrderKind.RECOVER:
            raise Refused("a recovery is given on a stopped trainer's folder")
        try:
            async with asyncio.timeout(ORDER.wait):
                await self._team.changed.until(lambda: self._team.has_quorum, _QUORUM_SECONDS)
                self._require_quorum()
                if order.step is not None:
                    await self._await_rollback(signed, order.step)
                else:
                    await self._commit(signed, order)
        except TimeoutError:
            if self._rollback is not None and self._rollback.order == signed:
                return Obeyed(height=None)
            raise Refused(
                "the trainers have not agreed on it yet; `rollswarm status` shows if they do"
            ) from None
        except NodeError as error:
            raise Refused(str(error).removesuffix(".")) from None
        return Obeyed(height=self._run.state.height)

    async def roll_back(self) -> None:
        """One try at the rollback that is owed, with the policy settled. A step may still get in first."""
        rollback = self._rollback
        assert rollback is not None, "none is owed"
        try:
            await self._try_rollback(rollback)
        except (BadMessage, Refused, NodeError, OSError) as error:
            rollback.refusal = explain(error).removesuffix(".")
        if rollback.refusal or self._run.state.orders >= Order.decode(rollback.order.body).sequence:
            self._rollback = None
            self._halt()

    async def _commit(self, signed: Signed, order: Order) -> None:
        team, halts = self._team, order.kind in (OrderKind.PAUSE, OrderKind.AMEND)
        self._run.state.ordered(signed)
        if order.recipe is not None:
            await self._try_on(order.recipe)
        self._halt(halts)
        try:
            await team.changed.until(lambda: not (halts and team.round), _DRAFT_SECONDS)
            await team.council.commit(lambda state: state.ordered(signed))
        finally:
            self._halt(-halts)
        if order.peer is not None:
            self._member.activity.note(f"The owner's order: {order.kind} {order.peer}.")
        elif order.recipe is not None:
            self._member.activity.note("The owner has amended the run.")

    async def _await_rollback(self, signed: Signed, step: int) -> None:
        if self._run.state.ended:
            raise NodeError(ENDED)
        if self._rollback is None:
            self._rollback = _Rollback(signed, step)
            self._halt()
        if (rollback := self._rollback).order != signed:
            raise Refused(f"it is at work on a rollback to step {rollback.step}")
        await self._team.changed.until(lambda: self._rollback is not rollback or self._run.state.ended)
        if self._rollback is rollback:
            raise NodeError(ENDED)
        if rollback.refusal is not None:
            raise Refused(rollback.refusal)

    async def _try_rollback(self, rollback: _Rollback) -> None:
        run, team, step, start = self._run, self._team, rollback.step, self._run.state.step
        doing = f"rolling back to step {step}"
        run.state.open_next(rollback.order)
        require_rollback(run, step)
        await Stock(self._member).gather(start, step)
        self._member.activity.doing(f"{doing}: making the patch")
        patch = await self._compute(self._versions.patch_back, start, step)
        policy_hash = run.ledger.commit_of(step).policy_hash

        def build(state: RunState) -> Commit | None:
            is_due = state.step == start and not state.ended
            commit = state.restored(rollback.order, patch, policy_hash) if is_due else None
            return commit and commit.model_copy(update={"metrics": stamped(commit.metrics)})

        await race(team.agree(f"{doing}: committing", build), team.changed.until(lambda: not team.has_quorum))
        if run.state.step == start:
            self._require_quorum()

    def _require_quorum(self) -> None:
        if not self._team.has_quorum:
            raise Refused(f"there is no quorum: {self._team.shortfall}")

    def _halt(self, more: int = 0) -> None:
        self._halts += more
        self._team.say(halting=self._halts > 0 or self.owes_rollback)
