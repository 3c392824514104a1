"""Giving the owner's orders: to a running trainer, or straight into a stopped one's ledger."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from ...swarm.agreement import NO_BALLOT, is_quorum
from ...swarm.book import MAX_ADDRESSES
from ...swarm.errors import Refused, SwarmError
from ...swarm.identity import Identity
from ...swarm.wire import Signed
from ..errors import FolderInUse, NodeError, Transient
from ..records import Commit, Order, OrderKind, Role
from ..report.activity import Activity
from ..report.metrics import rewrite_metrics, stamped
from ..report.status import history
from ..run.best import resolve_step
from ..run.chain import Certificate, RunState
from ..run.folder import Folder, Run
from ..run.invite import Invite
from ..run.orders import ORDER
from ..run.promises import PromiseFile
from .lifecycle import run_until_signalled
from .listening import LOOPBACK
from .owner import order_for, recovery, require_owner, require_peer_id

if TYPE_CHECKING:
    from .member import Member

TRAINER_SECONDS = 10.0
"""For how long an order waits for a trainer to be found."""
_ATTEMPTS = 5
_TAKES_TRAINERS = (
    "An order takes a quorum of running trainers, or the folder of a stopped one that is a quorum by itself."
)

Sign = Callable[[Run], Signed]
"""Signs the order to follow the run's last commit, or raises NodeError."""


def give_order(
    target: Folder | Invite,
    key: Identity | None,
    activity: Activity,
    kind: OrderKind,
    *,
    peer: str | None = None,
    role: Role | None = None,
    step: int | Literal["best"] | None = None,
) -> Commit:
    """A whole command, which takes over the process's signals. Returns the commit that holds the order."""
    if peer is not None:
        require_peer_id(peer)
    owner = owners_key(target, key)

    def sign(run: Run) -> Signed:
        return order_for(run, owner, kind, peer, role, resolve_step(run, step) if step == "best" else step)

    return carry_out(target, owner, sign, activity)


def carry_out(target: Folder | Invite, owner: Identity, sign: Sign, activity: Activity) -> Commit:
    if isinstance(target, Folder):
        activity.doing("carrying out the order")
        if (commit := _commit_offline(target, owner, sign)) is not None:
            return commit
        target = way_to(target)

    from .observer import observe

    async def submit(member: "Member") -> Commit:
        activity.doing("waiting for a trainer to carry out the order")
        return await _submit(member, owner, sign)

    try:
        return run_until_signalled(observe(target, owner, activity, submit))
    except NodeError:
        if activity.status is not None:  # It had got as far as the ledger.
            raise
        raise Transient(f"Gave up {activity.now.text}. {_TAKES_TRAINERS}") from None


async def send_order(
    member: "Member",
    owner: Identity,
    kind: OrderKind,
    *,
    peer: str | None = None,
    role: Role | None = None,
    step: int | None = None,
) -> None:
    """Return once the order is committed, through a member of any role. Otherwise raises NodeError."""
    await _submit(member, owner, lambda run: order_for(run, owner, kind, peer, role, step))


def order_offline(
    folder: Folder,
    owner: Identity,
    kind: OrderKind,
    *,
    peer: str | None = None,
    role: Role | None = None,
    step: int | None = None,
) -> bool:
    """Commit the order in the folder of a stopped trainer that is a quorum by itself. False if it is not one.

    A rollback loads torch and the model.
    """
    commit = _commit_offline(folder, owner, lambda run: order_for(run, owner, kind, peer, role, step))
    return commit is not None


def recover(folder: Folder, key: Identity | None) -> RunState:
    """Open a new epoch in a stopped trainer's folder, with that trainer as the only voter."""
    owner = owners_key(folder, key)
    with folder.current_run(), folder.locked(patience=0), folder.current_run() as run:
        require_owner(run.state, owner)
        # A commit can arrive before its patch does.
        later = (each for each in run.ledger.commits() if each.step > run.landmarks.step)
        lacking = (each for each in later if each.patch and run.shards.missing(each.patch))
        parent = run.ledger.state_before(next((each.height for each in lacking), run.state.height + 1))
        node = folder.identity()
        if node.id not in parent.trainers or any(map(run.shards.missing, run.manifest.model.blobs)):
            raise NodeError(f"{folder.path} is not the folder of a trainer that holds the run. Name another.")
        if run.state.voters == (node.id,):
            raise NodeError("This trainer is the run's only voter, so it has its quorum. Just start it.")
        order = recovery(parent, node.id, owner, after=run.state.epoch)
        run.ledger.append(Certificate.of(parent.ordered(order), node))
        rewrite_metrics(folder.metrics, history(run))
        return run.state


def owners_key(target: Folder | Invite, key: Identity | None) -> Identity:
    if key is None and isinstance(target, Folder) and target.owner_key.exists():
        key = Identity.load(target.owner_key)
    if key is None:
        raise NodeError(
            "An order takes the owner's key. Name the folder that founded the run, or give --key FILE."
        )
    return key


def way_to(folder: Folder) -> Invite:
    """Through the folder's node, or else through the peers that it remembers."""
    memory, own = folder.recall(), Invite.parse(folder.invite.read_text())
    beside = replace(LOOPBACK, port=memory.port, peer=folder.identity().id)
    addresses = dict.fromkeys([str(beside), *own.addresses[:2], *memory.peers])
    return Invite(run=own.run, addresses=tuple(addresses)[:MAX_ADDRESSES])


async def _submit(member: "Member", owner: Identity, sign: Sign) -> Commit:
    run, me = member.run, member.link.network.id
    require_owner(run.state, owner)
    if member.obey is None:
        member.link.discovery.hurry()
        await member.link.discovery.changed.until(member.trainers, TRAINER_SECONDS)
    if not (trainers := [me] * (member.obey is not None) + member.trainers()):
        sign(run)
        cause = (
            "The run has ended, and its trainers have left" if run.state.ended else "No trainer is in reach"
        )
        raise Transient(f"{cause}. {_TAKES_TRAINERS}")
    refusals: dict[tuple[str, int], SwarmError] = {}
    failure = None
    for trainer in itertools.islice(itertools.cycle(trainers), _ATTEMPTS):
        await _level_with(member, trainer)
        if (attempt := (trainer, run.state.orders)) in refusals:  # Or another order has taken our number.
            continue
        start, signed = run.state.height + 1, sign(run)
        try:
            await _hand_over(member, trainer, signed)
        except Refused as refusal:
            refusals[attempt] = refusal
        except SwarmError as error:
            failure = error
        else:
            refusals[attempt] = Refused("its trainer left; `rollswarm status` shows if it was carried out")
        await _level_with(member, trainer)
        if commit := next((each for each in run.ledger.commits(start) if signed in each.orders), None):
            return commit
    raise NodeError(f"No trainer took the order: {next(reversed(refusals.values()), failure)}.")


async def _hand_over(member: "Member", trainer: str, signed: Signed) -> None:
    network, height = member.link.network, None
    while height is None:
        obey = member.obey if trainer == network.id else None
        height = (await (obey(signed) if obey else network.call(trainer, ORDER, signed))).height


async def _level_with(member: "Member", trainer: str) -> None:
    with suppress(SwarmError):
        while trainer != member.link.network.id:
            page = await member.ask(trainer, wait=False)
            if member.is_level_with(page) or not page.certificates:
                return


def _commit_offline(folder: Folder, owner: Identity, sign: Sign) -> Commit | None:
    with folder.current_run() as run:
        require_owner(run.state, owner)
        if folder.identity().id in run.state.trainers and not run.state.trainers[1:]:
            sign(run)  # This ledger cannot be behind, so a pointless order is refused without dialling.
    with suppress(FolderInUse), folder.locked(patience=0), folder.current_run() as run:
        node, state = folder.identity(), run.state
        # If we are in every quorum and have accepted nothing, no other commit can be decided.
        is_free = PromiseFile(run.path).load(state.head).accepted == NO_BALLOT
        if not (is_free and is_quorum([node.id], state.voters)):
            return None
        if (step := Order.decode((signed := sign(run)).body).step) is None:
            commit = state.ordered(signed)
        else:
            from .offline import patch_back

            commit = state.restored(signed, patch_back(run, step), run.ledger.commit_of(step).policy_hash)
            commit = commit.model_copy(update={"metrics": stamped(commit.metrics)})
        if node.id not in commit.voters:
            raise NodeError(
                "The other trainers must hear of that from this one. Start it, and then revoke it."
            )
        run.ledger.append(Certificate.of(commit, node))
        if step is not None:
            rewrite_metrics(folder.metrics, history(run))
        return commit
    return None
